"""How H&E looks, square by square, and how unlike the training data that is."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.card import Appearance
from multivstain.geometry import Rect
from multivstain.slides.absorbance import EOSIN, HAEMATOXYLIN, absorbance
from multivstain.slides.raster import ArrayRaster, Rgb, read
from multivstain.slides.resample import resampled

# Cards hold statistics of these very features, so a change to them is a new card format.
MPP = 0.5
SQUARE = 128
# Pixels around a square that its features depend on.
CONTEXT = 64

Features = NDArray[np.float32]

_TISSUE_ABSORBANCE = 0.15
_LEAST_TISSUE_SHARE = 0.25
# The direction of absorbance that no mixture of the two dyes has.
_OFF_PLANE = np.cross(HAEMATOXYLIN, EOSIN) / np.linalg.norm(np.cross(HAEMATOXYLIN, EOSIN))
# For each feature, a difference that is harmless however alike the training images were.
_LEEWAY = np.array([0.1, 0.05, 0.05, 0.05, 0.012, 0.012, 0.012, 0.012, 0.2, 0.2, 0.05, 0.05, 0.05])
_LEAST_SQUARES = 30
_ORDINARY_PERCENT = 98


def features_of(rgb: Rgb, part: Rect) -> Features:
    """Rows × columns × features for the squares of `part`, in an image of `MPP`. NaN where there is little tissue.

    They tell how much tissue there is, how dark, the hue of all of it and of its darkest parts, and its contrast at
    each scale.
    """
    grid = Rect.sized(part.width, part.height).on_grid(SQUARE)
    wanted = grid.scaled(SQUARE).moved(part.left, part.top).grown(CONTEXT, CONTEXT)
    held = wanted & Rect.sized(*rgb.shape[1::-1])
    borders = held.top - wanted.top, wanted.bottom - held.bottom, held.left - wanted.left, wanted.right - held.right
    padded = np.asarray(cv2.copyMakeBorder(rgb[held.slices], *borders, cv2.BORDER_REFLECT_101), np.uint8)
    small = np.asarray(cv2.resize(padded, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA), np.uint8)
    dyes = absorbance(small)
    darkness = dyes.mean(axis=2)
    tissue = (darkness > _TISSUE_ABSORBANCE).astype(np.float32)

    def mean(values: Features) -> Features:
        """Over each square, of an image of any scale that shows all of `padded`."""
        margin = CONTEXT * len(values) // len(padded)
        inner = values[margin:-margin, margin:-margin]
        return np.asarray(cv2.resize(inner, (grid.width, grid.height), interpolation=cv2.INTER_AREA), np.float32)

    level = absorbance(np.ascontiguousarray(padded[..., 1]))
    contrasts = []
    for _ in range(5):
        coarser = np.asarray(cv2.pyrDown(level), np.float32)
        contrasts.append(mean(cv2.absdiff(level, cv2.pyrUp(coarser))) + 1e-4)  # type: ignore[arg-type]
        level = coarser
    with np.errstate(all="ignore"):
        share = mean(tissue)
        amount = mean(tissue * darkness)
        weight = tissue * darkness**3
        # The lightest parts count most here. A fold has none.
        darkness_of_gaps = np.log(mean(np.exp(-4 * darkness))) / -4
        darkness_of_tissue = np.log(amount / share)
        darkness_of_darkest = np.log(mean(weight) / share) / 3
        red_and_blue = dyes[..., 0], dyes[..., 2]
        hue_of_tissue = [mean(tissue * channel) / amount / 3 for channel in red_and_blue]
        hue_of_darkest = [mean(weight * channel) / mean(weight * darkness) / 3 for channel in red_and_blue]
        foreign_colour = np.log(mean(tissue * np.abs(dyes @ _OFF_PLANE.astype(np.float32))) / amount + 0.05)
        sharpness = [np.log(contrasts[fine] / contrasts[fine + 2]) for fine in range(3)]
        contrast = np.log(contrasts[2] / amount)
    found: list[NDArray[np.floating]] = [
        share,
        darkness_of_gaps,
        darkness_of_tissue,
        darkness_of_darkest,
        *hue_of_tissue,
        *hue_of_darkest,
        foreign_colour,
        *sharpness,
        contrast,
    ]
    return np.where(share[..., None] >= _LEAST_TISSUE_SHARE, np.dstack(found), np.nan).astype(np.float32)


def features_of_region(rgb: Rgb, mpp: float) -> Features:
    small = resampled(ArrayRaster(rgb, (mpp, mpp)), (MPP, MPP))
    return features_of(read(small, small.extent), small.extent)


def fit_appearance(regions: Iterable[Features]) -> Appearance | None:
    """A Gaussian of the squares' features, or None if there are too few."""
    rows = np.vstack([each.reshape(-1, len(_LEEWAY)) for each in regions], dtype=np.float64)
    rows = rows[~np.isnan(rows).any(axis=1)]
    if len(rows) < _LEAST_SQUARES:
        return None
    mean = rows.mean(axis=0)
    covariance = np.cov(rows.T) + np.diag(_LEEWAY**2)
    whitening = np.linalg.cholesky(np.linalg.inv(covariance))
    distances = np.linalg.norm((rows - mean) @ whitening, axis=1)
    # Where the leeway is all the spread there is, it sets the limit.
    limit = max(3, np.percentile(distances, _ORDINARY_PERCENT))
    return Appearance(tuple(mean.tolist()), tuple(map(tuple, (whitening / limit).tolist())))


def unlikeness(features: Features, appearance: Appearance) -> Features:
    """Mahalanobis distance from the training squares, of which 98% are within 1."""
    return np.asarray(np.linalg.norm((features - appearance.mean) @ appearance.whitening, axis=-1), np.float32)
