"""Pairs kept on disk, decoded, for quick cropping. So training data need not fit in memory."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from multivstain.card import Marker
from multivstain.cores import usable_cores
from multivstain.pairs import Pair
from multivstain.slides.pair_images import read_pair
from multivstain.slides.raster import Rgb

_MOST_READERS = 8


@dataclass(frozen=True)
class Example:
    """`he` is exactly `DOWNSCALE` times the size of `protein`, which is height × width × markers in 0 to 1."""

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


def store_examples(pairs: Sequence[Pair], markers: Sequence[Marker], folder: Path) -> list[Example]:
    folder.mkdir(parents=True)

    def store(index: int) -> Example:
        images, stem = read_pair(pairs[index], markers), folder / str(index)
        np.save(stem.with_suffix(".he.npy"), images.he)
        np.save(stem.with_suffix(".protein.npy"), images.protein.transpose(1, 2, 0).astype(np.float16, order="C"))
        return Example(stem)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_READERS)) as pool:
        return list(pool.map(store, range(len(pairs))))
