"""From the samples that a file stores, of any depth and perhaps with alpha, to 8-bit RGB on white."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.errors import SlideError
from multivstain.slides.raster import Rgb
from multivstain.slides.readers.opened import not_colour

# Cameras store 10, 12 or 14 bits in 16, and seldom say so. Brightfield always comes near its white.
_WHITES = {"f": (1, 255), "u": (255, 1023, 4095, 16383, 65535), "i": (255,)}
_NUMBERED = re.compile(r"((c|ch|channel)?[\W\d_]*)")


@dataclass(frozen=True)
class Samples:
    """`opaque` is 0 where a fourth sample is not alpha."""

    white: int = 255
    opaque: int = 255
    premultiplied: bool = False

    @classmethod
    def judged_by(cls, values: NDArray[Any], path: Path, *, alpha: bool, premultiplied: bool = False) -> Samples:
        """`values` are some of the image's pixels, with the samples last."""

        def full(part: NDArray[Any]) -> int:
            fitting = [white for white in _WHITES.get(part.dtype.kind, ()) if part.max() <= white]
            if not fitting or part.min() < 0:
                raise SlideError(f"{path} is not RGB.\nSave it with 8 or 16 bits, or as floats from 0 to 1.")
            return fitting[0]

        return cls(full(values[..., :3]), full(values[..., 3:]) if alpha else 0, premultiplied)

    def as_rgb(self, values: NDArray[Any]) -> Rgb:
        colour = values[..., :3]
        alpha = values[..., 3:]
        transparent = bool(self.opaque and alpha.size and alpha.min() < self.opaque)
        if values.dtype == np.uint8 and not transparent:
            return colour
        light = colour * np.float32(255 / self.white)
        if transparent:
            share = np.minimum(alpha / np.float32(self.opaque), 1)
            light = (light if self.premultiplied else light * share) + 255 * (1 - share)
        return np.asarray(np.rint(light).clip(0, 255), np.uint8)


def rgb_order(names: Sequence[str], path: Path) -> list[int]:
    """Which of three channels hold red, green and blue. Names that say nothing leave them in that order."""
    names = [name.strip().casefold() for name in names]
    for colours in (["red", "green", "blue"], ["r", "g", "b"]):
        if sorted(names) == sorted(colours):
            return [names.index(colour) for colour in colours]
    if len(set(names)) <= 1 or all(map(_NUMBERED.fullmatch, names)):
        return [0, 1, 2]
    raise not_colour(path)
