"""Images that fit in memory: arrays, PNGs and multiplex OME-TIFFs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import msgspec
import numpy as np
import tifffile
from numpy.typing import NDArray

from multivstain.card import FORMAT, Marker, check_marker_count
from multivstain.errors import MvsError, SlideError
from multivstain.slides.checks.pixel_size import physical_size
from multivstain.slides.ome_xml import ome_xml_of
from multivstain.slides.raster import Mpp, Rgb
from multivstain.slides.readers.opened import check_decodable

# Every TIFF that this program writes says so, which keeps a folder scan from taking it for a slide.
SOFTWARE = "Multi-V-Stain"

_SCALING_NAMESPACE = "multivstain/scaling"


@dataclass(frozen=True)
class Multiplex:
    channels: NDArray[Any]  # markers × height × width
    names: list[str]
    mpp: Mpp | None
    # How the values, from 0 to 1, map back to counts. Only `mvs-prepare` writes this.
    markers: tuple[Marker, ...] | None = None
    fluors: Sequence[str] = ()


class _Scaling(msgspec.Struct):
    format: int
    markers: tuple[Marker, ...]


def read_array(path: Path) -> NDArray[Any]:
    """An .npy file, or a TIFF's first series."""
    try:
        if path.suffix.lower() == ".npy":
            check_decodable(path, np.load(path, mmap_mode="r").size, "values")
            values: NDArray[Any] = np.load(path)
        else:
            with tifffile.TiffFile(path) as tiff:
                values = _whole(tiff.series[0], path)
        if values.size and np.isfinite(values).all():
            return values
    except MvsError:
        raise
    except Exception as error:  # Each codec has its own error type.
        raise SlideError(f"Cannot read {path}: {error}.\nSave it as a plain array of numbers.") from error
    raise SlideError(f"{path} is empty, or holds NaN or infinite values.\nReplace them, or leave this image out.")


def write_png(path: Path, rgb: Rgb) -> None:
    _, encoded = cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    encoded.tofile(path)


def read_multiplex(path: Path) -> Multiplex:
    fix = "Save it as an OME-TIFF with one named channel for each marker."
    try:
        with tifffile.TiffFile(path) as tiff:
            root = ElementTree.fromstring(tiff.ome_metadata or "<none/>")
            series = tiff.series[0]
            check_marker_count(series.sizes.get("C", 1), path)
            channels = _whole(series, path)
            axes = series.axes
    except MvsError:
        raise
    except Exception as error:  # Each codec has its own error type.
        raise SlideError(f"Cannot read {path}: {error}.\n{fix}") from error
    pixels = root.find("{*}Image/{*}Pixels")
    elements = [] if pixels is None else pixels.findall("{*}Channel")
    names = [element.get("Name", "").strip() for element in elements]
    if pixels is None or not names or not all(names):
        raise SlideError(f"{path} does not name its channels, and markers are never matched by position.\n{fix}")
    folded = [name.casefold() for name in names]
    if doubled := [name for name in names if folded.count(name.casefold()) > 1]:
        raise SlideError(f"{path} has two channels named {doubled[0]}.\n{fix}")
    channels = np.moveaxis(channels, (axes.index("Y"), axes.index("X")), (-2, -1))
    channels = channels.reshape(-1, *channels.shape[-2:])
    if len(channels) != len(names):
        raise SlideError(f"{path} names {len(names)} channels but holds {len(channels)} planes.\n{fix}")
    if not np.isfinite(channels).all():
        raise SlideError(f"{path} holds NaN or infinite values.\nReplace them, or leave this image out.")
    fluors = [element.get("Fluor", "") for element in elements]
    return Multiplex(channels, names, physical_size(pixels, path), _scaling(root, names, path), fluors)


def write_multiplex(
    path: Path, values: NDArray[Any], names: Sequence[str], mpp: float, markers: tuple[Marker, ...] | None = None
) -> None:
    """Markers × height × width. Each file holds its own scaling, the `markers`, so no table can part the two."""
    maps = {}
    if markers:
        maps[_SCALING_NAMESPACE] = {"scaling": msgspec.json.encode(_Scaling(FORMAT, markers)).decode()}
    description = ome_xml_of(
        values.shape, values.dtype, (mpp, mpp), names, maps, identity=values.tobytes(), creator=SOFTWARE
    )
    tifffile.imwrite(
        path,
        values,
        photometric="minisblack",
        compression="zlib",
        description=description,
        software=SOFTWARE,
        metadata=None,
    )


def _whole(series: tifffile.TiffPageSeries, path: Path) -> NDArray[Any]:
    check_decodable(path, series.size, "values")
    return series.asarray()


def _scaling(root: ElementTree.Element, names: list[str], path: Path) -> tuple[Marker, ...] | None:
    text = root.findtext(f".//{{*}}MapAnnotation[@Namespace='{_SCALING_NAMESPACE}']/{{*}}Value/{{*}}M")
    if text is None:
        return None
    try:
        scaling = msgspec.json.decode(text, type=_Scaling)
        by_name = {marker.name: marker for marker in scaling.markers}
        if scaling.format <= FORMAT:
            return tuple(by_name[name] for name in names)
    except (msgspec.DecodeError, KeyError) as error:
        raise SlideError(f"{path} has a damaged record of its scaling.\nRun mvs-prepare again.") from error
    raise SlideError(f"{path} was prepared by a newer release.\nUpgrade multi-v-stain.")
