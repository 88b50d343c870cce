"""Telling an immunostain from H&E by the dyes in its tissue. Brown alone decides nothing: melanin is brown too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.slides.absorbance import absorbance
from multivstain.slides.raster import Raster, Rgb, read
from multivstain.slides.resample import from_pyramid
from multivstain.workers import Spread

_MPP = 0.5
_REACH_PX = 48
_MOST_SQUARES = 64
# Fewer dyed pixels of `_MPP` tell nothing.
_LEAST_PIXELS = 20_000
# Absorbances of green.
_DYED = 0.1
_DENSE = 0.9
# Brown absorbs at least this share of blue, for its green.
_BROWN = 0.95
_LEAST_NOT_BROWN = 0.03


@dataclass(frozen=True)
class Dyes:
    """Of each dyed pixel that is not brown: the absorbance of `green`, and that of red as a share of it.

    That share is near 1 for haematoxylin, and under 0.4 for eosin and for red chromogens.
    """

    green: NDArray[np.float32]
    red_share: NDArray[np.float32]
    brown_share: float

    @property
    def lacks_eosin(self) -> bool:
        """Even the pinkest of it is haematoxylin's blue. Beside a brown chromogen, it need not be quite as blue."""
        tenth, quarter = np.percentile(self.red_share, [10, 25])
        is_all_blue = tenth >= 0.95
        is_nearly_blue = tenth >= 0.72 and quarter >= 0.8
        has_brown = self.brown_share > 0.02
        return bool(is_all_blue or (is_nearly_blue and has_brown))

    @property
    def has_red_chromogen(self) -> bool:
        """Red far denser than the rest of the tissue, beside nuclei that no eosin has turned violet."""
        is_red = (self.green > _DENSE) & (self.red_share < 0.6)
        is_nucleus = (self.green * self.red_share > 0.4) & (self.red_share > 0.7) & (self.green < 1.5)
        if is_red.sum() < 0.08 * len(self.green) or is_nucleus.sum() < 0.005 * len(self.green):
            return False
        is_far_denser = np.median(self.green[is_red]) >= 2.7 * np.median(self.green)
        has_blue_nuclei = np.median(self.red_share[is_nucleus]) > 0.8
        return bool(is_far_denser and has_blue_nuclei)


def is_immunostain(levels: Sequence[Raster], tissue_um: NDArray[np.float64], spread: Spread) -> bool:
    """Judged on squares around some of the points `tissue_um`."""
    raster = from_pyramid(levels, (_MPP, _MPP))

    def around(point: list[int]) -> Rgb:
        square = Rect(*point, *point).grown(_REACH_PX, _REACH_PX) & raster.extent
        return read(raster, square).reshape(-1, 3) if square else np.empty((0, 3), np.uint8)

    count = min(len(tissue_um), _MOST_SQUARES)
    chosen = np.random.default_rng(0).choice(len(tissue_um), count, replace=False)
    points_px = (tissue_um[chosen] / _MPP).astype(int).tolist()
    pixels = np.vstack([np.empty((0, 3), np.uint8), *spread(around, points_px)])
    return shows_immunostain(pixels)


def shows_immunostain(pixels: Rgb) -> bool:
    """Of pixels × 3. It must hold whether the light is white, or as dim and tinted as the tissue's lightest gaps."""
    if len(pixels) < _LEAST_PIXELS:
        return False
    absorbed = absorbance(pixels)
    white = np.zeros(3, np.float32)
    lightest = np.percentile(absorbed[::7], 1, axis=0)
    found = (_dyes_in(absorbed - light) for light in (white, lightest))
    return all(dyes is not None and (dyes.lacks_eosin or dyes.has_red_chromogen) for dyes in found)


def _dyes_in(absorbed: NDArray[np.float32]) -> Dyes | None:
    """None where there is too little to go by."""
    red, green, blue = absorbed.T
    dyed = green > _DYED
    kept = dyed & (blue < _BROWN * green)
    if dyed.sum() < _LEAST_PIXELS or kept.sum() < _LEAST_NOT_BROWN * dyed.sum():
        return None
    is_brown = (green > 3 * _DYED) & (blue > green) & (red < green)
    return Dyes(green[kept], red[kept] / green[kept], float(is_brown.sum() / dyed.sum()))
