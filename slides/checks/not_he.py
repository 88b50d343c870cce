"""Refusing what is plainly not brightfield H&E. Anything in doubt passes, and is left to the trust map."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from multivstain.errors import ImmunostainError, SlideError
from multivstain.geometry import Rect
from multivstain.slides.checks.immunostain import is_immunostain
from multivstain.slides.raster import Raster, Rgb, read
from multivstain.slides.tissue.places import Places
from multivstain.workers import Spread, in_turn

Channel = NDArray[np.int16]

_SQUARE = 256
_MOST_SQUARES = 24
_FINE_SQUARES = 9
# Of a square, one pixel in this many is judged along each side.
_EVERY = 4
_FIXES = {
    "fluorescence": "looks like fluorescence or a multiplex image, and not like brightfield H&E.\nGive the H&E slide",
    "ycbcr": "has wrong colours: YCbCr was mistaken for RGB, or the reverse.\nGive the scanner's own file",
}


def check_is_he(levels: Sequence[Raster], name: str, spread: Spread = in_turn) -> None:
    """The finest level is judged too, because it may be coded in another way than the coarsest."""
    fault = fault_of(_sample(levels[-1], spread))
    if not fault and len(levels) > 1:
        fine_fault = fault_of(_sample(levels[0], spread, _FINE_SQUARES))
        # A few squares at full size may all be dark, which tells nothing about the slide.
        if fine_fault != "fluorescence":
            fault = fine_fault
    if fault:
        raise SlideError(f"{name} {_FIXES[fault]}, or pass --skip-stain-check if it is right as it is.")


def check_is_no_immunostain(levels: Sequence[Raster], places: Places, name: str, spread: Spread = in_turn) -> None:
    if is_immunostain(levels, places.dyed_centres(), spread):
        raise ImmunostainError(
            f"{name} looks like an immunostain, and not like H&E: its counterstain has no eosin.\n"
            "Give the H&E slide, or pass --skip-stain-check if it is one."
        )


def fault_of(pixels: Rgb) -> str | None:
    """Of any array whose last axis is red, green and blue."""
    colours = pixels.reshape(-1, 3).astype(np.int16)
    least, most = colours.min(axis=1), colours.max(axis=1)
    # Pure black and pure white may only be where nothing was scanned.
    scanned = (most > 3) & (least < 255)
    if scanned.mean() < 0.002:
        return "fluorescence" if (most <= 3).mean() > 0.5 else None
    if _glows(least[scanned], most[scanned], dark_share=(most[least < 255] < 40).mean()):
        return "fluorescence"
    red, green, blue = colours[scanned].T
    return "ycbcr" if _is_ycbcr(red, green, blue) or _was_taken_for_ycbcr(red, green, blue) else None


def _glows(least: Channel, most: Channel, dark_share: float) -> bool:
    """Even the densest H&E lets some of every colour through, and it is never grey."""
    middle, high = np.percentile(least, [50, 90])
    if middle < 20 or high < 50:
        return True
    return bool(middle < 100 and (dark_share > 0.5 or _is_grey(least, most)))


def _is_grey(least: Channel, most: Channel) -> bool:
    return bool((most - least).max() <= 2)


def _is_ycbcr(red: Channel, green: Channel, blue: Channel) -> bool:
    """As green and blue, Cb and Cr stay near 128 while red follows the brightness. In H&E, green varies most."""
    middle = np.median([red, green, blue], axis=1)
    is_salmon_glass = middle[0] > 170 and np.abs(middle[1:] - 128).max() <= 8 and green.std() < 5
    near_128 = 112 <= middle[1] <= 175 and 112 <= middle[2] <= 190
    return bool(is_salmon_glass or (near_128 and red.std() > max(5, 2 * green.std())))


def _was_taken_for_ycbcr(red: Channel, green: Channel, blue: Channel) -> bool:
    """Glass turns magenta, eosin burns out in red, and nuclei turn olive. Nothing stays white or violet."""
    burnt = (red >= 250) & (green < 215)
    olive = blue < green - 15
    white = np.minimum.reduce([red, green, blue]) > 200
    violet = (blue > red + 5) & (blue > green)
    # Melanin is brown too, but neither burns out nor is green.
    impossible = burnt | (green > red + 5)
    lacks_true_colours = white.mean() < 0.02 and violet.mean() < 0.05
    has_false_colours = (burnt | olive).mean() > 0.5 and impossible.mean() > 0.1
    return bool(lacks_true_colours and has_false_colours)


def _sample(level: Raster, spread: Spread, count: int = _MOST_SQUARES) -> Rgb:
    grid = level.extent.on_grid(_SQUARE)

    def some_of(index: int) -> Rgb:
        square = Rect.of_grid(index % grid.width, index // grid.width, _SQUARE, _SQUARE) & level.extent
        return read(level, square)[::_EVERY, ::_EVERY].reshape(-1, 3)

    chosen = np.random.default_rng(0).choice(grid.area, min(count, grid.area), replace=False)
    return np.vstack(spread(some_of, chosen.tolist()))
