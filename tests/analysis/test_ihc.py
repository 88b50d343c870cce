"""`mvs-eval-ihc`, on generated PIN-4 images and real DAB ones."""

import json

import cv2
import numpy as np
import pin4
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from skimage.color import rgb2hed
from support import run_command

from multivstain.analysis.ihc import objects
from multivstain.analysis.ihc.compare import PRESETS, compare_ihc
from multivstain.analysis.ihc.images import Brightfield
from multivstain.analysis.ihc.unmixing import fit_colours, non_negative, unit
from multivstain.errors import MvsError
from multivstain.slides.multiplex import write_png
from multivstain.slides.slide import read_rgb
from multivstain.workers import in_turn

RANDOM = np.random.default_rng(0)
# Each square of a grid is empty (0), or holds a nucleus (1) or a basal cell (2).
CELLS = RANDOM.choice(3, (18, 20), p=[0.3, 0.5, 0.2])
ALTERED = np.where(RANDOM.random(CELLS.shape) < 0.25, RANDOM.integers(3, size=CELLS.shape), CELLS)
LEFT = np.indices(CELLS.shape)[1] < 10
TOP = np.indices(CELLS.shape)[0] < 9
NOWHERE = np.zeros(CELLS.shape, bool)


def picture(path, cells=CELLS, amacr=LEFT, mpp=0.5, seed=0):
    path.parent.mkdir(exist_ok=True)
    write_png(path, pin4.photographed(pin4.amounts_of(cells, amacr, mpp), seed))
    return path


def separated(rgb, mpp, preset):
    image = Brightfield(rgb, mpp)
    colours = fit_colours(image.sampled_absorbances(), unit(np.array(list(PRESETS[preset].values()))))
    return image.amounts(colours, in_turn) / objects.LEVELS, colours


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_non_negative_least_squares_equals_scipys(seed, count):
    targets = np.random.default_rng(seed).normal(0.5, 1, (20, 3)).astype(np.float32)
    expected = [optimize.nnls(pin4.COLOURS[:count].T, target)[0] for target in targets]
    np.testing.assert_allclose(non_negative(targets, pin4.COLOURS[:count]), expected, atol=5e-3)


def test_known_concentrations_come_back_and_the_colours_move_towards_the_true_ones():
    true = pin4.amounts_of(CELLS, LEFT, 0.5)
    amounts, colours = separated(pin4.photographed(true), 0.5, "pin4")
    assert np.abs(amounts - true.transpose(2, 0, 1)).mean(axis=(1, 2)).max() < 0.07
    preset = unit(np.array(list(PRESETS["pin4"].values())))
    before = np.linalg.norm(preset - unit(pin4.COLOURS))
    after = np.linalg.norm(unit(colours) - unit(pin4.COLOURS))
    assert after < 0.7 * before


@pytest.mark.parametrize(("mpp", "tile"), [(0.25, 2048), (0.5, 150), (1.0, 2048)])
def test_the_scores_are_those_of_the_known_cells_and_areas(tmp_path, monkeypatch, mpp, tile):
    monkeypatch.setattr(objects, "_TILE", tile)
    real = picture(tmp_path / "r.png", mpp=mpp)
    virtual = picture(tmp_path / "v.png", ALTERED, TOP, mpp, seed=1)
    scores = compare_ihc(real, virtual, mpp=mpp)
    for name, kind in (("nuclei", 1), ("basal", 2)):
        both = ((kind == CELLS) & (kind == ALTERED)).sum()
        assert scores[f"{name}_recall"] == both / (kind == CELLS).sum()
        assert scores[f"{name}_precision"] == both / (kind == ALTERED).sum()
    assert scores["amacr_jaccard"] == pytest.approx(1 / 3, abs=0.02)


def test_absent_stains_are_null_and_an_invented_one_scores_zero(tmp_path):
    plain = [picture(tmp_path / f"{seed}.png", CELLS % 2, NOWHERE, seed=seed) for seed in (0, 1)]
    scores = json.loads(run_command("mvs-eval-ihc", *plain, "--mpp", 0.5, "--json").stdout)
    keys = "amacr_jaccard", "nuclei_precision", "nuclei_recall", "basal_precision", "basal_recall"
    assert [scores[key] for key in keys] == [None, 1, 1, None, None]
    scores = compare_ihc(plain[0], picture(tmp_path / "v.png"), mpp=0.5)
    assert [scores[key] for key in keys] == [0, 1, 1, 0, None]


def test_touching_nuclei_are_two_and_a_sheet_or_a_speck_is_none():
    mask = np.zeros((200, 300), np.uint8)
    for centre, radius in [((30, 30), 8), ((44, 30), 8), ((30, 100), 1), ((200, 100), 70)]:
        cv2.circle(mask, centre, radius, 1, -1)
    counts, _ = objects.object_counts(mask > 0, mask > 0, objects.Sizes(3, 20), 0.5, in_turn)
    assert counts.real == 2


def test_folders_are_pooled_and_a_turned_control_is_aligned(tmp_path):
    for name, cells in (("a", CELLS), ("b", ALTERED)):
        real = read_rgb(picture(tmp_path / "real" / f"{name}.png"))
        picture(tmp_path / "virtual" / f"{name.upper()}.png", cells)
    (tmp_path / "control").mkdir()
    turn = cv2.getRotationMatrix2D((320, 288), 25, 1) + np.array([[0, 0, 130], [0, 0, 150]])
    write_png(tmp_path / "control/a.png", cv2.warpAffine(real, turn, (900, 900), borderValue=(255,) * 3))
    folders = [tmp_path / name for name in ("real", "virtual", "out")]
    scores = compare_ihc(*folders, mpp=0.5, control=tmp_path / "control")
    assert scores["basal_recall"] == pytest.approx((1 + (ALTERED[CELLS == 2] == 2).mean()) / 2)
    assert min(scores["control"][key] for key in ("amacr_jaccard", "nuclei_recall", "basal_precision")) > 0.9
    assert len(list(folders[2].glob("*.png"))) == 3


def test_colours_can_be_given_or_sampled(tmp_path):
    paths = [picture(tmp_path / "r.png"), picture(tmp_path / "v.png", ALTERED)]
    expected = compare_ihc(*paths, mpp=0.5)["counts"]["basal_objects"]
    for path in paths:
        write_png(path, read_rgb(path)[..., [1, 2, 0]])
    rgb = read_rgb(paths[0])
    # The middle of the first square that holds each kind of cell.
    nucleus_y, nucleus_x = np.argwhere(CELLS == 1)[0] * 32 + 16
    basal_y, basal_x = np.argwhere(CELLS == 2)[0] * 32 + 16
    colours = {"nuclei": rgb[nucleus_y, nucleus_x], "amacr": rgb[1, 1]}
    scores = compare_ihc(*paths, mpp=0.5, colours=colours, samples={"basal": (basal_x, basal_y)})
    assert scores["counts"]["basal_objects"] == expected
    assert compare_ihc(*paths, mpp=0.5)["counts"]["basal_objects"] != expected


@pytest.mark.parametrize(("name", "mpp"), [("skimage-ihc.png", 0.5), ("OS-2-ndpi-Ki67.ome.tif", None)])
def test_real_dab_separates_as_in_scikit_image_and_shows_no_amacr(data, name, mpp):
    path = data / "ihc" / name
    (haematoxylin, dab), _ = separated(read_rgb(path), 0.5, "h-dab")
    theirs = cv2.GaussianBlur(rgb2hed(read_rgb(path)), (0, 0), 0.8)
    assert np.corrcoef(haematoxylin.ravel(), theirs[..., 0].ravel())[0, 1] > 0.9
    assert np.corrcoef(dab.ravel(), theirs[..., 2].ravel())[0, 1] > 0.95
    assert compare_ihc(path, path, mpp=mpp)["amacr_jaccard"] is None
    assert compare_ihc(path, path, mpp=mpp, preset="h-dab")["dab_jaccard"] == 1


def test_bad_input_names_the_cause(tmp_path):
    real = picture(tmp_path / "a/r.png")
    small = picture(tmp_path / "b/v.png", CELLS[:9], LEFT[:9])
    for arguments, options, message in [
        ((real, real), {}, "--mpp"),
        ((real, small), {"mpp": 0.5}, "Give the same field"),
        ((real.parent, small.parent), {"mpp": 0.5}, "has no partner"),
        ((real, real), {"mpp": 0.5, "colours": {"amacr": (250, 250, 250)}}, "all but white"),
    ]:
        with pytest.raises(MvsError, match=message):
            compare_ihc(*arguments, **options)
