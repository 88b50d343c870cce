"""Each cell's mean of each marker, as cells × markers, and how markers go together from cell to cell."""

from typing import Any

import cv2
import numpy as np
import scipy
from numpy.typing import NDArray

from multivstain.analysis.cells.outlines import Outlines
from multivstain.analysis.cells.stars import Points, Stars
from multivstain.slides.pair_images import Planes
from multivstain.slides.raster import Mpp

# With its corners this far out, a star's sides just clear a circle of 5 µm.
_DISC_CORNER_UM = 5.11
# A rank correlation of fewer cells is noise.
LEAST_CELLS = 10

Labels = NDArray[np.integer]
Means = NDArray[np.float64]


class Footprints:
    """For each of `outlines`, which are in pixels of an image of `shape`: the pixels whose centres lie inside it.

    Those where `counted` is false are left out. An outline without any pixel takes the one under its anchor.
    Along a row, a sum is the difference of two running sums. So only the places where rows cross an outline are needed.
    """

    def __init__(self, outlines: Outlines, shape: tuple[int, ...], counted: NDArray[np.bool_] | None = None) -> None:
        height, width = shape
        x, y = (outlines.corners() - 0.5).T
        ahead = outlines.following
        first_rows = np.ceil(y).astype(np.intp).clip(0, height)
        rises = first_rows[ahead] - first_rows
        crossings = np.abs(rises)
        sides = np.repeat(np.arange(len(x)), crossings)
        rows = (
            np.arange(len(sides)) + (np.minimum(first_rows, first_rows[ahead]) + crossings - crossings.cumsum())[sides]
        )
        ends = ahead[sides]
        crossed_x = x[sides] + (rows - y[sides]) * (x[ends] - x[sides]) / (y[ends] - y[sides])
        places = rows * (width + 1) + np.ceil(crossed_x).astype(np.intp).clip(0, width)
        firsts = np.concatenate([[0], crossings.cumsum()])[outlines.starts]
        signs = np.sign(rises)[sides].astype(np.float64)
        self._crossings = scipy.sparse.csr_array((signs, places, firsts), (len(outlines), height * (width + 1)))
        self._counts = self._sums(running_sums(np.ones(shape, np.uint8) if counted is None else counted.view(np.uint8)))
        columns, rows = np.floor(outlines.anchors).astype(np.intp).clip(0, (width - 1, height - 1)).T
        self._anchors = rows * (width + 1) + columns

    def means(self, running: NDArray[np.float64]) -> Means:
        """From the `running_sums` of a plane that is zero where it is not counted."""
        flat = running.ravel()
        at_anchors = flat[self._anchors + 1] - flat[self._anchors]
        return np.asarray(np.divide(self._sums(running), self._counts, out=at_anchors, where=self._counts != 0))

    def _sums(self, running: NDArray[np.float64]) -> Means:
        return np.asarray(self._crossings @ running.ravel())


def running_sums(plane: NDArray[Any]) -> NDArray[np.float64]:
    """For each row, and each column up to one past the last: the sum of the pixels to its left."""
    table = cv2.integral(plane, sdepth=cv2.CV_64F)
    return np.asarray(table[1:] - table[:-1], np.float64)


def outline_means(planes: Planes, outlines_um: Outlines, mpp: float) -> Means:
    footprints = Footprints(outlines_um.placed(1 / mpp), planes.shape[1:])
    return np.column_stack([footprints.means(running_sums(plane)) for plane in planes])


def discs(centres_um: Points, mpp: Mpp) -> Outlines:
    """The paper's pseudo-cells: the pixels within 5 µm of each centre's pixel."""
    middles = (np.floor(centres_um / mpp) + 0.5) * mpp
    return Outlines.of_stars(Stars.discs(middles, _DISC_CORNER_UM))


def disc_means(planes: Planes, centres_um: Points, mpp: float) -> Means:
    return outline_means(planes, discs(centres_um, (mpp, mpp)), mpp)


def mask_means(planes: Planes, labels: Labels) -> Means:
    """Over each label above 0, in the labels' order."""
    present = np.unique(labels[labels > 0])
    means = [scipy.ndimage.mean(plane, labels, present) if len(present) else np.empty(0) for plane in planes]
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
    ranks = scipy.stats.rankdata(means.round(7), axis=0) - (len(means) + 1) / 2
    norms = np.linalg.norm(ranks, axis=0)
    units = ranks / np.where(norms > 0, norms, np.nan)
    return np.asarray((units.T @ units)[first, second])
