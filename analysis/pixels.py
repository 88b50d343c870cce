"""Comparing predicted and true markers pixel by pixel, pooled over any number of images."""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class PixelSums:
    """Sums over pixels, with one value for each marker. Those of several images add up."""

    count: Floats
    predicted: Floats
    true: Floats
    predicted_squares: Floats
    true_squares: Floats
    products: Floats

    @classmethod
    def none(cls) -> PixelSums:
        """The sums of no pixels, to which those of any number of markers can be added."""
        return cls(*np.zeros((len(fields(cls)), 1)))

    @classmethod
    def of(cls, predicted: NDArray[np.floating], true: NDArray[np.floating]) -> PixelSums:
        """The first axis of both is the marker."""
        by_marker = []
        for predicted_plane, true_plane in zip(predicted, true, strict=True):
            x = predicted_plane.astype(np.float64).ravel()
            y = true_plane.astype(np.float64).ravel()
            by_marker.append([len(x), x.sum(), y.sum(), x @ x, y @ y, x @ y])
        return cls(*np.transpose(by_marker))

    def __add__(self, other: PixelSums) -> PixelSums:
        return PixelSums(**{name: own + getattr(other, name) for name, own in vars(self).items()})

    @property
    def predicted_varies(self) -> NDArray[np.bool_]:
        return self._predicted_variance > _LEAST_VARIANCE

    @property
    def true_varies(self) -> NDArray[np.bool_]:
        return self._true_variance > _LEAST_VARIANCE

    @property
    def pearson(self) -> Floats:
        """NaN where either image is constant."""
        covariance = self.products / self.count - (self.predicted / self.count) * (self.true / self.count)
        both_vary = self.predicted_varies & self.true_varies
        return covariance / np.sqrt(np.where(both_vary, self._predicted_variance * self._true_variance, np.nan))

    @property
    def mse(self) -> Floats:
        squared_error = self.predicted_squares - 2 * self.products + self.true_squares
        return np.asarray((squared_error / self.count).clip(min=0))

    @property
    def _predicted_variance(self) -> Floats:
        return self.predicted_squares / self.count - np.square(self.predicted / self.count)

    @property
    def _true_variance(self) -> Floats:
        return self.true_squares / self.count - np.square(self.true / self.count)
