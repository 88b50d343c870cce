"""RGB OME-Zarr, of any version, through the zarr library."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import Mpp, Raster, Rgb
from multivstain.slides.readers.bit_depth import Samples, rgb_order
from multivstain.slides.readers.opened import Scan, check_decodable, decoding, level_mpp, not_colour
from multivstain.workers import Spread

_UM_PER_UNIT = {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3, "centimeter": 1e4, "meter": 1e6}
_SAMPLED_SIDE = 2048
# A label or an overview is smaller.
_LEAST_SCAN_SIDE = 4096


@dataclass(frozen=True)
class _Level:
    """`axes` has a letter for each axis of `array`, and `order` gives the channels of red, green and blue."""

    path: Path
    array: Any
    axes: str
    order: Sequence[int]
    mpp: Mpp = (1, 1)
    samples: Samples = field(default_factory=Samples)

    @property
    def extent(self) -> Rect:
        return Rect.sized(*(self.array.shape[self.axes.index(axis)] for axis in "xy"))

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        out[...] = self.samples.as_rgb(self.values(rect))

    def values(self, rect: Rect) -> NDArray[Any]:
        """Height × width × 3, as stored."""
        wanted = dict(zip("yxc", (*rect.slices, slice(None)), strict=True))
        with decoding(self.path):
            values = self.array[tuple(wanted.get(axis, 0) for axis in self.axes)]
        kept = [axis for axis in self.axes if axis in wanted]
        return np.asarray(values.transpose([kept.index(axis) for axis in "yxc"])[..., self.order])


def open_zarr(path: Path) -> Scan:
    root = zarr.open_group(path, mode="r")
    # bioformats2raw puts the slide, its label and its overview into numbered groups.
    groups = [root] if "multiscales" in _about(root) else [group for _, group in root.groups()]
    images = {group.path: _levels_of(group, path) for group in groups if "multiscales" in _about(group)}
    if not images:
        raise SlideError(f"{path} is a Zarr folder, but holds no OME image.\nGive the folder of the slide itself.")
    scans = sum(max(levels[0].extent.shape) > _LEAST_SCAN_SIDE for levels in images.values())
    if scans > 1:
        raise SlideError(f"{path} holds {scans} scans.\nGive the numbered folder of one, inside it.")
    name, pyramid = max(images.items(), key=lambda image: image[1][0].extent.area)
    bounds = pyramid[0].extent

    def levels(mpp: Mpp) -> list[Raster]:
        _check_is_rgb(pyramid[0])
        samples = Samples()
        coarsest = pyramid[-1]
        if coarsest.array.dtype != np.uint8:
            some = coarsest.values(_middle_of(coarsest.extent))
            samples = Samples.judged_by(some, path, alpha=False)
        return [replace(level, mpp=level_mpp(mpp, bounds, level.extent), samples=samples) for level in pyramid]

    sizes = {file: file.stat().st_size for file in sorted((path / name).rglob("*")) if file.is_file()}
    sizes = {file: size for file, size in sizes.items() if file.name not in (".DS_Store", "Thumbs.db")}
    return Scan(
        files=sorted(sizes, key=sizes.__getitem__, reverse=True),
        bounds=bounds,
        claimed_mpp=_claimed_mpp(_about(root[name] if name else root)["multiscales"][0]),
        levels=levels,
        profile=lambda: None,
        quickhash=hashlib.sha256(repr(list(sizes.values())).encode()).hexdigest(),
    )


def _about(group: Any) -> Any:
    """From version 0.5, the attributes lie one step deeper."""
    return group.attrs.get("ome") or dict(group.attrs)


def _levels_of(group: Any, path: Path) -> list[_Level]:
    about = _about(group)
    multiscale = about["multiscales"][0]
    arrays = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    names = [axis["name"] if isinstance(axis, dict) else axis for axis in multiscale.get("axes", ())]
    axes = "".join(name[0].lower() for name in names) or _guessed_axes(arrays[0].shape)
    labels = [str(channel.get("label") or "") for channel in about.get("omero", {}).get("channels", ())]
    order = rgb_order(labels, path) if len(labels) == 3 else [0, 1, 2]
    return [_Level(path, array, axes[-array.ndim :], order) for array in arrays]


def _guessed_axes(shape: tuple[int, ...]) -> str:
    """The first versions name no axes."""
    if len(shape) == 5:
        return "tczyx"
    return "yxc" if shape[-1] == 3 else "cyx"


def _check_is_rgb(level: _Level) -> None:
    sizes = dict(zip(level.axes, level.array.shape, strict=True))
    if sizes.get("c") != 3:
        raise not_colour(level.path)
    planes = level.array.size // (3 * level.extent.area)
    if planes > 1:
        raise SlideError(f"{level.path} holds {planes} planes, such as focal planes.\nExport the sharpest alone.")
    check_decodable(level.path, int(np.prod(level.array.chunks)), "values")


def _middle_of(extent: Rect) -> Rect:
    x, y = extent.width // 2, extent.height // 2
    return Rect(x, y, x, y).grown(_SAMPLED_SIDE // 2, _SAMPLED_SIDE // 2) & extent


def _claimed_mpp(multiscale: Any) -> Mpp | None:
    """A scale without a unit is only a level's place in the pyramid."""
    axes = [axis for axis in multiscale.get("axes", ()) if isinstance(axis, dict)]
    if not axes:
        return None
    of_finest_level = multiscale["datasets"][0].get("coordinateTransformations", ())
    of_all_levels = multiscale.get("coordinateTransformations", ())
    scales = [step["scale"] for step in (*of_finest_level, *of_all_levels) if "scale" in step]
    if not scales:
        return None
    sizes = {
        axis["name"].lower(): float(scale) * _UM_PER_UNIT[axis["unit"]]
        for axis, scale in zip(axes, np.prod(scales, axis=0), strict=True)
        if axis.get("unit") in _UM_PER_UNIT
    }
    return (sizes["x"], sizes["y"]) if {"x", "y"} <= sizes.keys() else None
