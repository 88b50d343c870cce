"""Examples from slides that have no protein image: their H&E, and a teacher's stain of it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from multivstain.analysis.predictors import ModelStainer
from multivstain.card import Marker
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.progress import Progress
from multivstain.runtime.cohort.listing import Entry
from multivstain.runtime.model import Model
from multivstain.slides.checks.not_he import check_is_he, check_is_no_immunostain
from multivstain.slides.checks.pixel_size import check_fine_enough, check_fits_glass
from multivstain.slides.output.mask import Mask
from multivstain.slides.pair_images import PROTEIN_MPP, Planes
from multivstain.slides.raster import ArrayRaster, Rgb, read
from multivstain.slides.regions.annotations import read_roi
from multivstain.slides.resample import from_pyramid
from multivstain.slides.slide import Slide
from multivstain.slides.tissue.places import Places
from multivstain.train.data.cache import Example

# In pixels of the protein image. The teacher stains a field at a time, and each piece of it is one example.
_FIELD = 1024
_PIECE = 512
_LEAST_SIDE = 32
_LEAST_TISSUE = 0.15
_HELD_EVERY = 10
_MOST_HELD = 24

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lessons:
    """The pupil never learns from `held`, which shows how closely it follows. Slides are known by fingerprint."""

    training: list[Example]
    held: list[Example]
    slide_hashes: tuple[str, ...]


@dataclass(frozen=True)
class Teaching:
    """The teacher's values are brought to the scale of `markers`, and then multiplied by `gains`."""

    teacher: Model
    markers: Sequence[Marker]
    he_mpp: float
    gains: Planes | None = None

    def fitted_to(self, real: Sequence[Example]) -> Teaching:
        """With the gains that make the teacher as bright as `real`, or a pupil would learn one scale for each lab."""
        some = real[:: math.ceil(len(real) / _MOST_HELD)]
        true = np.sum([example.protein.sum(axis=(0, 1), dtype=np.float64) for example in some], axis=0)
        taught = np.sum([self._stain(np.array(example.he), self.he_mpp).sum(axis=(1, 2)) for example in some], axis=0)
        gains = np.divide(true, taught, out=np.ones_like(true), where=(taught > 0) & (true > 0))
        return replace(self, gains=gains.astype(np.float32))

    def lessons(self, slides: Sequence[Entry], folder: Path, *, most_mm2: float, progress: bool) -> Lessons:
        """Every slide is opened and checked before any is stained."""
        folder.mkdir(parents=True)
        fingerprints, masks = zip(*map(self._tissue_of, slides), strict=True)
        fields = _fairly_chosen([list(_fields_of(mask)) for mask in masks], most_mm2)
        everything = []
        with Progress("teacher", sum(map(len, fields)), "fields", shown=progress) as bar:
            for index, entry in enumerate(slides):
                examples = list[Example]()
                with self._opened(entry) as slide:
                    for field in fields[index]:
                        for he, protein in self._pieces(slide, field, masks[index]):
                            examples.append(Example.stored(folder / f"{index}-{len(examples)}", he, protein))
                        bar.advance(1)
                everything += _balanced(examples)
        if len(everything) < 2:
            raise MvsError("The slides show too little tissue to teach from.\nGive more, or larger ones.")
        log.info("The teacher has stained %.1f mm².", _mm2(sum(example.area for example in everything)))
        held = _held_back(everything)
        training = [example for example in everything if example not in held]
        return Lessons(training, held, fingerprints)

    def _opened(self, entry: Entry) -> Slide:
        if entry.problem:
            raise MvsError(entry.problem)
        option = "a table of slides that has the column mpp"
        return Slide(entry.slide, mpp=entry.pixel_size(), colour=self.teacher.card.colour, option=option)

    def _tissue_of(self, entry: Entry) -> tuple[str, Mask]:
        """The slide's fingerprint, and the mask of what is to be stained."""
        with self._opened(entry) as slide:
            check_fine_enough(slide.mpp, self.teacher.card.geometry.input_mpp, name=str(slide.path))
            check_fits_glass(slide.bounds, slide.mpp, name=str(slide.path))
            check_is_he(slide.levels, str(slide.path))
            scale_x = slide.mpp[0] / PROTEIN_MPP
            scale_y = slide.mpp[1] / PROTEIN_MPP
            extent = Rect.sized(int(slide.bounds.width * scale_x), int(slide.bounds.height * scale_y))
            if min(extent.shape) < _LEAST_SIDE:
                raise MvsError(f"{slide.path} is under {_LEAST_SIDE * PROTEIN_MPP:g} µm across.\nLeave it out.")
            places = Places(slide.levels, extent, (PROTEIN_MPP, PROTEIN_MPP))
            check_is_no_immunostain(slide.levels, places, str(slide.path))
            mask = places.to_stain
            if entry.roi:
                roi = read_roi(entry.roi, (slide.bounds.width, slide.bounds.height))
                mask = mask.inside(roi.scaled(scale_x, scale_y))
            return slide.fingerprint(), mask

    def _pieces(self, slide: Slide, field: Rect, mask: Mask) -> Iterator[tuple[Rgb, Planes]]:
        """The teacher and the pupil each read the slide at their own pixel size."""
        teacher_mpp = self.teacher.card.geometry.input_mpp
        he = _read(slide, field, self.he_mpp)
        teachers_he = he if teacher_mpp == self.he_mpp else _read(slide, field, teacher_mpp)
        protein = self._stain(teachers_he, teacher_mpp, field.shape)
        downscale = round(PROTEIN_MPP / self.he_mpp)
        # A small image still gives a piece to hold back.
        side = _PIECE if max(mask.extent.shape) > _PIECE + _LEAST_SIDE else math.ceil(max(mask.extent.shape) / 2)
        for piece in _with_tissue(field, side, mask):
            inside = piece.moved(-field.left, -field.top)
            yield he[inside.scaled(downscale).slices], protein[:, *inside.slices]

    def _stain(self, he: Rgb, mpp: float, shape: tuple[int, int] | None = None) -> Planes:
        shape = shape or (round(he.shape[0] * mpp / PROTEIN_MPP), round(he.shape[1] * mpp / PROTEIN_MPP))
        planes = ModelStainer(self.teacher, "auto").predict(ArrayRaster(he, (mpp, mpp)), self.markers, shape)
        return planes if self.gains is None else (planes * self.gains[:, None, None]).clip(0, 1)


def _read(slide: Slide, field: Rect, mpp: float) -> Rgb:
    raster = from_pyramid(slide.levels, (mpp, mpp))
    zoom = PROTEIN_MPP / mpp
    rect = Rect(*(round(side * zoom) for side in (field.left, field.top, field.right, field.bottom)))
    return read(raster, rect & raster.extent)


def _fields_of(mask: Mask) -> Iterator[Rect]:
    """Each is cut down to those of its pieces that hold tissue."""
    for square in mask.extent.squares(_FIELD):
        if pieces := list(_with_tissue(square & mask.extent, _PIECE, mask)):
            lefts, tops, rights, bottoms = zip(*((p.left, p.top, p.right, p.bottom) for p in pieces), strict=True)
            yield Rect(min(lefts), min(tops), max(rights), max(bottoms))


def _with_tissue(rect: Rect, side: int, mask: Mask) -> Iterator[Rect]:
    for piece in (square & rect for square in rect.squares(side)):
        if min(piece.shape) >= _LEAST_SIDE and mask.touched_by(piece).mean() >= _LEAST_TISSUE:
            yield piece


def _fairly_chosen(fields: Sequence[Sequence[Rect]], most_mm2: float) -> list[list[Rect]]:
    """The slides take turns to give a field from anywhere on them, until there is enough."""
    random = np.random.default_rng(0)
    turns = []
    for slide, own in enumerate(fields):
        for turn, index in enumerate(random.permutation(len(own)).tolist()):
            turns.append((turn, slide, index))
    chosen: list[list[Rect]] = [[] for _ in fields]
    left_mm2 = most_mm2
    for _, slide, index in sorted(turns):
        field = fields[slide][index]
        chosen[slide].append(field)
        left_mm2 -= _mm2(field.area)
        if left_mm2 <= 0:
            break
    return chosen


def _mm2(protein_pixels: int) -> float:
    return protein_pixels * PROTEIN_MPP**2 / 1e6


def _held_back(examples: list[Example]) -> list[Example]:
    """A few, evenly spread, and at least one."""
    every = max(_HELD_EVERY, math.ceil(len(examples) / _MOST_HELD))
    first = min(every, len(examples)) // 2
    return examples[first::every]


def _balanced(examples: Sequence[Example]) -> list[Example]:
    """A slide is drawn by the square root of its area, so that one large slide does not drown the others."""
    area = sum(example.area for example in examples)
    return [replace(example, weight=area**-0.5) for example in examples]
