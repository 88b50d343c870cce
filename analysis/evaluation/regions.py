"""Staining each scored region with every stainer, and keeping what the scores and the page need of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.evaluation.fold import Fold
from multivstain.analysis.evaluation.ground_truth import Truth, read_truths
from multivstain.analysis.evaluation.metrics import ScoreSums, sums_of
from multivstain.analysis.evaluation.thresholds import Thresholds
from multivstain.analysis.predictors import Stainer
from multivstain.pairs import Pair
from multivstain.slides.pair_images import PROTEIN_MPP, Planes
from multivstain.slides.raster import Rgb
from multivstain.workers import Spread

_THUMBNAIL_SIDE = 240

# From markers × height × width to markers × tiles × features.
FeaturesOf = Callable[[Planes], NDArray[np.float32]]


@dataclass(frozen=True)
class Thumbnails:
    """`true` is markers × height × width, and so is each stainer's in `predicted`. The baselines have none."""

    he: Rgb
    true: NDArray[np.uint8]
    predicted: dict[str, NDArray[np.uint8]]
    width_um: float


@dataclass(frozen=True)
class TileFeatures:
    """What FID and KID compare. `predicted` is by stainer."""

    true: NDArray[np.float32]
    predicted: dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class ScoredRegion:
    """`sums` is by stainer, and `cell_source` says where the real cells were found."""

    pair: Pair
    sums: dict[str, ScoreSums]
    cell_source: str
    thumbnails: Thumbnails
    features: TileFeatures | None


def score_regions(
    fold: Fold,
    stainers: Mapping[str, Stainer],
    thresholds: Mapping[str, Thresholds],
    *,
    scales: int,
    features_of: FeaturesOf | None,
    spread: Spread,
) -> Iterator[ScoredRegion]:
    for truth in read_truths(fold.scored, fold.markers, fold.nuclear):
        stains = {name: stainer.stain(truth.pair, truth.images, fold.markers) for name, stainer in stainers.items()}
        yield ScoredRegion(
            pair=truth.pair,
            sums={name: sums_of(truth, stain, thresholds[name], scales, spread) for name, stain in stains.items()},
            cell_source=truth.source,
            thumbnails=_thumbnails(truth, {name: stains[name] for name in fold.given}),
            features=_features(truth, stains, features_of) if features_of else None,
        )


def _features(truth: Truth, stains: Mapping[str, Planes], features_of: FeaturesOf) -> TileFeatures:
    return TileFeatures(
        true=features_of(truth.images.protein),
        predicted={name: features_of(stain) for name, stain in stains.items()},
    )


def _thumbnails(truth: Truth, stains: Mapping[str, Planes]) -> Thumbnails:
    shape = truth.images.protein.shape[1:]
    zoom = _THUMBNAIL_SIDE / max(shape)
    height, width = (max(1, round(zoom * side)) for side in shape)

    def small(image: NDArray[Any]) -> NDArray[np.uint8]:
        return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).round(), np.uint8)

    def small_planes(planes: Planes) -> NDArray[np.uint8]:
        return np.stack([small(255 * plane) for plane in planes])

    return Thumbnails(
        he=small(truth.images.he),
        true=small_planes(truth.images.protein),
        predicted={name: small_planes(stain) for name, stain in stains.items()},
        width_um=shape[1] * PROTEIN_MPP,
    )
