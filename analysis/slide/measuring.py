"""Each cell's marker means, from a stain that is read block by block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.means import Footprints, discs, running_sums
from multivstain.geometry import Rect
from multivstain.slides.output.reader import Stained
from multivstain.workers import Spread

Values = NDArray[np.float32]

_BLOCK_UM = 1024
_MOST_BLOCK_PX = 2048
# No more cells are measured at a time, however many a user's file puts in one place.
_MOST_CELLS = 30_000
# A square's row and column are sorted as one number, in which a row counts this much.
_ROW_WEIGHT = 2**32


@dataclass(frozen=True)
class CellMeans:
    """Cells × markers, from 0 to 1, over each cell and over its nucleus.

    `counts` is the cell's mean count of a pixel, if every marker has counts. `of_discs` is by marker.
    """

    means: Values
    of_nuclei: Values
    counts: Values | None
    of_discs: dict[str, Values]

    def like_discs(self, thresholds: Mapping[str, float], markers: Sequence[str]) -> dict[str, float]:
        """Some thresholds were fitted on discs. Each becomes that which leaves as many whole cells positive."""
        converted = {}
        for name, of_discs in self.of_discs.items():
            means = np.sort(self.means[:, markers.index(name)]).astype(float)
            negatives = np.count_nonzero(of_discs <= thresholds[name])
            # Any value between the last negative cell and the first positive one would do.
            lowest = means[negatives - 1] if negatives else -np.inf
            highest = np.nextafter(np.float32(means[negatives]), -1) if negatives < len(means) else np.inf
            converted[name] = float(max(lowest, min(thresholds[name], highest)))
        return converted


def measure(stain: Stained, cells: Cells, on_discs: Sequence[str], spread: Spread) -> CellMeans:
    """Every centre lies on a stained pixel. Pixels of a cell that were not stained are left out.

    The markers `on_discs` are measured over the paper's discs too.
    """
    markers = stain.metadata.markers
    mask = stain.mask
    mpp = stain.metadata.mpp
    full = stain.display_range[1]
    means, of_nuclei = np.empty((2, len(cells), len(markers)), np.float32)
    counts = np.empty_like(means) if all(marker.unit == "counts" for marker in markers) else None
    of_discs = {name: np.empty(len(cells), np.float32) for name in on_discs}

    def measure_part(part: NDArray[np.intp]) -> None:
        shapes = [cells.bodies[part], cells.nuclei[part], *([discs(cells.centres[part], mpp)] if on_discs else [])]
        corners = np.concatenate([each.corners() for each in shapes]) / mpp
        rect = Rect(*(int(end(axis)) for end in (np.min, np.max) for axis in corners.T)).grown(1, 2) & mask.extent
        counted = mask.pixels(rect)
        in_pixels = [each.placed(np.reciprocal(mpp), (-rect.left, -rect.top)) for each in shapes]
        bodies, nuclei, *round_ones = (Footprints(each, rect.shape, counted) for each in in_pixels)
        for channel, marker in enumerate(markers):
            plane = stain.read(rect, channel)
            running = running_sums(plane)
            means[part, channel] = bodies.means(running) / full
            of_nuclei[part, channel] = nuclei.means(running) / full
            if marker.name in of_discs:
                of_discs[marker.name][part] = round_ones[0].means(running) / full
            if counts is not None:
                counts[part, channel] = bodies.means(running_sums(marker.to_counts(plane / np.float32(full)) * counted))

    side = min(_MOST_BLOCK_PX, max(1, round(_BLOCK_UM / max(mpp))))
    blocks = _by_block((cells.centres / mpp).astype(np.int64), side)
    spread(measure_part, [part for block in blocks for part in np.array_split(block, len(block) // _MOST_CELLS + 1)])
    # An outline that crosses itself counts some pixels negatively.
    return CellMeans(means.clip(0, 1, out=means), of_nuclei.clip(0, 1, out=of_nuclei), counts, of_discs)


def _by_block(pixels: NDArray[np.int64], side: int) -> list[NDArray[np.intp]]:
    """The indices of the (x, y) in each square of a grid."""
    keys = pixels[:, 1] // side * _ROW_WEIGHT + pixels[:, 0] // side
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else []
