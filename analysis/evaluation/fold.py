"""One table of pairs and the stainers to score on it, checked to fit together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from multivstain.analysis.predictors import FolderStainer, ModelStainer
from multivstain.card import Colour, Marker
from multivstain.errors import MvsError
from multivstain.pairs import Pair, read_pairs
from multivstain.slides.pair_images import PROTEIN_MPP, fit_markers, read_pair_shape

LEAST_FITTING_PATIENTS = 5

_MOST_ADDED_MM2 = 10

# The user's own stainers, by name. The baselines are not among them.
Given = Mapping[str, ModelStainer | FolderStainer]


@dataclass(frozen=True)
class Fold:
    """`for_thresholds` are the validation pairs, and some training pairs too if those are of few patients.

    `nuclear` names the channels in which real cells are found, if the user chose any.
    """

    given: Given
    markers: tuple[Marker, ...]
    scored: list[Pair]
    training: list[Pair]
    validation: list[Pair]
    for_thresholds: list[Pair]
    nuclear: Sequence[str] | None


def read_fold(table: Path, split: str, given: Given, nuclear: Sequence[str] | None) -> Fold:
    """This is quick, so that a mistake in any table shows before the first is scored."""
    splits = read_pairs(table, to_train=False)
    if split == "all":
        scored = [pair for pairs in splits.values() for pair in pairs]
        training = []
        validation = []
    else:
        scored = splits[split]
        training = splits["train"]
        validation = splits["valid"]
    if not scored:
        raise MvsError(f"{table} has no {split} pairs.\nChoose another --split, or --split all for every row.")
    for name, stainer in given.items():
        if not isinstance(stainer, ModelStainer):
            continue
        card = stainer.model.card
        if split != "train":
            _check_unseen(name, card.training.pair_hashes, scored)
        if scored[0].text("he_colour"):
            _check_colour(name, card.colour, scored[0].colour, table)
    return Fold(
        given=given,
        markers=fit_markers(training or scored),
        scored=scored,
        training=training,
        validation=validation,
        for_thresholds=_to_fit_thresholds_on(validation, training),
        nuclear=nuclear,
    )


def _check_unseen(name: str, trained_on: Sequence[str], scored: Sequence[Pair]) -> None:
    by_hash = {pair.hash: pair for pair in scored}
    seen = [by_hash[pair_hash] for pair_hash in trained_on if pair_hash in by_hash]
    if seen:
        raise MvsError(
            f"{name} was trained on {len(seen)} of these pairs, such as {seen[0].he}, so its scores would "
            "flatter it.\nScore other pairs, or ask for the training split with --split train."
        )


def _check_colour(name: str, model: Colour, pairs: Colour, table: Path) -> None:
    if model != pairs:
        raise MvsError(
            f"{name} takes {model} colours, and the H&E of {table} is {pairs}.\n"
            f"Prepare the pairs with --colour {model}."
        )


def _to_fit_thresholds_on(validation: list[Pair], training: list[Pair]) -> list[Pair]:
    """One or two patients may all but lack a marker, and would then set its threshold by its background."""
    patients = {pair.patient for pair in validation}
    if not validation or not training or len(patients) >= LEAST_FITTING_PATIENTS:
        return validation
    training_mm2 = len(training) * math.prod(read_pair_shape(training[0])) * PROTEIN_MPP**2 / 1e6
    step = math.ceil(training_mm2 / _MOST_ADDED_MM2)
    return validation + training[::step]
