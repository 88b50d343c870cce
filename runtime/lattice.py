"""Windows at fixed places. Where a window's edge shows in its values, it must lie the same whichever block asks."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.slides.output.mask import Mask


@dataclass(frozen=True)
class Lattice:
    """Those that hold a stained pixel of the `block`, row by row, cut to `limit`. A slide may have many millions."""

    block: Rect
    mask: Mask
    step: int
    overlap: int
    limit: Rect

    def __iter__(self) -> Iterator[Rect]:
        return (Rect(*sides) for sides in self._sides().tolist())

    @property
    def area(self) -> int:
        left, top, right, bottom = self._sides().T
        return int((right - left) @ (bottom - top))

    def _sides(self) -> NDArray[np.intp]:
        """Each window's left, top, right and bottom."""
        block = self.block
        grid = block.grown(0, self.overlap).on_grid(self.step)
        corners = np.dstack(np.meshgrid(np.arange(grid.left, grid.right), np.arange(grid.top, grid.bottom)))
        corners = corners.reshape(-1, 2) * self.step
        sides = np.hstack([corners - self.overlap, corners + self.step])
        left, top, right, bottom = (sides - (block.left, block.top) * 2).clip(0, block.shape[::-1] * 2).T
        sums = cv2.integral(self.mask.pixels(block).astype(np.uint8))
        stained = sums[bottom, right] - sums[bottom, left] - sums[top, right] + sums[top, left]
        limit = self.limit
        return sides[stained > 0].clip((limit.left, limit.top) * 2, (limit.right, limit.bottom) * 2)
