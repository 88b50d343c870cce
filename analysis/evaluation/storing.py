"""Adding what `mvs-eval` measured to a model's card. What it did not measure stays, unless it no longer holds."""

import math
from collections.abc import Mapping

# Metric, then marker.
Validation = dict[str, dict[str, float]]

THRESHOLD, REAL_THRESHOLD = "threshold", "real_threshold"

_COMPANIONS = ("low", "high", "median", "q1", "q3")
_FROM_THRESHOLDS = ("density_r", "density_bias", "cell_auc")


def merged(old: Mapping[str, Mapping[str, float]], new: Validation) -> tuple[Validation, list[str]]:
    """Also the metrics that had to go: an interval of a figure that was replaced, or a figure of other thresholds."""

    def has_changed(metric: str, marker: str) -> bool:
        before, after = (each.get(metric, {}).get(marker) for each in (old, new))
        return before is not None and after is not None and not math.isclose(before, after, abs_tol=1e-4)

    def is_outdated(metric: str, marker: str) -> bool:
        figure, _, ending = metric.rpartition("_")
        if ending in _COMPANIONS and has_changed(figure, marker):
            return True
        is_of_cells = metric.removeprefix("colour_").startswith(_FROM_THRESHOLDS)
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
