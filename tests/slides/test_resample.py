"""Mirroring and resampling, against numpy and scipy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from multivstain.geometry import Rect
from multivstain.slides.raster import ArrayRaster, read, read_mirrored_into
from multivstain.slides.resample import resampled


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@given(
    size=st.tuples(*[st.integers(1, 20)] * 2),
    at=st.tuples(*[st.integers(-40, 40)] * 2),
    shape=st.tuples(*[st.integers(1, 60)] * 2),
)
def test_mirroring_equals_numpy_reflect(size, at, shape):
    image = noise(*size)
    rect = Rect.sized(*shape).moved(*at)
    out = np.zeros((*rect.shape, 3), np.uint8)
    read_mirrored_into(ArrayRaster(image, (1, 1)), rect, out)
    padded = np.pad(image, [(100, 100), (100, 100), (0, 0)], mode="reflect")
    np.testing.assert_array_equal(out, padded[rect.moved(100, 100).slices])


@pytest.mark.parametrize("mpp", [(0.526, 0.526), (0.5, 0.5), (0.14, 0.14), (0.3, 0.45)])
def test_pixel_centres_land_where_scipy_puts_them(mpp):
    image = np.asarray(ndimage.gaussian_filter(noise(500, 700), (1, 1, 0)))
    raster = resampled(ArrayRaster(image, mpp), (0.25, 0.25))
    assert raster.extent.shape == (
        math.ceil(500 * mpp[1] / 0.25 - 1e-6),
        math.ceil(700 * mpp[0] / 0.25 - 1e-6),
    )
    rows, columns = np.indices(raster.extent.shape) + 0.5
    at = [rows * 0.25 / mpp[1] - 0.5, columns * 0.25 / mpp[0] - 0.5]
    expected = ndimage.map_coordinates(image[..., 1].astype(float), at, order=1, mode="nearest")
    assert np.abs(read(raster, raster.extent)[..., 1] - expected).max() < 1.5


def test_a_fine_image_is_averaged_not_sampled():
    image = noise(2400, 2700)
    raster = resampled(ArrayRaster(image, (0.25 / 3,) * 2), (0.25, 0.25))
    expected = image.reshape(800, 3, 900, 3, 3).mean(axis=(1, 3))
    assert np.abs(read(raster, raster.extent) - expected).max() <= 0.5


@given(mpp=st.floats(0.05, 1.1), corners=st.tuples(*[st.floats(0, 1)] * 4))
def test_a_pixel_does_not_depend_on_the_rectangle_it_is_read_in(mpp, corners):
    side = round(150 / mpp**0.8)
    raster = resampled(ArrayRaster(noise(side, side + 7), (mpp, mpp)), (0.25, 0.25))
    left, right = sorted(int(share * (raster.extent.width - 1)) for share in corners[:2])
    top, bottom = sorted(int(share * (raster.extent.height - 1)) for share in corners[2:])
    rect = Rect(left, top, right + 1, bottom + 1)
    np.testing.assert_array_equal(read(raster, rect), read(raster, raster.extent)[rect.slices])
