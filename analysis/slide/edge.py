"""How far each cell is from the tumour's edge, and how the density of each type changes across it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from multivstain.analysis.cells.stars import Points
from multivstain.analysis.slide.areas import Grid, Line
from multivstain.slides.tissue.flags import Flags

BAND_UM = 50


@dataclass(frozen=True)
class Edge:
    """Distances are negative inside the tumour, and NaN where it has no edge. `profile` has a line for each band."""

    distances_um: NDArray[np.float32]
    profile: list[Line]


def across_edge(
    grid: Grid,
    counted: Flags,
    tumour: Flags,
    centres: Points,
    in_tumour: Flags,
    types: NDArray[np.int16],
    names: Sequence[str],
    reach_um: float,
) -> Edge:
    """The edge is where the tumour meets other counted tissue. Where it ends at glass or at a lumen, it has none."""
    outside = counted & ~tumour
    if not (tumour.any() and outside.any()):
        return Edge(np.full(len(centres), np.nan, np.float32), [])
    # The edge runs half a square from the middle of the nearest square beyond it.
    half = np.float32(grid.side_um / 2)
    to_tumour = grid.distances_um(tumour)
    to_outside = grid.distances_um(outside)
    signed = np.where(to_tumour < to_outside, half - to_outside, to_tumour - half)
    between = ndimage.map_coordinates(signed, (centres[:, ::-1] / grid.side_um - 0.5).T, order=1, mode="nearest")
    # Whether a cell is in the tumour is known more exactly than the squares can tell.
    distances = np.where(in_tumour, between.clip(max=-0.01), between.clip(min=0.01)).astype(np.float32)

    bands_a_side = math.ceil(reach_um / BAND_UM)

    def band_of(values: NDArray[np.float32]) -> NDArray[np.intp]:
        """The first and the last band stand for all that is further."""
        return (values // BAND_UM).clip(-bands_a_side - 1, bands_a_side).astype(np.intp) + bands_a_side + 1

    count = 2 * bands_a_side + 2
    mm2 = np.bincount(band_of(signed[counted]), minlength=count) * grid.side_um**2 / 1e6
    cells = np.bincount(band_of(distances) * len(names) + types, minlength=count * len(names)).reshape(count, -1)
    profile = []
    for band in np.flatnonzero(mm2[1:-1]).tolist():
        start = (band - bands_a_side) * BAND_UM
        area = float(mm2[band + 1])
        counts = dict(zip(names, cells[band + 1].tolist(), strict=True))
        line: Line = {"from_um": start, "to_um": start + BAND_UM, "mm2": area, "cells": sum(counts.values())}
        line |= {f"per_mm2_{name}": each / area for name, each in counts.items()}
        profile.append(line | {f"cells_{name}": each for name, each in counts.items()})
    return Edge(distances, profile)
