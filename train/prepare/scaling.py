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

_BLUR_SIDE, _BLUR_SIGMA = 3, 3.0
_BINS = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Counts:
    """A region's counts, markers × height × width, in an .npy file."""

    path: Path
    sample: Hashable

    @property
    def planes(self) -> Planes:
        return np.asarray(np.load(self.path, mmap_mode="r"))


class Scaling:
    """All statistics come from `training`. Only the threshold between signal and background is each sample's own."""

    def __init__(self, names: Sequence[str], training: Sequence[Counts], everything: Sequence[Counts]) -> None:
        clips = [_clip([region.planes[index] for region in training], name) for index, name in enumerate(names)]
        self._clips = np.array(clips, np.float32)[:, None, None]
        self._thresholds = self._otsu(everything)
        statistics = self._statistics(training)
        self.markers = tuple(
            Marker(name, colour, COFACTOR * math.sinh(arcsinh.most), "counts", arcsinh)
            for name, colour, arcsinh in zip(names, marker_colours(names), statistics, strict=True)
        )
        self._least, self._most = np.array([(a.least, a.most) for a in statistics], np.float32).T[..., None, None]
        if dead := [marker.name for marker in self.markers if marker.is_blank]:
            log.warning("%s has no signal in the training split, and training will leave it out.", ", ".join(dead))

    def applied_to(self, region: Counts) -> Planes:
        """Min-max undoes the standardising before it, so the two are this one step."""
        return np.asarray((self._signal(region) - self._least) / (self._most - self._least)).clip(0, 1)

    def _compressed(self, region: Counts) -> tuple[Planes, Planes]:
        """As it is, and blurred."""
        values = np.arcsinh(region.planes.clip(0, self._clips) / np.float32(COFACTOR))
        return values, np.stack([cv2.GaussianBlur(plane, (_BLUR_SIDE,) * 2, _BLUR_SIGMA) for plane in values])

    def _signal(self, region: Counts) -> Planes:
        values, blurred = self._compressed(region)
        return np.asarray(values * (blurred > self._thresholds[region.sample]), np.float32)

    def _otsu(self, regions: Sequence[Counts]) -> dict[Hashable, Planes]:
        widths = np.maximum(np.arcsinh(self._clips / np.float32(COFACTOR)), 1e-6) / _BINS
        histograms: dict[Hashable, NDArray[np.int64]] = defaultdict(lambda: np.zeros((len(widths), _BINS), np.int64))
        for region in regions:
            bins = (self._compressed(region)[1] / widths).clip(max=_BINS - 1).astype(np.uint8)
            histograms[region.sample] += [np.bincount(plane.ravel(), minlength=_BINS) for plane in bins]

        def upper_edge(histogram: NDArray[np.int64]) -> float:
            """A flat image has no background to tell from its signal."""
            return threshold_otsu(hist=histogram) + 1 if np.count_nonzero(histogram) > 1 else 0  # type: ignore[no-untyped-call]

        return {
            sample: np.array(list(map(upper_edge, counts)), np.float32)[:, None, None] * widths
            for sample, counts in histograms.items()
        }

    def _statistics(self, training: Sequence[Counts]) -> list[Arcsinh]:
        parts = np.array(
            [
                [
                    (x.size, x.sum(dtype=float), np.square(x).sum(dtype=float), x.min(), x.max())
                    for x in self._signal(region)
                ]
                for region in training
            ]
        )
        count, total, squares = parts[..., :3].sum(axis=0).T
        mean = total / count
        least = parts[..., 3].min(axis=0)
        most = parts[..., 4].max(axis=0)
        std = np.sqrt((squares / count - mean**2).clip(min=0)) * (most > least)
        columns = self._clips.ravel(), mean, std, least, np.where(most > least, most, least + 1)
        return [Arcsinh(COFACTOR, *map(float, values)) for values in zip(*columns, strict=True)]


def _clip(planes: Sequence[Planes], name: str) -> float:
    """The exact percentile over all planes, from the few values that lie above it."""
    count = sum(plane.size for plane in planes)
    from_top = (count - 1) * (100 - CLIP_PERCENTILE) / 100
    kept = min(count, math.floor(from_top) + 2)
    top = np.empty(0, np.float32)
    for plane in planes:
        top = np.concatenate([top, plane[plane > (top.min() if len(top) == kept else 0)]])
        top = np.partition(top, -kept)[-kept:] if len(top) > kept else top
    clip = float(np.interp(from_top, np.arange(kept), np.pad(np.sort(top)[::-1], (0, kept - len(top)))))
    if len(top) and len(top) <= math.ceil(from_top):
        log.warning(
            "%s is in fewer than %.1f%% of training pixels, so the clip would erase it. It is clipped among those.",
            name,
            100 - CLIP_PERCENTILE,
        )
        return float(np.percentile(top, CLIP_PERCENTILE))
    return clip
