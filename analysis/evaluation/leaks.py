"""Scoring a model on slides that have no protein image: how much of each marker shows where it should not."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.predictors import ModelStainer
from multivstain.errors import MvsError
from multivstain.files import PathLike, bare_name
from multivstain.geometry import Rect
from multivstain.markers import position_of
from multivstain.runtime.staining import stain
from multivstain.slides.output.reader import Stained, open_stained
from multivstain.slides.raster import Rgb, read
from multivstain.slides.regions.annotations import Annotation, class_name, joined, read_annotations
from multivstain.slides.regions.outline import Outline
from multivstain.slides.resample import from_pyramid
from multivstain.slides.slide import Slide
from multivstain.tables import TABLE_SUFFIXES, plain_name, read_table
from multivstain.toml import as_struct, plain_keys, read_toml

EXAMPLE = '[panCK]\npresent = ["Epithelium"]\nabsent = ["Lymphoid", "Stroma"]'

_COLUMNS = {"he": ("slide",), "annotations": ("annotation", "geojson"), "mpp": ("he_mpp",)}
_BLOCK = 2048
_PICTURE_SIDE = 640
# Less is written as 0 in a uint8 stain.
_FAINTEST = 0.5 / 255


class Expectation(msgspec.Struct, forbid_unknown_fields=True):
    """The classes of annotation in which a marker belongs, and those in which it does not."""

    present: list[str]
    absent: list[str]


@dataclass(frozen=True)
class AnnotatedSlide:
    he: Path
    annotations: Path
    mpp: float | None = None


@dataclass(frozen=True)
class Leak:
    """A marker's means on one slide: in one class where it should be `absent`, and wherever it should be `present`."""

    marker: str
    kind: str
    absent: float
    present: float

    @property
    def metric(self) -> str:
        return f"leak_in_{plain_name(self.kind)}"

    @property
    def share(self) -> float:
        """NaN for a marker that is blank where it belongs, which has failed in another way."""
        return self.absent / self.present if self.present >= _FAINTEST else math.nan


@dataclass(frozen=True)
class Pictures:
    """Small pictures of the annotated part of a slide. `planes` is by marker."""

    he: Rgb
    planes: dict[str, NDArray[np.uint8]]
    width_um: float


@dataclass(frozen=True)
class SlideScore:
    slide: AnnotatedSlide
    leaks: list[Leak]
    pictures: Pictures


@dataclass(frozen=True)
class _ClassSums:
    """Each marker's sum over the stained pixels of one class of annotation, and the number of those pixels."""

    totals: NDArray[np.float64]
    pixel_count: int


def read_expectations(path: Path, markers: Sequence[str]) -> dict[str, Expectation]:
    """By marker, as the model spells it."""
    found = {}
    for key, fields in read_toml(path).items():
        position = position_of(key, markers)
        if position is None:
            raise MvsError(f"{path} names {key}, which the model lacks.\nChoose from {', '.join(markers)}.")
        marker = markers[position]
        if marker in found:
            raise MvsError(f"{path} names {marker} twice, in different spellings.\nRemove one.")
        found[marker] = _expectation(fields, marker, path)
    if not found:
        raise MvsError(f"{path} names no marker.\nWrite it as:\n{EXAMPLE}")
    return found


def _expectation(fields: object, marker: str, path: Path) -> Expectation:
    if not isinstance(fields, dict):
        raise MvsError(f"{path} does not say where {marker} is present and absent.\nWrite it as:\n{EXAMPLE}")
    # One class may be written without brackets.
    lists = {side: [value] if isinstance(value, str) else value for side, value in plain_keys(fields, path).items()}
    written = as_struct(lists, Expectation, source=f"{path}, marker {marker}")
    present = list(dict.fromkeys(map(class_name, written.present)))
    absent = list(dict.fromkeys(map(class_name, written.absent)))
    if not present or not absent or set(present) & set(absent):
        raise MvsError(f"{path}: {marker} needs classes on both sides, and none on both.\nWrite:\n{EXAMPLE}")
    return Expectation(present, absent)


def list_annotated(given: Sequence[PathLike], annotations: PathLike | None) -> list[AnnotatedSlide]:
    """Slides, or tables of them. Unless told, a slide's annotations lie beside it, under its name."""
    slides = []
    for path in map(Path, given):
        if path.suffix.lower() in TABLE_SUFFIXES:
            rows = read_table(path, required=("he", "annotations"), aliases=_COLUMNS)
            slides += [AnnotatedSlide(row.path("he"), row.file("annotations"), row.number("mpp")) for row in rows]
            continue
        drawn = Path(annotations) if annotations else path.with_name(f"{bare_name(path)}.geojson")
        if not drawn.is_file():
            raise MvsError(f"There is no file {drawn}, for the regions of {path}.\nGive it with --annotations.")
        slides.append(AnnotatedSlide(path, drawn))
    if annotations and [each.annotations for each in slides] != [Path(annotations)]:
        raise MvsError("--annotations is for one slide.\nGive more in a table, with the columns he and annotations.")
    return slides


def check_classes(slides: Sequence[AnnotatedSlide], expected: Mapping[str, Expectation]) -> None:
    """A misspelt class would otherwise pass as a leak that was never measured."""
    drawn = {each.kind for slide in slides for each in read_annotations(slide.annotations)}
    wanted = {kind for each in expected.values() for kind in (*each.present, *each.absent)}
    if missing := sorted(wanted - drawn):
        choices = ", ".join(sorted(drawn - {""})) or "none: no annotation has a class"
        raise MvsError(f"No annotation has the class {', '.join(missing)}.\nDraw one, or choose from {choices}.")


def score_slide(slide: AnnotatedSlide, stainer: ModelStainer, expected: Mapping[str, Expectation]) -> SlideScore:
    """The annotated regions are stained as `mvs-run` would."""
    model = stainer.model
    backend = stainer.backend
    drawn = read_annotations(slide.annotations)
    with Slide(slide.he, mpp=slide.mpp, colour=model.card.colour) as he, TemporaryDirectory() as scratch:
        if he.fingerprint() in model.card.training.slide_hashes:
            raise MvsError(f"{model.path.name} was taught on {slide.he}, which would flatter it.\nScore other slides.")
        path = stain(slide.he, model, scratch, mpp=slide.mpp, roi=slide.annotations, dtype="uint16", backend=backend)
        with open_stained(path) as stained:
            scale_x = he.mpp[0] / stained.metadata.mpp[0]
            scale_y = he.mpp[1] / stained.metadata.mpp[1]
            outlines = _by_class(drawn)
            sums = {kind: _sums(stained, outline.scaled(scale_x, scale_y)) for kind, outline in outlines.items()}
            leaks = list(_leaks(sums, stained.markers, expected))
            return SlideScore(slide, leaks, _pictures(he, stained, list(expected)))


def worst_leaks(scores: Sequence[SlideScore]) -> dict[tuple[str, str], float]:
    """By marker and metric: the highest on any slide, since a mean would hide the lab on which a model fails."""
    shares = defaultdict(list)
    for score in scores:
        for leak in score.leaks:
            shares[leak.marker, leak.metric].append(leak.share)
    return {key: max(values) for key, values in shares.items() if not np.isnan(values).any()}


def _by_class(drawn: Sequence[Annotation]) -> dict[str, Outline]:
    kinds = dict.fromkeys(each.kind for each in drawn)
    return {kind: Outline(joined(each for each in drawn if each.kind == kind)) for kind in kinds}


def _sums(stained: Stained, outline: Outline) -> _ClassSums:
    mask = stained.mask
    totals = np.zeros(len(stained.markers))
    pixel_count = 0
    reach = outline.reach() & mask.extent
    blocks = [square & reach for square in reach.squares(_BLOCK)] if reach else []
    for block in blocks:
        if not mask.touched_by(block).any():
            continue
        inside = outline.flags(block) & mask.pixels(block)
        if not inside.any():
            continue
        pixel_count += int(inside.sum())
        for channel in range(len(totals)):
            totals[channel] += stained.read(block, channel)[inside].sum() / stained.display_range[1]
    return _ClassSums(totals, pixel_count)


def _leaks(
    sums: Mapping[str, _ClassSums], markers: Sequence[str], expected: Mapping[str, Expectation]
) -> Iterator[Leak]:
    """Only classes that hold tissue on this slide count."""
    seen = {kind: of_class for kind, of_class in sums.items() if of_class.pixel_count}
    for marker, where in expected.items():
        present = [seen[kind] for kind in where.present if kind in seen]
        if not present:
            continue
        row = markers.index(marker)
        for kind in where.absent:
            if kind in seen:
                yield Leak(marker, kind, absent=_mean([seen[kind]], row), present=_mean(present, row))


def _mean(classes: Sequence[_ClassSums], row: int) -> float:
    total = sum(of_class.totals[row] for of_class in classes)
    pixel_count = sum(of_class.pixel_count for of_class in classes)
    return float(total / pixel_count)


def _pictures(he: Slide, stained: Stained, markers: Sequence[str]) -> Pictures:
    assert stained.mask.outline is not None
    annotated = stained.mask.outline.reach() & stained.mask.extent
    halvings = int(math.log2(max(annotated.shape) / _PICTURE_SIDE))
    level = min(max(0, halvings), len(stained.levels) - 1)
    _, level_height, level_width = stained.levels[level].shape
    rect = annotated.on_grid(2**level) & Rect.sized(level_width, level_height)
    gain = 255 / stained.display_range[1]
    planes = {}
    for name in markers:
        plane = stained.read(rect, stained.markers.index(name), level)
        planes[name] = np.asarray(cv2.convertScaleAbs(plane, alpha=gain), np.uint8)
    mpp = stained.metadata.mpp[0] * 2**level, stained.metadata.mpp[1] * 2**level
    small_he = from_pyramid(he.levels, mpp)
    return Pictures(read(small_he, rect & small_he.extent), planes, width_um=rect.width * mpp[0])
