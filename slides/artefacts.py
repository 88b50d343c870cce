"""What lies on a slide, and cannot be read as tissue: pen ink, and folds of the section."""

import cv2
import numpy as np

from multivstain.slides.absorbance import absorbance
from multivstain.slides.flags import Flags, grown, opened, without_islands
from multivstain.slides.overview import Overview

# Smaller patches of such a colour are nuclei, pigment or blood.
_LEAST_INK_UM2 = 15_000
_LEAST_FOLD_UM2 = 8000
# Two more layers absorb three times as much, and one twice.
_FOLD_FACTOR = 1.7
_SURROUNDINGS_UM = 500


def find_ink(overview: Overview) -> Flags:
    """Blue, green or black. Both dyes absorb green most, and melanin absorbs blue most; these inks do neither."""
    colour = overview.colour
    # Ink of all three colours lets through little more red than green, which is quick to rule out.
    if not opened((colour[..., 0] < 170) & (cv2.subtract(colour[..., 0], colour[..., 1]) < 16), 1).any():
        return np.zeros(overview.texture.shape, bool)
    red, green, blue = np.moveaxis(absorbance(colour), 2, 0)
    is_green_or_cyan = (red > 0.4) & (red > 1.2 * green + 0.05)
    is_blue = (red > 0.6) & (red > green) & (blue < 0.38 * green)
    is_black = (np.minimum(red, blue) > 1.3) & (green < 1.1 * np.minimum(red, blue)) & (blue < 1.1 * red)
    strokes = opened(is_green_or_cyan | is_blue | is_black, 1)
    # Its edge is thinner, and looks like a dye.
    return grown(without_islands(strokes, _LEAST_INK_UM2 / overview.square_um**2), 1)


def find_folds(overview: Overview, dense: Flags) -> Flags:
    """A fold has more of both dyes than the `dense` tissue around it, and no light gaps.

    Lymphocytes add only haematoxylin, and blood or muscle only eosin.
    """
    assert overview.lightest is not None
    red, green, _ = np.moveaxis(absorbance(overview.colour), 2, 0)
    side, weights = (2 * overview.squares(_SURROUNDINGS_UM) + 1,) * 2, dense.astype(np.float32)
    share = cv2.blur(weights, side) + 1e-6
    usual_red, usual_green = (cv2.blur(plane * weights, side) / share for plane in (red, green))
    is_doubled = (red > _FOLD_FACTOR * usual_red) & (green - red > _FOLD_FACTOR * (usual_green - usual_red))
    has_no_gaps = absorbance(overview.lightest) > 1.3 * usual_green
    cores = without_islands(opened(dense & is_doubled & has_no_gaps, 1), _LEAST_FOLD_UM2 / overview.square_um**2)
    return grown(cores, 1)
