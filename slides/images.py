"""Images that fit in memory: H&E regions and multiplex OME-TIFFs."""

import hashlib
import uuid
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

from multivstain.card import FORMAT, Marker
from multivstain.errors import SlideError
from multivstain.slides.raster import Mpp, Rgb

OME_SUFFIXES = (".ome.tif", ".ome.tiff")

_UM_PER_UNIT = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_SCALING_NAMESPACE = "multivstain/scaling"


@dataclass(frozen=True)
class Multiplex:
    channels: NDArray[Any]  # markers × height × width
    names: list[str]
    mpp: Mpp | None
    # How the values, from 0 to 1, map back to counts. Only `mvs-prepare` writes this.
    markers: tuple[Marker, ...] | None = None


class _Scaling(msgspec.Struct):
    format: int
    markers: tuple[Marker, ...]


def read_array(path: Path) -> NDArray[Any]:
    """An .npy file, or a TIFF's first series."""
    try:
        values: NDArray[Any] = np.load(path) if path.suffix.lower() == ".npy" else tifffile.imread(path)
        if values.size and np.isfinite(values).all():
            return values
    except Exception as error:  # Each codec has its own error type.
        raise SlideError(f"Cannot read {path}: {error}.\nSave it as a plain array of numbers.") from error
    raise SlideError(f"{path} is empty, or holds NaN or infinite values.\nReplace them, or leave this image out.")


def read_rgb(path: Path) -> Rgb:
    # OpenCV cannot read the JPEG tiles or separate planes that OME-TIFFs often have.
    if path.name.lower().endswith((".npy", *OME_SUFFIXES)):
        values = read_array(path)
        values = np.moveaxis(values, 0, -1) if values.ndim == 3 and len(values) == 3 else values
        full = 65535 if values.dtype == np.uint16 else 1 if values.dtype.kind == "f" else 255
        full = 255 if full != 255 and (1 < values.max() <= 255) else full
        if values.ndim != 3 or values.shape[2] != 3 or values.min() < 0 or values.max() > full:
            raise SlideError(f"{path} is not RGB.\nSave it as height × width × 3, from 0 to 255 or from 0 to 1.")
        return np.ascontiguousarray(values if values.dtype == np.uint8 else np.rint(values * (255 / full)), np.uint8)
    encoded = np.fromfile(path, np.uint8)
    pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION) if encoded.size else None
    if pixels is None:
        raise SlideError(f"{path} is damaged, or is not an image.\nSave the H&E region as TIFF, PNG or JPEG.")
    return np.asarray(pixels, np.uint8)


def stated_mpp(path: Path) -> Mpp | None:
    """The pixel size in an OME-TIFF. Other images state a screen's or a printer's, if any."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    with tifffile.TiffFile(path) as tiff:
        pixels = ElementTree.fromstring(tiff.ome_metadata or "<none/>").find("{*}Image/{*}Pixels")
    return None if pixels is None else _physical_size(pixels, path)


def write_png(path: Path, rgb: Rgb) -> None:
    cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tofile(path)


def read_multiplex(path: Path) -> Multiplex:
    fix = "Save it as an OME-TIFF with one named channel for each marker."
    try:
        with tifffile.TiffFile(path) as tiff:
            root = ElementTree.fromstring(tiff.ome_metadata or "<none/>")
            series = tiff.series[0]
            channels, axes = series.asarray(), series.axes
    except Exception as error:  # Each codec has its own error type.
        raise SlideError(f"Cannot read {path}: {error}.\n{fix}") from error
    pixels = root.find("{*}Image/{*}Pixels")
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
    return Multiplex(channels, names, _physical_size(pixels, path), _scaling(root, names, path))


def write_multiplex(
    path: Path, values: NDArray[Any], names: Sequence[str], mpp: float, markers: tuple[Marker, ...] | None = None
) -> None:
    """Markers × height × width. Each file holds its own scaling, the `markers`, so no table can part the two."""
    scaling = markers and {
        "Namespace": _SCALING_NAMESPACE,
        "scaling": msgspec.json.encode(_Scaling(FORMAT, markers)).decode(),
    }
    # The usual UUID holds the time and the machine's network address.
    ome = tifffile.OmeXml(UUID=str(uuid.uuid5(uuid.NAMESPACE_OID, hashlib.sha256(values.tobytes()).hexdigest())))
    ome.addimage(
        values.dtype,
        values.shape,
        (len(values), 1, 1, values.shape[1], values.shape[2], 1),
        axes="CYX",
        PhysicalSizeX=mpp,
        PhysicalSizeY=mpp,
        Channel={"Name": list(names)},
        **{"MapAnnotation": scaling} if scaling else {},
    )
    description = ome.tostring(declaration=True).encode()
    tifffile.imwrite(path, values, photometric="minisblack", compression="zlib", description=description, metadata=None)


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
