"""`mvs-eval`, on pairs whose cells are known."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from scipy import ndimage, stats
from skimage.filters import threshold_otsu
from skimage.metrics import peak_signal_noise_ratio
from sklearn.metrics import roc_auc_score
from support import annotation, box, run_command, write_geojson, write_protein

import multivstain
from multivstain.analysis.evaluation.lab_shift import LABS, movement_of
from multivstain.analysis.evaluation.leaks import read_expectations
from multivstain.analysis.evaluation.run import evaluate
from multivstain.analysis.predictors import ModelStainer
from multivstain.errors import MvsError
from multivstain.slides.multiplex import write_png
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.slide import read_rgb
from multivstain.tables import read_table, write_table

NAMES = ["DNA", "CD8a", '<b>$x^$ & "y"']
SPLITS = ["train"] * 2 + ["valid"] * 2 + ["test"] * 12
# A grid of 64 cells, each of which fills a square of 12 µm.
LABELS = np.kron(np.arange(1, 65).reshape(8, 8), np.ones((12, 12), np.uint16)).astype(np.uint16)
RANDOM = np.random.default_rng(0)
# Region × cell × marker.
IS_POSITIVE = RANDOM.random((16, 64, 3)) < RANDOM.uniform(0.1, 0.7, (16, 1, 3))
TRUE = 0.6 * IS_POSITIVE + RANDOM.uniform(0, 0.3, IS_POSITIVE.shape)
PREDICTED = (0.6 * TRUE + RANDOM.uniform(0, 0.4, TRUE.shape)).astype(np.float32)
# One marker is blank in one region, which leaves two of its correlations undefined.
PREDICTED[15, :, 2] = 0


def painted(cells):
    """From cells × markers to markers × height × width."""
    return cells[LABELS - 1].transpose(2, 0, 1).astype(np.float32)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    rows = []
    (folder / "tool").mkdir()
    tifffile.imwrite(folder / "mask.tif", LABELS)
    for index, split in enumerate(SPLITS):
        # The first marker is the H&E's absorbance, and the H&E says nothing of the others.
        absorbance = ndimage.zoom(painted(TRUE[index])[0], 4, order=0, grid_mode=True, mode="grid-constant")
        grey = 255 * np.exp(-absorbance)
        write_png(folder / f"{index}.png", np.dstack([grey.round().astype(np.uint8)] * 3))
        write_protein(folder / f"p{index}.ome.tif", painted(TRUE[index]), NAMES)
        write_protein(folder / f"tool/{index}.ome.tif", painted(PREDICTED[index])[::-1], NAMES[::-1])
        files = {"he": f"{index}.png", "protein": f"p{index}.ome.tif", "mask": "mask.tif", "nuclei": "mask.tif"}
        rows.append(files | {"patient": index, "split": split, "Scanner": "AB"[index % 2]})
    write_table(folder / "pairs.csv", rows)
    return folder / "pairs.csv"


@pytest.fixture(scope="module")
def result(pairs):
    return evaluate(pairs, [pairs.parent / "tool"], pairs.parent / "out", by=["scanner"], fid=False)


def test_each_markers_scores_are_those_of_scipy_and_scikit_learn(result):
    for index, name in enumerate(NAMES):
        scores = result.scores["tool"][name]
        true = TRUE[4:, :, index]
        predicted = PREDICTED[4:, :, index]
        assert scores["pearson"] == pytest.approx(stats.pearsonr(true.ravel(), predicted.ravel()).statistic)
        assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(true, predicted.astype(float), data_range=1))
        assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((true - predicted) ** 2)))
        # Two validation patients are too few, so the two of training help to fit the thresholds.
        threshold = threshold_otsu(TRUE[:4, :, index])
        positive = true > threshold
        share = (TRUE[:4, :, index] > threshold).mean()
        assert scores["cell_auc"] == pytest.approx(roc_auc_score(positive.ravel(), predicted.ravel()), abs=1e-3)
        virtual = (predicted > np.quantile(PREDICTED[:4, :, index], 1 - share)).sum(axis=1)
        assert scores["density_r"] == pytest.approx(stats.pearsonr(virtual, positive.sum(axis=1)).statistic)
        assert scores["density_bias"] == pytest.approx(virtual.sum() / positive.sum() - 1)


@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_nmse_leaves_out_and_counts_the_pairs_that_are_undefined(result):
    def correlations(regions):
        marker_pairs = [(0, 1), (0, 2), (1, 2)]
        return [stats.spearmanr(cells[:, a], cells[:, b]).statistic for cells in regions for a, b in marker_pairs]

    true = np.array(correlations(TRUE[4:]))
    predicted = np.array(correlations(PREDICTED[4:]))
    defined = ~np.isnan(predicted)
    expected = np.sum((predicted - true)[defined] ** 2) / np.sum(true[defined] ** 2)
    assert result.scores["tool"]["all"]["coexpression_nmse"] == pytest.approx(expected)
    assert result.scores["tool"]["all"]["coexpression_pairs_left_out"] == 2


def test_the_baselines_show_a_marker_that_follows_the_dye_and_give_no_meaningless_number(result):
    colour = result.scores["colour baseline"]
    blank = result.scores["blank baseline"]
    assert colour["DNA"]["pearson"] > 0.999
    assert abs(colour["CD8a"]["pearson"]) < 0.15
    assert blank["DNA"]["rmse"] == pytest.approx(np.sqrt(np.mean(TRUE[4:, :, 0] ** 2)))
    assert not {"pearson", "density_r", "ms_ssim"} & blank["DNA"].keys()
    assert "ms_ssim_4_scales" in blank["DNA"]


def test_intervals_are_scipys_bootstrap_over_patients(result):
    def pearson(chosen):
        return np.corrcoef(TRUE[chosen, :, 1].ravel(), PREDICTED[chosen, :, 1].ravel())[0, 1]

    bootstrap = stats.bootstrap([np.arange(4, 16)], pearson, n_resamples=2000, method="percentile", rng=0)
    expected = bootstrap.confidence_interval
    scores = result.scores["tool"]["CD8a"]
    assert (scores["pearson_low"], scores["pearson_high"]) == pytest.approx(expected, abs=0.005)


def test_the_tables_and_the_page_hold_the_scores_and_users_text_stays_text(result):
    assert result.metrics.read_text().startswith("model,marker,metric,value\n")
    rows = read_table(result.metrics.with_name("groups.csv"), required=["group", "value"])
    rows = [row for row in rows if row.text("group") == "A" and row.text("model") == "tool"]
    of_a = {(row.text("marker"), row.text("metric")): row.number("value") for row in rows}
    assert of_a["DNA", "rmse"] == pytest.approx(np.sqrt(np.mean((TRUE - PREDICTED)[4::2, :, 0] ** 2)), rel=1e-5)
    assert ("DNA", "rmse_low") not in of_a
    page = result.report.read_text("utf-8")
    assert f"{result.scores['tool']['mean']['pearson']:.3f}" in page
    assert "&lt;b&gt;$x^$ &amp;" in page
    # Two plots, and three regions that each show the H&E and two rows of three markers.
    assert page.count('src="') == page.count('src="data:') == 2 + 3 * 7


def test_folds_are_pooled(pairs, result, tmp_path):
    header, *lines = pairs.read_text().splitlines()
    tables = [pairs.with_name(f"fold{fold}.csv") for fold in (0, 1)]
    for fold, table in enumerate(tables):
        table.write_text("\n".join([header, *lines[:4], *lines[4 + fold :: 2]]))
    pooled = evaluate(tables, [pairs.parent / "tool"] * 2, tmp_path, fid=False)
    assert pooled.scores["tool"]["mean"]["pearson"] == pytest.approx(result.scores["tool"]["mean"]["pearson"])
    with pytest.raises(MvsError, match="count twice"):
        evaluate([pairs, pairs], [pairs.parent / "tool"] * 2, tmp_path / "twice", fid=False)


def test_a_model_runs_as_in_mvs_run_and_its_card_keeps_the_figures(pairs, model, slide, tmp_path):
    path = shutil.copy(model.path, tmp_path / "m.onnx")
    process = run_command("mvs-eval", pairs, "--model", path, "-o", tmp_path, "--store", "--no-fid", "--json")
    scores = json.loads(process.stdout)["scores"]["m"]
    predicted = [model.predict(read_rgb(pairs.with_name(f"{index}.png")), 0.25)[1] for index in range(4, 16)]
    true = [painted(cells)[1] for cells in TRUE[4:]]
    expected = stats.pearsonr(np.ravel(predicted), np.ravel(true)).statistic
    assert scores["CD8a"]["pearson"] == pytest.approx(expected, abs=1e-5)
    stored = multivstain.load_model(path)
    assert stored.hash == model.hash
    assert stored.card.validation["threshold"].keys() == {"DNA", "CD8a"}
    shown = run_command("mvs-run", slide, "--model", path, "-o", tmp_path / "s.ome.tif").stderr
    assert f"CD8a: Pearson r {expected:.2f}, median r within a region" in shown
    assert '"x">: never validated' in shown
    with multivstain.open(tmp_path / "s.ome.tif") as stain:
        assert stain.provenance["validation"] == stored.card.validation


def test_pairs_that_the_model_trained_on_are_refused_unless_asked_for(data, tmp_path):
    rows = read_table(data / "colon/pairs-restored.csv", required=["he"])[:2]
    for split in ("test", "train"):
        lines = [{"he": r.file("he"), "protein": r.file("protein"), "patient": "new", "split": split} for r in rows]
        write_table(tmp_path / f"{split}.csv", lines)
    with pytest.raises(MvsError, match="demo was trained on 2 of these pairs"):
        evaluate(tmp_path / "test.csv", ["demo"], tmp_path)
    notes = " ".join(evaluate(tmp_path / "train.csv", ["demo"], tmp_path, split="train").notes)
    for phrase in ("too good", "No FID: there are 2 tiles", "No KID", "No intervals", "no validation pairs"):
        assert phrase in notes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no prediction for 9.png"),
        (lambda path: write_protein(path, 255 * painted(TRUE[0]), NAMES), "unknown scale"),
        (lambda path: write_protein(path, painted(TRUE[0])[:, :50], NAMES), "another shape"),
        (lambda path: write_protein(path, painted(TRUE[0]), "ABC"), "no channel DNA"),
    ],
)
def test_a_bad_prediction_is_named_and_nothing_is_written(pairs, tmp_path, damage, message):
    damage(shutil.copytree(pairs.parent / "tool", tmp_path / "tool") / "9.ome.tif")
    with pytest.raises(MvsError, match=message):
        evaluate(pairs, [tmp_path / "tool"], tmp_path / "out", fid=False)
    assert not list((tmp_path / "out").iterdir())


def test_a_table_of_test_pairs_alone_is_scored_with_the_cards_thresholds(pairs, model, tmp_path):
    path = shutil.copy(model.path, tmp_path / "m.onnx")
    whole = evaluate(pairs, [path], tmp_path / "a", store=True, fid=False).scores["m"]["CD8a"]
    alone = pairs.with_name("alone.csv")
    write_table(alone, [row.cells for row in read_table(pairs, required=["he"]) if row.text("split") == "test"])
    scores = evaluate(alone, [path], tmp_path / "b", split="all", store=True, fid=False).scores["m"]["CD8a"]
    assert (scores["cell_auc"], scores["density_bias"]) == pytest.approx((whole["cell_auc"], whole["density_bias"]))
    assert multivstain.load_model(path).card.validation["threshold"].keys() == {"DNA", "CD8a"}


def small_table(pairs, folder, names):
    """A training, a validation and a test pair, whose channels have these names."""
    rows = []
    for index, split in enumerate(["train", "valid", "test"]):
        protein = folder / f"p{index}.ome.tif"
        write_protein(protein, painted(TRUE[index]), names)
        files = {"he": pairs.with_name(f"{index}.png"), "protein": protein}
        masks = dict.fromkeys(["mask", "nuclei"], pairs.with_name("mask.tif"))
        rows.append(files | masks | {"patient": index, "split": split})
    write_table(folder / "pairs.csv", rows)
    return folder / "pairs.csv"


def test_pan_ck_in_a_table_is_panck_in_a_model(pairs, tmp_path):
    path = shutil.copy(multivstain.load_model("demo").path, tmp_path / "m.onnx")
    assert "panCK" in multivstain.load_model(path).markers
    table = small_table(pairs, tmp_path, ["A", "pan-CK", "B"])
    result = evaluate(table, [path], tmp_path / "out", store=True, fid=False)
    scores = result.scores["m"]["pan-CK"]
    assert {"rmse", "lab_shift"} <= scores.keys()
    assert not any("CK" in note for note in result.notes)
    validation = multivstain.load_model(path).card.validation
    assert validation["rmse"]["panCK"] == scores["rmse"]
    assert validation["real_threshold"]["panCK"] == pytest.approx(threshold_otsu(TRUE[:2, :, 1]), abs=1e-4)


def test_of_two_channels_that_are_spelt_alike_only_the_models_own_is_scored(pairs, model, tmp_path):
    result = evaluate(small_table(pairs, tmp_path, ["DNA", "CD8", "CD8a"]), [model.path], tmp_path / "out", fid=False)
    assert result.scores["random"].keys() == {"DNA", "CD8a", "mean", "all"}


def test_expectations_find_a_marker_by_any_spelling_but_only_once(tmp_path):
    path = tmp_path / "e.toml"
    sides = 'present = "gland"\nabsent = "stroma"\n'
    path.write_text(f"[pan-CK]\n{sides}")
    assert list(read_expectations(path, ["DNA", "panCK"])) == ["panCK"]
    path.write_text(f"[pan-CK]\n{sides}[panCK]\n{sides}")
    with pytest.raises(MvsError, match="names panCK twice"):
        read_expectations(path, ["DNA", "panCK"])


def test_the_spread_over_regions_is_numpys(result):
    regions = zip(TRUE[4:, :, 1], PREDICTED[4:, :, 1], strict=True)
    by_region = [stats.pearsonr(true, predicted).statistic for true, predicted in regions]
    found = [result.scores["tool"]["CD8a"][f"pearson_{name}"] for name in ("q1", "median", "q3")]
    assert found == pytest.approx(np.percentile(by_region, [25, 50, 75]), abs=1e-5)


def test_a_leak_is_the_ratio_of_two_means_and_goes_into_the_card(model, slide, tmp_path):
    path = shutil.copy(model.path, tmp_path / "m.onnx")
    regions = annotation(box(0, 0, 800, 800), kind="Gland"), annotation(box(1200, 400, 2000, 1200), kind="Stroma")
    (tmp_path / "e.toml").write_text('[cd8a]\npresent = "gland"\nabsent = ["Stroma"]')
    options = {
        "slides": [slide],
        "annotations": write_geojson(tmp_path / "a.json", *regions),
        "expect": tmp_path / "e.toml",
    }
    scores = evaluate([], [path], tmp_path / "out", store=True, **options).scores["m"]["CD8a"]
    plane = model.predict(read_rgb(slide), 0.25)[1]
    in_stroma = plane[100:300, 300:500].mean()
    in_gland = plane[:200, :200].mean()
    assert scores["leak_in_stroma"] == pytest.approx(in_stroma / in_gland, rel=0.01)
    assert multivstain.load_model(path).card.validation["leak_in_stroma"] == {"CD8a": scores["leak_in_stroma"]}


def test_lab_shift_is_the_largest_change_over_the_markers_own_amount(model, section):
    rgb = section.rgb[:256, :256].copy()
    own = model.predict(rgb, 0.25)
    changes = [np.abs(model.predict(lab.apply(rgb), 0.25) - own).mean(axis=(1, 2)) for lab in LABS.values()]
    expected = np.max(changes, axis=0) / own.mean(axis=(1, 2))
    found = movement_of(ModelStainer(model, "cpu"), [ArrayRaster(rgb, (0.25, 0.25))]).shift
    assert found == pytest.approx(expected, rel=1e-3)
    assert LABS["pale"].apply(rgb).mean() > rgb.mean() > LABS["dark"].apply(rgb).mean()
