"""Reading images that fit in memory: H&E regions and multiplex OME-TIFFs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

from multivstain.errors import SlideError
from multivstain.slides.raster import Mpp, Rgb

_UM_PER_UNIT = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}


@dataclass(frozen=True)
class Multiplex:
    channels: NDArray[Any]  # markers × height × width
    names: list[str]
    mpp: Mpp | None


def read_rgb(path: Path) -> Rgb:
    encoded = np.fromfile(path, np.uint8)
    pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION) if encoded.size else None
    if pixels is None:
        raise SlideError(f"{path} is damaged, or is not an image.\nSave the H&E region as TIFF, PNG or JPEG.")
    return np.asarray(pixels, np.uint8)


def read_multiplex(path: Path) -> Multiplex:
    fix = "Save it as an OME-TIFF with one named channel for each marker."
    try:
        with tifffile.TiffFile(path) as tiff:
            pixels = ElementTree.fromstring(tiff.ome_metadata or "<none/>").find("{*}Image/{*}Pixels")
            series = tiff.series[0]
            channels, axes = series.asarray(), series.axes
    except Exception as error:  # Each codec has its own error type.
        raise SlideError(f"Cannot read {path}: {error}.\n{fix}") from error
    names = [] if pixels is None else [c.get("Name", "").strip() for c in pixels.iterfind("{*}Channel")]
    if pixels is None or not names or not all(names):
        raise SlideError(f"{path} does not name its channels, and markers are never matched by position.\n{fix}")
    if doubled := [name for name in names if sum(other.casefold() == name.casefold() for other in names) > 1]:
        raise SlideError(f"{path} has two channels named {doubled[0]}.\n{fix}")
    channels = np.moveaxis(channels, (axes.index("Y"), axes.index("X")), (-2, -1))
    channels = channels.reshape(-1, *channels.shape[-2:])
    if len(channels) != len(names):
        raise SlideError(f"{path} names {len(names)} channels but holds {len(channels)} planes.\n{fix}")
    if not np.isfinite(channels).all():
        raise SlideError(f"{path} holds NaN or infinite values.\nReplace them, or leave this image out.")
    return Multiplex(channels, names, _physical_size(pixels, path))


def _physical_size(pixels: ElementTree.Element, path: Path) -> Mpp | None:
    if not {"PhysicalSizeX", "PhysicalSizeY"} <= pixels.attrib.keys():
        return None
    try:
        x, y = (
            float(pixels.attrib[key]) * _UM_PER_UNIT[pixels.get(f"{key}Unit", "µm")]
            for key in ("PhysicalSizeX", "PhysicalSizeY")
        )
    except (KeyError, ValueError) as error:
        raise SlideError(f"{path} has an unreadable pixel size ({error}).\nSave it with a size in µm.") from error
    return x, y
