"""One pass over the H&E where it was stained, block by block: its nuclei, and how unlike the training data it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells import nuclei
from multivstain.card import Appearance
from multivstain.geometry import Rect
from multivstain.progress import Progress
from multivstain.slides.checks import trust
from multivstain.slides.output.metadata import Metadata
from multivstain.slides.raster import Raster, read
from multivstain.slides.resample import from_pyramid
from multivstain.slides.tissue.places import Places
from multivstain.workers import Spread

SQUARE_UM = trust.SQUARE * trust.MPP

_BLOCK = 8 * trust.SQUARE
_BLOCKS_AT_A_TIME = 64
_CONTEXT = max(nuclei.CONTEXT, trust.CONTEXT)
assert nuclei.HE_MPP == trust.MPP


@dataclass(frozen=True)
class HePass:
    """`unlikeness` has one value for each square of `SQUARE_UM`, NaN where there is little tissue or no stain."""

    centres: nuclei.Points
    unlikeness: trust.Features
    has_trust_map: bool

    def unlikeness_at(self, x_um: NDArray[np.float64], y_um: NDArray[np.float64]) -> trust.Features:
        height, width = self.unlikeness.shape
        rows = (y_um / SQUARE_UM).astype(int).clip(max=height - 1)
        columns = (x_um / SQUARE_UM).astype(int).clip(max=width - 1)
        return np.asarray(self.unlikeness[rows, columns])


def pass_over_he(
    levels: Sequence[Raster],
    places: Places,
    stain: Metadata,
    trained: Appearance | None,
    spread: Spread,
    *,
    detect: bool,
    progress: bool,
) -> HePass:
    """A nucleus belongs to the block that holds its centre, and each block sees all that decides its centres."""
    he = places.without_fill(from_pyramid(levels, (trust.MPP, trust.MPP)))
    unlikeness = np.full(he.extent.on_grid(trust.SQUARE).shape, np.nan, np.float32)
    to_stain_x = trust.MPP / stain.mpp[0]
    to_stain_y = trust.MPP / stain.mpp[1]

    def is_stained(rect: Rect) -> bool:
        in_stain = Rect(
            int(rect.left * to_stain_x),
            int(rect.top * to_stain_y),
            int(rect.right * to_stain_x) + 1,
            int(rect.bottom * to_stain_y) + 1,
        )
        return bool(stain.mask.touched_by(in_stain).any())

    def look_at(block: Rect) -> nuclei.Points:
        """Fill in the block's unlikeness, and return its nuclei in µm."""
        held = block.grown(_CONTEXT, _CONTEXT) & he.extent
        rgb = read(he, held)
        if trained:
            grid = block.on_grid(trust.SQUARE)
            stained = np.reshape([is_stained(square) for square in block.squares(trust.SQUARE)], grid.shape)
            features = trust.features_of(rgb, block.moved(-held.left, -held.top))
            unlikeness[grid.slices] = np.where(stained, trust.unlikeness(features, trained), np.nan)
        if not detect:
            return np.empty((0, 2))
        centres_px = nuclei.nuclei_in_rgb(rgb) / trust.MPP + (held.left, held.top)
        in_block = (centres_px >= (block.left, block.top)) & (centres_px < (block.right, block.bottom))
        return centres_px[in_block.all(axis=1)] * trust.MPP

    blocks = []
    if detect or trained:
        blocks = [square & he.extent for square in he.extent.squares(_BLOCK) if is_stained(square)]
    centres = [np.empty((0, 2))]
    with Progress("H&E", len(blocks), "blocks", shown=progress) as bar:
        for start in range(0, len(blocks), _BLOCKS_AT_A_TIME):
            centres += spread(look_at, blocks[start : start + _BLOCKS_AT_A_TIME])
            bar.advance(_BLOCKS_AT_A_TIME)
    return HePass(np.vstack(centres), unlikeness, has_trust_map=trained is not None)
