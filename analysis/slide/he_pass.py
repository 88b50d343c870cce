"""One pass over the H&E where it was stained, block by block: its nuclei, and how unlike the training data it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells import nuclei
from multivstain.card import Appearance
from multivstain.geometry import Rect
from multivstain.progress import Progress
from multivstain.slides.checks import trust as looks
from multivstain.slides.output.metadata import Metadata
from multivstain.slides.raster import Raster, read
from multivstain.slides.resample import from_pyramid
from multivstain.slides.tissue.places import Places
from multivstain.workers import Spread

SQUARE_UM = looks.SQUARE * looks.MPP

_BLOCK = 8 * looks.SQUARE
_CONTEXT = max(nuclei.CONTEXT, looks.CONTEXT)
assert nuclei.HE_MPP == looks.MPP


@dataclass(frozen=True)
class Survey:
    """`unlikeness` has one value for each square of `SQUARE_UM`, NaN where there is little tissue or no stain."""

    centres: nuclei.Points
    unlikeness: looks.Features
    has_trust_map: bool

    def unlikeness_at(self, x_um: NDArray[np.float64], y_um: NDArray[np.float64]) -> looks.Features:
        rows, columns = (
            (um / SQUARE_UM).astype(int).clip(max=side - 1)
            for um, side in zip((y_um, x_um), self.unlikeness.shape, strict=True)
        )
        return np.asarray(self.unlikeness[rows, columns])


def survey(
    levels: Sequence[Raster],
    places: Places,
    stain: Metadata,
    trained: Appearance | None,
    spread: Spread,
    *,
    detect: bool,
    progress: bool,
) -> Survey:
    """A nucleus belongs to the block that holds its centre, and each block sees all that decides its centres."""
    he = places.without_fill(from_pyramid(levels, (looks.MPP, looks.MPP)))
    unlikeness = np.full(he.extent.on_grid(looks.SQUARE).shape, np.nan, np.float32)
    to_stain = looks.MPP / np.array(stain.mpp)

    def is_stained(rect: Rect) -> bool:
        left, top, right, bottom = map(
            int, (np.array([[rect.left, rect.top], [rect.right, rect.bottom]]) * to_stain).flat
        )
        return bool(stain.mask.touched_by(Rect(left, top, right + 1, bottom + 1)).any())

    def look_at(block: Rect) -> nuclei.Points:
        held = block.grown(_CONTEXT, _CONTEXT) & he.extent
        rgb = read(he, held)
        if trained:
            grid = block.on_grid(looks.SQUARE)
            stained = np.reshape([is_stained(square) for square in block.squares(looks.SQUARE)], grid.shape)
            features = looks.features_of(rgb, block.moved(-held.left, -held.top))
            unlikeness[grid.slices] = np.where(stained, looks.unlikeness(features, trained), np.nan)
        found = (nuclei.nuclei_in_rgb(rgb) if detect else np.empty((0, 2))) / looks.MPP + (held.left, held.top)
        return (
            found[((found >= (block.left, block.top)) & (found < (block.right, block.bottom))).all(axis=1)] * looks.MPP
        )

    blocks = [cell & he.extent for cell in he.extent.squares(_BLOCK) if (detect or trained) and is_stained(cell)]
    centres = [np.empty((0, 2))]
    with Progress("H&E", len(blocks), "blocks", shown=progress) as bar:
        for start in range(0, len(blocks), 64):
            centres += spread(look_at, blocks[start : start + 64])
            bar.advance(64)
    return Survey(np.vstack(centres), unlikeness, has_trust_map=trained is not None)
