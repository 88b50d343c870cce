"""What is plainly not H&E is refused, and no H&E is."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import write_tiff

import multivstain
from multivstain.errors import SlideError
from multivstain.slides.checks.not_he import check_is_he, fault_of
from multivstain.slides.slide import Slide, read_rgb


def as_ycbcr(rgb):
    return np.asarray(Image.fromarray(rgb).convert("YCbCr"))


def taken_for_ycbcr(rgb):
    return np.asarray(Image.frombytes("YCbCr", rgb.shape[1::-1], rgb.tobytes()).convert("RGB"))


def test_every_real_he_tile_passes_and_its_two_mix_ups_do_not(data):
    tiles = [*data.glob("colon/he/*"), *data.glob("colon-mispaired/**/*.jpg"), *data.glob("nuclei/*[0-9].png")]
    assert len(tiles) == 450
    for path in [*tiles, data / "ihc/Rat-Kidney_HE.jpg"]:
        rgb = read_rgb(path)[::8, ::8]
        assert fault_of(rgb) is None, path
        assert fault_of(as_ycbcr(rgb)) == "ycbcr", path
        assert fault_of(taken_for_ycbcr(rgb)), path


def test_of_the_real_slides_only_the_fluorescent_one_is_refused(data):
    refused = {}
    for path in (path for path in data.glob("slides/*") if path.suffix != ".txt"):
        with Slide(path, mpp=0.5) as slide:
            try:
                check_is_he(slide.levels, "It")
            except SlideError as error:
                refused[path.name] = "fluorescence" in str(error)
    assert refused == {"test3-DAPI-2-387.ndpi": True}


@pytest.mark.parametrize("glass", [(255, 255, 255), (243, 243, 243), (200, 205, 190), (240, 225, 235), (130, 128, 132)])
def test_blank_glass_passes(glass):
    noise = np.random.default_rng(0).normal(0, 2, (64, 64, 3))
    assert fault_of(np.full((64, 64, 3), glass, np.uint8)) is None
    assert fault_of((glass + noise).clip(0, 255).astype(np.uint8)) is None


def test_black_padding_and_melanin_pass(section):
    assert fault_of(np.pad(section.rgb[:200, :200], [(0, 800), (0, 0), (0, 0)])) is None
    grey = cv2.cvtColor(section.rgb[:400, :400], cv2.COLOR_RGB2GRAY)[..., None] / 255
    assert fault_of((255 * grey ** np.array([0.8, 1.3, 1.9])).astype(np.uint8)) is None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda section: as_ycbcr(section.rgb[:600, :600]), "YCbCr"),
        (lambda section: taken_for_ycbcr(section.rgb[:600, :600]), "YCbCr"),
        (lambda section: section.nuclei[:600, :600, None] * np.array([9, 9, 200]), "fluorescence"),
    ],
)
def test_the_check_can_be_skipped(model, section, tmp_path, spoil, message):
    slide = write_tiff(tmp_path / "a.tif", spoil(section).astype(np.uint8))
    with pytest.raises(SlideError, match=f"(?s){message}.*--skip-stain-check"):
        multivstain.stain(slide, model, tmp_path)
    assert tifffile.imread(multivstain.stain(slide, model, tmp_path, skip_stain_check=True)).any()
