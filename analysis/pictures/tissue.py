"""The H&E and the stain, as a view shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from multivstain.analysis.pictures.view import View
from multivstain.geometry import Rect
from multivstain.slides.colours import as_rgb
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Raster, Rgb, read
from multivstain.slides.resample import Reduced
from multivstain.workers import Spread, in_turn

_BEYOND_HE = (235, 235, 235)
_BEYOND_STAIN = (0, 0, 0)
# A level is sharp enough if its pixels are no more than this many times as large as the picture's.
_MOST_ENLARGEMENT = 1.2


@dataclass(frozen=True)
class Light:
    """A channel of the stain in a colour, which is at its brightest from `top` on. A `top` of 1 is the full scale."""

    channel: int
    colour: str
    top: float = 1


def he_in(view: View, levels: Sequence[Raster], spread: Spread = in_turn) -> Rgb:
    sharp = [level for level in levels if level.mpp[0] <= _MOST_ENLARGEMENT * view.um]
    raster = sharp[-1] if sharp else levels[0]
    # It is reduced piece by piece, so that a slide without coarse levels takes no more memory.
    if (factor := min(int(view.um / max(raster.mpp)), max(raster.extent.shape))) > 2:
        raster = Reduced(raster, factor)
    return view.filled_from(partial(read, raster, spread=spread), raster.extent, raster.mpp, _BEYOND_HE)


def stain_in(view: View, stain: Stained, lights: Sequence[Light], spread: Spread = in_turn) -> Rgb:
    """The markers' light adds up."""
    mpp = stain.metadata.mpp
    level = int(np.clip(np.log2(_MOST_ENLARGEMENT * view.um / max(mpp)), 0, len(stain.extents) - 1))

    def lit(rect: Rect, light: Light) -> Rgb:
        plane = cv2.convertScaleAbs(
            stain.read(rect, light.channel, level), alpha=255 / stain.display_range[1] / light.top
        )
        shades = np.outer(np.arange(256) / 255, as_rgb(light.colour)).round().astype(np.uint8)
        return np.asarray(cv2.applyColorMap(plane, shades[:, None]), np.uint8)

    def added(rect: Rect) -> Rgb:
        total = np.zeros((*rect.shape, 3), np.uint8)
        for each in spread(partial(lit, rect), lights):
            cv2.add(total, each, total)
        return total

    return view.filled_from(added, stain.extents[level], (mpp[0] * 2**level, mpp[1] * 2**level), _BEYOND_STAIN)


def overlaid(he: Rgb, stain: Rgb, opacity: float) -> Rgb:
    """The stain covers the H&E as far as it is bright."""
    red, green, blue = cv2.split(stain)
    shows_through = cv2.convertScaleAbs(cv2.max(cv2.max(red, green), blue), alpha=-opacity, beta=255)
    beneath = cv2.multiply(he, cv2.merge([shows_through] * 3), scale=1 / 255)
    return np.asarray(cv2.addWeighted(beneath, 1, stain, opacity, 0), np.uint8)
