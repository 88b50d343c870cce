"""A whole-slide image as rasters, one a level, in QuPath's frame: the origin is the corner of the bounds."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import openslide
import tifffile

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.jpeg_tiles import with_direct_decoding
from multivstain.slides.pixel_size import checked_mpp
from multivstain.slides.raster import Mpp, Raster, Rgb, Spread

# 250 mm at 40x, several times the largest glass slide. Beyond it, a header is damaged.
MOST_SIDE = 1_000_000

_READ_SIDE = 1024
# In these formats a level is one TIFF page whose tiles abut. Others shift or overlap their tiles.
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
_FINGERPRINT_SAMPLES, _SAMPLE_BYTES = 64, 16384


class Slide:
    """Use it as a context manager. `mpp` replaces the pixel size that the file states."""

    def __init__(self, path: Path, *, mpp: float | None = None) -> None:
        self.path = path
        self._handle = _open(path)
        try:
            self.bounds = self._bounds()
            self.mpp = checked_mpp(self._claimed_mpp(), mpp, name=str(path))
            self.levels = self._levels()
        except BaseException:
            self._handle.close()
            raise

    def __enter__(self) -> "Slide":
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.close()

    def fingerprint(self) -> str:
        """A hash of the file's size, OpenSlide's quick hash, and 1 MB of bytes from all over the file."""
        size = self.path.stat().st_size
        digest = hashlib.sha256(f"{size} {self._handle.properties.get('openslide.quickhash-1')}".encode())
        with self.path.open("rb") as file:
            for index in range(_FINGERPRINT_SAMPLES):
                file.seek(max(0, size - _SAMPLE_BYTES) * index // (_FINGERPRINT_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def _claimed_mpp(self) -> Mpp | None:
        x, y = (self._handle.properties.get(f"openslide.mpp-{axis}") for axis in "xy")
        return (float(x), float(y)) if x and y else None

    def _bounds(self) -> Rect:
        whole = Rect.sized(*self._handle.dimensions)
        x, y, width, height = (
            int(self._handle.properties.get(f"openslide.bounds-{key}", default))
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
        uncropped = self.bounds == Rect.sized(*self._handle.dimensions)
        for index, downsample in enumerate(self._handle.level_downsamples):
            cropped = (math.ceil(side / downsample) for side in (self.bounds.width, self.bounds.height))
            extent = Rect.sized(*(self._handle.level_dimensions[index] if uncropped else cropped))
            mpp = self.mpp[0] * downsample, self.mpp[1] * downsample
            levels.append(_Level(self.path, self._handle, index, self.bounds, extent, mpp))
        if uncropped and self._handle.properties["openslide.vendor"] in _PLAIN_TIFF_VENDORS:
            return with_direct_decoding(self.path, levels)
        return levels


def _open(path: Path) -> openslide.OpenSlide:
    if not path.is_file():
        raise SlideError(f"There is no file {path}.\nGive the path of a slide, such as an .svs or .ndpi file.")
    try:
        if openslide.OpenSlide.detect_format(path) == "generic-tiff":
            _refuse_unless_colour(path)
        return openslide.OpenSlide(path)
    except openslide.OpenSlideUnsupportedFormatError as error:
        raise SlideError(
            f"{path} is not a slide that OpenSlide reads, or is cut short.\n"
            "Give the scanner's own file, or convert it to a tiled RGB TIFF."
        ) from error
    except (openslide.OpenSlideError, tifffile.TiffFileError) as error:
        raise _damaged(path, error) from error


def _refuse_unless_colour(path: Path) -> None:
    """OpenSlide would show the first channel of a multiplex image as if it were a picture."""
    with tifffile.TiffFile(path) as tiff:
        if tiff.pages.first.samplesperpixel < 3:
            raise SlideError(f"{path} is a grey or multiplex image.\nGive the H&E slide, which is RGB.")


def _damaged(path: Path, error: Exception) -> SlideError:
    return SlideError(
        f"{path} is damaged, or is stored in a way that OpenSlide cannot read: {error}.\n"
        "Copy or export it again from the scanner."
    )


@dataclass(frozen=True)
class _Level:
    path: Path
    handle: openslide.OpenSlide
    index: int
    bounds: Rect
    extent: Rect
    mpp: Mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        def read_part(cell: Rect) -> None:
            part = cell & rect
            try:
                downsample = self.handle.level_downsamples[self.index]
                xy = (
                    self.bounds.left + round(part.left * downsample),
                    self.bounds.top + round(part.top * downsample),
                )
                rgba = np.asarray(self.handle.read_region(xy, self.index, (part.width, part.height)))
            except openslide.OpenSlideError as error:
                raise _damaged(self.path, error) from error
            out[part.within(rect)] = on_white(rgba)

        spread(read_part, rect.cells(_READ_SIDE))


def on_white(rgba: Rgb) -> Rgb:
    """Unscanned areas are transparent black, which would pass for dense tissue."""
    rgb, alpha = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), cv2.extractChannel(rgba, 3)
    if alpha.min() < 255:
        rgb = 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)
    return np.asarray(rgb, np.uint8)
