"""Changing an image's pixel size. A pixel's value never depends on the rectangle it is read in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from multivstain.card import Geometry
from multivstain.geometry import Rect, ceil_div
from multivstain.slides.raster import Mpp, Raster, Rgb, read
from multivstain.slides.readers.jpeg_tiles import JpegTiles
from multivstain.workers import Spread

# warpAffine rounds coordinates relative to its own origin, so it is always called on this fixed grid.
_WARP_SQUARE = 256
_REDUCE_SOURCE_SIDE = 2048
# Pixel sizes come from rounded tags: 0.12500001 is an exact half of 0.25.
_SLACK = 1e-6
# A level serves even if its pixels are this many times as large as those asked for.
_MOST_ENLARGEMENT = 1.1


def as_model_input(raster: Raster, geometry: Geometry) -> Raster:
    """The image itself or its half, if the model takes that pixel size, or else resampled to the model's own."""
    if all(map(geometry.takes, raster.mpp)):
        return raster
    if all(geometry.takes(2 * size) for size in raster.mpp):
        half = Reduced(raster, 2)
        return raster.halved(half) if isinstance(raster, JpegTiles) else half
    return resampled(raster, (geometry.input_mpp, geometry.input_mpp))


def from_pyramid(levels: Sequence[Raster], mpp: Mpp) -> Raster:
    """Resampled from the coarsest level that is fine enough."""
    fine_enough = [level for level in levels if level.mpp[0] <= _MOST_ENLARGEMENT * mpp[0]]
    return resampled(fine_enough[-1] if fine_enough else levels[0], mpp)


def resampled(raster: Raster, mpp: Mpp) -> Raster:
    """The same field with pixels of `mpp` µm: area reduction by a whole factor, then bilinear."""
    step_x, step_y = mpp[0] / raster.mpp[0], mpp[1] / raster.mpp[1]
    # A last pixel that the image only partly fills still counts.
    width = max(1, math.ceil(raster.extent.width / step_x - 1e-3))
    height = max(1, math.ceil(raster.extent.height / step_y - 1e-3))
    factor = max(1, math.floor(min(step_x, step_y) + _SLACK))
    if factor > 1:
        raster = Reduced(raster, factor)
    if max(abs(step_x - factor), abs(step_y - factor)) < _SLACK:
        return raster
    return Warped(raster, Rect.sized(width, height), mpp)


@dataclass(frozen=True)
class Reduced:
    """Means over squares of `factor` pixels. A square that the edge cuts repeats its last pixels."""

    source: Raster
    factor: int

    @cached_property
    def extent(self) -> Rect:
        return self.source.extent.on_grid(self.factor)

    @property
    def mpp(self) -> Mpp:
        return self.source.mpp[0] * self.factor, self.source.mpp[1] * self.factor

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        def reduce(square: Rect) -> None:
            part = square & rect
            wanted = part.scaled(self.factor)
            present = wanted & self.source.extent
            pixels = read(self.source, present)
            if present != wanted:
                missing = (0, wanted.height - present.height), (0, wanted.width - present.width), (0, 0)
                pixels = np.pad(pixels, missing, mode="edge")
            out[part.within(rect)] = cv2.resize(pixels, part.shape[::-1], interpolation=cv2.INTER_AREA)

        spread(reduce, rect.squares(ceil_div(_REDUCE_SOURCE_SIDE, self.factor)))


@dataclass(frozen=True)
class Warped:
    source: Raster
    extent: Rect
    mpp: Mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        grid = rect.on_grid(_WARP_SQUARE)
        held = self._source_of(grid.scaled(_WARP_SQUARE))
        pixels = read(self.source, held, spread)

        def warp_row(row: int) -> None:
            for column in range(grid.left, grid.right):
                square = Rect.of_grid(column, row, _WARP_SQUARE, _WARP_SQUARE)
                crop = self._source_of(square)
                part = square & rect
                x, y = self._source_xy(square.left, square.top)
                out[part.within(rect)] = cv2.warpAffine(
                    pixels[crop.within(held)],
                    np.array([[self.step[0], 0, x - crop.left], [0, self.step[1], y - crop.top]]),
                    (_WARP_SQUARE, _WARP_SQUARE),
                    flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                    borderMode=cv2.BORDER_REPLICATE,
                )[part.within(square)]

        spread(warp_row, range(grid.top, grid.bottom))

    @cached_property
    def step(self) -> tuple[float, float]:
        return self.mpp[0] / self.source.mpp[0], self.mpp[1] / self.source.mpp[1]

    def _source_xy(self, x: int, y: int) -> tuple[float, float]:
        """Where a pixel's centre lies among the source's pixel centres."""
        return (x + 0.5) * self.step[0] - 0.5, (y + 0.5) * self.step[1] - 0.5

    def _source_of(self, rect: Rect) -> Rect:
        left, top = map(math.floor, self._source_xy(rect.left, rect.top))
        right, bottom = map(math.floor, self._source_xy(rect.right - 1, rect.bottom - 1))
        return Rect(left, top, right, bottom).grown(1, 2) & self.source.extent
