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

MASK_SQUARE = 16

# Pixels inside an outline are counted in parts of this side, which bounds the memory.
_COUNTED_SIDE = 128 * MASK_SQUARE


@dataclass(frozen=True)
class Mask:
    """One flag for each square of `MASK_SQUARE` output pixels over `extent`. An `outline`, in pixels, cuts them."""

    extent: Rect
    squares: NDArray[np.bool_]
    outline: Outline | None = None

    @classmethod
    def full(cls, extent: Rect) -> Mask:
        return cls(extent, np.ones(extent.on_grid(MASK_SQUARE).shape, bool))

    @classmethod
    def from_text(cls, extent: Rect, text: str, outline: str | None = None) -> Mask:
        grid = extent.on_grid(MASK_SQUARE)
        packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
        squares = np.unpackbits(packed, count=grid.area).reshape(grid.shape).astype(bool)
        if outline is None:
            return cls(extent, squares)
        from multivstain.slides.regions.outline import Outline

        return cls(extent, squares, Outline.from_text(outline))

    @property
    def cells(self) -> NDArray[np.bool_]:
        """The manual's name for `squares`."""
        return self.squares

    def inside(self, outline: Outline) -> Mask:
        touched = outline.flags(self.extent.on_grid(MASK_SQUARE), MASK_SQUARE, touched=True)
        return Mask(self.extent, self.squares & touched, outline)

    def to_text(self) -> str:
        return base64.b64encode(zlib.compress(np.packbits(self.squares).tobytes())).decode()

    @property
    def pixel_count(self) -> int:
        if self.outline:
            parts = (square & self.extent for square in self.extent.squares(_COUNTED_SIDE))
            return sum(int(np.count_nonzero(self.pixels(part))) for part in parts if self.touched_by(part).any())
        # The last row and column of squares may be cut short.
        height, width = self.extent.shape
        heights = np.minimum(MASK_SQUARE, height - np.arange(0, height, MASK_SQUARE))
        widths = np.minimum(MASK_SQUARE, width - np.arange(0, width, MASK_SQUARE))
        return int(np.einsum("r,rc,c->", heights, self.squares, widths))

    def touched_by(self, rect: Rect) -> NDArray[np.bool_]:
        """The flags of the squares that `rect` touches."""
        return self.squares[(rect & self.extent).on_grid(MASK_SQUARE).slices]

    def pixels(self, rect: Rect) -> NDArray[np.bool_]:
        """A flag for each pixel of `rect`, which lies inside the extent."""
        enlarged = self.touched_by(rect).repeat(MASK_SQUARE, axis=1).repeat(MASK_SQUARE, axis=0)
        flags = enlarged[rect.within(rect.on_grid(MASK_SQUARE).scaled(MASK_SQUARE))]
        return flags & self.outline.flags(rect) if self.outline else flags

    def holds(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the pixel under each (x, y) is stained."""
        pixels = np.floor(points).astype(np.int64)
        x, y = pixels.clip(0, (self.extent.width - 1, self.extent.height - 1)).T
        is_on_image = (x == pixels[:, 0]) & (y == pixels[:, 1])
        flags: NDArray[np.bool_] = is_on_image & self.squares[y // MASK_SQUARE, x // MASK_SQUARE]
        return flags & self.outline.holds(np.floor(points) + 0.5) if self.outline else flags
