"""Which pixels of an output are stained."""

import base64
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect

CELL = 16


@dataclass(frozen=True)
class Mask:
    """One flag for each square of `CELL` output pixels over `extent`."""

    extent: Rect
    cells: NDArray[np.bool_]

    @classmethod
    def full(cls, extent: Rect) -> "Mask":
        return cls(extent, np.ones(extent.on_grid(CELL).shape, bool))

    @classmethod
    def from_text(cls, extent: Rect, text: str) -> "Mask":
        grid = extent.on_grid(CELL)
        packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
        return cls(extent, np.unpackbits(packed, count=grid.area).reshape(grid.shape).astype(bool))

    def to_text(self) -> str:
        return base64.b64encode(zlib.compress(np.packbits(self.cells).tobytes())).decode()

    @property
    def pixel_count(self) -> int:
        rows, columns = (np.minimum(CELL, side - np.arange(0, side, CELL)) for side in self.extent.shape)
        return int(np.einsum("r,rc,c->", rows, self.cells, columns))

    def touched_by(self, rect: Rect) -> NDArray[np.bool_]:
        """The flags of the cells that `rect` touches."""
        return self.cells[(rect & self.extent).on_grid(CELL).slices]

    def pixels(self, rect: Rect) -> NDArray[np.bool_]:
        """A flag for each pixel of `rect`, which lies inside the extent."""
        enlarged = self.touched_by(rect).repeat(CELL, axis=1).repeat(CELL, axis=0)
        return enlarged[rect.within(rect.on_grid(CELL).scaled(CELL))]
