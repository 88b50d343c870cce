"""The tissue that counts, the tumour, its margin and the stroma, on one grid of squares."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.stars import Points
from multivstain.geometry import Rect
from multivstain.slides.output.mask import MASK_SQUARE
from multivstain.slides.output.metadata import Metadata
from multivstain.slides.regions.outline import Outline
from multivstain.slides.tissue.flags import Flags, without_islands

COMPARTMENTS = ("tumour", "margin", "stroma")
TUMOUR, MARGIN, STROMA = range(3)

# One line of a table, by column.
Line = dict[str, str | int | float | None]

_FINEST_UM = 4
_MOST_SQUARES = 40e6
# Tumour cells up to twice this far apart form one area.
_JOINED_UM = 40
# A strand of tumour that is under twice this wide is dropped.
_STRAND_UM = 16
# A smaller island of tumour is dropped, and a smaller hole in it is filled.
_ISLAND_UM2 = 10_000


@dataclass(frozen=True)
class Grid:
    """Squares of `side_um` from the slide's origin. They are coarser on a very large slide, which bounds the memory."""

    extent: Rect
    side_um: float

    @classmethod
    def over(cls, stain: Metadata) -> Grid:
        width_um = stain.mask.extent.width * stain.mpp[0]
        height_um = stain.mask.extent.height * stain.mpp[1]
        side_um = max(_FINEST_UM, math.ceil(math.sqrt(width_um * height_um / _MOST_SQUARES)))
        return cls(Rect.sized(math.ceil(width_um / side_um), math.ceil(height_um / side_um)), side_um)

    def squares_of(self, centres: Points) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The row and the column of the square that holds each centre."""
        x, y = (centres // self.side_um).astype(np.intp).T
        return y.clip(max=self.extent.height - 1), x.clip(max=self.extent.width - 1)

    def holding(self, centres: Points) -> Flags:
        flags = np.zeros(self.extent.shape, bool)
        flags[self.squares_of(centres)] = True
        return flags

    def middles(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The squares' middles in µm: x as a row, and y as a column."""
        x_um = (np.arange(self.extent.width) + 0.5) * self.side_um
        y_um = (np.arange(self.extent.height) + 0.5) * self.side_um
        return x_um, y_um[:, None]

    def within(self, flags: Flags, um: float) -> Flags:
        """The squares that are at most that far from a flagged one."""
        if not flags.any():
            return flags.copy()
        return np.asarray(self.distances_um(flags) <= um)

    def distances_um(self, flags: Flags) -> NDArray[np.float32]:
        """From each square to the nearest flagged one."""
        distances = np.asarray(
            cv2.distanceTransform((~flags).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE), np.float32
        )
        distances *= self.side_um
        return distances


def on_grid(grid: Grid, stain: Metadata, flags: Flags, side_px: float) -> Flags:
    """`flags` has one for each square of `side_px` pixels of the stain. Beyond the stain, nothing is flagged."""
    x_um, y_um = grid.middles()
    x_px = x_um / stain.mpp[0]
    y_px = y_um[:, 0] / stain.mpp[1]
    height, width = stain.mask.extent.shape
    rows = (y_px // side_px).astype(int).clip(max=len(flags) - 1)
    columns = (x_px // side_px).astype(int).clip(max=flags.shape[1] - 1)
    sampled: Flags = flags[rows][:, columns]
    sampled[y_px >= height] = False
    sampled[:, x_px >= width] = False
    return sampled


def stained_area(grid: Grid, stain: Metadata, ignored: Outline | None) -> Flags:
    """What was stained, less what is ignored."""
    area = on_grid(grid, stain, stain.mask.squares, MASK_SQUARE)
    if stain.mask.outline:
        area &= stain.mask.outline.scaled(*stain.mpp).flags(grid.extent, grid.side_um)
    if ignored:
        area &= ~ignored.flags(grid.extent, grid.side_um)
    return area


def tumour_around(grid: Grid, tumour_cells: Points) -> Flags:
    """Its edge runs through the outermost cells. A wider one would count the T cells that are kept outside."""
    padding = math.ceil(2 * _JOINED_UM / grid.side_um)
    least_squares = _ISLAND_UM2 / grid.side_um**2

    def shrunk(flags: Flags, um: float) -> Flags:
        return ~grid.within(~flags, um)

    seeds = np.pad(grid.holding(tumour_cells), padding)
    joined = shrunk(grid.within(seeds, _JOINED_UM), _JOINED_UM)
    filled = ~without_islands(~joined, least_squares)
    without_strands = grid.within(shrunk(filled, _STRAND_UM), _STRAND_UM)
    return without_islands(without_strands[padding:-padding, padding:-padding], least_squares)


def compartments(grid: Grid, tumour: Flags, margin_um: float) -> NDArray[np.uint8]:
    """Each square's index among `COMPARTMENTS`."""
    codes = np.full(tumour.shape, STROMA, np.uint8)
    codes[grid.within(tumour, margin_um)] = MARGIN
    codes[tumour] = TUMOUR
    return codes
