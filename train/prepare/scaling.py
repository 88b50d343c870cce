"""From counts to values in 0 to 1, as in the paper's Appendix C. One region is in memory at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from skimage.filters import threshold_otsu

from multivstain.card import Arcsinh, Marker
from multivstain.slides.colours import marker_colours
from multivstain.slides.pair_images import Planes

CLIP_PERCENTILE = 99.9
COFACTOR = 1.0

_BLUR_SIDE = 3
_BLUR_SIGMA = 3.0
_BINS = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RegionCounts:
    """A region's counts, markers × height × width, in an .npy file."""

    path: Path
    sample: Hashable

    @property
    def planes(self) -> Planes:
        return np.asarray(np.load(self.path, mmap_mode="r"))


class Scaling:
    """All statistics come from `training`. Only the threshold between signal and background is each sample's own."""

    def __init__(
        self, names: Sequence[str], training: Sequence[RegionCounts], everything: Sequence[RegionCounts]
    ) -> None:
        clips = []
        for index, name in enumerate(names):
            planes = [region.planes[index] for region in training]
            clips.append(_clip(planes, name))
        self._clips = _for_each_plane(clips)
        self._thresholds = self._otsu(everything)
        statistics = self._statistics(training)
        self.markers = tuple(
            Marker(name, colour, COFACTOR * math.sinh(arcsinh.most), "counts", arcsinh)
            for name, colour, arcsinh in zip(names, marker_colours(names), statistics, strict=True)
        )
        self._least = _for_each_plane([arcsinh.least for arcsinh in statistics])
        self._most = _for_each_plane([arcsinh.most for arcsinh in statistics])
        if dead := [marker.name for marker in self.markers if marker.is_blank]:
            log.warning("%s has no signal in the training split, and training will leave it out.", ", ".join(dead))

    def applied_to(self, region: RegionCounts) -> Planes:
        """Min-max undoes the standardising before it, so the two are this one step."""
        return np.asarray((self._signal(region) - self._least) / (self._most - self._least)).clip(0, 1)

    def _compressed(self, region: RegionCounts) -> tuple[Planes, Planes]:
        """The arcsinh of the clipped counts, and a blurred copy of that."""
        values = np.arcsinh(region.planes.clip(0, self._clips) / np.float32(COFACTOR))
        return values, np.stack([cv2.GaussianBlur(plane, (_BLUR_SIDE,) * 2, _BLUR_SIGMA) for plane in values])

    def _signal(self, region: RegionCounts) -> Planes:
        values, blurred = self._compressed(region)
        return np.asarray(values * (blurred > self._thresholds[region.sample]), np.float32)

    def _otsu(self, regions: Sequence[RegionCounts]) -> dict[Hashable, Planes]:
        """Each sample's threshold for each marker, from one histogram of all its regions."""
        widths = np.maximum(np.arcsinh(self._clips / np.float32(COFACTOR)), 1e-6) / _BINS
        histograms: dict[Hashable, NDArray[np.int64]] = defaultdict(lambda: np.zeros((len(widths), _BINS), np.int64))
        for region in regions:
            _, blurred = self._compressed(region)
            bins = (blurred / widths).clip(max=_BINS - 1).astype(np.uint8)
            histograms[region.sample] += [np.bincount(plane.ravel(), minlength=_BINS) for plane in bins]

        thresholds = {}
        for sample, of_markers in histograms.items():
            edges = [_otsu_edge(histogram) for histogram in of_markers]
            thresholds[sample] = (_for_each_plane(edges) * widths).astype(np.float32)
        return thresholds

    def _statistics(self, training: Sequence[RegionCounts]) -> list[Arcsinh]:
        # Regions × markers × the five figures.
        parts = np.array([_figures_of(self._signal(region)) for region in training])
        count, total, squares = parts[..., :3].sum(axis=0).T
        mean = total / count
        least = parts[..., 3].min(axis=0)
        most = parts[..., 4].max(axis=0)
        std = np.sqrt((squares / count - mean**2).clip(min=0)) * (most > least)
        # A flat marker must still have a range to divide by.
        most = np.where(most > least, most, least + 1)
        of_markers = zip(self._clips.ravel(), mean, std, least, most, strict=True)
        return [Arcsinh(COFACTOR, *map(float, values)) for values in of_markers]


def _for_each_plane(values: Sequence[float]) -> Planes:
    """One value for each marker, in the shape that broadcasts over a region's planes."""
    return np.array(values, np.float32)[:, None, None]


def _otsu_edge(histogram: NDArray[np.int64]) -> float:
    """The upper edge of the background's last bin. A flat image has no background to tell from its signal."""
    if np.count_nonzero(histogram) <= 1:
        return 0
    return float(threshold_otsu(hist=histogram) + 1)  # type: ignore[no-untyped-call]


def _figures_of(planes: Planes) -> list[tuple[float, ...]]:
    """Each plane's count, sum, sum of squares, minimum and maximum."""
    return [
        (plane.size, plane.sum(dtype=float), np.square(plane).sum(dtype=float), plane.min(), plane.max())
        for plane in planes
    ]


def _clip(planes: Sequence[Planes], name: str) -> float:
    """The exact percentile over all planes, from the few values that lie above it."""
    count = sum(plane.size for plane in planes)
    from_top = (count - 1) * (100 - CLIP_PERCENTILE) / 100
    kept = min(count, math.floor(from_top) + 2)
    top = np.empty(0, np.float32)
    for plane in planes:
        floor = top.min() if len(top) == kept else 0
        top = np.concatenate([top, plane[plane > floor]])
        if len(top) > kept:
            top = np.partition(top, -kept)[-kept:]
    descending = np.pad(np.sort(top)[::-1], (0, kept - len(top)))
    clip = float(np.interp(from_top, np.arange(kept), descending))
    if len(top) and len(top) <= math.ceil(from_top):
        log.warning(
            "%s is in fewer than %.1f%% of training pixels, so the clip would erase it. It is clipped among those.",
            name,
            100 - CLIP_PERCENTILE,
        )
        return float(np.percentile(top, CLIP_PERCENTILE))
    return clip
