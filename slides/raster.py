"""The interface of every RGB image that can be read in parts, and reading past such an image's edge."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.workers import Spread, in_turn

Rgb = NDArray[np.uint8]
Mpp = tuple[float, float]


class Raster(Protocol):
    @property
    def extent(self) -> Rect:
        """All of the image. It starts at (0, 0)."""

    @property
    def mpp(self) -> Mpp:
        """The width and height of a pixel in µm."""

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        """Fill `out` with `rect`, which lies inside `extent`. Threads may call this at the same time."""


@dataclass(frozen=True)
class ArrayRaster:
    pixels: Rgb
    mpp: Mpp

    @property
    def extent(self) -> Rect:
        return Rect.sized(self.pixels.shape[1], self.pixels.shape[0])

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        out[...] = self.pixels[rect.slices]


@dataclass(frozen=True)
class Retouched:
    """The base of a view that changes the values of its `source`, and keeps its size."""

    source: Raster

    @property
    def extent(self) -> Rect:
        return self.source.extent

    @property
    def mpp(self) -> Mpp:
        return self.source.mpp


def read(raster: Raster, rect: Rect, spread: Spread = in_turn) -> Rgb:
    out = np.empty((*rect.shape, 3), np.uint8)
    raster.read_into(rect, out, spread)
    return out


def read_mirrored_into(raster: Raster, rect: Rect, out: Rgb, spread: Spread = in_turn) -> None:
    """Fill `out` with any `rect` of the image extended without end, as by numpy's "reflect" padding."""
    extent = raster.extent
    if rect & extent == rect:
        raster.read_into(rect, out, spread)
        return
    left, right = _mirrored_span(rect.left, rect.right, extent.width)
    top, bottom = _mirrored_span(rect.top, rect.bottom, extent.height)
    needed = Rect(left, top, right, bottom)
    borders = [top - rect.top, rect.bottom - bottom, left - rect.left, rect.right - right]
    if min(borders) >= 0:
        # The usual window at an edge holds all that it mirrors, so it is completed in place.
        inner = out[needed.within(rect)]
        raster.read_into(needed, inner, spread)
        cv2.copyMakeBorder(inner, *borders, cv2.BORDER_REFLECT_101, dst=out)  # type: ignore[call-overload]
        return
    above, below, before, after = (max(border, 0) for border in borders)
    padded = cv2.copyMakeBorder(read(raster, needed, spread), above, below, before, after, cv2.BORDER_REFLECT_101)
    out[...] = padded[rect.within(Rect(left - before, top - above, right + after, bottom + below))]


def _mirrored_span(start: int, stop: int, size: int) -> tuple[int, int]:
    """The part of an axis from which mirroring at the image's own edges gives `start` to `stop`."""
    first = 0 if start < 0 else max(0, min(start, 2 * size - 1 - stop))
    last = size if stop > size else min(size, max(stop, 1 - start))
    return first, last
