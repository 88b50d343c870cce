"""The pairs table, augmentation and the loop."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import write_protein

from multivstain.errors import MvsError
from multivstain.slides.synthetic import generate_section
from multivstain.train import loop
from multivstain.train.augment import random_crop, restained
from multivstain.train.checkpoint import load_checkpoint
from multivstain.train.examples import fit_markers, store_examples
from multivstain.train.pairs import Pair, read_pairs
from multivstain.train.settings import Settings
from multivstain.train.validation import pooled_pearson, translate

TABLE = """he,protein,patient,split,he_mpp
0.png,0.ome.tif,a,train,0.25
1.png,1.ome.tif,b,train,0.25
2.png,2.ome.tif,c,valid,0.25
broken.png,broken.png,d,test,0.25
"""
QUICK = {"width": 4, "batch": 2, "crop": 256}


def truth_of(section):
    masks = np.stack([section.nuclei, section.epithelium]).astype(np.float32)
    return masks.reshape(2, masks.shape[1] // 4, 4, -1, 4).mean(axis=(2, 4))


@pytest.fixture
def table(tmp_path):
    for index in range(3):
        section = generate_section(600, 520, seed=index)
        cv2.imwrite(str(tmp_path / f"{index}.png"), section.rgb[..., ::-1])
        # The second image has its channels in the other order.
        order = slice(None, None, -1 if index == 1 else 1)
        write_protein(
            tmp_path / f"{index}.ome.tif",
            (truth_of(section) * 255).astype(np.uint8)[order],
            ["DNA", "CK"][order],
        )
    (tmp_path / "broken.png").write_text("Training must never open the test split.")
    (tmp_path / "pairs.csv").write_text(TABLE)
    return tmp_path / "pairs.csv"


def test_it_learns_nuclei_and_epithelium(table, tmp_path):
    settings = Settings(width=8, batch=4, crop=256, steps=150, learning_rate=1e-2, validate_every=50)
    checkpoint = load_checkpoint(loop.train(table, tmp_path / "run", settings, note="A test.").best)
    unseen = generate_section(512, 512, seed=9)
    for predicted, true in zip(translate(checkpoint.translator, unseen.rgb), truth_of(unseen), strict=True):
        assert stats.pearsonr(predicted.ravel(), true.ravel()).statistic > 0.7
    card = checkpoint.card
    assert (card.marker_names, card.note, card.training.patients) == (["DNA", "CK"], "A test.", 2)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["best.pt", "last.pt"]


def test_best_is_the_best_on_validation_and_last_is_the_last(table, tmp_path, monkeypatch):
    scores = iter([[0.1, 0.1], [0.2, 0.9], [0.5, 0.5]])
    monkeypatch.setattr(loop, "pooled_pearson", lambda _: next(scores))
    result = loop.train(table, tmp_path, Settings(steps=5, validate_every=2, **QUICK))
    best, last = load_checkpoint(result.best), load_checkpoint(result.last)
    assert (best.card.training.step, last.card.training.step) == (4, 5)
    assert best.card.validation == {"pearson": {"DNA": 0.2, "CK": 0.9}}
    assert not torch.equal(best.translator.output.conv.weight, last.translator.output.conv.weight)
    with pytest.raises(MvsError, match="--overwrite"):
        loop.train(table, tmp_path, Settings(steps=1, **QUICK))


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
    assert not list((tmp_path / "run").iterdir())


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
        ("0.png,", "1.ome.tif,", "do not cover the same field"),
    ],
)
def test_a_bad_table_names_the_cause(table, old, new, message):
    table.write_text(TABLE.replace(old, new))
    with pytest.raises(MvsError, match=message):
        loop.train(table, table.parent / "run", Settings(steps=1, **QUICK))


def test_without_a_split_whole_patients_are_held_out(table):
    table.write_text("he,protein,patient\n0.png,0.ome.tif,a\n1.png,1.ome.tif,b\n2.png,2.ome.tif,a\n")
    splits = read_pairs(table)
    assert sorted([pair.patient for pair in splits[name]] for name in ("train", "valid")) == [
        ["a", "a"],
        ["b"],
    ]


def test_counts_get_one_scale_and_a_20x_image_is_enlarged(table, tmp_path):
    counts = np.random.default_rng(0).integers(0, 900, (1, 260, 300)).astype(np.uint16)
    write_protein(tmp_path / "p.ome.tif", counts, ["CD3"])
    pairs = [Pair(tmp_path / "0.png", tmp_path / "p.ome.tif", "a", None)]
    (marker,) = fit_markers(pairs)
    assert (marker.unit, marker.full_scale) == ("counts", np.percentile(counts, 99.9))
    (example,) = store_examples(pairs, [marker], loop.GEOMETRY, tmp_path / "cache")
    assert example.he.shape == (1040, 1200, 3)
    np.testing.assert_allclose(
        example.protein[..., 0] * marker.full_scale, counts[0].clip(0, marker.full_scale), atol=1e-3
    )


def test_a_missing_marker_is_named(table, tmp_path):
    write_protein(tmp_path / "1.ome.tif", np.ones((2, 130, 150), np.uint8), ["DNA", "CD3"])
    with pytest.raises(MvsError, match="no channel CK"):
        fit_markers(read_pairs(table)["train"])


@given(seed=st.integers(0, 10**6), side=st.sampled_from([256, 512]))
def test_augmentation_moves_both_images_alike(seed, side):
    random = np.random.default_rng(seed)
    grey = cv2.resize(random.uniform(0.2, 0.8, (25, 30)).astype(np.float32), (480, 400), interpolation=cv2.INTER_CUBIC)
    protein = cv2.resize(grey, (120, 100), interpolation=cv2.INTER_AREA)[..., None]
    he, protein = random_crop(np.dstack([(255 * grey).round().astype(np.uint8)] * 3), protein, side, random)
    assert np.abs(cv2.resize(he, protein.shape[:2], interpolation=cv2.INTER_AREA) / 255 - protein).mean() < 0.008


def test_all_eight_flips_and_turns_occur():
    protein = np.add.outer(np.linspace(0, 0.3, 64), np.linspace(0, 0.6, 64)).astype(np.float32)[..., None]
    random, he = np.random.default_rng(0), np.zeros((256, 256, 3), np.uint8)
    crops = (random_crop(he, protein, 256, random)[1] for _ in range(100))
    assert len({tuple(np.argsort(crop[20:44:23, 20:44:23].ravel())) for crop in crops}) == 8


def test_restaining_is_linear_in_absorbance_and_differs_between_images():
    greys = torch.tensor([100, 50, 25], dtype=torch.uint8).view(1, 1, 3, 1).expand(4, 1, 3, 3)
    absorbance = -restained(greys, np.random.default_rng(0)).log()[:, 0]
    torch.testing.assert_close(absorbance[:, 1] - absorbance[:, 0], absorbance[:, 2] - absorbance[:, 1])
    assert absorbance[:, 0].std(dim=0).min() > 0.03


def test_pooled_pearson_equals_scipy_and_is_zero_for_a_dead_marker():
    random = np.random.default_rng(0)
    true = random.random((2, 30, 20))
    predicted = (true + random.random(true.shape)) * [[[1]], [[0]]]
    scores = pooled_pearson([(predicted[:, :7], true[:, :7]), (predicted[:, 7:], true[:, 7:])])
    assert scores == pytest.approx([stats.pearsonr(predicted[0].ravel(), true[0].ravel()).statistic, 0])
