"""Which cells are positive: thresholds that are fitted on pairs, or else taken from the models' cards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from skimage.filters import threshold_otsu

from multivstain.analysis.cells.means import LEAST_CELLS, Means
from multivstain.analysis.evaluation.fold import LEAST_FITTING_PATIENTS, Fold
from multivstain.analysis.evaluation.ground_truth import read_truths
from multivstain.analysis.pixels import Floats
from multivstain.analysis.predictors import ModelStainer, Stainer, rescaled
from multivstain.card import ON_OUTLINES, REAL_THRESHOLD, THRESHOLD, Marker
from multivstain.slides.tissue.flags import Flags


@dataclass(frozen=True)
class Thresholds:
    """For each marker, the cell mean above which a real and a virtual cell is positive. NaN is unknown.

    Those of a card may be `on_discs`, and are then applied to discs.
    """

    real: Floats
    virtual: Floats
    real_on_discs: Flags | bool = False
    virtual_on_discs: Flags | bool = False


def fit_thresholds(
    fold: Fold, stainers: Mapping[str, Stainer], notes: list[str], advance: Callable[[], None]
) -> dict[str, Thresholds]:
    """The thresholds of each stainer. `advance` is called after each region."""
    able = {name: stainer for name, stainer in stainers.items() if all(map(stainer.has, fold.validation))}
    notes.extend(f"{name} lacks validation pairs, so it has no densities." for name in stainers if name not in able)
    if len(fold.for_thresholds) > len(fold.validation):
        notes.append(
            f"There are under {LEAST_FITTING_PATIENTS} validation patients, so thresholds are fitted on "
            "training pairs too."
        )
    no_cells = np.empty((0, len(fold.markers)))
    all_real = [no_cells]
    # A folder of predictions may lack some training pairs, so each stainer has real cells of its own to match.
    real = {name: [no_cells] for name in stainers}
    virtual = {name: [no_cells] for name in stainers}
    for truth in read_truths(fold.for_thresholds, fold.markers, fold.nuclear):
        all_real.append(truth.means)
        for name, stainer in able.items():
            if stainer.has(truth.pair):
                stain = stainer.stain(truth.pair, truth.images, fold.markers)
                real[name].append(truth.means)
                virtual[name].append(truth.over_virtual_cells(stain))
        advance()
    of_real = np.array([_otsu(means) for means in np.vstack(all_real).T])
    return {name: _matching(of_real, np.vstack(real[name]), np.vstack(virtual[name])) for name in stainers}


def thresholds_in_cards(
    markers: Sequence[Marker], stainers: Mapping[str, Stainer], notes: list[str]
) -> dict[str, Thresholds]:
    """The real cells are the same for all, so the first card that can say which are positive decides."""
    of_real = np.full(len(markers), np.nan)
    real_on_discs = np.zeros(len(markers), bool)
    for stainer in stainers.values():
        real_on_discs = np.where(np.isnan(of_real), _on_discs(stainer, markers), real_on_discs)
        of_real = np.where(np.isnan(of_real), _in_card(stainer, REAL_THRESHOLD, markers), of_real)
    unknown = np.isnan(of_real)
    if unknown.all():
        notes.append(
            "There are no validation pairs, and no model's card says which real cells are positive, so there is no "
            "cell AUC and no density. mvs-eval --store, on a table that has validation pairs, adds that to a card."
        )
    else:
        notes.append("There are no validation pairs, so the thresholds are those in the model's card.")
    return {
        name: Thresholds(
            real=of_real,
            virtual=np.where(unknown, np.nan, _in_card(stainer, THRESHOLD, markers)),
            real_on_discs=real_on_discs,
            virtual_on_discs=_on_discs(stainer, markers),
        )
        for name, stainer in stainers.items()
    }


def _otsu(means: Means) -> float:
    if len(means) >= LEAST_CELLS and np.ptp(means) > 0:
        return float(threshold_otsu(means))  # type: ignore[no-untyped-call]
    return np.nan


def _matching(of_real: Floats, real: Means, virtual: Means) -> Thresholds:
    """A virtual cell's threshold is that which leaves as many positive as there really are in the same regions."""
    of_virtual = np.full(len(of_real), np.nan)
    for marker, (true, predicted) in enumerate(zip(real.T, virtual.T, strict=True)):
        if len(predicted) and not np.isnan(of_real[marker]):
            positive_share = (true > of_real[marker]).sum() / len(predicted)
            of_virtual[marker] = np.quantile(predicted, max(0, 1 - positive_share))
    return Thresholds(real=of_real, virtual=of_virtual)


def _on_discs(stainer: Stainer, markers: Sequence[Marker]) -> Flags:
    return np.isnan(_in_card(stainer, ON_OUTLINES, markers))


def _in_card(stainer: Stainer, metric: str, markers: Sequence[Marker]) -> Floats:
    """One value for each of the markers, on its scale. NaN is unknown."""
    values = np.full(len(markers), np.nan)
    if isinstance(stainer, ModelStainer):
        card = stainer.model.card
        stored = card.validation.get(metric, {})
        for index, marker in enumerate(markers):
            own = card.markers[stainer.row_of(marker)]
            values[index] = rescaled(np.array(stored.get(own.name, np.nan)), own, marker)
    return values
