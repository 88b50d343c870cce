"""From one stain's amounts to its mask, and from two masks to the counts behind Jaccard, precision and recall."""

from dataclasses import dataclass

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
# An object's core is a peak of the distance to its edge, after this much blur and to within this much.
_DEPTH_BLUR_UM = 0.75
_PEAK_TOLERANCE_UM = 0.25

Flags = NDArray[np.bool_]
Amounts = NDArray[np.uint8]


@dataclass(frozen=True)
class Sizes:
    """Of one object, as the diameter of a disc of equal area. Clumps are first split at their necks."""

    least_um: float
    most_um: float


@dataclass(frozen=True)
class Overlap:
    """Objects or pixels in each image, and how many of those overlap something in the other. They add up."""

    real: int = 0
    real_found: int = 0
    virtual: int = 0
    virtual_right: int = 0

    def __add__(self, other: Overlap) -> Overlap:
        return Overlap(
            real=self.real + other.real,
            real_found=self.real_found + other.real_found,
            virtual=self.virtual + other.virtual,
            virtual_right=self.virtual_right + other.virtual_right,
        )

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


@dataclass(frozen=True)
class _Objects:
    """A label image, and the (x, y) centre of each label: NaN for the background and for whatever was dropped."""

    labels: NDArray[np.int32]
    centres: NDArray[np.float64]

    def centred_in(self, core: Rect, around: Rect) -> Flags:
        """One flag for each label. `around` is where the label image lies."""
        x, y = (self.centres + np.array([around.left, around.top])).T
        return np.asarray((core.left <= x) & (x < core.right) & (core.top <= y) & (y < core.bottom))

    def touching(self, others: _Objects) -> Flags:
        """One flag for each label."""
        return np.bincount(self.labels[others.labels > 0], minlength=len(self.centres)) > 0


def stained(amounts: Amounts, stain: int) -> Flags:
    """Otsu's threshold on stains × height × width. Otsu splits noise too, so it never goes below a real stain."""
    own = amounts[stain]
    histogram = cv2.calcHist([own], [0], None, [256], [0, 256]).ravel()
    otsu = threshold_otsu(hist=histogram) if np.count_nonzero(histogram) > 1 else 0  # type: ignore[no-untyped-call]
    # What this stain must exceed to have its least share of the pixel's total.
    least_by_share = np.zeros_like(own)
    ratio = _LEAST_SHARE / (1 - _LEAST_SHARE)
    for index, other in enumerate(amounts):
        if index != stain:
            cv2.addWeighted(least_by_share, 1, other, ratio, 0, dst=least_by_share)
    return np.asarray((own > max(otsu, LEAST_AMOUNT * LEVELS)) & (own > least_by_share))


def pixel_counts(real: Flags, virtual: Flags) -> Overlap:
    both = _count(real & virtual)
    return Overlap(real=_count(real), real_found=both, virtual=_count(virtual), virtual_right=both)


def object_counts(
    real: Flags, virtual: Flags, sizes: Sizes, mpp: float, spread: Spread
) -> tuple[Overlap, tuple[Flags, Flags]]:
    """The counts, and both masks less what is of the wrong size. An object belongs to the tile with its centre."""
    height, width = real.shape
    extent = Rect.sized(width, height)
    margin = round(_MARGIN_UM / mpp)
    kept_real = np.zeros_like(real)
    kept_virtual = np.zeros_like(virtual)

    def count_tile(tile: Rect) -> Overlap:
        core = tile & extent
        around = tile.grown(margin, margin) & extent
        in_real = _objects(real[around.slices], sizes, mpp)
        in_virtual = _objects(virtual[around.slices], sizes, mpp)
        kept_real[core.slices] = in_real.labels[core.within(around)] > 0
        kept_virtual[core.slices] = in_virtual.labels[core.within(around)] > 0
        own_real = in_real.centred_in(core, around)
        own_virtual = in_virtual.centred_in(core, around)
        return Overlap(
            real=_count(own_real),
            real_found=_count(own_real & in_real.touching(in_virtual)),
            virtual=_count(own_virtual),
            virtual_right=_count(own_virtual & in_virtual.touching(in_real)),
        )

    by_tile = spread(count_tile, extent.squares(_TILE))
    return sum(by_tile, Overlap()), (kept_real, kept_virtual)


def _count(flags: Flags) -> int:
    return int(np.count_nonzero(flags))


def _objects(mask: Flags, sizes: Sizes, mpp: float) -> _Objects:
    labels = _split_at_necks(mask, sizes.least_um, mpp)
    rows, columns = labels.nonzero()
    owners = labels[rows, columns]
    areas = np.bincount(owners, minlength=1)
    diameters_um = 2 * mpp * np.sqrt(areas / np.pi)
    fits = (sizes.least_um <= diameters_um) & (diameters_um <= sizes.most_um)
    x_sums = np.bincount(owners, weights=columns, minlength=1)
    y_sums = np.bincount(owners, weights=rows, minlength=1)
    centres = np.column_stack([x_sums, y_sums]) / np.where(fits, areas, np.nan)[:, None]
    return _Objects(labels * fits[labels], centres)


def _split_at_necks(mask: Flags, least_um: float, mpp: float) -> NDArray[np.int32]:
    """A label image, in which each pixel of the mask belongs to the nearest core."""
    side = 2 * max(1, round(least_um / mpp / 2)) + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    # Closing fills the pale inside of a nucleus.
    solid = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    depth = cv2.GaussianBlur(cv2.distanceTransform(solid, cv2.DIST_L2, 5), (0, 0), _DEPTH_BLUR_UM / mpp)
    deepest_nearby = cv2.dilate(depth, disc, iterations=2)
    cores = (depth >= deepest_nearby - _PEAK_TOLERANCE_UM / mpp) & (solid > 0)
    _, nearest_core = cv2.distanceTransformWithLabels((~cores).view(np.uint8), cv2.DIST_L2, 3)
    return np.asarray(nearest_core * solid, np.int32)
