"""Comparing predicted and true markers pixel by pixel, pooled over any number of images."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class PixelSums:
    """For each marker, the sums of 1, x, y, x², y² and xy, where x is predicted and y is true. Images add up."""

    sums: Floats

    @classmethod
    def none(cls) -> "PixelSums":
        return cls(np.zeros((6, 1)))

    @classmethod
    def of(cls, predicted: NDArray[np.floating], true: NDArray[np.floating]) -> "PixelSums":
        """Both are markers × height × width."""

        def of_marker(x: Floats, y: Floats) -> list[float]:
            return [len(x), x.sum(), y.sum(), float(x @ x), float(y @ y), float(x @ y)]

        planes = ((plane.astype(np.float64).ravel() for plane in pair) for pair in zip(predicted, true, strict=True))
        return cls(np.array([of_marker(*pair) for pair in planes]).T)

    def __add__(self, other: "PixelSums") -> "PixelSums":
        return PixelSums(self.sums + other.sums)

    @property
    def predicted_varies(self) -> NDArray[np.bool_]:
        return self._moments[0] > _LEAST_VARIANCE

    @property
    def true_varies(self) -> NDArray[np.bool_]:
        return self._moments[1] > _LEAST_VARIANCE

    @property
    def pearson(self) -> Floats:
        """NaN where either image is constant."""
        xx, yy, xy = self._moments
        return xy / np.sqrt(np.where(self.predicted_varies & self.true_varies, xx * yy, np.nan))

    @property
    def mse(self) -> Floats:
        count, _, _, xx, yy, xy = self.sums
        return np.asarray(((xx - 2 * xy + yy) / count).clip(min=0))

    @property
    def _moments(self) -> tuple[Floats, Floats, Floats]:
        x, y, xx, yy, xy = self.sums[1:] / self.sums[0]
        return xx - x * x, yy - y * y, xy - x * y
