"""Whatever can be scored: a model, another tool's predictions, and the two baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.card import Marker
from multivstain.errors import MvsError
from multivstain.files import bare_name
from multivstain.markers import position_of
from multivstain.pairs import Pair
from multivstain.runtime.model import Model
from multivstain.slides.absorbance import absorbance
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.output.metadata import FULL_SCALE
from multivstain.slides.pair_images import PROTEIN_MPP, PairImages, Planes, in_order, read_pair, resized
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.slide import read_rgb

COLOUR = "colour baseline"
BLANK = "blank baseline"

_TIFF_SUFFIXES = (".ome.tiff", ".ome.tif", ".tiff", ".tif")
# Four numbers a marker are fitted, so this much H&E is plenty.
_FITTED_BYTES = 5e8
# Those numbers weigh three absorbances and a constant.
_COLOUR_TERMS = 4
# A prediction in floats may overshoot 1 a little. One that passes this is on another scale.
_LARGEST_FLOAT = 2
_ASPECT_TOLERANCE = 0.02


class Stainer(Protocol):
    def has(self, pair: Pair) -> bool:
        """Whether it can stain this pair."""

    def stain(self, pair: Pair, images: PairImages, markers: Sequence[Marker]) -> Planes:
        """Like `images.protein`: these markers, on their scale, and of that size."""


@dataclass(frozen=True)
class ModelStainer:
    model: Model
    backend: str

    @property
    def markers(self) -> list[str]:
        return self.model.markers

    def has(self, pair: Pair) -> bool:
        return True

    def stain(self, pair: Pair, images: PairImages, markers: Sequence[Marker]) -> Planes:
        he = images.scanned
        colour = self.model.card.colour
        if colour != pair.colour:
            he = ArrayRaster(read_rgb(pair.he, colour), he.mpp)
        return self.predict(he, markers, images.protein.shape[1:])

    def predict(self, he: ArrayRaster, markers: Sequence[Marker], shape: tuple[int, ...]) -> Planes:
        """These markers, on their scale, as `shape` pixels of the protein images' size."""
        mpp = he.mpp[0]
        planes = self.model.predict(he.pixels, mpp, backend=self.backend)
        rows = [self.row_of(marker) for marker in markers]
        height, width = shape
        output_mpp = self.model.output_mpp(mpp)
        whole_height, whole_width = (round(side * output_mpp / PROTEIN_MPP) for side in planes.shape[1:])
        whole = resized(planes[rows], (max(whole_width, width), max(whole_height, height)))
        cropped = whole[:, :height, :width]
        own_markers = [self.model.card.markers[row] for row in rows]
        return np.stack(list(map(rescaled, cropped, own_markers, markers, strict=True)))

    def row_of(self, marker: Marker) -> int:
        """Its position in the model, which must have it."""
        row = position_of(marker.name, self.markers)
        assert row is not None
        return row


def rescaled(values: NDArray[Any], source: Marker, target: Marker) -> Planes:
    """From one marker's 0 to 1 to another's, by way of counts. Other units have nothing to go by, and stay."""
    is_same_scale = (source.full_scale, source.arcsinh) == (target.full_scale, target.arcsinh)
    if is_same_scale or {source.unit, target.unit} != {"counts"}:
        return np.asarray(values, np.float32)
    return np.asarray(target.from_counts(source.to_counts(values)), np.float32).clip(0, 1)


@dataclass(frozen=True)
class FolderStainer:
    """OME-TIFFs with named channels, each named like its pair's H&E or protein file."""

    folder: Path

    @cached_property
    def markers(self) -> list[str]:
        if not self._files:
            raise MvsError(f"{self.folder} holds no OME-TIFF.\nGive a folder with one prediction for each pair.")
        first = next(iter(self._files.values()))
        return read_multiplex(first).names

    def has(self, pair: Pair) -> bool:
        return self._file_of(pair) is not None

    def stain(self, pair: Pair, images: PairImages, markers: Sequence[Marker]) -> Planes:
        path = self._file_of(pair)
        if path is None:
            raise MvsError(f"{self.folder} has no prediction for {pair.he.name}.\nAdd {_stem(pair.he)}.ome.tif.")
        planes = in_order(read_multiplex(path), [marker.name for marker in markers], path)
        values = _from_0_to_1(planes, path)
        width, height = (max(1, round(um / PROTEIN_MPP)) for um in images.field_um)
        aspect = values.shape[2] / values.shape[1]
        if not math.isclose(aspect, width / height, rel_tol=_ASPECT_TOLERANCE + 1 / min(width, height)):
            raise MvsError(f"{path} has another shape than {pair.he}.\nGive a prediction of that whole image.")
        _, true_height, true_width = images.protein.shape
        return resized(values, (width, height))[:, :true_height, :true_width].clip(0, 1)

    @cached_property
    def _files(self) -> dict[str, Path]:
        paths = sorted(self.folder.glob("[!.]*"))
        return {_stem(path): path for path in paths if path.name.lower().endswith(_TIFF_SUFFIXES)}

    def _file_of(self, pair: Pair) -> Path | None:
        return self._files.get(_stem(pair.he)) or self._files.get(_stem(pair.protein))


def _from_0_to_1(planes: NDArray[np.number], path: Path) -> Planes:
    values = np.asarray(planes / np.float32(FULL_SCALE.get(planes.dtype.name, 1)), np.float32)
    if planes.dtype.name in ("uint8", "uint16"):
        return values
    if planes.dtype.kind != "f" or np.abs(values).max() > _LARGEST_FLOAT:
        raise MvsError(f"{path} is on an unknown scale.\nSave floats from 0 to 1, or all of uint8 or uint16.")
    return values


def _stem(path: Path) -> str:
    return bare_name(path).casefold()


class ColourStainer:
    """Least squares from a pixel's absorbances to its markers. What this can do needs no network."""

    def __init__(self, pairs: Sequence[Pair], markers: Sequence[Marker]) -> None:
        total_bytes = sum(pair.he.stat().st_size for pair in pairs)
        step = math.ceil(total_bytes / _FITTED_BYTES)
        # The two sides of the normal equations, which add up over images.
        terms_by_terms = np.zeros((_COLOUR_TERMS, _COLOUR_TERMS))
        terms_by_markers = np.zeros((_COLOUR_TERMS, len(markers)))
        for pair in pairs[::step]:
            images = read_pair(pair, markers)
            terms = self._terms(images).astype(np.float64)
            terms_by_terms += terms @ terms.T
            terms_by_markers += terms @ images.protein.reshape(len(markers), -1).T
        solution, *_ = np.linalg.lstsq(terms_by_terms, terms_by_markers)
        self._weights = solution.T.astype(np.float32)

    def has(self, pair: Pair) -> bool:
        return True

    def stain(self, pair: Pair, images: PairImages, markers: Sequence[Marker]) -> Planes:
        values = np.asarray(self._weights @ self._terms(images), np.float32)
        return values.reshape(images.protein.shape).clip(0, 1)

    @staticmethod
    def _terms(images: PairImages) -> Planes:
        """Three absorbances and a 1 for each pixel of the protein image, as terms × pixels."""
        _, height, width = images.protein.shape
        small = np.asarray(cv2.resize(images.he, (width, height), interpolation=cv2.INTER_AREA), np.uint8)
        absorbances = absorbance(small).reshape(-1, 3).T
        return np.vstack([absorbances, np.ones(height * width, np.float32)])


class BlankStainer:
    """Nothing, anywhere. A metric that it does well on rewards emptiness."""

    def has(self, pair: Pair) -> bool:
        return True

    def stain(self, pair: Pair, images: PairImages, markers: Sequence[Marker]) -> Planes:
        return np.zeros_like(images.protein)
