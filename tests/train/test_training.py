"""The pairs table, the settings and the loop."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from scipy import stats
from support import TABLE, one_pass, random_checkpoint, truth_of, write_protein
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import multivstain
from multivstain.analysis.pixels import PixelSums
from multivstain.errors import MvsError
from multivstain.export.exporting import export
from multivstain.pairs import Pair, read_pairs
from multivstain.slides.pair_images import fit_markers
from multivstain.slides.synthetic import generate_section
from multivstain.train import loop, precision, trainer
from multivstain.train.checkpoint import load_checkpoint, save_checkpoint
from multivstain.train.data.cache import store_examples
from multivstain.train.optimiser import Optimiser
from multivstain.train.settings import Settings, read_settings
from multivstain.train.validation import Validation, translate, validate

QUICK = {"method": "regression", "width": 4, "batch": 2, "crop": 256}


@pytest.mark.parametrize(("method", "steps", "rate"), [("regression", 150, 1e-2), ("residual", 80, 5e-3)])
def test_it_learns_nuclei_and_epithelium(table, tmp_path, method, steps, rate):
    settings = Settings(method=method, width=8, batch=4, crop=256, steps=steps, learning_rate=rate, validate_every=50)
    checkpoint = load_checkpoint(loop.train(table, tmp_path / "run", settings, note="A test.").best)
    unseen = generate_section(512, 512, seed=9)
    step = round(settings.input_mpp / 0.25)
    predictions = translate(checkpoint.translator, unseen.rgb[::step, ::step])
    for predicted, true in zip(predictions, truth_of(unseen), strict=True):
        assert stats.pearsonr(predicted.ravel(), true.ravel()).statistic > 0.7
    card = checkpoint.card
    assert (card.marker_names, card.note, card.training.patients) == (["DNA", "CK"], "A test.", 2)
    assert read_settings(tmp_path / "run" / "settings.toml") == settings
    curves = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert curves.Scalars("loss/mse")[-1].value < curves.Scalars("loss/mse")[0].value
    assert max(point.value for point in curves.Scalars("validation r/mean")) > 0.7
    assert curves.Images("true above predicted/1")[-1].width == 3 * 150


def test_best_is_the_best_on_validation_and_last_is_the_last(table, tmp_path, monkeypatch):
    scores = iter([[0.1, 0.1], [0.2, 0.9], [0.5, 0.5]])
    monkeypatch.setattr(trainer, "validate", lambda *_: Validation(next(scores), [False] * 2, 1, []))
    result = loop.train(table, tmp_path, Settings(steps=5, validate_every=2, **QUICK))
    best = load_checkpoint(result.best)
    last = load_checkpoint(result.last)
    assert (best.card.training.step, last.card.training.step) == (4, 5)
    assert best.card.validation == {"pearson": {"DNA": 0.2, "CK": 0.9}}
    assert not torch.equal(best.translator.output.conv.weight, last.translator.output.conv.weight)
    with pytest.raises(MvsError, match="--overwrite"):
        loop.train(table, tmp_path, Settings(steps=1, **QUICK))


def test_the_warm_up_is_never_best(table, tmp_path, monkeypatch):
    scores = iter([0.9, 0.3, 0.2])
    monkeypatch.setattr(trainer, "validate", lambda *_: Validation([next(scores)] * 2, [False] * 2, 1, []))
    settings = Settings(**QUICK | {"method": "pix2pix"}, steps=3, warm_up=0.4, validate_every=1)
    assert loop.train(table, tmp_path, settings).best_step == 2


def test_a_seed_repeats_the_run(table, tmp_path):
    runs = [
        loop.train(table, tmp_path / f"{i}", Settings(steps=3, seed=seed, **QUICK)) for i, seed in enumerate([1, 1, 2])
    ]
    assert runs[0].validation_pearson == runs[1].validation_pearson != runs[2].validation_pearson


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_the_shortest_runs_finish(table, tmp_path, steps):
    assert loop.train(table, tmp_path, Settings(steps=steps, **QUICK)).best_step == steps


def test_divergence_is_an_error_and_is_not_saved(table, tmp_path):
    with pytest.raises(MvsError, match="diverged"):
        loop.train(table, tmp_path / "run", Settings(steps=20, learning_rate=1e30, **QUICK))
    assert not list((tmp_path / "run").glob("*.pt"))


@pytest.mark.parametrize("bias", [-9, 9])
def test_a_blank_or_constant_marker_is_dead(table, tmp_path, bias):
    pairs = read_pairs(table)["valid"]
    network = random_checkpoint(4).shape.member(2)
    network.output.conv.bias.data[1] = bias
    assert validate(network, store_examples(pairs, fit_markers(pairs), tmp_path / "e")).dead == [False, True]


def test_a_dead_marker_is_never_saved_as_best(table, tmp_path, monkeypatch):
    alive = Validation([0.1, 0.1], [False, False], 1, [])
    dead = Validation([0.9, 0.0], [False, True], 1, [])
    results = iter([alive, dead, dead])
    monkeypatch.setattr(trainer, "validate", lambda *_: next(results))
    assert loop.train(table, tmp_path / "run", Settings(steps=2, validate_every=1, **QUICK)).best_step == 1
    with pytest.raises(MvsError, match="CK was blank"):
        loop.train(table, tmp_path / "run", Settings(steps=1, **QUICK), overwrite=True)
    assert not (tmp_path / "run" / "best.pt").exists()


def test_singleplex_stacks_one_network_for_each_marker_into_an_ordinary_model(table, tmp_path):
    result = loop.train(table, tmp_path, Settings(steps=3, singleplex=True, **QUICK))
    model = multivstain.load_model(export(result.best, tmp_path / "m.onnx").model)
    rgb = generate_section(300, 300).rgb
    members = [load_checkpoint(tmp_path / f"marker-{index}" / "best.pt") for index in (1, 2)]
    assert [member.card.marker_names for member in members] == [["DNA"], ["CK"]] == [[m] for m in model.markers]
    expected = np.concatenate([one_pass(member.translator, rgb) for member in members])
    assert np.abs(expected[0] - expected[1]).max() > 1e-3
    np.testing.assert_allclose(model.predict(rgb, 0.25), expected, atol=1e-4)


@pytest.mark.parametrize("singleplex", [False, True])
def test_init_keeps_each_known_marker_by_name_on_a_new_panel(table, tmp_path, singleplex):
    parent = random_checkpoint(8, singleplex=singleplex)
    markers = [msgspec.structs.replace(m, name=n) for m, n in zip(parent.card.markers, ["A", "B", "ck"], strict=True)]
    training = msgspec.structs.replace(parent.card.training, pair_hashes=("old",))
    card = msgspec.structs.replace(parent.card, markers=tuple(markers), training=training)
    save_checkpoint(replace(parent, card=card), tmp_path / "parent.pt")
    settings = Settings(init=str(tmp_path / "parent.pt"), steps=1, learning_rate=1e-9, **QUICK)
    tuned = load_checkpoint(loop.train(table, tmp_path / "run", settings).best)
    source, row = (parent.translator.members[2], 0) if singleplex else (parent.translator, 2)
    torch.testing.assert_close(tuned.translator.output.conv.weight[1], source.output.conv.weight[row])
    torch.testing.assert_close(tuned.translator.encoder[3].conv.weight, source.encoder[3].conv.weight)
    assert tuned.translator.output.conv.bias.tolist() == pytest.approx([0.1, 0.45])
    assert "old" in tuned.card.training.pair_hashes
    assert str(tmp_path) not in tuned.card.to_json()


def test_options_override_the_file_and_the_file_the_preset(tmp_path):
    (tmp_path / "s.toml").write_text(
        '\ufeffMethod = "Pix2pix"\r\nLearning-Rate = 1e-3\nsteps = 7\ninit = "a.pt"', "utf-8"
    )
    settings = read_settings(tmp_path / "s.toml", steps=9)
    assert (settings.l1_weight, settings.learning_rate, settings.steps) == (1, 1e-3, 9)
    assert settings.init == str(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "unknown field `stpes`"),
        ("learning_rate = 0,1", "decimal points"),
        ("steps = 'many'", r"\$.steps"),
        ("crop = 300", "--crop is 300"),
        ("mse_weight = 0", "Every loss"),
        ("method = 'pix2pix'", "holds settings for pix2pix"),
    ],
)
def test_a_bad_settings_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(MvsError, match=message):
        read_settings(tmp_path / "s.toml", method="regression")


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";").replace("0.25", "0,25"),
        TABLE.replace(",", "\t").replace("\n", "\r\n"),
        "\ufeffOur pairs,,,,\n\n" + TABLE.replace("\n", "\n,,,,\n"),
        TABLE.replace("he,protein,patient,split,he_mpp", "HE, Protein ,PATIENT,Split,HE mpp").replace("train", "Train"),
        TABLE.replace("valid", "val").replace("0.png", '"0.png"'),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(table, text):
    expected = read_pairs(table)
    assert expected["valid"] == [Pair(table.parent / "2.png", table.parent / "2.ome.tif", "c", 0.25)]
    table.write_bytes(text.encode())
    assert read_pairs(table) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",c,", ",A,", "line 4: patient A is in split valid here, and in train on line 2"),
        ("2.png", "0.png", "0.png is in split valid"),
        ("patient", "person", "columns he, protein, patient"),
        ("valid", "", "line 4: the split"),
        ("1.png", "9.png", "line 3: there is no file"),
        (",b,", ",,", "line 3: column patient is empty"),
        ("0.25", "0,25", "line 2: it has more cells"),
        ("0.25", "40x", "line 2: he_mpp is '40x'"),
        ("0.25", "0.5", "do not cover the same field"),
        ("split", "he", "two columns named he"),
        ("train", "test", "no training pairs"),
        ("0.ome.tif", "0.png", "OME-TIFF"),
        ("0.png,", "1.ome.tif,", "multiplex image, and not RGB"),
    ],
)
def test_a_bad_table_names_the_cause(table, old, new, message):
    table.write_text(TABLE.replace(old, new))
    with pytest.raises(MvsError, match=message):
        loop.train(table, table.parent / "run", Settings(steps=1, **QUICK))


def test_without_a_split_whole_patients_are_held_out(table):
    table.write_text("he,protein,patient\n0.png,0.ome.tif,a\n1.png,1.ome.tif,b\n2.png,2.ome.tif,a\n")
    splits = read_pairs(table)
    trained_on = [pair.patient for pair in splits["train"]]
    held_out = [pair.patient for pair in splits["valid"]]
    assert sorted([trained_on, held_out]) == [["a", "a"], ["b"]]


def test_counts_get_one_scale_and_a_20x_image_is_enlarged(table, tmp_path):
    counts = np.random.default_rng(0).integers(0, 900, (1, 260, 300)).astype(np.uint16)
    write_protein(tmp_path / "p.ome.tif", counts, ["CD3"])
    pairs = [Pair(tmp_path / "0.png", tmp_path / "p.ome.tif", "a", None)]
    (marker,) = fit_markers(pairs)
    assert (marker.unit, marker.full_scale) == ("counts", np.percentile(counts, 99.9))
    (example,) = store_examples(pairs, [marker], tmp_path / "cache")
    assert example.he.shape == (1040, 1200, 3)
    np.testing.assert_allclose(
        example.protein[..., 0] * marker.full_scale, counts[0].clip(0, marker.full_scale), rtol=1e-3
    )


def test_a_missing_marker_is_named(table, tmp_path):
    write_protein(tmp_path / "1.ome.tif", np.ones((2, 130, 150), np.uint8), ["DNA", "CD3"])
    with pytest.raises(MvsError, match="no channel CK"):
        fit_markers(read_pairs(table)["train"])


def test_pooled_pearson_equals_scipy_and_is_undefined_for_a_dead_marker():
    random = np.random.default_rng(0)
    true = random.random((2, 30, 20))
    predicted = (true + random.random(true.shape)) * [[[1]], [[0]]]
    scores = (PixelSums.of(predicted[:, :7], true[:, :7]) + PixelSums.of(predicted[:, 7:], true[:, 7:])).pearson
    np.testing.assert_allclose(scores, [stats.pearsonr(predicted[0].ravel(), true[0].ravel()).statistic, np.nan])


def test_muon_takes_the_same_step_without_bfloat16_hardware_and_emulates_none(monkeypatch):
    def step(native):
        monkeypatch.setattr(precision, "has_bfloat16", lambda device: native)
        torch.manual_seed(0)
        layer = torch.nn.Conv2d(16, 32, 3).to(memory_format=torch.channels_last)
        layer(torch.randn(2, 16, 16, 16)).square().sum().backward()
        before = layer.weight.detach().clone()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            Optimiser(layer, Settings(method="residual")).step(1000)
        products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
        return layer.weight.detach() - before, {event.input_dtypes[0] for event in products}

    expected, types = step(True)
    change, own_types = step(False)
    assert (types, own_types) == ({"c10::BFloat16"}, {"float"})
    assert (change - expected).norm() < 0.03 * expected.norm()
