"""The nuclei of a small image: of H&E, or of a nuclear channel. Lengths are µm from the corner."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import spatial

from multivstain.analysis.cells.detector import Detector
from multivstain.analysis.cells.stars import Points, Stars
from multivstain.slides.raster import Raster
from multivstain.workers import Workers

Plane = NDArray[np.float32]

# In a nuclear channel, a nucleus is a spot of about this σ, against surroundings that are this many times as wide.
_SPOT_UM = 2.0
_SURROUNDINGS = 1.5
# No two peaks are closer than this.
_APART_UM = 3.0
# How far a spot must stand out: as a share of the brightest pixels, and of its surroundings.
_LEAST_DYE = 0.02
_LEAST_SHARE = 0.05
# A tumour's nucleus shows as a ring of such spots. A spot of this σ replaces those within its radius.
_LARGE_SPOT_UM = 3.5
_LARGE_RADIUS_UM = 7.5
# It must be nearly as strong as they are, which a clump of small nuclei is not, and round, which a gland's row is not.
_LARGE_SHARE = 0.8
_LEAST_ROUNDNESS = 0.4


def outlines_in_he(he: Raster, detector: Detector | None = None) -> Stars:
    with Workers() as workers:
        return (detector or Detector.load()).nuclei_in(he, workers)


def nuclei_in_he(he: Raster) -> Points:
    return outlines_in_he(he).centres


def nuclei_in_channel(plane: Plane, mpp: float) -> Points:
    """The small spots, with each group of them that is one large nucleus replaced by its centre."""
    # The channel has no fixed unit.
    least = _LEAST_DYE * float(np.percentile(plane, 99.9))
    _, small, strengths = _spots(plane, mpp, _SPOT_UM, least)
    blurred, large, large_strengths = _spots(plane, mpp, _LARGE_SPOT_UM, least)
    parts = spatial.KDTree(small).query_ball_point(large, _LARGE_RADIUS_UM / mpp)
    is_kept = np.ones(len(small), bool)
    is_whole = np.zeros(len(large), bool)
    for index in np.flatnonzero(_is_round(blurred, large)):
        its_parts = parts[index]
        if len(its_parts) > 1 and large_strengths[index] > _LARGE_SHARE * strengths[its_parts].max():
            is_kept[its_parts] = False
            is_whole[index] = True
    centres_px = np.vstack([small[is_kept], large[is_whole]])
    return np.asarray((centres_px + 0.5) * mpp, np.float64)


def _spots(amount: Plane, mpp: float, um: float, least: float) -> tuple[Plane, Points, Plane]:
    """The blurred image, and the pixel and strength of each peak of a difference of Gaussians."""
    spot, around = _blurred(amount, um / mpp)
    contrast = spot - around
    side = 2 * round(_APART_UM / mpp) + 1
    highest = cv2.dilate(contrast, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)))
    peaks = (contrast >= highest) & (contrast > least + _LEAST_SHARE * around)
    # A flat top is one peak.
    _, _, _, centroids = cv2.connectedComponentsWithStats(peaks.view(np.uint8))
    # The first is that of the background.
    centres = np.asarray(centroids[1:], np.float64)
    return spot, centres, _at(contrast, centres)


def _is_round(image: Plane, peaks: Points) -> NDArray[np.bool_]:
    """By the ratio of its two principal curvatures there."""

    def derivative(x_order: int, y_order: int) -> Plane:
        return _at(np.asarray(cv2.Sobel(image, -1, x_order, y_order)), peaks)

    xx = derivative(2, 0)
    yy = derivative(0, 2)
    xy = derivative(1, 1)
    mean = -(xx + yy)
    spread = np.hypot(xx - yy, 2 * xy)
    return np.asarray(mean - spread > _LEAST_ROUNDNESS * (mean + spread))


def _blurred(image: Plane, sigma: float) -> list[Plane]:
    """As a spot, and as its surroundings."""
    return [np.asarray(cv2.GaussianBlur(image, (0, 0), sigma * factor)) for factor in (1, _SURROUNDINGS)]


def _at(image: Plane, pixels: Points) -> Plane:
    x, y = pixels.astype(int).T
    return np.asarray(image[y, x])
