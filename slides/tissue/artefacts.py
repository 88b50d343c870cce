"""What lies on a slide, and cannot be read as tissue: pen ink, and folds of the section."""

import cv2
import numpy as np

from multivstain.slides.absorbance import absorbance
from multivstain.slides.tissue.flags import Flags, grown, opened, parts_of, without_islands
from multivstain.slides.tissue.overview import Overview

# Smaller patches of such a colour are nuclei, pigment or blood.
_LEAST_INK_UM2 = 15_000
_LEAST_PLAIN_SHARE = 0.05
_LEAST_FOLD_UM2 = 8000
# Two more layers absorb three times as much, and one twice.
_PLAIN_FOLD = 1.6
_FAINT_FOLD = 1.35
_SURROUNDINGS_UM = 500


def find_ink(overview: Overview) -> Flags:
    """Blue, green or black. Both dyes absorb green most, and melanin absorbs blue most; these inks do neither."""
    colour = overview.colour
    # Ink of all three colours lets through little more red than green, which is quick to rule out.
    may_be_ink = (colour[..., 0] < 170) & (cv2.subtract(colour[..., 0], colour[..., 1]) < 16)
    if not opened(may_be_ink, 1).any():
        return np.zeros(overview.texture.shape, bool)
    red, green, blue = np.moveaxis(absorbance(colour), 2, 0)
    is_green_or_cyan = (red > 0.4) & (red > 1.2 * green + 0.05)
    is_blue = (red > 0.6) & (red > green) & (blue < 0.38 * green)
    is_black = (np.minimum(red, blue) > 1.3) & (green < 1.1 * np.minimum(red, blue)) & (blue < 1.1 * red)
    is_plain = opened(is_green_or_cyan | is_blue | is_black, 1)
    # Over tissue the dyes shift its colour. That counts only as part of a stroke which is plain somewhere.
    is_blue_on_tissue = (red > 1.4) & (red > 0.85 * green) & (blue < 0.45 * green)
    is_black_on_tissue = (np.minimum(red, blue) > 1.6) & (blue < 1.15 * red)
    strokes = _parts_holding(opened(is_plain | is_blue_on_tissue | is_black_on_tissue, 1), is_plain)
    # Its edge is thinner, and looks like a dye.
    return grown(without_islands(strokes, _LEAST_INK_UM2 / overview.square_um**2), 1)


def find_folds(overview: Overview, dense: Flags) -> Flags:
    """A fold has more of both dyes than the `dense` tissue around it, and no light gaps.

    Lymphocytes add only haematoxylin, and blood or muscle only eosin.
    """
    assert overview.lightest is not None
    red, green, _ = np.moveaxis(cv2.blur(absorbance(overview.colour), (3, 3)), 2, 0)
    side = (2 * overview.squares(_SURROUNDINGS_UM) + 1,) * 2
    weights = dense.astype(np.float32)
    share = cv2.blur(weights, side) + 1e-6
    usual_red, usual_green = (cv2.blur(plane * weights, side) / share for plane in (red, green))

    def has_more_dyes(factor: float) -> Flags:
        more_haematoxylin = red > factor * usual_red
        more_eosin = green - red > factor * (usual_green - usual_red)
        return np.asarray(dense & more_haematoxylin & more_eosin)

    has_no_gaps = cv2.blur(absorbance(overview.lightest), (3, 3)) > 1.3 * usual_green
    is_plain = opened(has_more_dyes(_PLAIN_FOLD) & has_no_gaps, 1)
    is_plain = without_islands(is_plain, _LEAST_FOLD_UM2 / overview.square_um**2)
    return grown(_parts_holding(has_more_dyes(_FAINT_FOLD), is_plain), 1)


def _parts_holding(possible: Flags, plain: Flags) -> Flags:
    """The connected parts of what is `possible`, of which some is `plain`."""
    labels, sizes = parts_of(possible)
    holds = np.bincount(labels[plain], minlength=len(sizes)) > _LEAST_PLAIN_SHARE * sizes
    return possible & holds.take(labels)
