"""How the same section would look from another lab: its dyes, their strength, and the scanner's response."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.slides.absorbance import EOSIN, HAEMATOXYLIN, absorbance
from multivstain.slides.raster import Rgb

# Rows: the two dyes, and what is neither.
_DYES = np.array([HAEMATOXYLIN, EOSIN, np.cross(HAEMATOXYLIN, EOSIN)])
_DYE_STRENGTH = (0.45, 1.5)
# An overstained section has haematoxylin in its cytoplasm, and a poorly blued one has pink nuclei.
_MOST_EOSIN_MOVED = 0.5
_MOST_HAEMATOXYLIN_MOVED = 0.4
_HUE_JITTER = 0.055
_GAMMA = (0.75, 1.6)
# Old or overstained slides have little more than one hue, so colour alone tells nothing there.
_FADED_SHARE = 0.3
# Most scanners set their white on the glass, so it is more often lighter than darker.
_GLASS_SHADE = (-0.12, 0.06)
_GLASS_CAST = 0.015


@dataclass(frozen=True)
class Colouring:
    """A pixel's new absorbances are (its absorbances ** gamma) @ mixing + glass."""

    gamma: float
    mixing: NDArray[np.float64]
    glass: NDArray[np.float64]

    def apply(self, rgb: Rgb) -> Rgb:
        mixed = absorbance(rgb) ** self.gamma @ self.mixing.astype(np.float32) + self.glass.astype(np.float32)
        return np.asarray(np.rint(255 * np.exp(-mixed.clip(min=0))), np.uint8)


def colouring_of(
    *, haematoxylin: float = 1, eosin: float = 1, eosin_moved: float = 0, haematoxylin_moved: float = 0
) -> Colouring:
    """Each dye is scaled, and a share of it takes the other's colour."""
    mixing = np.linalg.solve(_DYES, _exchange(haematoxylin, eosin, eosin_moved, haematoxylin_moved) @ _DYES)
    return Colouring(1, mixing, np.zeros(3))


def random_colouring(strength: float, random: np.random.Generator) -> Colouring:
    """A strength of 1 spans the labs that we have seen, and 0 changes nothing."""

    def factor(limits: tuple[float, float]) -> float:
        return math.exp(strength * random.uniform(*np.log(limits)))

    exchange = _exchange(
        haematoxylin=factor(_DYE_STRENGTH),
        eosin=factor(_DYE_STRENGTH),
        eosin_moved=strength * random.uniform(0, _MOST_EOSIN_MOVED),
        haematoxylin_moved=strength * random.uniform(0, _MOST_HAEMATOXYLIN_MOVED) * random.random(),
    )
    dyes = _DYES + strength * random.normal(0, _HUE_JITTER, (3, 3))
    mixing = np.linalg.solve(_DYES, exchange @ dyes)
    if random.random() < _FADED_SHARE:
        tint = random.dirichlet([2, 2]) @ dyes[:2]
        one_hue = np.outer(mixing.sum(axis=1), tint / tint.sum())
        mixing += min(1, strength) * random.uniform(0.3, 1) * (one_hue - mixing)
    glass = strength * (random.uniform(*_GLASS_SHADE) + random.normal(0, _GLASS_CAST, 3))
    return Colouring(factor(_GAMMA), mixing, glass)


def _exchange(haematoxylin: float, eosin: float, eosin_moved: float, haematoxylin_moved: float) -> NDArray[np.float64]:
    """From the amounts of `_DYES` to their new amounts."""
    return np.array(
        [
            [haematoxylin * (1 - haematoxylin_moved), haematoxylin * haematoxylin_moved, 0],
            [eosin * eosin_moved, eosin * (1 - eosin_moved), 0],
            [0, 0, min(haematoxylin, eosin)],
        ]
    )
