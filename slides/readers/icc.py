"""Bringing a scanner's colours to sRGB by its embedded ICC profile."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import Raster, Retouched, Rgb
from multivstain.workers import Spread

_BAND = 256


def in_srgb(levels: Sequence[Raster], profile: bytes, path: Path) -> list[Raster]:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        # Without its one-pixel cache, threads can share a transform.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent, ImageCms.Flags.NOCACHE
        )
    except (ImageCms.PyCMSError, ValueError) as error:
        raise SlideError(f"{path} has a damaged colour profile: {error}.\nExport it again from the scanner.") from error
    return [_Converted(level, transform) for level in levels]


@dataclass(frozen=True)
class _Converted(Retouched):
    transform: ImageCms.ImageCmsTransform

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        def convert(top: int) -> None:
            out[top : top + _BAND] = np.asarray(self.transform.apply(Image.fromarray(out[top : top + _BAND])))

        self.source.read_into(rect, out, spread)
        spread(convert, range(0, rect.height, _BAND))
