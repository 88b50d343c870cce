"""One table of pairs and its stainers: fitting what must be fitted, then measuring each scored region."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from multivstain.analysis.evaluation.ground_truth import Truth, read_truth
from multivstain.analysis.evaluation.lab_shift import FIELD_UM, MOST_FIELDS
from multivstain.analysis.evaluation.metrics import Tally, Thresholds, fit_thresholds, real_thresholds, tally
from multivstain.analysis.evaluation.storing import REAL_THRESHOLD, THRESHOLD
from multivstain.analysis.pixels import Floats
from multivstain.analysis.predictors import (
    BLANK,
    COLOUR,
    BlankStainer,
    ColourStainer,
    FolderStainer,
    ModelStainer,
    Stainer,
    rescaled,
)
from multivstain.card import Appearance, Card, Colour
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.pairs import Pair, read_pairs
from multivstain.slides.checks.trust import features_of_region, fit_appearance
from multivstain.slides.pair_images import HE_MPP, PROTEIN_MPP, Planes, fit_markers, read_pair, read_pair_shape
from multivstain.slides.raster import ArrayRaster, Rgb
from multivstain.slides.slide import read_rgb
from multivstain.workers import Spread

_THUMBNAIL_SIDE = 256
_LEAST_FITTING_PATIENTS = 5
_MOST_ADDED_MM2 = 10

Given = Mapping[str, ModelStainer | FolderStainer]


@dataclass(frozen=True)
class Measured:
    """One region. The planes are uint8 thumbnails. All mappings are by stainer, where None is the truth."""

    pair: Pair
    tallies: dict[str, Tally]
    he: Rgb
    planes: dict[str | None, np.typing.NDArray[np.uint8]]
    features: dict[str | None, Planes]


class Fold:
    """Making one checks its table and stainers, and is quick. `notes` gathers what a reader of the scores must know."""

    def __init__(self, table: Path, split: str, given: Given, nuclear: Sequence[str] | None, notes: list[str]) -> None:
        splits = read_pairs(table, to_train=False)
        self.given = given
        self._nuclear = nuclear
        self._notes = notes
        everything = [pair for pairs in splits.values() for pair in pairs]
        self.scored = everything if split == "all" else splits[split]
        if not self.scored:
            raise MvsError(f"{table} has no {split} pairs.\nChoose another --split, or --split all for every row.")
        self._training, self._validation = ([], []) if split == "all" else (splits["train"], splits["valid"])
        hashes = {pair.hash: pair for pair in self.scored} if split != "train" else {}
        for name, stainer in given.items():
            trained = stainer.model.card.training.pair_hashes if isinstance(stainer, ModelStainer) else ()
            if seen := [hashes[known] for known in trained if known in hashes]:
                raise MvsError(
                    f"{name} was trained on {len(seen)} of these pairs, such as {seen[0].he}, so its scores would "
                    "flatter it.\nScore other pairs, or ask for the training split with --split train."
                )
            if isinstance(stainer, ModelStainer) and self.scored[0].text("he_colour"):
                _check_colour(name, stainer.model.card.colour, self.scored[0].colour, table)
        self.markers = fit_markers(self._training or self.scored)
        self._fitted_on = _to_fit_thresholds_on(self._validation, self._training)
        self.thresholds: dict[str, Thresholds] = {}

    def keep_markers(self, names: Sequence[str]) -> None:
        known = {marker.name.casefold(): marker for marker in self.markers}
        self.markers = tuple(known[name.casefold()] for name in names)

    def appearance_for(self, card: Card) -> Appearance | None:
        """For a model that lacks it, from those of its own training pairs that are here."""
        known = set(card.training.pair_hashes)
        own = [pair for pair in self._training if pair.hash in known]
        return fit_appearance(features_of_region(read_pair(p, self.markers).he, HE_MPP) for p in own) if own else None

    @property
    def region_count(self) -> int:
        return len(self._fitted_on) + len(self.scored)

    @property
    def fits_thresholds(self) -> bool:
        return bool(self._fitted_on)

    def measure(
        self, scales: int, features: Callable[[Planes], Planes] | None, spread: Spread, advance: Callable[[], None]
    ) -> Iterator[Measured]:
        if not self._training:
            self._notes.append(
                "There are no training pairs, so the colour baseline is fitted on those it is scored on."
            )
        colour = ColourStainer(self._training or self.scored, self.markers)
        stainers: dict[str, Stainer] = {**self.given, COLOUR: colour, BLANK: BlankStainer()}
        if self.fits_thresholds:
            self._fit_thresholds(stainers, advance)
        else:
            self._take_thresholds_from_cards(stainers)
        for truth in self._truths(self.scored):
            stains = {name: each.stain(truth.pair, truth.images, self.markers) for name, each in stainers.items()}
            images: dict[str | None, Planes] = {None: truth.images.protein}
            images.update(stains.items())
            self._notes.append(f"Real cells come from {truth.source}.")
            zoom = min(1, _THUMBNAIL_SIDE / max(truth.images.protein.shape[1:]))
            height, width = (max(1, round(zoom * side)) for side in truth.images.protein.shape[1:])
            yield Measured(
                truth.pair,
                {name: tally(truth, stain, self.thresholds[name], scales, spread) for name, stain in stains.items()},
                _thumbnail(truth.images.he, width, height),
                {
                    name: np.stack([_thumbnail(255 * plane, width, height) for plane in images[name]])
                    for name in (None, *self.given)
                },
                {name: features(planes) for name, planes in images.items()} if features else {},
            )
            advance()

    def fields(self, colour: Colour) -> Iterator[ArrayRaster]:
        """The middles of some of the scored regions."""
        for pair in self.scored[:: math.ceil(len(self.scored) / MOST_FIELDS)]:
            he = read_pair(pair, self.markers).scanned
            pixels = he.pixels if colour == pair.colour else read_rgb(pair.he, colour)
            x = he.extent.width // 2
            y = he.extent.height // 2
            reach = round(FIELD_UM / 2 / he.mpp[0])
            yield ArrayRaster(pixels[(Rect(x, y, x, y).grown(reach, reach) & he.extent).slices], he.mpp)

    def _fit_thresholds(self, stainers: Mapping[str, Stainer], advance: Callable[[], None]) -> None:
        none = np.empty((0, len(self.markers)))
        able = [name for name, stainer in stainers.items() if all(map(stainer.has, self._validation))]
        self._notes += [
            f"{name} lacks validation pairs, so it has no densities." for name in stainers if name not in able
        ]
        if len(self._fitted_on) > len(self._validation):
            self._notes.append(
                f"There are under {_LEAST_FITTING_PATIENTS} validation patients, so thresholds are fitted on "
                "training pairs too."
            )
        everyone = [none]
        real = {name: [none] for name in stainers}
        virtual = {name: [none] for name in stainers}
        for truth in self._truths(self._fitted_on):
            everyone.append(truth.means)
            for name in (name for name in able if stainers[name].has(truth.pair)):
                stain = stainers[name].stain(truth.pair, truth.images, self.markers)
                real[name].append(truth.means)
                virtual[name].append(truth.over_virtual_cells(stain))
            advance()
        of_real = real_thresholds(np.vstack(everyone))
        for name in stainers:
            self.thresholds[name] = fit_thresholds(of_real, np.vstack(real[name]), np.vstack(virtual[name]))

    def _take_thresholds_from_cards(self, stainers: Mapping[str, Stainer]) -> None:
        """The real cells are the same for all, so the first card that can say which are positive decides."""
        of_real = np.full(len(self.markers), np.nan)
        for stainer in stainers.values():
            of_real = np.where(np.isnan(of_real), self._in_card(stainer, REAL_THRESHOLD), of_real)
        for name, stainer in stainers.items():
            virtual = np.where(np.isnan(of_real), np.nan, self._in_card(stainer, THRESHOLD))
            self.thresholds[name] = Thresholds(of_real, virtual)
        self._notes.append(
            "There are no validation pairs, and no model's card says which real cells are positive, so there is no "
            "cell AUC and no density. mvs-eval --store, on a table that has validation pairs, adds that to a card."
            if np.isnan(of_real).all()
            else "There are no validation pairs, so the thresholds are those in the model's card."
        )

    def _in_card(self, stainer: Stainer, metric: str) -> Floats:
        """For each marker, on this table's scale. NaN is unknown."""
        if not isinstance(stainer, ModelStainer):
            return np.full(len(self.markers), np.nan)
        card = stainer.model.card
        own = [card.markers[stainer.row_of(marker)] for marker in self.markers]
        values = [np.array(card.validation.get(metric, {}).get(marker.name, np.nan)) for marker in own]
        return np.array(list(map(rescaled, values, own, self.markers)), np.float64)

    def _truths(self, pairs: Sequence[Pair]) -> Iterator[Truth]:
        """Each is read while the one before is in use."""
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for pair in [*pairs, None]:
                current = ahead
                ahead = pair and reader.submit(read_truth, pair, self.markers, self._nuclear)
                if current:
                    yield current.result()


def _to_fit_thresholds_on(validation: list[Pair], training: list[Pair]) -> list[Pair]:
    """One or two patients may all but lack a marker, and would then set its threshold by its background."""
    if not validation or not training or len({pair.patient for pair in validation}) >= _LEAST_FITTING_PATIENTS:
        return validation
    area_mm2 = len(training) * math.prod(read_pair_shape(training[0])) * PROTEIN_MPP**2 / 1e6
    return validation + training[:: math.ceil(area_mm2 / _MOST_ADDED_MM2)]


def _check_colour(name: str, model: Colour, pairs: Colour, table: Path) -> None:
    if model != pairs:
        raise MvsError(
            f"{name} takes {model} colours, and the H&E of {table} is {pairs}.\n"
            f"Prepare the pairs with --colour {model}."
        )


def _thumbnail(image: np.typing.NDArray[Any], width: int, height: int) -> np.typing.NDArray[np.uint8]:
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).round(), np.uint8)
