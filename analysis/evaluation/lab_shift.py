"""How far a model's stain moves when the same section has another lab's colours."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from multivstain.analysis.evaluation.fold import Fold
from multivstain.analysis.evaluation.intervals import Figures, figures_of
from multivstain.analysis.evaluation.leaks import AnnotatedSlide
from multivstain.analysis.predictors import ModelStainer
from multivstain.card import Colour
from multivstain.geometry import Rect
from multivstain.slides.other_labs import colouring_of
from multivstain.slides.pair_images import read_pair
from multivstain.slides.raster import ArrayRaster, read
from multivstain.slides.regions.annotations import IGNORE, read_annotations
from multivstain.slides.slide import Slide, read_rgb

# Each field is stained five times, so they are few and small.
_MOST_FIELDS = 24
_FIELD_UM = 256

LABS = {
    "pale": colouring_of(haematoxylin=0.6, eosin=0.6),
    "dark": colouring_of(haematoxylin=1.4, eosin=1.4),
    "violet": colouring_of(haematoxylin=1.1, eosin_moved=0.4),
    "pink": colouring_of(haematoxylin=0.7, eosin=1.4, haematoxylin_moved=0.15),
}


@dataclass(frozen=True)
class Movement:
    """Sums over pixels, which add up: the `amount` of each marker, and how far it `moved`, as labs × markers."""

    amount: NDArray[np.float64]
    moved: NDArray[np.float64]

    def __add__(self, other: Movement) -> Movement:
        return Movement(self.amount + other.amount, self.moved + other.moved)

    @property
    def shift(self) -> NDArray[np.float64]:
        """In the lab that moves it most, as a share of the marker's own amount. NaN for a blank marker."""
        return np.asarray(self.moved.max(axis=0) / np.where(self.amount > 0, self.amount, np.nan))


def lab_shift(name: str, first: ModelStainer, folds: Sequence[Fold], slides: Sequence[AnnotatedSlide]) -> Figures:
    """Pooled over the slides, and over each fold's own model and regions. `first` is the model of the first fold."""
    movement = movement_of(first, _fields_of_slides(slides, first.model.card.colour))
    for fold in folds:
        stainer = fold.given[name]
        if isinstance(stainer, ModelStainer) and stainer.markers == first.markers:
            movement += movement_of(stainer, _fields_of_pairs(fold, stainer.model.card.colour))
    if not folds:
        return figures_of({"lab_shift": movement.shift}, first.markers)
    markers = folds[0].markers
    rows = [first.row_of(marker) for marker in markers]
    return figures_of({"lab_shift": movement.shift[rows]}, [marker.name for marker in markers])


def movement_of(stainer: ModelStainer, fields: Iterable[ArrayRaster]) -> Movement:
    """For all of the model's markers, in its order."""
    model = stainer.model
    count = len(stainer.markers)
    total = Movement(np.zeros(count), np.zeros((len(LABS), count)))
    for field in fields:
        mpp = field.mpp[0]
        recoloured = [colouring.apply(field.pixels) for colouring in LABS.values()]
        own = model.predict(field.pixels, mpp, backend=stainer.backend)
        in_labs = np.array([model.predict(rgb, mpp, backend=stainer.backend) for rgb in recoloured])
        total += Movement(amount=own.sum(axis=(1, 2), dtype=np.float64), moved=np.abs(in_labs - own).sum(axis=(2, 3)))
    return total


def _fields_of_pairs(fold: Fold, colour: Colour) -> Iterator[ArrayRaster]:
    """The middles of some of the scored regions."""
    step = math.ceil(len(fold.scored) / _MOST_FIELDS)
    for pair in fold.scored[::step]:
        he = read_pair(pair, fold.markers).scanned
        pixels = he.pixels if colour == pair.colour else read_rgb(pair.he, colour)
        square = _field_around(he.extent.width // 2, he.extent.height // 2, he.mpp[0]) & he.extent
        yield ArrayRaster(pixels[square.slices], he.mpp)


def _fields_of_slides(slides: Sequence[AnnotatedSlide], colour: Colour) -> Iterator[ArrayRaster]:
    """Squares of H&E, around annotations from all through each slide's file."""
    for slide in slides:
        drawn = [annotation for annotation in read_annotations(slide.annotations) if annotation.kind != IGNORE]
        fields_per_slide = math.ceil(_MOST_FIELDS / len(slides))
        step = math.ceil(len(drawn) / fields_per_slide)
        with Slide(slide.he, mpp=slide.mpp, colour=colour) as he:
            finest = he.levels[0]
            for annotation in drawn[::step]:
                x, y = shapely.get_coordinates(annotation.shape.representative_point())[0]
                square = _field_around(int(x), int(y), he.mpp[0]) & finest.extent
                if square:
                    yield ArrayRaster(read(finest, square), finest.mpp)


def _field_around(x: int, y: int, mpp: float) -> Rect:
    reach = round(_FIELD_UM / 2 / mpp)
    return Rect(x, y, x, y).grown(reach, reach)
