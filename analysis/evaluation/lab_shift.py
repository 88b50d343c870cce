"""How far a model's stain moves when the same section has another lab's colours."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.predictors import ModelStainer
from multivstain.slides.other_labs import colouring_of
from multivstain.slides.raster import ArrayRaster

# Each field is stained five times, so they are few and small.
MOST_FIELDS = 24
FIELD_UM = 256

LABS = {
    "pale": colouring_of(haematoxylin=0.6, eosin=0.6),
    "dark": colouring_of(haematoxylin=1.4, eosin=1.4),
    "violet": colouring_of(haematoxylin=1.1, eosin_moved=0.4),
    "pink": colouring_of(haematoxylin=0.7, eosin=1.4, haematoxylin_moved=0.15),
}


@dataclass(frozen=True)
class Movement:
    """Sums over pixels: of each marker, and labs × markers of how far it moves. They add up."""

    amount: NDArray[np.float64]
    moved: NDArray[np.float64]

    def __add__(self, other: "Movement") -> "Movement":
        return Movement(self.amount + other.amount, self.moved + other.moved)

    @property
    def shift(self) -> NDArray[np.float64]:
        """In the lab that moves it most, as a share of the marker's own amount. NaN for a blank marker."""
        return np.asarray(self.moved.max(axis=0) / np.where(self.amount > 0, self.amount, np.nan))


def movement_of(stainer: ModelStainer, fields: Iterable[ArrayRaster]) -> Movement:
    """For all of the model's markers, in its order."""
    model = stainer.model
    count = len(stainer.markers)
    total = Movement(np.zeros(count), np.zeros((len(LABS), count)))
    for field in fields:
        versions = field.pixels, *(colouring.apply(field.pixels) for colouring in LABS.values())
        own, *others = (model.predict(rgb, field.mpp[0], backend=stainer.backend) for rgb in versions)
        total += Movement(own.sum(axis=(1, 2), dtype=np.float64), np.abs(others - own).sum(axis=(2, 3)))
    return total
