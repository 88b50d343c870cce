"""Each cell's mean of each marker, as cells × markers, and how markers go together from cell to cell."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, stats

from multivstain.analysis.cells.nuclei import Points
from multivstain.slides.pair_images import Planes
from multivstain.slides.raster import Mpp

CELL_DIAMETER_UM = 10
# A rank correlation of fewer cells is noise.
LEAST_CELLS = 10

Labels = NDArray[np.integer]
Means = NDArray[np.float64]


class Discs:
    """The pixels within half a cell's diameter of each centre's pixel, in an image of `shape`.

    Those outside the image, or where `counted` is false, are left out.
    """

    def __init__(
        self, shape: tuple[int, ...], centres_um: Points, mpp: Mpp, counted: NDArray[np.bool_] | None = None
    ) -> None:
        reach = int(CELL_DIAMETER_UM / 2 / min(mpp))
        height, width = shape
        dy, dx = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
        near = np.hypot(dx * mpp[0], dy * mpp[1]) <= CELL_DIAMETER_UM / 2
        # Cells × pixels.
        x = np.floor(centres_um[:, 0, None] / mpp[0]).astype(int) + dx[near]
        y = np.floor(centres_um[:, 1, None] / mpp[1]).astype(int) + dy[near]
        self._pixels = y.clip(0, height - 1) * width + x.clip(0, width - 1)
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        if counted is not None:
            inside &= counted.take(self._pixels)
        self._weights = inside.astype(np.float32)
        self._counts = self._weights.sum(axis=1, dtype=np.float64)

    def values(self, plane: NDArray[Any]) -> Planes:
        """Cells × pixels."""
        return np.asarray(plane.take(self._pixels), np.float32)

    def mean(self, values: Planes) -> Means:
        return np.asarray((values * self._weights).sum(axis=1, dtype=np.float64) / self._counts)


def disc_means(planes: Planes, centres_um: Points, mpp: float) -> Means:
    discs = Discs(planes.shape[1:], centres_um, (mpp, mpp))
    return np.column_stack([discs.mean(discs.values(plane)) for plane in planes])


def mask_means(planes: Planes, labels: Labels) -> Means:
    """Over each label above 0, in the labels' order."""
    present = np.unique(labels[labels > 0])
    means = [ndimage.mean(plane, labels, present) if len(present) else np.empty(0) for plane in planes]
    return np.asarray(np.column_stack(means), np.float64)


def mask_centres(labels: Labels, mpp: tuple[float, float]) -> Points:
    xy_planes = np.indices(labels.shape, np.float32)[::-1]
    return (mask_means(xy_planes, labels) + 0.5) * mpp


def as_labels(image: NDArray[np.generic]) -> Labels:
    """A mask that only tells cells from background is split into its connected parts."""
    labels = image.astype(np.int64)
    if len(np.unique(labels[labels > 0])) == 1:
        _, parts = cv2.connectedComponents((labels > 0).view(np.uint8), connectivity=4)
        return np.asarray(parts, np.int64)
    return labels


def coexpression(means: Means) -> Means:
    """Spearman's correlation of each pair of markers, in the order of `numpy.triu_indices`. NaN where undefined."""
    first, second = np.triu_indices(means.shape[1], 1)
    if len(means) < LEAST_CELLS:
        return np.full(len(first), np.nan)
    # Rounding keeps float noise from ranking cells that are equal.
    ranks = stats.rankdata(means.round(7), axis=0) - (len(means) + 1) / 2
    norms = np.linalg.norm(ranks, axis=0)
    units = ranks / np.where(norms > 0, norms, np.nan)
    return np.asarray((units.T @ units)[first, second])
