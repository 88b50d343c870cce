"""Tiles of H&E whose nuclei someone has outlined: NAME_mask.tif, beside NAME.png or NAME.jpg."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from multivstain.errors import MvsError
from multivstain.slides.multiplex import read_array
from multivstain.slides.raster import Rgb
from multivstain.slides.slide import read_rgb

_MASK_ENDING = "_mask"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")


@dataclass(frozen=True)
class LabelledTile:
    """Each nucleus has its own label above 0. `ambiguous` is where the outlines were too doubtful to learn from."""

    name: str
    rgb: Rgb
    mpp: float
    labels: NDArray[np.int64]
    ambiguous: NDArray[np.bool_]


def read_labelled(mask: Path, mpp: float) -> LabelledTile:
    """NAME_ambiguous.png is read too, if it is there."""
    name = mask.stem.removesuffix(_MASK_ENDING)
    images = [path for suffix in _IMAGE_SUFFIXES if (path := mask.with_name(name + suffix)).exists()]
    if name == mask.stem or not images:
        raise MvsError(f"{mask} has no image beside it.\nName the two files NAME_mask.tif and NAME.png.")
    rgb = read_rgb(images[0])
    labels = read_array(mask).astype(np.int64)
    doubts = mask.with_name(f"{name}_ambiguous.png")
    ambiguous = np.asarray(Image.open(doubts).convert("L")) > 0 if doubts.exists() else np.zeros(labels.shape, bool)
    if not rgb.shape[:2] == labels.shape == ambiguous.shape:
        raise MvsError(f"{mask} and the images beside it differ in size.\nGive one label for each pixel.")
    return LabelledTile(name, rgb, mpp, labels, ambiguous)
