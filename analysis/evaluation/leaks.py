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
import shapely
from numpy.typing import NDArray

from multivstain.analysis.evaluation.lab_shift import FIELD_UM
from multivstain.analysis.predictors import ModelStainer
from multivstain.errors import MvsError
from multivstain.files import PathLike, bare_name
from multivstain.geometry import Rect
from multivstain.runtime.staining import stain
from multivstain.slides.output.reader import Stained, open_stained
from multivstain.slides.raster import ArrayRaster, Rgb, read
from multivstain.slides.regions.annotations import IGNORE, Annotation, class_name, joined, read_annotations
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
class SlideScore:
    """`he` and `planes` are small pictures of the annotated part, and `um` is their width."""

    slide: AnnotatedSlide
    leaks: list[Leak]
    he: Rgb
    planes: dict[str, NDArray[np.uint8]]
    um: float


def read_expectations(path: Path, markers: Sequence[str]) -> dict[str, Expectation]:
    """By marker, as the model spells it."""
    spelt = {plain_name(name): name for name in markers}
    found = {}
    for key, fields in read_toml(path).items():
        if key not in spelt:
            raise MvsError(f"{path} names {key}, which the model lacks.\nChoose from {', '.join(markers)}.")
        if not isinstance(fields, dict):
            raise MvsError(f"{path} does not say where {spelt[key]} is present and absent.\nWrite it as:\n{EXAMPLE}")
        listed = {name: [v] if isinstance(v, str) else v for name, v in plain_keys(fields, path).items()}
        said = as_struct(listed, Expectation, source=f"{path}, marker {spelt[key]}")
        present, absent = (list(dict.fromkeys(map(class_name, names))) for names in (said.present, said.absent))
        if not present or not absent or set(present) & set(absent):
            raise MvsError(f"{path}: {spelt[key]} needs classes on both sides, and none on both.\nWrite:\n{EXAMPLE}")
        found[spelt[key]] = Expectation(present, absent)
    if not found:
        raise MvsError(f"{path} names no marker.\nWrite it as:\n{EXAMPLE}")
    return found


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
        raise MvsError(
            f"No annotation has the class {', '.join(missing)}.\n"
            f"Draw one, or choose from {', '.join(sorted(drawn - {''})) or 'none: no annotation has a class'}."
        )


def score_slide(slide: AnnotatedSlide, stainer: ModelStainer, expected: Mapping[str, Expectation]) -> SlideScore:
    """The annotated regions are stained as `mvs-run` would."""
    model = stainer.model
    drawn = read_annotations(slide.annotations)
    with Slide(slide.he, mpp=slide.mpp, colour=model.card.colour) as he, TemporaryDirectory() as scratch:
        if he.fingerprint() in model.card.training.slide_hashes:
            raise MvsError(f"{model.path.name} was taught on {slide.he}, which would flatter it.\nScore other slides.")
        options = {"mpp": slide.mpp, "roi": slide.annotations, "dtype": "uint16", "backend": stainer.backend}
        with open_stained(stain(slide.he, model, scratch, **options)) as stained:  # type: ignore[arg-type]
            scale = he.mpp[0] / stained.metadata.mpp[0], he.mpp[1] / stained.metadata.mpp[1]
            sums = {kind: _sums(stained, outline.scaled(*scale)) for kind, outline in _by_class(drawn).items()}
            leaks = list(_leaks(sums, stained.markers, expected))
            return SlideScore(slide, leaks, *_pictures(he, stained, list(expected)))


def fields_of(slide: AnnotatedSlide, stainer: ModelStainer, count: int) -> Iterator[ArrayRaster]:
    """Squares of H&E, around annotations from all through the file."""
    drawn = [each for each in read_annotations(slide.annotations) if each.kind != IGNORE]
    with Slide(slide.he, mpp=slide.mpp, colour=stainer.model.card.colour) as he:
        finest = he.levels[0]
        reach = round(FIELD_UM / 2 / he.mpp[0])
        for each in drawn[:: math.ceil(len(drawn) / count)]:
            x, y = map(int, shapely.get_coordinates(each.shape.representative_point())[0])
            if square := Rect(x, y, x, y).grown(reach, reach) & finest.extent:
                yield ArrayRaster(read(finest, square), finest.mpp)


def worst_leaks(scores: Sequence[SlideScore]) -> dict[tuple[str, str], float]:
    """By marker and metric: the highest on any slide, since a mean would hide the lab on which a model fails."""
    shares = defaultdict(list)
    for leak in (leak for score in scores for leak in score.leaks):
        shares[leak.marker, leak.metric].append(leak.share)
    return {key: max(values) for key, values in shares.items() if not np.isnan(values).any()}


def _by_class(drawn: Sequence[Annotation]) -> dict[str, Outline]:
    kinds = dict.fromkeys(each.kind for each in drawn)
    return {kind: Outline(joined(each for each in drawn if each.kind == kind)) for kind in kinds}


def _sums(stained: Stained, outline: Outline) -> NDArray[np.float64]:
    """Of each marker over the stained pixels inside, and last their number."""
    mask = stained.mask
    sums = np.zeros(len(stained.markers) + 1)
    reach = outline.reach() & mask.extent
    for block in (cell & reach for cell in reach.squares(_BLOCK)) if reach else ():
        if mask.touched_by(block).any() and (inside := outline.flags(block) & mask.pixels(block)).any():
            planes = (stained.read(block, channel) for channel in range(len(stained.markers)))
            sums += [*(plane[inside].sum() / stained.display_range[1] for plane in planes), inside.sum()]
    return sums


def _leaks(
    sums: Mapping[str, NDArray[np.float64]], markers: Sequence[str], expected: Mapping[str, Expectation]
) -> Iterator[Leak]:
    seen = {kind: each for kind, each in sums.items() if each[-1]}
    for marker, where in expected.items():
        if not (present := [seen[kind] for kind in where.present if kind in seen]):
            continue
        row = markers.index(marker)
        total = np.sum(present, axis=0)
        for kind in (kind for kind in where.absent if kind in seen):
            yield Leak(marker, kind, float(seen[kind][row] / seen[kind][-1]), float(total[row] / total[-1]))


def _pictures(he: Slide, stained: Stained, markers: Sequence[str]) -> tuple[Rgb, dict[str, NDArray[np.uint8]], float]:
    assert stained.mask.outline is not None
    whole = stained.mask.outline.reach() & stained.mask.extent
    level = min(len(stained.levels) - 1, max(0, int(math.log2(max(whole.shape) / _PICTURE_SIDE))))
    rect = whole.on_grid(2**level) & Rect.sized(*stained.levels[level].shape[:0:-1])
    mpp = stained.metadata.mpp[0] * 2**level, stained.metadata.mpp[1] * 2**level
    small = from_pyramid(he.levels, mpp)
    gain = 255 / stained.display_range[1]
    planes = {
        name: np.asarray(
            cv2.convertScaleAbs(stained.read(rect, stained.markers.index(name), level), alpha=gain), np.uint8
        )
        for name in markers
    }
    return read(small, rect & small.extent), planes, rect.width * mpp[0]
