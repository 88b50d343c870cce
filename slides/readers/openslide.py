"""Scanners' own formats, through OpenSlide, in QuPath's frame: the origin is the corner of the bounds."""

import ctypes
import glob
import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from openslide import OpenSlideError, lowlevel
from openslide_bin import libopenslide1

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import Mpp, Raster, Rgb
from multivstain.slides.readers.jpeg_tiles import with_direct_decoding
from multivstain.slides.readers.opened import Scan, damaged, not_supported, scanner_name
from multivstain.workers import Spread

_READ_SIDE = 1024
# In these formats a level is one TIFF page whose tiles abut. Others shift or overlap their tiles.
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff", "hamamatsu")
# OpenSlide refuses many sound files of these makers.
_PARTLY_KNOWN = {"ventana": "Ventana", "leica": "Leica", "zeiss": "Zeiss", "philips": "Philips"}
_MODEL_PROPERTIES = (
    "tiff.Make",
    "tiff.Model",
    "aperio.ScannerType",
    "leica.device-model",
    "philips.DICOM_MANUFACTURERS_MODEL_NAME",
    "ventana.ScannerModel",
)

# openslide-python hands pixels over through Pillow, with copies that hold Python's lock and so use one core.
_read_region = libopenslide1["openslide_read_region"]
_read_region.restype = None
_read_region.argtypes = [
    ctypes.c_void_p,  # slide
    ctypes.c_void_p,  # destination
    ctypes.c_int64,  # x
    ctypes.c_int64,  # y
    ctypes.c_int32,  # level
    ctypes.c_int64,  # width
    ctypes.c_int64,  # height
]


def open_vendor(path: Path, stack: ExitStack) -> Scan:
    """Raises OpenSlideError, or says how to convert it, if OpenSlide refuses the file."""
    try:
        handle = lowlevel.open(path)
    except OpenSlideError as error:
        if maker := _PARTLY_KNOWN.get(lowlevel.detect_vendor(path) or ""):
            raise not_supported(path, maker, error) from error
        raise
    stack.callback(lowlevel.close, handle)

    def stated(name: str) -> str | None:
        return lowlevel.get_property_value(handle, f"openslide.{name}")

    whole = Rect.sized(*lowlevel.get_level_dimensions(handle, 0))
    vendor = stated("vendor")
    width = int(stated("bounds-width") or whole.width)
    height = int(stated("bounds-height") or whole.height)
    bounds = Rect.sized(width, height).moved(int(stated("bounds-x") or 0), int(stated("bounds-y") or 0))
    mpp_x = stated("mpp-x")
    mpp_y = stated("mpp-y")

    def levels(mpp: Mpp) -> list[Raster]:
        found: list[Raster] = []
        for index in range(lowlevel.get_level_count(handle)):
            downsample = lowlevel.get_level_downsample(handle, index)
            if bounds == whole:
                extent = Rect.sized(*lowlevel.get_level_dimensions(handle, index))
            else:
                extent = Rect.sized(math.ceil(width / downsample), math.ceil(height / downsample))
            size = mpp[0] * downsample, mpp[1] * downsample
            found.append(OpenSlideLevel(path, handle, index, downsample, bounds, extent, size))
        return with_direct_decoding(path, found) if bounds == whole and vendor in _PLAIN_TIFF_VENDORS else found

    models = (lowlevel.get_property_value(handle, name) for name in _MODEL_PROPERTIES)
    return Scan(
        files=[path, *companions_of(path)],
        bounds=bounds,
        claimed_mpp=(float(mpp_x), float(mpp_y)) if mpp_x and mpp_y else None,
        levels=levels,
        profile=lambda: lowlevel.read_icc_profile(handle),
        scanner=scanner_name(vendor != "generic-tiff" and vendor, *models),
        quickhash=stated("quickhash-1"),
        whole=whole,
        objective=float(stated("objective-power") or 0) or None,
    )


def companions_of(path: Path) -> list[Path]:
    """The other files of a format that has several."""
    if path.suffix.lower() == ".mrxs":
        return sorted(file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini"))
    if path.suffix.lower() in (".vms", ".vmu"):
        files = path.parent.glob(f"{glob.escape(path.stem)}[._(]*")
        return sorted(file for file in files if file.suffix.lower() in (".jpg", ".ngr", ".opt"))
    return []


def quickhash_of(path: Path) -> str | None:
    """A slide's fingerprint does not depend on which reader takes it."""
    try:
        with ExitStack() as stack:
            return open_vendor(path, stack).quickhash
    except OpenSlideError, SlideError:
        return None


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
        def read_part(square: Rect) -> None:
            part = square & rect
            x = self.bounds.left + round(part.left * self.downsample)
            y = self.bounds.top + round(part.top * self.downsample)
            bgra = np.empty((*part.shape, 4), np.uint8)
            _read_region(self.handle, bgra.ctypes.data, x, y, self.index, part.width, part.height)
            if error := lowlevel.get_error(self.handle):
                raise damaged(self.path, error)
            lay_on_white(bgra, out[part.within(rect)])

        spread(read_part, rect.squares(_READ_SIDE))


def lay_on_white(premultiplied_bgra: Rgb, out: Rgb) -> None:
    """Unscanned areas are transparent black, which would pass for dense tissue."""
    cv2.cvtColor(premultiplied_bgra, cv2.COLOR_BGRA2RGB, dst=out)
    alpha = cv2.extractChannel(premultiplied_bgra, 3)
    if alpha.min() < 255:
        cv2.add(out, cv2.merge([255 - alpha] * 3), dst=out)
