"""What bare glass looks like on one slide, and which squares differ from it. All levels are of 255."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.slides.tissue.flags import Flags, grown, opened, rim_of, shrunk
from multivstain.slides.tissue.overview import Overview

# A square differs from glass in any of three ways, unless the glass itself is noisier.
_TEXTURE = 4  # brightest minus darkest sample: fat, loose stroma, single cells
_TINT = 4  # one channel absorbed more than another: mucin, oedema
_SHADE = 10  # plain darkening; less is a smudge or vignetting

# What can be glass at all. Both dyes absorb green, so a pink or violet cast may be pale tissue.
_DIMMEST = 160
_MOST_CAST = 24
_MOST_PINK = 4
_ROUGHEST = 28
# Squares this far apart lie in different blocks of a compressed overview.
_NOISE_LAG = 5
_NOISE_PERCENT = 80
_NOISE_MARGIN = 2.5
# Enough squares to tell a slide's glass by.
_MOST_SQUARES = 250_000
# Green that is absorbed by this much is plainly dyed.
DENSE = 40
# Compression leaves a fill a little short of white.
_WHITE = np.full(3, 253.0), np.full(3, 255.0)
# An edge is a fill's if this share of it lies in straight runs of this many squares.
_STRAIGHT_SHARE = 0.7
_STRAIGHT_SQUARES = 7


@dataclass(frozen=True)
class Glass:
    """Its `colour`, and the least `texture` and `tint` that stand out from its noise."""

    colour: NDArray[np.int16]
    texture: int
    tint: int

    @property
    def is_pink(self) -> bool:
        red, green, blue = self.colour.tolist()
        return bool((red + blue) / 2 - green > _MOST_PINK)

    @property
    def is_featureless(self) -> bool:
        return self.texture <= 2 * _TEXTURE

    def absorbed(self, overview: Overview) -> list[NDArray[np.int16]]:
        """Of red, green and blue."""
        return [self.colour[channel] - overview.colour[..., channel] for channel in range(3)]

    def differences(self, overview: Overview) -> tuple[Flags, Flags]:
        """The squares that differ from it in any way, and those among them that are tinted."""
        absorbed = self.absorbed(overview)
        most, least = np.maximum.reduce(absorbed), np.minimum.reduce(absorbed)
        tinted = most - np.maximum(least, 0) >= self.tint
        shaded = most >= max(_SHADE, self.tint + _TINT)
        return (overview.texture >= self.texture) | tinted | shaded, tinted


def find_glass(overview: Overview) -> tuple[Glass | None, Flags]:
    """None where nothing can be glass. Also the squares that were never scanned, and were filled in."""
    white = opened((cv2.inRange(overview.colour, *_WHITE) > 0) & (overview.texture <= 2), 1)
    if white.any():
        glass = _brightest(overview, ~grown(white, 1))
        if glass and _is_fill(white, glass, overview):
            return glass, white
    return _brightest(overview, np.ones_like(white)), white & overview.filled


def surrounds(evidence: Flags, share: float) -> bool:
    """Whether at least that share of the image's edge shows nothing but glass."""
    return bool(1 - rim_of(evidence).mean() >= share)


def _brightest(overview: Overview, among: Flags) -> Glass | None:
    """Nothing lets more light through than glass, so the brightest smooth squares show its colour and noise."""
    smooth = among & (overview.texture <= _ROUGHEST)
    # Fat and loose tissue have no wide stretch that is smooth. Where there is one, it is the better witness.
    wide = shrunk(smooth, 2)
    green = overview.colour[..., 1]
    if wide.any():
        smooth = wide
        green = np.asarray(cv2.blur(np.ascontiguousarray(green), (3, 3)), np.uint8)
    if not smooth.any():
        return None
    every = max(1, int(np.sqrt(np.count_nonzero(smooth) / _MOST_SQUARES)))
    brightest = smooth & (green >= np.percentile(green[smooth][:: every**2], 98) - 3)
    colour = np.median(overview.colour[brightest][:: every**2], axis=0).round().astype(np.int16)
    if colour.min() < _DIMMEST or np.ptp(colour) > _MOST_CAST:
        return None
    roughness = np.percentile(overview.texture[brightest][:: every**2], 25)
    tint = round(_NOISE_MARGIN * _tint_noise(overview, brightest, every))
    return Glass(colour, max(_TEXTURE, int(2 * roughness + 1)), max(_TINT, tint))


def _tint_noise(overview: Overview, glass: Flags, every: int) -> float:
    """How far the tint of two squares of glass mostly differs."""
    both = (glass[::every, _NOISE_LAG:] & glass[::every, :-_NOISE_LAG])[:, ::every]
    right, left = overview.colour[::every, _NOISE_LAG::every], overview.colour[::every, :-_NOISE_LAG:every]
    differences = right[both].astype(np.int16) - left[both]
    return float(np.percentile(np.ptp(differences, axis=1), _NOISE_PERCENT)) if len(differences) else 0


def _is_fill(white: Flags, glass: Glass, overview: Overview) -> bool:
    """A scanner's white glass follows the tissue's outline. Fill follows the edges of tiles, with glass inside."""
    if not ((overview.filled & white).any() or _has_straight_edge(white)):
        return False
    return not glass.is_pink or _lies_between(white, glass, overview)


def _has_straight_edge(flags: Flags) -> bool:
    edge = (flags & ~shrunk(flags, 1)).view(np.uint8)
    across = cv2.morphologyEx(edge, cv2.MORPH_OPEN, np.ones((1, _STRAIGHT_SQUARES), np.uint8))
    down = cv2.morphologyEx(edge, cv2.MORPH_OPEN, np.ones((_STRAIGHT_SQUARES, 1), np.uint8))
    return bool(np.logical_or(across, down).sum() >= _STRAIGHT_SHARE * np.count_nonzero(edge))


def _lies_between(white: Flags, glass: Glass, overview: Overview) -> bool:
    """Whether more of the dyed tissue borders on `glass` than on the white."""
    evidence, _ = glass.differences(overview)
    around = grown(glass.absorbed(overview)[1] >= DENSE, 2)
    return bool((around & ~evidence & ~white).sum() > (around & white).sum())
