"""Pairs brought onto the network's pixel grids and marker scales, and kept on disk for quick cropping."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.card import Geometry, Marker
from multivstain.cores import usable_cores
from multivstain.errors import MvsError
from multivstain.pairs import Pair
from multivstain.slides.colours import marker_colours
from multivstain.slides.images import Multiplex, read_multiplex, read_rgb
from multivstain.slides.pixel_size import check_fine_enough, checked_mpp
from multivstain.slides.raster import ArrayRaster, Rgb, read
from multivstain.slides.resample import resampled

_FULL_SCALE_PERCENTILE = 99.9
_FIELD_TOLERANCE = 0.02
_MOST_READERS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    """`he` is exactly `downscale` times the size of `protein`, which is height × width × markers in 0 to 1."""

    stem: Path
    channels: slice = field(default_factory=lambda: slice(None))

    @property
    def he(self) -> Rgb:
        return np.asarray(np.load(self.stem.with_suffix(".he.npy"), mmap_mode="r"))

    @property
    def protein(self) -> NDArray[np.float16]:
        return np.asarray(np.load(self.stem.with_suffix(".protein.npy"), mmap_mode="r"))[..., self.channels]

    def of_marker(self, index: int) -> "Example":
        return Example(self.stem, slice(index, index + 1))


def fit_markers(training: Sequence[Pair]) -> tuple[Marker, ...]:
    """The first pair's markers, each with one scale for the whole training split.

    Prepared images bring their scale along. 8-bit images and floats in 0 to 1 are already scaled. Anything else is
    counts, and full scale is the highest 99.9th percentile of any image, or where that is zero the highest value.
    """
    first = read_multiplex(training[0].protein)
    if first.markers:
        if blank := [marker.name for marker in first.markers if marker.is_blank]:
            log.warning("%s has no signal in the training split, and is left out.", ", ".join(blank))
        if len(blank) == len(first.markers):
            raise MvsError("There is no marker to learn.\nRun mvs-prepare with other --markers.")
        return tuple(marker for marker in first.markers if not marker.is_blank)
    names = first.names
    kinds, percentiles, peaks = {}, [], []
    for pair in training:
        channels = _in_order(read_multiplex(pair.protein), names, pair.protein)
        kinds["float" if channels.dtype.kind == "f" else channels.dtype.name] = pair.protein
        percentiles.append(np.percentile(channels, _FULL_SCALE_PERCENTILE, axis=(1, 2)))
        peaks.append(channels.max(axis=(1, 2)))
    if len(kinds) > 1:
        examples = " and ".join(f"{path} is {kind}" for kind, path in kinds.items())
        raise MvsError(f"The protein images are on different scales: {examples}.\nSave them all alike.")
    percentile, peak = np.max(percentiles, axis=0), np.max(peaks, axis=0)
    if empty := [name for name, value in zip(names, peak, strict=True) if value <= 0]:
        raise MvsError(f"{', '.join(empty)} is zero in every training image.\nRemove that channel.")
    scaled_to = 255.0 if "uint8" in kinds else 1.0 if "float" in kinds and peak.max() <= 1 else None
    scales = np.where(percentile > 0, percentile, peak)
    return tuple(
        Marker(name, colour, scaled_to or float(scale), "intensity" if scaled_to else "counts")
        for name, colour, scale in zip(names, marker_colours(names), scales, strict=True)
    )


def store_examples(pairs: Sequence[Pair], markers: Sequence[Marker], geometry: Geometry, folder: Path) -> list[Example]:
    folder.mkdir(parents=True)

    def store(index: int) -> Example:
        pair, example = pairs[index], Example(folder / str(index))
        multiplex = read_multiplex(pair.protein)
        he = _he_at_input_size(pair, multiplex, geometry)
        channels = scaled_channels(multiplex, markers, pair.protein)
        height, width = (side // geometry.downscale for side in he.shape[:2])
        # The protein image shows the H&E's field, of which the last pixels may fill no output pixel.
        size = round(he.shape[1] / geometry.downscale), round(he.shape[0] / geometry.downscale)
        method = cv2.INTER_AREA if size[0] < channels.shape[2] else cv2.INTER_LINEAR
        planes = [cv2.resize(plane, size, interpolation=method) for plane in channels]
        protein = np.stack(planes, axis=-1)[:height, :width].clip(0, 1).astype(np.float16)
        np.save(
            example.stem.with_suffix(".he.npy"),
            he[: height * geometry.downscale, : width * geometry.downscale],
        )
        np.save(example.stem.with_suffix(".protein.npy"), protein)
        return example

    with ThreadPoolExecutor(min(usable_cores(), _MOST_READERS)) as pool:
        return list(pool.map(store, range(len(pairs))))


def scaled_channels(multiplex: Multiplex, markers: Sequence[Marker], path: Path) -> NDArray[np.float32]:
    """The image's values for `markers`, on their scale: 1 is full."""
    channels = _in_order(multiplex, [marker.name for marker in markers], path).astype(np.float32)
    if multiplex.markers is None and not any(marker.arcsinh for marker in markers):
        return channels / np.array([marker.full_scale for marker in markers], np.float32)[:, None, None]
    if not set(markers) <= set(multiplex.markers or ()):
        raise MvsError(
            f"{path} is not on the scale of the first training pair.\n"
            "Take all pairs from one pairs.csv of mvs-prepare: each run and each fold has its own statistics."
        )
    return channels


def _in_order(multiplex: Multiplex, names: Sequence[str], path: Path) -> NDArray[np.number]:
    index = {name.casefold(): position for position, name in enumerate(multiplex.names)}
    if missing := [name for name in names if name.casefold() not in index]:
        raise MvsError(
            f"{path} has no channel {', '.join(missing)}; it has {', '.join(multiplex.names)}.\n"
            "Every protein image needs the markers of the first training pair."
        )
    return multiplex.channels[[index[name.casefold()] for name in names]]


def _he_at_input_size(pair: Pair, multiplex: Multiplex, geometry: Geometry) -> Rgb:
    pixels = read_rgb(pair.he)
    he_sides, protein_sides = np.array(pixels.shape[1::-1]), np.array(multiplex.channels.shape[:0:-1])
    ratio_x, ratio_y = protein_sides / he_sides
    implied = multiplex.mpp and (float(multiplex.mpp[0] * ratio_x), float(multiplex.mpp[1] * ratio_y))
    option = "the column he_mpp"
    mpp = checked_mpp(implied, pair.he_mpp, name=str(pair.he), option=option)
    check_fine_enough(mpp, geometry.input_mpp, name=str(pair.he), option=option)
    # Each comparison allows for the rounding of the protein image's size to whole pixels.
    tolerance = _FIELD_TOLERANCE + 1 / protein_sides.min()
    square = math.isclose(*(implied or (ratio_x, ratio_y)), rel_tol=tolerance)
    if not square or (implied and not np.allclose(implied, mpp, rtol=tolerance, atol=0)):
        protein_size = f" at {multiplex.mpp[0]:g} µm" if multiplex.mpp else ""
        raise MvsError(
            f"{pair.he} ({he_sides[0]} × {he_sides[1]} px at {mpp[0]:g} µm) and {pair.protein} "
            f"({protein_sides[0]} × {protein_sides[1]} px{protein_size}) do not cover the same field.\n"
            "Crop both to the same field, and check he_mpp."
        )
    raster = resampled(ArrayRaster(pixels, mpp), (geometry.input_mpp, geometry.input_mpp))
    if min(raster.extent.shape) < geometry.downscale:
        raise MvsError(f"{pair.he} is smaller than one output pixel.\nLeave this pair out.")
    return read(raster, raster.extent)
