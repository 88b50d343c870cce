"""A slide summed up in the squares of a mask: the colour of each, and how much it varies inside."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.slides.output.mask import MASK_SQUARE
from multivstain.slides.raster import Mpp, Raster, Rgb, read_mirrored_into
from multivstain.slides.resample import from_pyramid
from multivstain.slides.tissue.flags import Flags
from multivstain.workers import Spread

Levels = NDArray[np.uint8]

# Overview pixels along a square. At 4 µm each, the wall of a fat cell still shows.
SAMPLES = 4
# Some converters fill what was not scanned with black. No tissue is this dark over this many samples.
BLACK = 12
_BLACK_SAMPLES = 9

_CHUNK = 128


@dataclass(frozen=True)
class Overview:
    """Black fill shows as white here, and `filled` says which squares hold some.

    `texture` is the range of green in a square. The other three are kept only for measuring areas: the range of blue,
    the highest green, and the green of every sample.
    """

    square_um: float
    colour: Rgb
    texture: Levels
    filled: Flags
    blue_texture: Levels | None = None
    lightest: Levels | None = None
    samples: Levels | None = None

    def squares(self, um: float) -> int:
        return max(1, round(um / self.square_um))


def overview_of(levels: Sequence[Raster], extent: Rect, mpp: Mpp, spread: Spread, *, detailed: bool) -> Overview:
    """For an output that covers the slide with `extent` pixels of size `mpp`."""
    raster = from_pyramid(levels, (mpp[0] * MASK_SQUARE / SAMPLES, mpp[1] * MASK_SQUARE / SAMPLES))
    grid = extent.on_grid(MASK_SQUARE)
    colour = np.empty((*grid.shape, 3), np.uint8)
    filled = np.zeros(grid.shape, bool)
    texture, blue_texture, lightest = np.empty((3, *grid.shape), np.uint8)
    samples = np.empty(grid.scaled(SAMPLES).shape if detailed else 0, np.uint8)

    def measure(chunk: Rect) -> None:
        part = chunk & grid
        pixels, black = _whitened(raster, part.scaled(SAMPLES))
        green = np.asarray(cv2.extractChannel(pixels, 1), np.uint8)
        colour[part.slices] = cv2.resize(pixels, (part.width, part.height), interpolation=cv2.INTER_AREA)
        texture[part.slices] = _over_squares(green, cv2.MORPH_GRADIENT)
        if black is not None:
            filled[part.slices] = _over_squares(black, cv2.MORPH_DILATE)
        if detailed:
            blue_texture[part.slices] = _over_squares(np.ascontiguousarray(pixels[..., 2]), cv2.MORPH_GRADIENT)
            lightest[part.slices] = _over_squares(green, cv2.MORPH_DILATE)
            samples[part.scaled(SAMPLES).slices] = green

    spread(measure, grid.squares(_CHUNK))
    details = (blue_texture, lightest, samples) if detailed else ()
    return Overview(MASK_SQUARE * min(mpp), colour, texture, filled, *details)


def _over_squares(plane: Levels, operation: int) -> Levels:
    result = cv2.morphologyEx(plane, operation, np.ones((SAMPLES, SAMPLES), np.uint8), anchor=(0, 0))
    return np.asarray(result[::SAMPLES, ::SAMPLES], np.uint8)


def _whitened(raster: Raster, rect: Rect) -> tuple[Rgb, Levels | None]:
    """The samples, and if any of them were black fill, which."""
    pixels = np.empty((*rect.shape, 3), np.uint8)
    read_mirrored_into(raster, rect, pixels)
    if not is_black(pixels).any():
        return pixels, None
    around = rect.grown(_BLACK_SAMPLES, _BLACK_SAMPLES)
    wider = np.empty((*around.shape, 3), np.uint8)
    read_mirrored_into(raster, around, wider)
    cores = cv2.erode(is_black(wider), np.ones((_BLACK_SAMPLES,) * 2, np.uint8))
    # The samples along its edge are partly black.
    black = np.asarray(cv2.dilate(cores, np.ones((_BLACK_SAMPLES + 4,) * 2, np.uint8))[rect.within(around)], np.uint8)
    pixels[black > 0] = 255
    return pixels, black


def is_black(rgb: Rgb) -> Levels:
    return np.asarray(cv2.inRange(rgb, np.zeros(3), np.full(3, float(BLACK))), np.uint8)
