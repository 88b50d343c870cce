"""Properties of the block plan and the feathering."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import ndimage

from multivstain.geometry import Rect
from multivstain.runtime.plan import Layout
from multivstain.runtime.stitch import Canvas
from multivstain.slides.output.mask import Mask
from multivstain.train.networks.unet import GEOMETRY

INEXACT = replace(GEOMETRY, context_before=0, context_after=0, exact=False)


@st.composite
def masks(draw):
    extent = Rect.sized(draw(st.integers(1, 2600)), draw(st.integers(1, 1300)))
    field = ndimage.gaussian_filter(np.random.default_rng(draw(st.integers(0, 99))).random(extent.on_grid(16).shape), 4)
    return Mask(extent, field >= np.quantile(field, draw(st.sampled_from([0, 0.5, 0.97]))))


@given(mask=masks(), tile=st.integers(1, 9000))
def test_exact_windows_lie_on_the_stride_grid_and_give_each_stained_pixel_once(mask, tile):
    layout = Layout.choose(GEOMETRY, tile=tile)
    given_times = np.zeros(mask.extent.shape, np.uint8)
    for block in layout.blocks(mask):
        assert block.rect.left % 256 == block.rect.top % 256 == 0
        for window in block.windows:
            read = layout.input_of(window)
            assert read.left % 256 == read.top % 256 == read.width % 256 == read.height % 256 == 0
            assert max(read.shape) < tile + 256 + 768
            given_times[(window & block.rect).slices] += 1
    assert (given_times[mask.pixels(mask.extent)] == 1).all()
    assert given_times.max() == 1


def test_windows_shrink_to_specks_in_opposite_corners():
    mask = Mask(Rect.sized(1024, 1024), np.zeros((64, 64), bool))
    mask.squares[0, 0] = mask.squares[63, 63] = True
    (block,) = Layout.choose(GEOMETRY).blocks(mask)
    assert block.windows == (Rect(0, 0, 64, 64), Rect(960, 960, 1024, 1024))


@given(mask=masks(), tile=st.integers(400, 5000), blend=st.integers(0, 1100))
def test_feathering_weights_sum_to_one(mask, tile, blend):
    layout = Layout.choose(INEXACT, tile=tile, blend=blend)
    result = np.zeros(mask.extent.shape, np.float32)
    for block in layout.blocks(mask):
        canvas = Canvas(block.rect, 1, layout, np.dtype("float32"))
        for window in block.windows:
            canvas.add(window, np.full((1, *window.shape), 0.5, np.float32))
        result[block.rect.slices] = canvas.finished(mask)[0]
    assert np.abs(result - 0.5 * mask.pixels(mask.extent)).max() < 1e-6


@given(mask=masks(), tile=st.integers(1, 9000))
def test_a_gpus_windows_have_three_sides_and_still_cover_the_tissue(mask, tile):
    layout = Layout(GEOMETRY, Layout.choose(GEOMETRY, tile=tile).step, 0, True)
    covered = ~mask.pixels(mask.extent)
    windows = [(window, block.rect) for block in layout.blocks(mask) for window in block.windows]
    for window, block in windows:
        covered[(window & block).slices] = True
        assert np.less_equal(window.shape, layout.largest_window(mask.extent).shape).all()
    assert covered.all()
    assert len({side for window, _ in windows for side in window.shape}) <= 3
