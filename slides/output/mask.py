"""Which pixels of an output are stained."""

import base64
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect

if TYPE_CHECKING:
    from multivstain.slides.regions.outline import Outline

CELL = 16


@dataclass(frozen=True)
class Mask:
    """One flag for each square of `CELL` output pixels over `extent`. An `outline`, in pixels, cuts the squares."""

    extent: Rect
    cells: NDArray[np.bool_]
    outline: "Outline | None" = None

    @classmethod
    def full(cls, extent: Rect) -> "Mask":
        return cls(extent, np.ones(extent.on_grid(CELL).shape, bool))

    @classmethod
    def from_text(cls, extent: Rect, text: str, outline: str | None = None) -> "Mask":
        grid = extent.on_grid(CELL)
        packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
        cells = np.unpackbits(packed, count=grid.area).reshape(grid.shape).astype(bool)
        if outline is None:
            return cls(extent, cells)
        from multivstain.slides.regions.outline import Outline

        return cls(extent, cells, Outline.from_text(outline))

    def inside(self, outline: "Outline") -> "Mask":
        return Mask(self.extent, self.cells & outline.flags(self.extent.on_grid(CELL), CELL, touched=True), outline)

    def to_text(self) -> str:
        return base64.b64encode(zlib.compress(np.packbits(self.cells).tobytes())).decode()

    @property
    def pixel_count(self) -> int:
        if self.outline:
            parts = (cell & self.extent for cell in self.extent.cells(128 * CELL))
            return sum(int(np.count_nonzero(self.pixels(part))) for part in parts if self.touched_by(part).any())
        rows, columns = (np.minimum(CELL, side - np.arange(0, side, CELL)) for side in self.extent.shape)
        return int(np.einsum("r,rc,c->", rows, self.cells, columns))

    def touched_by(self, rect: Rect) -> NDArray[np.bool_]:
        """The flags of the cells that `rect` touches."""
        return self.cells[(rect & self.extent).on_grid(CELL).slices]

    def pixels(self, rect: Rect) -> NDArray[np.bool_]:
        """A flag for each pixel of `rect`, which lies inside the extent."""
        enlarged = self.touched_by(rect).repeat(CELL, axis=1).repeat(CELL, axis=0)
        flags = enlarged[rect.within(rect.on_grid(CELL).scaled(CELL))]
        return flags & self.outline.flags(rect) if self.outline else flags

    def holds(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the pixel under each (x, y) is stained."""
        pixels = np.floor(points).astype(np.int64)
        x, y = (pixels.clip(0, (self.extent.width - 1, self.extent.height - 1))).T
        flags: NDArray[np.bool_] = self.cells[y // CELL, x // CELL] & (x == pixels[:, 0]) & (y == pixels[:, 1])
        return flags & self.outline.holds(np.floor(points) + 0.5) if self.outline else flags
