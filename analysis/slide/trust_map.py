"""How unlike the training data the H&E is, wherever it was stained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
# A square is unlike the training data above the first, and very unlike above the second.
UNLIKE = 1
VERY_UNLIKE = 2

_BLOCK = 8 * trust.SQUARE
_BLOCKS_AT_A_TIME = 64


@dataclass(frozen=True)
class TrustMap:
    """`unlikeness` has one value for each square of `SQUARE_UM`, NaN where there is little tissue or no stain."""

    unlikeness: trust.Features
    exists: bool

    def at(self, x_um: NDArray[np.float64], y_um: NDArray[np.float64]) -> trust.Features:
        height, width = self.unlikeness.shape
        rows = (y_um / SQUARE_UM).astype(int).clip(max=height - 1)
        columns = (x_um / SQUARE_UM).astype(int).clip(max=width - 1)
        return np.asarray(self.unlikeness[rows, columns])


def map_trust(
    levels: Sequence[Raster],
    places: Places,
    stain: Metadata,
    trained: Appearance | None,
    spread: Spread,
    *,
    progress: bool,
) -> TrustMap:
    he = places.without_fill(from_pyramid(levels, (trust.MPP, trust.MPP)))
    unlikeness = np.full(he.extent.on_grid(trust.SQUARE).shape, np.nan, np.float32)
    if trained is None:
        return TrustMap(unlikeness, exists=False)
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

    def look_at(block: Rect) -> None:
        held = block.grown(trust.CONTEXT, trust.CONTEXT) & he.extent
        grid = block.on_grid(trust.SQUARE)
        stained = np.reshape([is_stained(square) for square in block.squares(trust.SQUARE)], grid.shape)
        features = trust.features_of(read(he, held), block.moved(-held.left, -held.top))
        unlikeness[grid.slices] = np.where(stained, trust.unlikeness(features, trained), np.nan)

    blocks = [square & he.extent for square in he.extent.squares(_BLOCK) if is_stained(square)]
    with Progress("trust map", len(blocks), "blocks", shown=progress) as bar:
        for start in range(0, len(blocks), _BLOCKS_AT_A_TIME):
            spread(look_at, blocks[start : start + _BLOCKS_AT_A_TIME])
            bar.advance(_BLOCKS_AT_A_TIME)
    return TrustMap(unlikeness, exists=True)
