"""The nuclei of a small image: of H&E, or of a nuclear channel. Lengths are µm from the corner."""

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.detector import Detector
from multivstain.analysis.cells.stars import Stars
from multivstain.slides.absorbance import EOSIN, HAEMATOXYLIN
from multivstain.slides.raster import ArrayRaster, Raster
from multivstain.workers import Workers

# A nuclear channel has no fixed unit. This percentile of it is drawn as this much haematoxylin, on a little eosin.
_BRIGHT_PERCENTILE = 99.5
_HAEMATOXYLIN = 1.5
_EOSIN = 0.3
_MOST_BRIGHTNESS = 1.3
_DRAWN_MPP = 0.5


def outlines_in_he(he: Raster, detector: Detector | None = None) -> Stars:
    with Workers() as workers:
        return (detector or Detector.load()).nuclei_in(he, workers)


def outlines_in_channel(plane: NDArray[np.float32], mpp: float) -> Stars:
    """It is drawn as an H&E for the same detector. With another, real and virtual densities would not compare."""
    bright = np.percentile(plane, _BRIGHT_PERCENTILE) or plane.max() or 1
    zoom = mpp / _DRAWN_MPP
    fine = cv2.resize(plane / np.float32(bright), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    amount = _HAEMATOXYLIN * fine.clip(0, _MOST_BRIGHTNESS)[..., None]
    dyes = amount * np.array(HAEMATOXYLIN, np.float32) + _EOSIN * np.array(EOSIN, np.float32)
    return outlines_in_he(ArrayRaster((255 * np.exp(-dyes)).astype(np.uint8), (_DRAWN_MPP, _DRAWN_MPP)))
