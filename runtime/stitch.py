"""Joining windows into a block: blending, the output's type, and the tissue mask."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.runtime.plan import Layout
from multivstain.slides.output.mask import Mask
from multivstain.slides.output.metadata import FULL_SCALE


def feather(start: int, positions: NDArray[np.integer], *, step: int, overlap: int) -> NDArray[np.float32]:
    """Along one axis, the weights of the window that begins at `start`.

    Each window fades out exactly as the next fades in, so the weights sum to one at every position. The fade
    is flat at both ends, which all but silences a window's border, where it is most wrong.
    """

    def faded_in(first: int) -> NDArray[np.float64]:
        share = np.clip((positions + 0.5 - first) / overlap, 0, 1)
        return np.asarray(share * share * (3 - 2 * share))

    return (faded_in(start) - faded_in(start + step)).astype(np.float32)


@lru_cache(maxsize=1)
def _weights(step: int, overlap: int) -> NDArray[np.float32]:
    """Of a whole window."""
    along = feather(0, np.arange(step + overlap), step=step, overlap=overlap)
    return np.outer(along, along)


def lanes_give_uint8(layout: Layout, dtype: np.dtype[Any]) -> bool:
    """Rounding can be left to the back end unless windows are blended afterwards."""
    return dtype == np.uint8 and not layout.overlap


class Canvas:
    """One block while its windows arrive."""

    def __init__(self, rect: Rect, markers: int, layout: Layout, dtype: np.dtype[Any]) -> None:
        self._rect = rect
        self._layout = layout
        self._dtype = dtype
        self._pixels = np.zeros((markers, *rect.shape), np.uint8 if lanes_give_uint8(layout, dtype) else np.float32)

    def add(self, window: Rect, values: NDArray[Any], *, is_only: bool = False) -> None:
        """The values of a block's only window are used in place, and must stay as they are until it is stored."""
        if is_only and window == self._rect and not self._layout.overlap:
            self._pixels = values
            return
        part = window & self._rect
        source = values[:, *part.within(window)]
        target = self._pixels[:, *part.within(self._rect)]
        if not self._layout.overlap:
            target[...] = source
            return
        target += source * _weights(self._layout.step, self._layout.overlap)[part.within(window)]

    def finished(self, mask: Mask) -> NDArray[Any]:
        pixels: NDArray[Any] = self._pixels
        if self._layout.overlap:
            np.minimum(pixels, 1, out=pixels)
        if pixels.dtype != self._dtype:
            pixels *= FULL_SCALE[self._dtype.name]
            pixels = np.rint(pixels, out=pixels).astype(self._dtype)
        if mask.outline or not mask.touched_by(self._rect).all():
            pixels *= mask.pixels(self._rect)
        return pixels
