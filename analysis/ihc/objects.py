"""From one stain's amounts to its mask, and from two masks to the counts behind Jaccard, precision and recall."""

from dataclasses import astuple, dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from skimage.filters import threshold_otsu

from multivstain.analysis.ihc.unmixing import LEAST_AMOUNT
from multivstain.geometry import Rect
from multivstain.workers import Spread

# Amounts are kept as uint8, with this many levels for an absorbance of 1.
LEVELS = 64

# Of the pixel's total. Less is what a dark pixel of another stain leaks.
_LEAST_SHARE = 0.3
_TILE = 2048
_MARGIN_UM = 40

Flags = NDArray[np.bool_]
Amounts = NDArray[np.uint8]


@dataclass(frozen=True)
class Sizes:
    """Of one object, as the diameter of a disc of equal area. Clumps are first split at their necks."""

    least_um: float
    most_um: float


@dataclass(frozen=True)
class Counts:
    """Objects or pixels in each image, and how many of those overlap something in the other. They add up."""

    real: int = 0
    real_found: int = 0
    virtual: int = 0
    virtual_right: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def recall(self) -> float | None:
        return self.real_found / self.real if self.real else None

    @property
    def precision(self) -> float | None:
        return self.virtual_right / self.virtual if self.virtual else None

    @property
    def jaccard(self) -> float | None:
        union = self.real + self.virtual - self.real_found
        return self.real_found / union if union else None


def stained(amounts: Amounts, stain: int) -> Flags:
    """Otsu's threshold on stains × height × width. Otsu splits noise too, so it never goes below a real stain."""
    own = amounts[stain]
    histogram = cv2.calcHist([own], [0], None, [256], [0, 256]).ravel()
    otsu = threshold_otsu(hist=histogram) if np.count_nonzero(histogram) > 1 else 0  # type: ignore[no-untyped-call]
    share = _LEAST_SHARE / (1 - _LEAST_SHARE)
    others = np.zeros_like(own)
    for other in (plane for index, plane in enumerate(amounts) if index != stain):
        cv2.addWeighted(others, 1, other, share, 0, dst=others)
    return np.asarray((own > max(otsu, LEAST_AMOUNT * LEVELS)) & (own > others))


def pixel_counts(real: Flags, virtual: Flags) -> Counts:
    in_real, in_virtual, both = (int(np.count_nonzero(mask)) for mask in (real, virtual, real & virtual))
    return Counts(in_real, both, in_virtual, both)


def object_counts(real: Flags, virtual: Flags, sizes: Sizes, mpp: float, spread: Spread) -> tuple[Counts, list[Flags]]:
    """Also each mask, less what is of the wrong size. An object belongs to the tile that holds its centre."""
    extent = Rect.sized(*real.shape[::-1])
    margin = round(_MARGIN_UM / mpp)
    kept = [np.zeros_like(real), np.zeros_like(virtual)]

    def count(tile: Rect) -> Counts:
        core = tile & extent
        around = tile.grown(margin, margin) & extent
        numbers = []
        found = [_objects(mask[around.slices], sizes, mpp) for mask in (real, virtual)]
        for (labels, centres), (others, _), result in zip(found, found[::-1], kept, strict=True):
            x, y = (centres + np.array([around.left, around.top])).T
            own = (core.left <= x) & (x < core.right) & (core.top <= y) & (y < core.bottom)
            touched = np.bincount(labels[others > 0], minlength=len(centres)) > 0
            numbers += [int(own.sum()), int((own & touched).sum())]
            result[core.slices] = labels[core.within(around)] > 0
        return Counts(*numbers)

    return sum(spread(count, extent.squares(_TILE)), Counts()), kept


def _objects(mask: Flags, sizes: Sizes, mpp: float) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Labels, and each label's centre: NaN for the background and for whatever was dropped."""
    side = 2 * max(1, round(sizes.least_um / mpp / 2)) + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    # Closing fills the pale inside of a nucleus.
    solid = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    depth = cv2.GaussianBlur(cv2.distanceTransform(solid, cv2.DIST_L2, 5), (0, 0), 0.75 / mpp)
    cores = (depth >= cv2.dilate(depth, disc, iterations=2) - 0.25 / mpp) & (solid > 0)
    labels = np.asarray(cv2.distanceTransformWithLabels((~cores).view(np.uint8), cv2.DIST_L2, 3)[1] * solid, np.int32)
    rows, columns = labels.nonzero()
    areas, x, y = (np.bincount(labels[rows, columns], weights, 1) for weights in (None, columns, rows))
    diameters = 2 * mpp * np.sqrt(areas / np.pi)
    fits = (sizes.least_um <= diameters) & (diameters <= sizes.most_um)
    return labels * fits[labels], np.column_stack([x, y]) / np.where(fits, areas, np.nan)[:, None]
