"""From the regions' sums to the lines of metrics.csv: pooled scores, their means over markers, and intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from multivstain.analysis.evaluation.metrics import Scores, ScoreSums, scores_of
from multivstain.analysis.evaluation.pooling import resampled_totals, stacked, summed
from multivstain.analysis.pixels import Floats

# With fewer, a bootstrap interval is far too narrow.
LEAST_PATIENTS = 10
# These stand in the place of a marker: for the mean over markers, and for a figure of the whole panel.
MEAN = "mean"
ALL = "all"

_RESAMPLES = 1000
# A figure has an interval only if it is defined in this share of the resamples.
_LEAST_DEFINED_SHARE = 0.95
_QUARTILES = {"pearson_q1": 25, "pearson_median": 50, "pearson_q3": 75}
_INTERVAL_ENDS = {"low": 2.5, "high": 97.5}

# By (marker, metric).
Figures = dict[tuple[str, str], float]


def figures_of(scores: Scores, markers: Sequence[str]) -> Figures:
    """What is undefined is left out. So is a mean that would lack a marker, and so compare unlike with like."""
    figures = {}
    for metric, values in scores.items():
        for marker, value in _by_marker(values, markers).items():
            if not math.isnan(value):
                figures[marker, metric] = value
    return figures


def spread_over_regions(regions: Sequence[ScoreSums]) -> Scores:
    """The quartiles of r within one region. A pooled r also rewards telling whole regions apart, and is often higher.

    Regions count where the marker really varies. One in which the model gives nothing counts as 0.
    """
    pixels = stacked([region.pixels for region in regions])
    correlations = np.nan_to_num(pixels.pearson)
    varies = pixels.true_varies
    by_marker = [correlations[varies[:, marker], marker] for marker in range(varies.shape[1])]
    return {
        metric: np.array([np.percentile(values, percent) if len(values) else np.nan for values in by_marker])
        for metric, percent in _QUARTILES.items()
    }


def intervals(regions: Sequence[ScoreSums], patients: Sequence[str], markers: Sequence[str], scales: int) -> Figures:
    """95% percentile intervals from resampling patients, as the metrics NAME_low and NAME_high."""
    by_patient = defaultdict(list)
    for patient, region in zip(patients, regions, strict=True):
        by_patient[patient].append(region)
    if len(by_patient) < LEAST_PATIENTS:
        return {}
    patient_totals = [summed(own) for own in by_patient.values()]
    drawn: dict[tuple[str, str], list[float]] = defaultdict(list)
    for total in resampled_totals(patient_totals, _RESAMPLES):
        for key, value in figures_of(scores_of(total, scales), markers).items():
            drawn[key].append(value)
    ends = {}
    for (marker, metric), values in drawn.items():
        is_a_count = metric.startswith("coexpression_pairs")
        if len(values) >= _LEAST_DEFINED_SHARE * _RESAMPLES and not is_a_count:
            for end, percent in _INTERVAL_ENDS.items():
                ends[marker, f"{metric}_{end}"] = float(np.percentile(values, percent))
    return ends


def _by_marker(values: Floats, markers: Sequence[str]) -> dict[str, float]:
    if not values.ndim:
        return {ALL: float(values)}
    return dict(zip(markers, values.tolist(), strict=True)) | {MEAN: float(values.mean())}
