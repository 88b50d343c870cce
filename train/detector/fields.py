"""The images that a detector learns from: tiles with outlined nuclei, H&E with its nuclear stain, and bare slides."""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from multivstain.analysis.cells.labelled import LabelledTile
from multivstain.analysis.cells.stars import Stars
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.markers import nuclear_position
from multivstain.pairs import read_pairs
from multivstain.slides.absorbance import absorbance, haematoxylin
from multivstain.slides.pair_images import fit_markers, read_pair
from multivstain.slides.raster import Rgb, read
from multivstain.slides.resample import from_pyramid
from multivstain.slides.slide import Slide
from multivstain.slides.tissue.places import Places
from multivstain.train.networks.residual import MPP

Plane = NDArray[np.float32]

# Of the nuclear stain's own bright level: a nucleus lies above the first, and surely none below the second.
_NUCLEAR_LEVEL = 0.25
_EMPTY_LEVEL = 0.12
# A pair whose nuclear stain follows its haematoxylin less closely than this is blank or displaced.
_LEAST_AGREEMENT = 0.6
_LEAST_PIXELS = 12
_WHITE = 240
_WHITE_PERCENTILE = 99.7
# A dim tile turns black under the full range of other labs' colours.
_RESTAIN_AS_GIVEN = 0.4
_SLIDE_FIELD_UM = 192
_LEAST_TISSUE = 0.6
# The darkest pixels of a slide are its nuclei, which usually absorb this much red.
_DARKEST_PERCENTILE = 98
_USUAL_DARKEST = 1.1
_GAINS = (0.6, 2.2)


@dataclass(frozen=True)
class Field:
    """`known` is 1 where every nucleus is among `nuclei`. It and `nuclear` cover the image, at any size of their own.

    `sureness` is each nucleus's, from 0 to 1. `nuclear` is 1 inside nuclei, where a stain shows that.
    `restain` is how far its colours may be varied, and `gain` brings its dyes to their usual strength.
    """

    rgb: Rgb
    mpp: float
    nuclei: Stars
    sureness: Plane
    known: Plane
    nuclear: Plane | None = None
    restain: float = 1
    gain: float = 1

    @classmethod
    def of(cls, rgb: Rgb, mpp: float, nuclei: Stars) -> Field:
        """With every nucleus known, and each one sure."""
        return cls(rgb, mpp, nuclei, np.ones(len(nuclei), np.float32), np.ones((1, 1), np.float32))


def labelled_fields(tile: LabelledTile) -> list[Field]:
    """The tile as it is, and twice as a scanner would have set its white. A nucleus cut by the edge is unknown."""
    labels = tile.labels
    unknown = tile.ambiguous.copy()
    outlines = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None:
            continue
        inside = labels[box] == label
        rows, columns = box
        is_cut = 0 in (rows.start, columns.start) or rows.stop == len(labels) or columns.stop == labels.shape[1]
        if is_cut or inside.sum() < _LEAST_PIXELS:
            unknown[box] |= inside
        else:
            outlines.append(_star_of(inside, tile.mpp).moved(columns.start * tile.mpp, rows.start * tile.mpp))
    field = replace(Field.of(tile.rgb, tile.mpp, Stars.joined(outlines)), known=(~unknown).astype(np.float32))
    white = np.percentile(tile.rgb, _WHITE_PERCENTILE, axis=(0, 1)).clip(min=1)
    brightened = (tile.rgb * (_WHITE / white.max())).clip(max=255).astype(np.uint8)
    balanced = (tile.rgb * (_WHITE / white)).clip(max=255).astype(np.uint8)
    return [replace(field, restain=_RESTAIN_AS_GIVEN), replace(field, rgb=brightened), replace(field, rgb=balanced)]


def _star_of(inside: NDArray[np.bool_], mpp: float) -> Stars:
    contours, _ = cv2.findContours(inside.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    corners = (max(contours, key=cv2.contourArea)[:, 0] + 0.5) * mpp
    centre = (np.argwhere(inside).mean(axis=0)[::-1] + 0.5) * mpp
    star = Stars.around(centre[None], corners[None])
    # The contour runs through the middle of the edge's pixels.
    return Stars(star.centres, star.radii + np.float32(mpp / 2))


def stained_fields(table: Path) -> list[Field]:
    """The training pairs. Their nuclear stain shows where nuclei are, but not where one ends and the next begins."""
    pairs = read_pairs(table)["train"]
    markers = fit_markers(pairs)
    position = nuclear_position([marker.name for marker in markers])
    if position is None:
        raise MvsError(f"The pairs of {table} have no nuclear channel, such as DAPI.\nGive pairs that have one.")
    fields = []
    for pair in pairs:
        images = read_pair(pair, markers, MPP)
        stain = images.protein[position]
        dye = cv2.resize(haematoxylin(images.he), stain.shape[::-1], interpolation=cv2.INTER_AREA)
        if not stain.std() or np.corrcoef(stain.ravel(), dye.ravel())[0, 1] < _LEAST_AGREEMENT:
            continue
        level = stain / np.percentile(stain, 99.5).clip(min=1e-3)
        nuclear = ((level - _EMPTY_LEVEL) / (2 * (_NUCLEAR_LEVEL - _EMPTY_LEVEL))).clip(0, 1)
        empty = cv2.erode((level < _EMPTY_LEVEL).astype(np.float32), np.ones((3, 3), np.uint8))
        field = Field.of(images.he, MPP, Stars.joined([]))
        fields.append(replace(field, known=np.asarray(empty, np.float32), nuclear=nuclear.astype(np.float32)))
    if not fields:
        raise MvsError(f"No nuclear channel of {table} lies on the nuclei.\nAlign them with mvs-prepare.")
    return fields


def slide_fields(path: Path, most_mm2: float, random: np.random.Generator) -> list[Field]:
    """Squares of tissue from anywhere on the slide. Their nuclei are still to be found."""
    with Slide(path) as slide:
        raster = from_pyramid(slide.levels, (MPP, MPP))
        extent = Rect.sized(int(raster.extent.width * MPP), int(raster.extent.height * MPP))
        tissue = Places(slide.levels, extent, (1, 1)).to_stain
        squares = [square for square in extent.squares(_SLIDE_FIELD_UM) if square & extent == square]
        squares = [square for square in squares if tissue.touched_by(square).mean() >= _LEAST_TISSUE]
        count = max(1, round(most_mm2 * 1e6 / _SLIDE_FIELD_UM**2))
        chosen = [squares[index] for index in random.permutation(len(squares))[:count]]
        images = [read(raster, square.scaled(round(1 / MPP))) for square in chosen]
    if not images:
        return []
    darkest = float(np.percentile([absorbance(image[::4, ::4, 0].copy()) for image in images], _DARKEST_PERCENTILE))
    gain = float(np.clip(_USUAL_DARKEST / darkest, *_GAINS))
    return [replace(Field.of(image, MPP, Stars.joined([])), gain=gain) for image in images]
