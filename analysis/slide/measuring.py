"""Each cell's marker means, from a stain that is read block by block."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.means import CELL_DIAMETER_UM, Discs
from multivstain.analysis.cells.nuclei import Points
from multivstain.geometry import Rect
from multivstain.slides.output.reader import Stained
from multivstain.workers import Spread

_BLOCK = 2048
# No more cells are measured at a time, however many a user's file puts in one place.
_MOST_CELLS = 20_000
# A square's row and column are sorted as one number, in which a row counts this much.
_ROW_WEIGHT = 2**32


@dataclass(frozen=True)
class CellMeans:
    """Cells × markers: the mean from 0 to 1, and the mean count of a pixel if every marker has counts."""

    means: NDArray[np.float32]
    counts: NDArray[np.float32] | None


def by_block(pixels: NDArray[np.integer], side: int) -> dict[tuple[int, int], NDArray[np.intp]]:
    """The indices of the (x, y) in each square of a grid, by its column and row."""
    columns = pixels[:, 0] // side
    rows = pixels[:, 1] // side
    keys = rows.astype(np.int64) * _ROW_WEIGHT + columns
    order = np.argsort(keys, kind="stable")
    present, starts = np.unique(keys[order], return_index=True)
    blocks = {}
    for key, indices in zip(present.tolist(), np.split(order, starts[1:]), strict=False):
        row, column = divmod(key, _ROW_WEIGHT)
        blocks[column, row] = indices
    return blocks


def measure(stain: Stained, centres: Points, spread: Spread) -> CellMeans:
    """Every centre lies on a stained pixel. Pixels of its disc that were not stained are left out."""
    markers = stain.metadata.markers
    mask = stain.mask
    mpp = stain.metadata.mpp
    means = np.empty((len(centres), len(markers)), np.float32)
    counts = np.empty_like(means) if all(marker.unit == "counts" for marker in markers) else None
    pixels = np.floor(centres / mpp).astype(np.int32)
    reach_px = int(CELL_DIAMETER_UM / 2 / min(mpp))

    def measure_block(cells: NDArray[np.intp]) -> None:
        left, top = pixels[cells].min(axis=0).tolist()
        right, bottom = (pixels[cells].max(axis=0) + 1).tolist()
        rect = Rect(left, top, right, bottom).grown(reach_px, reach_px) & mask.extent
        parts = np.array_split(cells, len(cells) // _MOST_CELLS + 1)
        counted = mask.pixels(rect)
        discs = [Discs(rect.shape, (pixels[part] - (rect.left, rect.top) + 0.5) * mpp, mpp, counted) for part in parts]
        for channel, marker in enumerate(markers):
            plane = stain.read(rect, channel)
            for part, its_discs in zip(parts, discs, strict=True):
                values = its_discs.values(plane) / np.float32(stain.display_range[1])
                means[part, channel] = its_discs.mean(values)
                if counts is not None:
                    counts[part, channel] = its_discs.mean(marker.to_counts(values))

    spread(measure_block, by_block(pixels, _BLOCK).values())
    return CellMeans(means, counts)
