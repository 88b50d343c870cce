"""What each place on a slide is: tissue, glass, unscanned, or an artefact.

Staining glass costs time and skipping tissue costs truth, so for staining doubt means tissue. For an area it does not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.slides.output.mask import MASK_SQUARE, Mask
from multivstain.slides.raster import Mpp, Raster, Retouched, Rgb
from multivstain.slides.tissue.artefacts import find_folds, find_ink
from multivstain.slides.tissue.flags import Flags, closed, grown, opened, parts_of, without_holes, without_islands
from multivstain.slides.tissue.glass import DENSE, Glass, find_glass, surrounds
from multivstain.slides.tissue.overview import SAMPLES, is_black, overview_of
from multivstain.workers import Spread, in_turn

# A pink cast is glass all the same where it surrounds a whole section.
_SECTION_UM = 3000
_SURROUNDED_SHARE = 0.9
# A speck is not even stained if it is small, has no tint, and is fainter than a nucleus.
_DUST_SQUARES = 12
_DUST_TEXTURE = 40
_BRIDGED_RADIUS_UM = 100  # the inside of a fat cell, even a torn one
_MARGIN_UM = 32
# Lumens and colourless pools. A hole wider than a quarter of a millimetre is stained, but is no area of tissue.
_STAINED_HOLE_UM2 = 250_000
_COUNTED_HOLE_UM2 = 50_000
# Half a fat cell, where the image ends.
_CUT_HOLE_UM2 = 8000
# Anything smaller that lies alone is dust or debris.
_LEAST_PIECE_UM2 = 5000
_LEAST_FAT_UM2 = 30_000
# The wall of a fat cell absorbs this many times more green than blue. The rim of a smudge or a bubble is grey.
_WALL_DYE = 1.08


class Place(IntEnum):
    GLASS = 0
    TISSUE = 1
    UNSCANNED = 2
    ARTEFACT = 3


class Places:
    """For an output that covers the slide with `extent` pixels of size `mpp`. Only `detailed` ones can give areas."""

    def __init__(
        self, levels: Sequence[Raster], extent: Rect, mpp: Mpp, spread: Spread = in_turn, *, detailed: bool = False
    ) -> None:
        self._extent = extent
        # Tissue is judged in squares of about 16 µm, however coarse the output is.
        self._zoom = max(1, int(min(mpp)))
        self._mpp = mpp[0] / self._zoom, mpp[1] / self._zoom
        self._overview = overview_of(levels, extent.scaled(self._zoom), self._mpp, spread, detailed=detailed)
        self._glass, self._unscanned = find_glass(self._overview)
        self._ink = find_ink(self._overview)
        self._evidence, self._tinted = self._unlike_glass()

    @cached_property
    def to_stain(self) -> Mask:
        """The tissue and whatever may be, with a margin. Ink is left out, since its stain would look like cells."""
        overview = self._overview
        evidence = self._evidence
        if not self._is_sure_of_glass:
            return self._as_mask(~(self._ink | self._unscanned))
        evidence = _without_dust(evidence, self._tinted | (overview.texture >= _DUST_TEXTURE))
        if not evidence.all():
            bridged = closed(evidence, overview.squares(_BRIDGED_RADIUS_UM), margin=overview.squares(_MARGIN_UM))
            evidence = without_holes(bridged, self._squares_in(_STAINED_HOLE_UM2))
        return self._as_mask(evidence & ~self._ink & ~self._unscanned)

    def _as_mask(self, flags: Flags) -> Mask:
        for axis in (0, 1) if self._zoom > 1 else ():
            flags = np.logical_or.reduceat(flags, range(0, flags.shape[axis], self._zoom), axis)
        return Mask(self._extent, flags)

    @property
    def sample_px(self) -> float:
        """The side of a sample, in pixels of the output."""
        return MASK_SQUARE / SAMPLES / self._zoom

    @cached_property
    def kinds(self) -> NDArray[np.uint8]:
        """Each square's `Place`."""
        tissue = self._tissue
        kinds = np.where(tissue, Place.TISSUE, Place.GLASS).astype(np.uint8)
        kinds[self._unscanned] = Place.UNSCANNED
        folds = tissue & find_folds(self._overview, tissue & self._dense)
        kinds[self._ink | folds] = Place.ARTEFACT
        return kinds

    def at(self, points_um: NDArray[np.float64]) -> NDArray[np.uint8]:
        """The `Place` of each (x, y)."""
        last = np.array(self.kinds.shape[::-1]) - 1
        columns, rows = (points_um / self._mpp // MASK_SQUARE).astype(np.intp).clip(0, last).T
        return np.asarray(self.kinds[rows, columns])

    def mm2_of(self, place: Place) -> float:
        return float(np.count_nonzero(self.kinds == place) * MASK_SQUARE**2 * self._mpp[0] * self._mpp[1] / 1e6)

    def tissue_samples(self) -> Flags:
        """The tissue on a grid `SAMPLES` times as fine. At its edge, a sample counts if it is half as dark as it."""
        tissue = self.kinds == Place.TISSUE
        samples = self._overview.samples
        assert samples is not None
        edge = tissue & grown(~self._tissue, 1)
        if self._glass is None or not edge.any():
            return _enlarged(tissue)
        nearby = cv2.erode(np.ascontiguousarray(self._overview.colour[..., 1]), np.ones((3, 3), np.uint8))
        limit = self._glass.colour[1] - np.clip((self._glass.colour[1] - nearby) // 2, 2, DENSE // 2)
        dyed = closed(samples <= _enlarged(limit.astype(np.uint8)), 1)
        return _enlarged(tissue & ~edge) | (_enlarged(edge) & dyed)

    def dense_samples(self) -> Flags:
        """On the grid of `tissue_samples`: the tissue that is plainly dyed, which fat and mucin are not."""
        return _enlarged(self._dense & (self.kinds == Place.TISSUE))

    def dyed_centres(self) -> NDArray[np.float64]:
        """The (x, y) in µm of each square that is surely stained tissue, of any stain."""
        dyed = (self._evidence & self._tinted) if self._glass else ~(self._ink | self._unscanned)
        dense = dyed & self._dense
        rows, columns = (dense if dense.any() else dyed).nonzero()
        return np.asarray((np.column_stack([columns, rows]) + 0.5) * MASK_SQUARE * self._mpp)

    def without_fill(self, raster: Raster) -> Raster:
        """A view of the same slide in which black fill is white, so that it sways nothing that reads beside it."""
        if not self._overview.filled.any():
            return raster
        square_um = MASK_SQUARE * self._mpp[0], MASK_SQUARE * self._mpp[1]
        return _Unfilled(raster, grown(self._overview.filled, 1), square_um)

    def _unlike_glass(self) -> tuple[Flags, Flags]:
        """The evidence, which is the squares that differ from glass, and those among them that are tinted."""
        if self._glass is None:
            return ~(self._ink | self._unscanned), np.ones_like(self._ink)
        evidence, tinted = self._glass.differences(self._overview)
        # The edge of a fill is a step of its own, so there only what goes on inside counts.
        beside = grown(self._unscanned, 1)
        evidence &= (grown(evidence & ~beside, 1) | ~beside) & ~self._unscanned & ~self._ink
        return evidence, tinted & evidence

    @cached_property
    def _is_sure_of_glass(self) -> bool:
        if self._glass is None:
            return False
        if not self._glass.is_pink:
            return True
        is_whole = min(self._evidence.shape) * self._overview.square_um >= _SECTION_UM
        return is_whole and surrounds(self._evidence, _SURROUNDED_SHARE)

    @cached_property
    def _dense(self) -> Flags:
        white = self._glass.colour[1] if self._glass else 255
        return np.asarray(self._overview.colour[..., 1] <= white - DENSE)

    @cached_property
    def _tissue(self) -> Flags:
        """With its folds."""
        glass = self._glass
        others = self._ink | self._unscanned
        # A pink stretch beside dense tissue is glass if it has no grain at all, which mucin and oedema have.
        if glass is None or not (self._is_sure_of_glass or (glass.is_featureless and self._dense.mean() > 0.01)):
            return ~others
        red, green, blue = glass.absorbed(self._overview)
        dyed = self._evidence & (green - np.maximum(np.minimum(red, blue), 0) >= glass.tint)
        tissue = self._enclosed(dyed | self._fat(glass, dyed))
        least = min(self._squares_in(_LEAST_PIECE_UM2), tissue.size / 4)
        return without_islands(tissue & ~others, least)

    def _fat(self, glass: Glass, dyed: Flags) -> Flags:
        """A wide mesh of thin, dyed walls around empty cells. Specks and scratches enclose nothing."""
        overview = self._overview
        assert overview.blue_texture is not None
        walls = self._evidence & (overview.texture >= glass.texture)
        solid = grown(opened(dyed & self._dense, 2), 1)
        mesh = opened(self._enclosed(walls | dyed) & ~solid, 3)
        labels, sizes = parts_of(mesh)
        green = np.bincount(labels[walls], overview.texture[walls], len(sizes))
        blue = np.bincount(labels[walls], overview.blue_texture[walls], len(sizes))
        is_fat = (sizes >= self._squares_in(_LEAST_FAT_UM2)) & (green > _WALL_DYE * blue)
        return mesh & is_fat.take(labels)

    def _enclosed(self, flags: Flags) -> Flags:
        return without_holes(
            closed(flags, 1), self._squares_in(_COUNTED_HOLE_UM2), most_at_edge=self._squares_in(_CUT_HOLE_UM2)
        )

    def _squares_in(self, um2: float) -> float:
        return um2 / self._overview.square_um**2


@dataclass(frozen=True)
class _Unfilled(Retouched):
    near_fill: Flags
    square_um: Mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        self.source.read_into(rect, out, spread)
        height, width = self.near_fill.shape
        rows = (np.arange(rect.top, rect.bottom) * self.mpp[1] / self.square_um[1]).astype(int).clip(max=height - 1)
        columns = (np.arange(rect.left, rect.right) * self.mpp[0] / self.square_um[0]).astype(int).clip(max=width - 1)
        if self.near_fill[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].any():
            out[self.near_fill[rows][:, columns] & (is_black(out) > 0)] = 255


def _enlarged(grid: NDArray[np.generic]) -> Flags:
    return grid.repeat(SAMPLES, axis=1).repeat(SAMPLES, axis=0)  # type: ignore[return-value]


def _without_dust(evidence: Flags, certain: Flags) -> Flags:
    # A faint wall shows with gaps, so specks count as one where at most two squares part them.
    labels, sizes = parts_of(grown(evidence, 1))
    kept = np.bincount(labels[evidence], minlength=len(sizes)) >= _DUST_SQUARES
    kept[labels[certain & evidence]] = True
    return evidence & kept.take(labels)
