"""What the detector's network says of each pixel, and the nuclei that follow from it.

A pixel has a score, which peaks at the centre of a nucleus, the offset to that centre, and the nucleus's radii.
The score is a logit, and the others are µm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import spatial

from multivstain.analysis.cells.stars import RAYS, Stars
from multivstain.geometry import Rect

NAMES = ("nucleus score", "centre x", "centre y", *(f"radius {ray}" for ray in range(RAYS)))
SCORE = 0
OFFSET = slice(1, 3)
RADII = slice(3, 3 + RAYS)

# A model gives values from 0 to 1. Each map is that times `SPAN`, plus its `LEAST`.
SPAN = 16
LEAST = np.array([-SPAN / 2] * 3 + [0] * RAYS, np.float32)

# The least probability at a peak. It was chosen on validation tiles.
THRESHOLD = 0.3
_LEAST_RADIUS_UM = 0.5
# Two peaks are one nucleus if they are closer than this share of the distance at which their outlines would touch.
_SAME_NUCLEUS = 0.55


@dataclass(frozen=True)
class Candidates:
    """The peaks of one block, and the other likely pixels along its edge, which may outdo a peak of the next block."""

    pixels: NDArray[np.intp]
    scores: NDArray[np.float32]
    is_peak: NDArray[np.bool_]
    stars: Stars


def candidates_in(
    maps: NDArray[Any], rect: Rect, mpp: tuple[float, float], *, full: float, threshold: float = THRESHOLD
) -> Candidates:
    """`maps` show `rect` as a model gives it, with `full` standing for 1."""
    scale = np.float32(SPAN / full)
    scores = maps[SCORE]
    is_peak = scores >= cv2.dilate(scores, np.ones((3, 3), np.uint8))
    is_wanted = is_peak.copy()
    is_wanted[[0, -1]] = is_wanted[:, [0, -1]] = True
    least = (math.log(threshold / (1 - threshold)) - LEAST[SCORE]) / scale
    rows, columns = np.nonzero(is_wanted & (scores > least))
    values = maps[:, rows, columns].T * scale + LEAST
    pixels = np.column_stack([columns + rect.left, rows + rect.top])
    stars = Stars((pixels + 0.5) * mpp + values[:, OFFSET], values[:, RADII].clip(min=_LEAST_RADIUS_UM))
    return Candidates(pixels, values[:, SCORE], is_peak[rows, columns], stars)


def nuclei_among(blocks: Sequence[Candidates]) -> tuple[Stars, NDArray[np.float32]]:
    """The nuclei, row by row, and the probability of each. They are the same however the image was cut into blocks."""
    if not blocks:
        return Stars.joined([]), np.empty(0, np.float32)
    pixels = np.concatenate([block.pixels for block in blocks])
    scores = np.concatenate([block.scores for block in blocks])
    is_peak = np.concatenate([block.is_peak for block in blocks])
    first, second = spatial.KDTree(pixels).query_pairs(1.5, output_type="ndarray").T
    is_peak[first[scores[first] < scores[second]]] = False
    is_peak[second[scores[second] < scores[first]]] = False
    order = np.lexsort(pixels.T)
    peaks = order[is_peak[order]]
    stars = Stars.joined([block.stars for block in blocks])[peaks]
    is_kept = _strongest(stars, scores[peaks])
    return stars[is_kept], 1 / (1 + np.exp(-scores[peaks][is_kept]))


def _strongest(stars: Stars, peaks: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Any stronger peak of the same nucleus drops a peak. So the answer depends on near neighbours alone."""
    first, second = stars.near_pairs()
    offsets = stars.centres[second] - stars.centres[first]
    touching = stars.radii_towards(first, offsets) + stars.radii_towards(second, -offsets)
    is_same = np.hypot(*offsets.T) < _SAME_NUCLEUS * touching
    weaker = np.where(peaks[first] < peaks[second], first, second)
    is_kept = np.ones(len(stars), bool)
    is_kept[weaker[is_same]] = False
    return is_kept
