"""Pairs kept on disk, decoded, for quick cropping. So training data need not fit in memory."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from multivstain.card import Marker
from multivstain.pairs import Pair
from multivstain.slides.pair_images import HE_MPP, Planes, read_pair
from multivstain.slides.raster import Rgb
from multivstain.workers import usable_cores

_MOST_READERS = 8


@dataclass(frozen=True)
class Example:
    """`he` is a whole number of times the size of `protein`, which is height × width × markers in 0 to 1.

    It is drawn in proportion to its area times its `weight`.
    """

    stem: Path
    channels: slice = field(default_factory=lambda: slice(None))
    weight: float = 1

    @classmethod
    def stored(cls, stem: Path, he: Rgb, protein: Planes) -> Example:
        np.save(stem.with_suffix(".he.npy"), he)
        np.save(stem.with_suffix(".protein.npy"), protein.transpose(1, 2, 0).astype(np.float16, order="C"))
        return cls(stem)

    @property
    def he(self) -> Rgb:
        return np.asarray(np.load(self.stem.with_suffix(".he.npy"), mmap_mode="r"))

    @property
    def protein(self) -> NDArray[np.float16]:
        return np.asarray(np.load(self.stem.with_suffix(".protein.npy"), mmap_mode="r"))[..., self.channels]

    @property
    def area(self) -> int:
        return math.prod(self.protein.shape[:2])

    @property
    def downscale(self) -> int:
        return len(self.he) // len(self.protein)

    def of_marker(self, index: int) -> Example:
        return replace(self, channels=slice(index, index + 1))


def store_examples(
    pairs: Sequence[Pair], markers: Sequence[Marker], folder: Path, he_mpp: float = HE_MPP
) -> list[Example]:
    folder.mkdir(parents=True)

    def store(index: int) -> Example:
        images = read_pair(pairs[index], markers, he_mpp)
        return Example.stored(folder / str(index), images.he, images.protein)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_READERS)) as pool:
        return list(pool.map(store, range(len(pairs))))
