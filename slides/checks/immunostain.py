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
_REACH = 48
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
        return bool(tenth >= 0.95 or (tenth >= 0.72 and quarter >= 0.8 and self.brown_share > 0.02))

    @property
    def has_red_chromogen(self) -> bool:
        """Red far denser than the rest of the tissue, beside nuclei that no eosin has turned violet."""
        red = self.green[(self.green > _DENSE) & (self.red_share < 0.6)]
        nuclei = self.red_share[(self.green * self.red_share > 0.4) & (self.red_share > 0.7) & (self.green < 1.5)]
        if len(red) < 0.08 * len(self.green) or len(nuclei) < 0.005 * len(self.green):
            return False
        return bool(np.median(red) >= 2.7 * np.median(self.green) and np.median(nuclei) > 0.8)


def is_immunostain(levels: Sequence[Raster], tissue_um: NDArray[np.float64], spread: Spread) -> bool:
    """Judged on squares around some of the points `tissue_um`."""
    raster = from_pyramid(levels, (_MPP, _MPP))

    def around(point: list[int]) -> Rgb:
        square = Rect(*point, *point).grown(_REACH, _REACH) & raster.extent
        return read(raster, square).reshape(-1, 3) if square else np.empty((0, 3), np.uint8)

    chosen = tissue_um[np.random.default_rng(0).choice(len(tissue_um), min(len(tissue_um), _MOST_SQUARES), False)]
    pixels = np.vstack([np.empty((0, 3), np.uint8), *spread(around, (chosen / _MPP).astype(int).tolist())])
    return shows_immunostain(pixels)


def shows_immunostain(pixels: Rgb) -> bool:
    """Of pixels × 3. It must hold whether the light is white, or as dim and tinted as the tissue's lightest gaps."""
    if len(pixels) < _LEAST_PIXELS:
        return False
    absorbed = absorbance(pixels)
    lights = np.zeros(3, np.float32), np.percentile(absorbed[::7], 1, axis=0)
    found = (_dyes_in(absorbed - light) for light in lights)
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
