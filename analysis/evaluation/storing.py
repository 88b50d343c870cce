"""Adding what `mvs-eval` measured to a model's card. What it did not measure stays, unless it no longer holds."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from multivstain.analysis.evaluation.fold import Fold
from multivstain.analysis.evaluation.intervals import Figures
from multivstain.analysis.evaluation.thresholds import Thresholds
from multivstain.analysis.predictors import COLOUR, ModelStainer, rescaled
from multivstain.card import ON_OUTLINES, REAL_THRESHOLD, THRESHOLD, Appearance, Card, Marker
from multivstain.markers import position_of
from multivstain.runtime.model_file import store_validation
from multivstain.slides.checks.trust import features_of_region, fit_appearance
from multivstain.slides.pair_images import HE_MPP, read_pair

# Metric, then marker.
Validation = dict[str, dict[str, float]]

_COLOUR_PREFIX = "colour_"
# A metric with one of these endings describes the figure that it is named after.
_COMPANIONS = ("low", "high", "median", "q1", "q3")
_FROM_THRESHOLDS = ("density_r", "density_bias", "cell_auc")


def store_in_card(
    name: str, stainer: ModelStainer, figures: Mapping[str, Figures], fold: Fold | None, thresholds: Thresholds | None
) -> list[str]:
    """Returns a note of what had to go from the card. Without pairs, there is no fold and there are no thresholds."""
    card = stainer.model.card
    new = _figures_for(card, figures[name]) | _figures_for(card, figures.get(COLOUR, {}), prefix=_COLOUR_PREFIX)
    if fold and thresholds and fold.for_thresholds:
        new |= _thresholds_for(stainer, thresholds, fold.markers)
    appearance = card.appearance
    if fold and not appearance:
        appearance = _appearance_for(card, fold)
    validation, dropped = merged(card.validation, new)
    store_validation(stainer.model.file, validation, appearance)
    if not dropped:
        return []
    return [f"The card of {name} has lost {', '.join(dropped)}, which described figures or thresholds now replaced."]


def merged(old: Mapping[str, Mapping[str, float]], new: Validation) -> tuple[Validation, list[str]]:
    """The new figures with those old ones that still hold, and the names of the metrics that had to go.

    What goes is an interval of a figure that was replaced, or a figure that came from other thresholds.
    """

    def has_changed(metric: str, marker: str) -> bool:
        before = old.get(metric, {}).get(marker)
        after = new.get(metric, {}).get(marker)
        return before is not None and after is not None and not math.isclose(before, after, abs_tol=1e-4)

    def is_outdated(metric: str, marker: str) -> bool:
        figure, _, ending = metric.rpartition("_")
        if ending in _COMPANIONS and has_changed(figure, marker):
            return True
        is_of_cells = metric.removeprefix(_COLOUR_PREFIX).startswith(_FROM_THRESHOLDS)
        return is_of_cells and (has_changed(THRESHOLD, marker) or has_changed(REAL_THRESHOLD, marker))

    result = {metric: dict(values) for metric, values in new.items()}
    dropped = []
    for metric, values in old.items():
        for marker, value in values.items():
            if marker in new.get(metric, {}):
                continue
            if is_outdated(metric, marker):
                dropped.append(metric)
            else:
                result.setdefault(metric, {})[marker] = value
    return result, list(dict.fromkeys(dropped))


def _figures_for(card: Card, figures: Figures, prefix: str = "") -> Validation:
    """Those of the card's own markers, as it spells them."""
    names = card.marker_names
    validation = Validation()
    for (marker, metric), value in figures.items():
        position = position_of(marker, names)
        if position is not None:
            validation.setdefault(prefix + metric, {})[names[position]] = value
    return validation


def _thresholds_for(stainer: ModelStainer, thresholds: Thresholds, markers: Sequence[Marker]) -> Validation:
    """The known thresholds, moved from the scale of the table's markers to that of the model's."""
    validation = Validation()
    for metric, values in ((THRESHOLD, thresholds.virtual), (REAL_THRESHOLD, thresholds.real)):
        for marker, value in zip(markers, values, strict=True):
            if not np.isnan(value):
                own = stainer.model.card.markers[stainer.row_of(marker)]
                validation.setdefault(metric, {})[own.name] = float(rescaled(np.array(value), marker, own))
    if THRESHOLD in validation:
        validation[ON_OUTLINES] = dict.fromkeys(validation[THRESHOLD], 1.0)
    return validation


def _appearance_for(card: Card, fold: Fold) -> Appearance | None:
    """How the H&E that the model knows looks, from those of its own training pairs that the fold has."""
    trained_on = set(card.training.pair_hashes)
    own = [pair for pair in fold.training if pair.hash in trained_on]
    if not own:
        return None
    return fit_appearance(features_of_region(read_pair(pair, fold.markers).he, HE_MPP) for pair in own)
