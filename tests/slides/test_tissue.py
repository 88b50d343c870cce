"""Glass is skipped; pale tissue never is."""

import cv2
import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from multivstain.geometry import Rect
from multivstain.slides.output.mask import Mask
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.resample import resampled
from multivstain.slides.slide import Slide
from multivstain.slides.tissue.places import Places

GLASSES = [(255, 255, 255), (243, 243, 243), (232, 235, 238), (222, 220, 212)]


def scanned(transmitted, glass, noise=1.5):
    """What a scanner records of `transmitted` (0 to 1), at 1 µm a pixel."""
    grain = np.random.default_rng(0).standard_normal(transmitted.shape, np.float32) * noise
    return (transmitted * np.float32(glass) + grain).round().clip(0, 255).astype(np.uint8)


def stained_pixels(rgb):
    raster = ArrayRaster(rgb, (1.0, 1.0))
    return Places([raster], raster.extent, raster.mpp).to_stain.pixels(raster.extent)


def fat(side):
    """Empty cells 140 µm across, whose walls are 1 µm thick and absorb a tenth of the green."""
    walls = np.ones((side, side, 3), np.float32)
    lines = [*range(0, side, 140), side - 1]
    walls[lines] = (0.97, 0.9, 0.95)
    walls[:, lines] = (0.97, 0.9, 0.95)
    return walls


def mucin(side):
    return np.full((side, side, 3), (0.975, 0.97, 0.995), np.float32)


@pytest.mark.parametrize("glass", GLASSES)
@pytest.mark.parametrize("pale", [fat, mucin])
def test_pale_tissue_is_stained_and_the_glass_around_it_is_not(glass, pale):
    light = np.ones((1500, 2400, 3), np.float32)
    light[200:1100, 200:1100] = pale(900)
    light[400:800, 1700:2100] = (0.7, 0.4, 0.7)
    stained = stained_pixels(scanned(light, glass))
    assert stained[200:1100, 200:1100].all()
    assert stained[400:800, 1700:2100].all()
    assert not stained[1200:].any()
    assert not stained[:, 1250:1550].any()


@pytest.mark.parametrize("light", [fat(1000), np.full((700, 700, 3), (0.98, 0.94, 0.98)), np.full((90, 90, 3), 0.5)])
def test_a_slide_without_glass_is_stained_whole(light):
    assert stained_pixels(scanned(light, GLASSES[1])).all()


@pytest.mark.parametrize("glass", GLASSES)
def test_bare_glass_is_skipped_despite_vignetting(glass):
    shading = 1 - 0.02 * np.linspace(-1, 1, 900, dtype=np.float32)[:, None, None] ** 2
    assert not stained_pixels(scanned(np.ones((900, 1200, 3), np.float32) * shading, glass)).any()


def test_violet_glass_is_skipped_around_a_whole_section():
    light = np.ones((3100, 3100, 3), np.float32)
    light[1000:2000, 1000:2000] = (0.7, 0.4, 0.7)
    stained = stained_pixels(scanned(light, (240, 233, 248)))
    assert stained[1000:2000, 1000:2000].all()
    assert stained.mean() < 0.15


def test_a_lone_cell_is_stained_and_faint_dust_is_not():
    light = np.ones((800, 1200, 3), np.float32)
    cv2.circle(light, (304, 400), 4, (0.4, 0.3, 0.6), -1)
    cv2.circle(light, (900, 400), 4, (0.92, 0.92, 0.92), -1)
    stained = stained_pixels(scanned(light, GLASSES[1]))
    assert stained[390:410, 294:314].all()
    assert not stained[:, 600:].any()


@pytest.mark.parametrize(("name", "most"), [("crohn-biopsy-HE4-20x.tiff", 0.33), ("CMU-1-Small-Region.svs", 0.7)])
def test_real_slides_keep_all_that_is_dyed(data, name, most):
    with Slide(data / "slides" / name) as slide, openslide.OpenSlide(data / "slides" / name) as reference:
        mask = Places(slide.levels, resampled(slide.levels[0], (1, 1)).extent, (1, 1)).to_stain
        thumbnail = np.asarray(reference.get_thumbnail((1200, 1200)))
    saturated = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2HSV)[..., 1] > 25
    # Flecks under four pixels wide are debris.
    dyed = ndimage.binary_opening(saturated, np.ones((4, 4)))
    stained = cv2.resize(mask.pixels(mask.extent).view(np.uint8), dyed.shape[::-1], interpolation=cv2.INTER_NEAREST)
    assert dyed.mean() > 0.1
    assert stained[dyed].all()
    assert stained.mean() < most


@given(width=st.integers(1, 200), height=st.integers(1, 200))
def test_a_mask_counts_its_pixels_and_survives_as_text(width, height):
    extent = Rect.sized(width, height)
    mask = Mask(extent, np.random.default_rng(width).random(extent.on_grid(16).shape) < 0.5)
    pixels = np.kron(mask.squares, np.ones((16, 16), bool))[:height, :width]
    assert mask.pixel_count == pixels.sum()
    np.testing.assert_array_equal(Mask.from_text(extent, mask.to_text()).pixels(extent), pixels)
