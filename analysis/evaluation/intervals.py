"""From the regions' tallies to the lines of metrics.csv: pooled scores, their means over markers, and intervals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from multivstain.analysis.evaluation.metrics import Scores, Tally, scores_of, summed
from multivstain.analysis.pixels import PixelSums

# With fewer, a bootstrap interval is far too narrow.
LEAST_PATIENTS = 10
MEAN = "mean"
ALL = "all"

_RESAMPLES = 1000

# By (marker, metric).
Figures = dict[tuple[str, str], float]


def figures_of(scores: Scores, markers: Sequence[str]) -> Figures:
    """What is undefined is left out. So is a mean that would lack a marker, and so compare unlike with like."""
    return {key: value for key, value in _flat(scores, markers) if not np.isnan(value)}


def spread_over_regions(tallies: Sequence[Tally]) -> Scores:
    """The quartiles of r within one region. A pooled r also rewards telling whole regions apart, and is often higher.

    Regions count where the marker really varies. One in which the model gives nothing counts as 0.
    """
    regions = [PixelSums(each["pixels"]) for each in tallies]
    values = np.array([np.where(each.true_varies, np.nan_to_num(each.pearson), np.nan) for each in regions])
    quartiles = [
        np.percentile(known, [25, 50, 75]) if len(known := own[~np.isnan(own)]) else np.full(3, np.nan)
        for own in values.T
    ]
    return dict(zip(("pearson_q1", "pearson_median", "pearson_q3"), np.transpose(quartiles), strict=True))


def intervals(tallies: Sequence[Tally], patients: Sequence[str], markers: Sequence[str], scales: int) -> Figures:
    """95% percentile intervals from resampling patients, as the metrics NAME_low and NAME_high."""
    of_patient = defaultdict(list)
    for patient, each in zip(patients, tallies, strict=True):
        of_patient[patient].append(each)
    if len(of_patient) < LEAST_PATIENTS:
        return {}
    sums = [summed(own) for own in of_patient.values()]
    count = len(of_patient)
    stacked = {key: np.array([each[key] for each in sums]) for key in sums[0]}
    drawn: dict[tuple[str, str], list[float]] = defaultdict(list)
    for weights in np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES):
        total = {key: np.tensordot(weights.astype(float), values, 1) for key, values in stacked.items()}
        for key, value in figures_of(scores_of(total, scales), markers).items():
            drawn[key].append(value)
    return {
        (marker, f"{metric}_{end}"): float(np.percentile(values, percent))
        for (marker, metric), values in drawn.items()
        if len(values) >= 0.95 * _RESAMPLES and not metric.startswith("coexpression_pairs")
        for end, percent in (("low", 2.5), ("high", 97.5))
    }


def _flat(scores: Scores, markers: Sequence[str]) -> Iterator[tuple[tuple[str, str], float]]:
    for metric, values in scores.items():
        named = zip([*markers, MEAN], [*values, values.mean()], strict=True) if values.ndim else [(ALL, values)]
        yield from (((marker, metric), float(value)) for marker, value in named)
