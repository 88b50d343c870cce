"""Dividing an output into blocks, and each block into the windows that the network runs.

Rectangles here are in output pixels, except where a name says input.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from multivstain.card import Geometry
from multivstain.errors import MvsError
from multivstain.geometry import Rect, ceil_div, round_up
from multivstain.runtime.lattice import Lattice
from multivstain.slides.output.mask import Mask
from multivstain.slides.output.tiles import TILE

# A larger window takes many gigabytes, and saves next to nothing.
MOST_TILE = 16384
DEFAULT_TILE = 4096
DEFAULT_BLENDED_TILE = 2048
DEFAULT_BLEND = 512

# A block is about one window. But blended windows that straddle two blocks run twice, so those blocks are larger.
_BLENDED_BLOCK_SIDE = 8 * TILE
# Small windows of a fixed size are shared between blocks, so those can be small too.
_FIXED_BLOCK_SIDE = 2 * TILE
# What a kept pixel costs in the decoder, where a window's pixel costs 1 in decoding and the encoder.
_DECODER_COST = 1.0


@dataclass(frozen=True)
class Block:
    """Whole output tiles, cut to the image, and the kept part of every window that they need."""

    rect: Rect
    windows: Iterable[Rect]

    @property
    def area(self) -> int:
        """The pixels of its windows: a measure of the work."""
        if isinstance(self.windows, Lattice):
            return self.windows.area
        return sum(window.area for window in self.windows)


@dataclass(frozen=True)
class Layout:
    """Windows lie `step` apart, and each reaches `overlap` back into the one before.

    A GPU prepares each shape of window anew. So where the layout `has_few_shapes`, exact windows have three sides only.
    """

    geometry: Geometry
    step: int
    overlap: int
    has_few_shapes: bool = False

    @classmethod
    def choose(
        cls, geometry: Geometry, *, tile: int | None = None, blend: int | None = None, fitting: int = DEFAULT_TILE
    ) -> Layout:
        """`tile` and `blend` are in input pixels, and are rounded up to the model's stride.

        `fitting` is the side of the largest window that memory allows, and limits only the default.
        """
        if geometry.fixed_side:
            return cls._of_fixed_side(geometry, geometry.fixed_side, tile, blend)
        if blend is None:
            blend = 0 if geometry.exact else DEFAULT_BLEND
        if tile is None:
            tile = max(geometry.stride, min(DEFAULT_BLENDED_TILE if blend else DEFAULT_TILE, fitting - blend))
        if not 0 < tile <= MOST_TILE:
            raise MvsError(f"--tile is {tile}.\nGive 1 to {MOST_TILE} pixels; the default is {DEFAULT_TILE}.")
        if not 0 <= blend <= DEFAULT_TILE:
            raise MvsError(f"--blend is {blend}.\nGive 0 to {DEFAULT_TILE} pixels, or leave it out.")
        step, overlap = (round_up(side, geometry.stride) // geometry.downscale for side in (tile, blend))
        return cls(geometry, step, overlap)

    @classmethod
    def _of_fixed_side(cls, geometry: Geometry, side: int, tile: int | None, blend: int | None) -> Layout:
        if tile not in (None, side):
            raise MvsError(f"This model takes windows of {side} pixels alone.\nLeave out --tile.")
        if geometry.context:
            if blend:
                raise MvsError("This model gives one pixel for each window, and has no seams.\nLeave out --blend.")
            return cls(geometry, geometry.least_side // geometry.downscale, 0)
        if blend is not None and not 0 <= blend <= side // 2:
            raise MvsError(f"--blend is {blend}.\nGive 0 to {side // 2} pixels, half of this model's window.")
        overlap = (side // 4 if blend is None else blend) // geometry.downscale
        return cls(geometry, side // geometry.downscale - overlap, overlap)

    @cached_property
    def stride(self) -> int:
        return self.geometry.stride // self.geometry.downscale

    @property
    def block_side(self) -> int:
        if self.geometry.fixed_side:
            return max(_FIXED_BLOCK_SIDE, round_up(self.step, TILE))
        least = _BLENDED_BLOCK_SIDE if self.overlap else TILE
        return round_up(max(1, least // self.step) * self.step, TILE)

    def input_of(self, window: Rect) -> Rect:
        """What the network reads to give `window`, in input pixels."""
        geometry = self.geometry
        return window.scaled(geometry.downscale).grown(geometry.context_before, geometry.context_after)

    @property
    def most_side(self) -> int:
        """No window that the network reads, on any image, is higher or wider."""
        return (self.step + self.overlap) * self.geometry.downscale + self.geometry.context

    def largest_window(self, extent: Rect) -> Rect:
        """No window of an output of `extent` is higher or wider."""
        window = Rect.sized(self.step, self.step).grown(self.overlap, 0) & self._reach(extent)
        return self._grown(window) if self._hugs_tissue else window

    def blocks(self, mask: Mask) -> list[Block]:
        """Every block that holds stained pixels, row by row."""
        rects = (cell & mask.extent for cell in mask.extent.squares(self.block_side))
        return [Block(rect, self._windows(rect, mask)) for rect in rects if mask.touched_by(rect).any()]

    def _windows(self, rect: Rect, mask: Mask) -> Iterable[Rect]:
        if self._hugs_tissue:
            return tuple(self._shrunk_windows(rect, mask))
        return Lattice(rect, mask, self.step, self.overlap, self._reach(mask.extent))

    @property
    def _hugs_tissue(self) -> bool:
        return self.geometry.exact and not self.overlap

    @cached_property
    def _sides(self) -> NDArray[np.intp]:
        """In strides: for each side that is needed, the side that a window gets."""
        most = self.step // self.stride
        needed = np.arange(most + 1)
        offered = np.array([0, ceil_div(most, 4), ceil_div(most, 2), most]) if self.has_few_shapes else needed
        return offered[np.searchsorted(offered, needed)]

    def _grown(self, window: Rect) -> Rect:
        """To the right and down, to the sides that are offered."""
        height, width = (int(self._sides[side // self.stride]) * self.stride for side in window.shape)
        return Rect.sized(width, height).moved(window.left, window.top)

    def _snapped(self, rect: Rect) -> Rect:
        return rect.on_grid(self.stride).scaled(self.stride)

    def _reach(self, extent: Rect) -> Rect:
        """Windows are cut to this, which a fixed window never leaves."""
        beyond = self.step if self.geometry.fixed_side else 0
        return self._snapped(extent).grown(self.overlap, self.overlap + beyond)

    def _shrunk_windows(self, rect: Rect, mask: Mask) -> Iterator[Rect]:
        """With exact context any window on the stride grid will do, so windows hug the tissue."""
        whole = self._snapped(rect)
        for cell in Rect.sized(whole.width, whole.height).squares(self.step):
            window = cell.moved(whole.left, whole.top) & whole
            part = window & rect
            if mask.touched_by(part).all():
                yield self._grown(window)
                continue
            stained = np.zeros(window.shape, bool)
            stained[part.within(window)] = mask.pixels(part)
            rows = stained.reshape(-1, self.stride, window.width).max(axis=1)
            occupied = rows.reshape(len(rows), -1, self.stride).max(axis=2)
            for piece in self._pieces(occupied, Rect.sized(*occupied.shape[::-1])):
                yield self._grown(piece.scaled(self.stride).moved(window.left, window.top))

    def _pieces(self, occupied: NDArray[np.bool_], region: Rect) -> Iterator[Rect]:
        """Cover the occupied squares of `region`, cutting it in two for as long as that saves work."""
        if not (box := _bounding_box(occupied, region)):
            return
        inside = occupied[box.slices]
        across = self._costs_of_cuts(inside.T)
        down = self._costs_of_cuts(inside)
        costs = np.concatenate([across, down])
        if not len(costs) or costs.min() >= self._cost(*map(np.array, box.shape)):
            yield box
            return
        if (best := int(costs.argmin())) < len(across):
            x = box.left + 1 + best
            halves = Rect(box.left, box.top, x, box.bottom), Rect(x, box.top, box.right, box.bottom)
        else:
            y = box.top + 1 + best - len(across)
            halves = Rect(box.left, box.top, box.right, y), Rect(box.left, y, box.right, box.bottom)
        for half in halves:
            yield from self._pieces(occupied, half)

    def _costs_of_cuts(self, occupied: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Of a cut below each row but the last. The first and the last row are occupied."""

        def of_rows_so_far(rows: NDArray[np.bool_]) -> NDArray[np.float64]:
            seen = np.logical_or.accumulate(rows)
            widths = rows.shape[1] - seen.argmax(axis=1) - seen[:, ::-1].argmax(axis=1)
            heights = np.maximum.accumulate(np.where(rows.any(axis=1), np.arange(1, len(rows) + 1), 0))
            return self._cost(heights, widths)

        return of_rows_so_far(occupied)[:-1] + of_rows_so_far(occupied[::-1])[::-1][1:]

    def _cost(self, heights: NDArray[np.intp], widths: NDArray[np.intp]) -> NDArray[np.float64]:
        """The sides are in strides."""
        heights, widths = self._sides[heights], self._sides[widths]
        context = self.geometry.context / self.geometry.stride
        return (widths + context) * (heights + context) + _DECODER_COST * widths * heights


def _bounding_box(occupied: NDArray[np.bool_], region: Rect) -> Rect:
    rows, columns = occupied[region.slices].nonzero()
    if not len(rows):
        return Rect.sized(0, 0)
    box = Rect(int(columns.min()), int(rows[0]), int(columns.max()) + 1, int(rows[-1]) + 1)
    return box.moved(region.left, region.top)
