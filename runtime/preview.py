"""A picture of an H&E slide beside its stain."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.slides.colours import as_rgb
from multivstain.slides.multiplex import write_png
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Rgb, read
from multivstain.slides.resample import resampled
from multivstain.slides.slide import Slide

_MOST_SIDE = 1600


def composite(channels: NDArray[Any], colours: Sequence[str], full_scale: float) -> Rgb:
    """Markers × height × width, added up in their colours on the fixed scale."""
    palette = np.array([as_rgb(colour) for colour in colours])
    light = np.einsum("mhw,mc->hwc", channels / np.float32(full_scale), palette)
    return np.asarray(light.clip(0, 255).round(), np.uint8)


def write_preview(path: Path, slide: Slide, stain: Stained) -> None:
    """A PNG with the H&E on the left, and on the right the stain with its markers and its model's note."""
    sides = [max(level.shape[1:]) for level in stain.levels]
    level = next((index for index, side in enumerate(sides) if side <= _MOST_SIDE), len(sides) - 1)
    right = composite(np.asarray(stain.levels[level]), stain.colours, stain.display_range[1])
    he = resampled(slide.levels[0], (stain.scale[1] * 2**level, stain.scale[0] * 2**level))
    height, width = right.shape[:2]
    left = cv2.resize(read(he, he.extent), (width, height), interpolation=cv2.INTER_AREA)

    def label(text: str, colour: str, y: int) -> None:
        cv2.putText(right, text, (12, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, as_rgb(colour), 2, cv2.LINE_AA)

    for line, (name, colour) in enumerate(zip(stain.markers, stain.colours, strict=True), 1):
        label(name, colour, 30 * line)
    first_sentence = stain.provenance["model_note"].split(". ")[0]
    label(f"Predicted, not measured. {first_sentence}", "#FFFFFF", height - 16)
    write_png(path, np.hstack([left, right]))
