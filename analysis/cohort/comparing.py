"""Comparing groups of patients by their densities of cells, and by what else may differ between the groups."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy import stats

from multivstain.analysis.cells.means import LEAST_CELLS
from multivstain.analysis.cohort.patients import Patient
from multivstain.analysis.slide.areas import COMPARTMENTS, Line
from multivstain.analysis.slide.phenotype import LEAST_MM2
from multivstain.errors import MvsError
from multivstain.tables import Row, plain_name

ALL_TISSUE = "all tissue"
LEVEL = 0.05
COLUMNS = ("cell_type", "compartment", "group", "reference", "patients", "reference_patients", "ratio", "p", "q")

_LEAST_PATIENTS = 3
_MOST_GROUPS = 8
# It is added to each density before its logarithm is taken, since a density may be zero.
_FLOOR_PER_MM2 = 1
# Groups differ plainly if a scanner's share of their patients, or the unlike share of their tissue, differs by this.
_PLAIN_SCANNER_GAP = 0.3
_PLAIN_UNLIKE_GAP = 0.15
# A smaller gap in mean unlikeness is harmless, however sure it is.
_LEAST_UNLIKENESS_GAP = 0.1


@dataclass(frozen=True)
class Member:
    """A patient's pooled figures, and the scanners of their slides."""

    line: Line
    scanners: frozenset[str]


Groups = Mapping[str, Sequence[Member]]


def groups_by(column: str, rows: Mapping[str, Row], patients: Sequence[Patient]) -> dict[str, list[Patient]]:
    """In the table's order. Patients for whom the column is empty are in no group."""
    key = plain_name(column)
    first = next(iter(rows.values()))
    if key not in first.cells:
        raise MvsError(
            f"{first.table} has no column {column}.\nChoose --by from {', '.join(map(first.title, first.cells))}."
        )
    spellings: dict[str, str] = {}
    groups: dict[str, list[Patient]] = {}
    for patient in patients:
        stated = [rows[slide] for slide in patient.slides if rows[slide].text(key)]
        if other := next((row for row in stated if row.identity(key) != stated[0].identity(key)), None):
            raise other.error(
                f"the patient {patient.name} is in the group {other.text(key)}, and on line {stated[0].line} in "
                f"{stated[0].text(key)}.\nGroups are compared by patient, so give each patient one group."
            )
        if stated:
            groups.setdefault(spellings.setdefault(stated[0].identity(key), stated[0].text(key)), []).append(patient)
    if not 2 <= len(groups) <= _MOST_GROUPS:
        raise MvsError(f"The column {column} makes {len(groups)} groups.\nChoose one that makes 2 to {_MOST_GROUPS}.")
    return groups


def densities_of(members: Sequence[Member], cell_type: str, compartment: str) -> list[float]:
    """Of the patients who have enough of that compartment."""
    parts = COMPARTMENTS if compartment == ALL_TISSUE else [compartment]
    densities = []
    for member in members:
        line: Any = member.line
        mm2 = sum(line[f"{part}_mm2"] for part in parts)
        cells = sum(line[f"{part}_cells"] for part in parts)
        if mm2 >= LEAST_MM2 and cells >= LEAST_CELLS:
            densities.append(sum(line[f"{part}_cells_{cell_type}"] for part in parts) / mm2)
    return densities


def compared(groups: Groups, types: Sequence[str]) -> list[Line]:
    """Each two groups, by Welch's test on the logarithm of each density. `q` is Benjamini and Hochberg's, over all."""
    has_tumour = any(member.line["tumour_mm2"] for members in groups.values() for member in members)
    lines = []
    for reference, group in combinations(groups, 2):
        for cell_type in types:
            # Without any tumour, the stroma is all of the tissue.
            for compartment in (ALL_TISSUE, *(COMPARTMENTS if has_tumour else ())):
                own, others = (densities_of(groups[name], cell_type, compartment) for name in (group, reference))
                if min(len(own), len(others)) >= _LEAST_PATIENTS and np.ptp([*own, *others]):
                    names: Line = {"cell_type": cell_type, "compartment": compartment}
                    lines.append(names | {"group": group, "reference": reference} | _tested(own, others))
    for line, q in zip(lines, stats.false_discovery_control([line["p"] for line in lines]).tolist(), strict=True):
        line["q"] = q
    return lines


def _tested(own: Sequence[float], others: Sequence[float]) -> Line:
    logarithms = [np.log(np.add(each, _FLOOR_PER_MM2)) for each in (own, others)]
    test = _welch(*logarithms)
    low, high = np.exp(test.confidence_interval()).tolist()
    return {
        "patients": len(own),
        "reference_patients": len(others),
        "median_per_mm2": float(np.median(own)),
        "reference_median_per_mm2": float(np.median(others)),
        "ratio": float(np.exp(logarithms[0].mean() - logarithms[1].mean())),
        "ratio_low": None if np.isnan(low) else low,
        "ratio_high": None if np.isnan(high) else high,
        "p": float(test.pvalue),
    }


def _welch(own: Any, others: Any) -> Any:
    # SciPy warns of a group whose values are all the same, as zeros are.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return stats.ttest_ind(own, others, equal_var=False)


def warnings_about(groups: Groups) -> list[str]:
    """Reasons why a difference between the groups may be the stain's, or why there is no test of it."""
    found = [
        f"The group {name} has under {_LEAST_PATIENTS} analysed patients, and is not compared."
        for name, members in groups.items()
        if len(members) < _LEAST_PATIENTS
    ]
    consequence = "A difference between them may then be the stain's, and not the tissue's."
    for first, second in combinations([name for name in groups if groups[name]], 2):
        pair = groups[first], groups[second]
        if _differ_in_scanner(*pair):
            used = "; ".join(f"{name}: {_scanners_in_words(groups[name])}" for name in (first, second))
            found.append(f"The groups {first} and {second} differ in scanner ({used}). {consequence}")
        if _differ_in_unlikeness(*pair):
            means = " and ".join(f"{np.mean(_known(members, 'mean_unlikeness')):.2f}" for members in pair)
            found.append(
                f"The groups {first} and {second} differ in how unlike the training data their tissue is "
                f"(mean unlikeness {means}). {consequence}"
            )
    return found


def _scanners(members: Sequence[Member]) -> Counter[str]:
    return Counter(scanner for member in members for scanner in sorted(member.scanners))


def _scanners_in_words(members: Sequence[Member]) -> str:
    return " and ".join(f"{count} on {scanner}" for scanner, count in _scanners(members).most_common())


def _differ_in_scanner(first: Sequence[Member], second: Sequence[Member]) -> bool:
    one, other = _scanners(first), _scanners(second)
    for scanner in one | other:
        table = [[one[scanner], len(first) - one[scanner]], [other[scanner], len(second) - other[scanner]]]
        gap = abs(one[scanner] / len(first) - other[scanner] / len(second))
        if gap >= _PLAIN_SCANNER_GAP or stats.fisher_exact(table).pvalue < LEVEL:
            return True
    return False


def _known(members: Sequence[Member], column: str) -> list[Any]:
    return [member.line[column] for member in members if member.line[column] is not None]


def _differ_in_unlikeness(first: Sequence[Member], second: Sequence[Member]) -> bool:
    shares = [_known(members, "unlike_share") for members in (first, second)]
    means = [_known(members, "mean_unlikeness") for members in (first, second)]
    if not all(shares):
        return False
    if abs(np.mean(shares[0]) - np.mean(shares[1])) >= _PLAIN_UNLIKE_GAP:
        return True
    return bool(abs(np.mean(means[0]) - np.mean(means[1])) >= _LEAST_UNLIKENESS_GAP and _welch(*means).pvalue < LEVEL)
