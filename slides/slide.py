"""A whole-slide image as rasters, one a level, in QuPath's frame: the origin is the corner of the bounds."""

import ctypes
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from openslide import OpenSlideError, OpenSlideUnsupportedFormatError, lowlevel
from openslide_bin import libopenslide1

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.jpeg_tiles import with_direct_decoding
from multivstain.slides.pixel_size import checked_mpp
from multivstain.slides.raster import Mpp, Raster, Rgb, Spread

# 250 mm at 40x, several times the largest glass slide. Beyond it, a header is damaged.
MOST_SIDE = 1_000_000

_READ_SIDE = 1024
# In these formats a level is one TIFF page whose tiles abut. Others shift or overlap their tiles.
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff", "hamamatsu")
_FINGERPRINT_SAMPLES, _SAMPLE_BYTES = 64, 16384

# openslide-python hands pixels over through Pillow, with copies that hold Python's lock and so use one core.
_read_region = libopenslide1["openslide_read_region"]
_read_region.restype = None
_read_region.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2 + [ctypes.c_int32] + [ctypes.c_int64] * 2


class Slide:
    """Use it as a context manager. `mpp` replaces the pixel size that the file states, and comes from `option`."""

    def __init__(self, path: Path, *, mpp: float | None = None, option: str = "--mpp") -> None:
        self.path = path
        self._handle = _open(path)
        try:
            self.bounds = self._bounds()
            self.mpp = checked_mpp(self._claimed_mpp(), mpp, name=str(path), option=option)
            self.levels = self._levels()
        except BaseException:
            lowlevel.close(self._handle)
            raise

    def __enter__(self) -> "Slide":
        return self

    def __exit__(self, *_: object) -> None:
        lowlevel.close(self._handle)

    def fingerprint(self) -> str:
        """A hash of the file's size, OpenSlide's quick hash, and 1 MB of bytes from all over the file."""
        size = self.path.stat().st_size
        digest = hashlib.sha256(f"{size} {self._property('quickhash-1')}".encode())
        with self.path.open("rb") as file:
            for index in range(_FINGERPRINT_SAMPLES):
                file.seek(max(0, size - _SAMPLE_BYTES) * index // (_FINGERPRINT_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def _property(self, name: str) -> str | None:
        return lowlevel.get_property_value(self._handle, f"openslide.{name}")

    def _whole(self, level: int) -> Rect:
        return Rect.sized(*lowlevel.get_level_dimensions(self._handle, level))

    def _claimed_mpp(self) -> Mpp | None:
        x, y = (self._property(f"mpp-{axis}") for axis in "xy")
        return (float(x), float(y)) if x and y else None

    def _bounds(self) -> Rect:
        whole = self._whole(0)
        x, y, width, height = (
            int(self._property(f"bounds-{key}") or default)
            for key, default in (("x", 0), ("y", 0), ("width", whole.width), ("height", whole.height))
        )
        if not 0 < min(width, height) <= max(width, height) <= MOST_SIDE:
            raise SlideError(
                f"{self.path} claims {width:,} × {height:,} pixels; the limit is {MOST_SIDE:,} a side.\n"
                "Export the slide again, in parts if it really is that large."
            )
        return Rect.sized(width, height).moved(x, y)

    def _levels(self) -> list[Raster]:
        levels: list[Raster] = []
        uncropped = self.bounds == self._whole(0)
        for index in range(lowlevel.get_level_count(self._handle)):
            downsample = lowlevel.get_level_downsample(self._handle, index)
            cropped = (math.ceil(side / downsample) for side in (self.bounds.width, self.bounds.height))
            extent = self._whole(index) if uncropped else Rect.sized(*cropped)
            mpp = self.mpp[0] * downsample, self.mpp[1] * downsample
            levels.append(OpenSlideLevel(self.path, self._handle, index, downsample, self.bounds, extent, mpp))
        if uncropped and self._property("vendor") in _PLAIN_TIFF_VENDORS:
            return with_direct_decoding(self.path, levels)
        return levels


def _open(path: Path) -> Any:
    if not path.is_file():
        problem = f"{path} is a folder" if path.is_dir() else f"There is no file {path}"
        raise SlideError(f"{problem}.\nGive the path of a slide, such as an .svs or .ndpi file.")
    try:
        if lowlevel.detect_vendor(path) == "generic-tiff":
            _refuse_unless_colour(path)
        return lowlevel.open(path)
    except OpenSlideUnsupportedFormatError as error:
        raise SlideError(
            f"{path} is not a slide that OpenSlide reads, or is cut short.\n"
            "Give the scanner's own file, or convert it to a tiled RGB TIFF."
        ) from error
    except (OpenSlideError, tifffile.TiffFileError) as error:
        raise _damaged(path, error) from error


def _refuse_unless_colour(path: Path) -> None:
    """OpenSlide would show the first channel of a multiplex image as if it were a picture."""
    with tifffile.TiffFile(path) as tiff:
        if tiff.pages.first.samplesperpixel < 3:
            raise SlideError(f"{path} is a grey or multiplex image.\nGive the H&E slide, which is RGB.")


def _damaged(path: Path, error: Exception | str) -> SlideError:
    return SlideError(
        f"{path} is damaged, or is stored in a way that OpenSlide cannot read: {error}.\n"
        "Copy or export it again from the scanner."
    )


@dataclass(frozen=True)
class OpenSlideLevel:
    path: Path
    handle: Any
    index: int
    downsample: float
    bounds: Rect
    extent: Rect
    mpp: Mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        def read_part(cell: Rect) -> None:
            part = cell & rect
            x = self.bounds.left + round(part.left * self.downsample)
            y = self.bounds.top + round(part.top * self.downsample)
            bgra = np.empty((*part.shape, 4), np.uint8)
            _read_region(self.handle, bgra.ctypes.data, x, y, self.index, part.width, part.height)
            if error := lowlevel.get_error(self.handle):
                raise _damaged(self.path, error)
            lay_on_white(bgra, out[part.within(rect)])

        spread(read_part, rect.cells(_READ_SIDE))


def lay_on_white(premultiplied_bgra: Rgb, out: Rgb) -> None:
    """Unscanned areas are transparent black, which would pass for dense tissue."""
    cv2.cvtColor(premultiplied_bgra, cv2.COLOR_BGRA2RGB, dst=out)
    if (alpha := cv2.extractChannel(premultiplied_bgra, 3)).min() < 255:
        cv2.add(out, cv2.merge([255 - alpha] * 3), dst=out)
