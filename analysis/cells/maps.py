"""What the detector's network says of each pixel, and the nuclei that follow from it.

A pixel has a score, which peaks at the centre of a nucleus, the offset to that centre, and the nucleus's radii.
The score is a logit, and the others are µm.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.stars import RAYS, Stars

NAMES = ("nucleus score", "centre x", "centre y", *(f"radius {ray}" for ray in range(RAYS)))
SCORE = 0
OFFSET = slice(1, 3)
RADII = slice(3, 3 + RAYS)

# A model gives values from 0 to 1. Each map is that times `SPAN`, plus its `LEAST`.
SPAN = 16
LEAST = np.array([-SPAN / 2] * 3 + [0] * RAYS, np.float32)

# The least probability at a peak. It was chosen on validation tiles.
THRESHOLD = 0.35
_LEAST_RADIUS_UM = 0.5
_SMOOTHING_PX = 0.6
# Two peaks are one nucleus if they are closer than this share of the distance at which their outlines would touch.
_SAME_NUCLEUS = 0.55


def nuclei_in_maps(
    maps: NDArray[Any], mpp: tuple[float, float], *, full: float, threshold: float = THRESHOLD
) -> tuple[Stars, NDArray[np.float32]]:
    """The nuclei, and the probability of each. `maps` is as a model gives them, with `full` standing for 1."""
    scale = np.float32(SPAN / full)
    scores = np.asarray(cv2.GaussianBlur(maps[SCORE] * scale + LEAST[SCORE], (3, 3), _SMOOTHING_PX))
    highest = cv2.dilate(scores, np.ones((3, 3), np.uint8))
    rows, columns = np.nonzero((scores >= highest) & (scores > np.log(threshold / (1 - threshold))))
    values = maps[:, rows, columns].T * scale + LEAST
    centres = (np.column_stack([columns, rows]) + 0.5) * mpp + values[:, OFFSET]
    stars = Stars(centres, values[:, RADII].clip(min=_LEAST_RADIUS_UM))
    peaks = scores[rows, columns]
    is_kept = _strongest(stars, peaks)
    return stars[is_kept], 1 / (1 + np.exp(-peaks[is_kept]))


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
