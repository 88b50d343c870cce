"""Light as absorbance, by Beer and Lambert's law, and the dyes that it is made of."""

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.slides.raster import Rgb

# Each dye's absorbance of red, green and blue, from Ruifrok and Johnston (2001).
HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.07, 0.99, 0.11)
DAB = (0.27, 0.57, 0.78)
# As scikit-image has it, from Landini's colour deconvolution for ImageJ.
FAST_RED = (0.21, 0.85, 0.48)

_ABSORBANCE = -np.log(np.arange(256, dtype=np.float32).clip(min=1) / 255)
_UNMIXING = np.linalg.pinv(np.array([HAEMATOXYLIN, EOSIN], np.float32))


def absorbance(rgb: Rgb) -> NDArray[np.float32]:
    """−ln(I / 255) of each channel."""
    if not rgb.size:
        return np.empty(rgb.shape, np.float32)
    return np.asarray(cv2.LUT(rgb.reshape(-1, 1), _ABSORBANCE), np.float32).reshape(rgb.shape)


def haematoxylin(rgb: Rgb) -> NDArray[np.float32]:
    """Its amount in each pixel of an H&E image."""
    return np.asarray(absorbance(rgb) @ _UNMIXING[:, 0], np.float32).clip(min=0)
