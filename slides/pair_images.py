"""A pair's two images, brought onto the paper's pixel grids and onto the markers' scales."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.card import Marker
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.markers import position_of
from multivstain.pairs import Pair
from multivstain.slides.checks.pixel_size import check_fine_enough, checked_mpp
from multivstain.slides.colours import marker_colours
from multivstain.slides.multiplex import Multiplex, read_multiplex
from multivstain.slides.raster import ArrayRaster, Rgb, read
from multivstain.slides.resample import resampled
from multivstain.slides.slide import read_rgb

HE_MPP = 0.25
PROTEIN_MPP = 1.0
DOWNSCALE = round(PROTEIN_MPP / HE_MPP)

_FULL_SCALE_PERCENTILE = 99.9
_FIELD_TOLERANCE = 0.02

Planes = NDArray[np.float32]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairImages:
    """`protein` is markers × height × width in 0 to 1, and `he` a whole number of times its size."""

    he: Rgb
    protein: Planes
    scanned: ArrayRaster

    @property
    def field_um(self) -> tuple[float, float]:
        """The width and height that both files show. Its last pixels may fill no pixel of `protein`."""
        return self.scanned.extent.width * self.scanned.mpp[0], self.scanned.extent.height * self.scanned.mpp[1]


def read_pair(pair: Pair, markers: Sequence[Marker], he_mpp: float = HE_MPP) -> PairImages:
    multiplex = read_multiplex(pair.protein)
    downscale = round(PROTEIN_MPP / he_mpp)
    scanned = _he_of(pair, multiplex)
    raster = resampled(scanned, (he_mpp, he_mpp))
    height, width = (side // downscale for side in raster.extent.shape)
    if not height or not width:
        raise MvsError(f"{pair.he} is smaller than one output pixel.\nLeave this pair out.")
    size = round(raster.extent.width / downscale), round(raster.extent.height / downscale)
    channels = _scaled_channels(multiplex, markers, pair.protein)
    protein = resized(channels, size)[:, :height, :width].clip(0, 1)
    he = read(raster, Rect.sized(width, height).scaled(downscale))
    return PairImages(he, protein, scanned)


def read_pair_shape(pair: Pair) -> tuple[int, int]:
    """The height and width that `read_pair` will give, to a pixel. The H&E is read only if nothing else tells."""
    multiplex = read_multiplex(pair.protein)
    if multiplex.mpp:
        height, width = multiplex.channels.shape[1:]
        mpp_x, mpp_y = multiplex.mpp
    else:
        he = _he_of(pair, multiplex)
        height, width = he.extent.shape
        mpp_x, mpp_y = he.mpp
    return int(height * mpp_y / PROTEIN_MPP + 1e-3), int(width * mpp_x / PROTEIN_MPP + 1e-3)


def resized(planes: Planes, size: tuple[int, int]) -> Planes:
    """Each plane, to a width and a height."""
    method = cv2.INTER_AREA if size[0] < planes.shape[2] else cv2.INTER_LINEAR
    return np.stack([cv2.resize(plane, size, interpolation=method) for plane in planes], dtype=np.float32)


def fit_markers(training: Sequence[Pair]) -> tuple[Marker, ...]:
    """The first pair's markers, each with one scale for the whole training split.

    Prepared images bring their scale along. 8-bit images and floats in 0 to 1 are already scaled. Anything else is
    counts, and full scale is the highest 99.9th percentile of any image, or where that is zero the highest value.
    """
    first = read_multiplex(training[0].protein)
    if first.markers:
        return _without_blanks(first.markers)
    names = first.names
    kinds = {}
    percentiles = []
    peaks = []
    for pair in training:
        channels = in_order(read_multiplex(pair.protein), names, pair.protein)
        kinds["float" if channels.dtype.kind == "f" else channels.dtype.name] = pair.protein
        percentiles.append(np.percentile(channels, _FULL_SCALE_PERCENTILE, axis=(1, 2)))
        peaks.append(channels.max(axis=(1, 2)))
    if len(kinds) > 1:
        examples = " and ".join(f"{path} is {kind}" for kind, path in kinds.items())
        raise MvsError(f"The protein images are on different scales: {examples}.\nSave them all alike.")
    percentile = np.max(percentiles, axis=0)
    peak = np.max(peaks, axis=0)
    if empty := [name for name, value in zip(names, peak, strict=True) if value <= 0]:
        raise MvsError(f"{', '.join(empty)} is zero in every training image.\nRemove that channel.")
    scaled_to = None
    if "uint8" in kinds:
        scaled_to = 255.0
    elif "float" in kinds and peak.max() <= 1:
        scaled_to = 1.0
    scales = np.where(percentile > 0, percentile, peak)
    return tuple(
        Marker(name, colour, scaled_to or float(scale), "intensity" if scaled_to else "counts")
        for name, colour, scale in zip(names, marker_colours(names), scales, strict=True)
    )


def _without_blanks(markers: Sequence[Marker]) -> tuple[Marker, ...]:
    if blank := [marker.name for marker in markers if marker.is_blank]:
        log.warning("%s has no signal in the training split, and is left out.", ", ".join(blank))
    if len(blank) == len(markers):
        raise MvsError("There is no marker to learn.\nRun mvs-prepare with other --markers.")
    return tuple(marker for marker in markers if not marker.is_blank)


def _scaled_channels(multiplex: Multiplex, markers: Sequence[Marker], path: Path) -> NDArray[np.float32]:
    """The image's values for `markers`, on their scale: 1 is full."""
    channels = in_order(multiplex, [marker.name for marker in markers], path).astype(np.float32)
    if multiplex.markers is None and not any(marker.arcsinh for marker in markers):
        return channels / np.array([marker.full_scale for marker in markers], np.float32)[:, None, None]
    if not set(markers) <= set(multiplex.markers or ()):
        raise MvsError(
            f"{path} is not on the scale of the first training pair.\n"
            "Take all pairs from one pairs.csv of mvs-prepare: each run and each fold has its own statistics."
        )
    return channels


def in_order(multiplex: Multiplex, names: Sequence[str], path: Path) -> NDArray[np.number]:
    positions = [position_of(name, multiplex.names) for name in names]
    if missing := [name for name, position in zip(names, positions, strict=True) if position is None]:
        raise MvsError(
            f"{path} has no channel {', '.join(missing)}; it has {', '.join(multiplex.names)}.\n"
            "Every protein image needs the markers of the first training pair."
        )
    return multiplex.channels[np.array(positions, np.intp)]


def _he_of(pair: Pair, multiplex: Multiplex) -> ArrayRaster:
    """The H&E, with the pixel size that the table gives or that the protein image implies."""
    pixels = read_rgb(pair.he, pair.colour)
    he_sides = np.array(pixels.shape[1::-1])
    protein_sides = np.array(multiplex.channels.shape[:0:-1])
    ratio_x, ratio_y = protein_sides / he_sides
    implied = multiplex.mpp and (float(multiplex.mpp[0] * ratio_x), float(multiplex.mpp[1] * ratio_y))
    option = "the column he_mpp"
    mpp = checked_mpp(implied, pair.he_mpp, name=str(pair.he), option=option)
    check_fine_enough(mpp, HE_MPP, name=str(pair.he), option=option)
    # Each comparison allows for the rounding of the protein image's size to whole pixels.
    tolerance = _FIELD_TOLERANCE + 1 / protein_sides.min()
    has_square_pixels = math.isclose(*(implied or (ratio_x, ratio_y)), rel_tol=tolerance)
    sizes_agree = not implied or np.allclose(implied, mpp, rtol=tolerance, atol=0)
    if not (has_square_pixels and sizes_agree):
        protein_size = f" at {multiplex.mpp[0]:g} µm" if multiplex.mpp else ""
        raise MvsError(
            f"{pair.he} ({he_sides[0]} × {he_sides[1]} px at {mpp[0]:g} µm) and {pair.protein} "
            f"({protein_sides[0]} × {protein_sides[1]} px{protein_size}) do not cover the same field.\n"
            "Crop both to the same field, and check he_mpp."
        )
    return ArrayRaster(pixels, mpp)
