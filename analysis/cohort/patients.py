"""A cohort by patient: the cells and the areas of all of a patient's slides, added up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from multivstain.analysis.slide.areas import COMPARTMENTS, Line
from multivstain.analysis.slide.folder import Analysis
from multivstain.analysis.slide.phenotype import NO_CALL
from multivstain.analysis.slide.regions import figures_by_type
from multivstain.tables import Row


@dataclass(frozen=True)
class Patient:
    """`slides` are the names of all that the table lists, also of those that failed."""

    name: str
    slides: list[str]


def patients_in(rows: Mapping[str, Row]) -> list[Patient]:
    """Names that look alike are one patient. A slide that names none stands for a patient of its own."""
    found: dict[tuple[str, str], Patient] = {}
    for slide, row in rows.items():
        key = (row.identity("patient"), "") if row.text("patient") else ("", slide)
        found.setdefault(key, Patient(row.text("patient") or slide, [])).slides.append(slide)
    return list(found.values())


def pooled(analyses: Sequence[Analysis]) -> Line:
    """A density is all cells over all area, so a small slide counts for less than a large one."""
    lines: list[Any] = [each.regions[0] for each in analyses]
    types = list(dict.fromkeys(name for each in analyses for name in each.gates.types))
    mm2 = [sum(line[f"{name}_mm2"] for line in lines) for name in COMPARTMENTS]
    counts = [[sum(line.get(f"{name}_cells_{kind}", 0) for line in lines) for kind in types] for name in COMPARTMENTS]
    calls = {line["phenotype"] for line in lines} - {NO_CALL}
    result: Line = {"phenotype": "mixed" if len(calls) > 1 else next(iter(calls), NO_CALL), "mm2": sum(mm2)}
    for name, area in zip(COMPARTMENTS, mm2, strict=True):
        result[f"{name}_mm2"] = area
        for ending in ("", "_most"):
            known = [line[f"t_cells_{name}{ending}"] for line in lines]
            result[f"t_per_mm2_{name}{ending}"] = sum(known) / area if area and None not in known else None
    for column in ("unlike_share", "mean_unlikeness"):
        judged = [line for line in lines if line[column] is not None]
        weights = [line["mm2"] for line in judged]
        result[column] = float(np.average([line[column] for line in judged], weights=weights)) if judged else None
    for column in ("cells", "lymphoid_aggregates"):
        result[column] = sum(line[column] for line in lines)
    return result | figures_by_type(np.array(counts), mm2, types)
