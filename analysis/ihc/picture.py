"""The picture of one comparison: a row for each image with its separated stains, and a row for the matches."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from multivstain.analysis.ihc.objects import LEVELS, Amounts, Flags
from multivstain.analysis.ihc.unmixing import Floats
from multivstain.slides.raster import Rgb

_TILE_SIDE = 1000
_BORDER = 4
_LINE_HEIGHT = 22
_FONT = cv2.FONT_HERSHEY_SIMPLEX

_WHITE = (255, 255, 255)
_BLACK = (0, 0, 0)
_BOTH = (90, 90, 90)
_MISSED = (0, 114, 255)
_INVENTED = (255, 130, 0)


def stain_tiles(rgb: Rgb, amounts: Amounts, colours: Floats) -> list[Rgb]:
    """The image, and then each stain as it would look alone."""
    small = _thinning(rgb.shape[:2])
    tiles = [rgb[small]]
    for plane, colour in zip(amounts, colours, strict=True):
        amount = plane[small][..., None] / LEVELS
        tiles.append((255 * np.exp(-amount * colour)).astype(np.uint8))
    return tiles


def match_tile(real: Flags, virtual: Flags) -> Rgb:
    small = _thinning(real.shape)
    palette = np.array([_WHITE, _MISSED, _INVENTED, _BOTH], np.uint8)
    return np.asarray(palette[real[small] + 2 * virtual[small]])


def comparison_picture(
    stains: Sequence[str], real: Sequence[Rgb], compared: Sequence[Rgb], matches: Sequence[Rgb]
) -> Rgb:
    """`real` and `compared` come from `stain_tiles`, and `matches` has a `match_tile` for each stain."""
    rows = [
        list(map(_titled, real, ["real", *stains], strict=True)),
        list(map(_titled, compared, ["compared", *stains], strict=True)),
        [_legend(real[0]), *map(_titled, matches, stains, strict=True)],
    ]
    return np.vstack([np.hstack(row) for row in rows])


def _thinning(shape: Sequence[int]) -> tuple[slice, slice]:
    step = math.ceil(max(shape) / _TILE_SIDE)
    return np.s_[::step, ::step]


def _titled(tile: Rgb, title: str) -> Rgb:
    framed = np.pad(tile, ((_LINE_HEIGHT, _BORDER), (_BORDER, _BORDER), (0, 0)), constant_values=255)
    cv2.putText(framed, title, (_BORDER, 16), _FONT, 0.5, _BLACK, 1, cv2.LINE_AA)
    return framed


def _legend(like: Rgb) -> Rgb:
    legend = _titled(np.full_like(like, 255), "")
    for line, (title, colour) in enumerate([("in both", _BOTH), ("missed", _MISSED), ("invented", _INVENTED)]):
        cv2.putText(legend, title, (_BORDER, 40 + _LINE_HEIGHT * line), _FONT, 0.6, colour, 2, cv2.LINE_AA)
    return legend
