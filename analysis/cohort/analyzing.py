"""Analysing a table of stained slides, and joining what is found."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from multivstain.analysis.cohort import comparing
from multivstain.analysis.cohort.joining import join_anndata
from multivstain.analysis.cohort.listing import COLUMNS, SLIDES, TABLE_NOTE, listed_slides, note_table
from multivstain.analysis.cohort.patients import Patient, patients_in, pooled
from multivstain.analysis.cohort.report import write_report
from multivstain.analysis.slide.analyzing import analyze
from multivstain.analysis.slide.areas import Line
from multivstain.analysis.slide.folder import ANNDATA, REGIONS, REPORT, SUMMARY, Analysis
from multivstain.analysis.slide.phenotype import MOST_UNLIKE_SHARE
from multivstain.errors import ExistsError, MvsError, in_words
from multivstain.files import PathLike, check_replaceable
from multivstain.locks import claimed
from multivstain.runtime.cohort.summary import is_line_of_summary
from multivstain.staging import is_as_written, staged
from multivstain.tables import Row, plain_name, write_table

_COLUMNS_OF_A_RUN = ("state", "seconds", "reason")
_PATIENTS = "patients.csv"
_COMPARISONS = "comparisons.csv"
_JOINT_FILES = (REGIONS, ANNDATA, _PATIENTS, _COMPARISONS, REPORT, TABLE_NOTE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cohort:
    """By each slide's name: its analysis, or why it has none. `anndata` is None if no slide has one.

    If a slide that was analysed before has now failed, the joint files are `kept` from that earlier run.
    `patients` and `comparisons` are the lines of those two tables.
    """

    table: Path
    anndata: Path | None
    slides: dict[str, Analysis]
    failed: dict[str, str]
    kept: bool = False
    patients: list[Line] = field(default_factory=list)
    comparisons: list[Line] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def analyze_cohort(
    table: PathLike, out: PathLike, *, by: str | None = None, overwrite: bool = False, **options: Any
) -> Cohort:
    """`analyze` for each line of `table`, into a folder of its own under `out`. Finished slides are skipped.

    `by` names a column of the table, whose groups of patients are compared.
    """
    folder = Path(out)
    rows = listed_slides(Path(table))
    patients = patients_in(rows)
    groups = comparing.groups_by(by, rows, patients) if by else {}
    with claimed(folder / SLIDES):
        for name in _JOINT_FILES:
            # The joint files are made anew each time, unless someone has since saved their own work in them.
            is_ours = overwrite or is_as_written(folder, REGIONS, name)
            check_replaceable(folder / name, overwrite=is_ours, inputs=[Path(table)])
        slides: dict[str, Analysis] = {}
        failed: dict[str, str] = {}
        for index, (name, row) in enumerate(rows.items(), 1):
            first = next(iter(slides.values()), None)
            try:
                slides[name] = _analysed(row, folder / SLIDES / name, first, overwrite, options)
                state = "analysed" if slides[name].seconds else "skipped"
            except Exception as error:  # Not even a fault of ours may cost the other slides.
                failed[name] = in_words(error, row.text("stain"))
                state = "failed"
            log.info("[%d/%d] %s: %s", index, len(rows), name, state)
        # Joint files without a slide that they had would pass for the whole cohort.
        has_lost_a_slide = any((folder / SLIDES / name / SUMMARY).exists() for name in failed)
        kept = has_lost_a_slide and (folder / REGIONS).exists()
        cohort = Cohort(folder / REGIONS, None, slides, failed, kept)
        if not kept:
            cohort = _joined(cohort, folder, rows, patients, by, groups)
    return replace(cohort, anndata=folder / ANNDATA if (folder / ANNDATA).exists() else None)


def _joined(
    cohort: Cohort,
    folder: Path,
    rows: Mapping[str, Row],
    patients: Sequence[Patient],
    by: str | None,
    groups: Mapping[str, Sequence[Patient]],
) -> Cohort:
    """Write the joint files, and return the cohort with what is found in doing so."""
    slides = cohort.slides
    lines = _lines(rows, slides, cohort.failed)
    members = {each.slides[0]: _member(each, rows, slides) for each in patients if slides.keys() & each.slides}
    analysed = {name: [members[p.slides[0]] for p in group if p.slides[0] in members] for name, group in groups.items()}
    types = next((each.gates.types for each in slides.values()), [])
    comparisons = comparing.compared(analysed, types)
    warnings = [*comparing.warnings_about(analysed), *_warnings(cohort, rows, groups)]
    by_patient = [member.line for member in members.values()]
    group_of = {slide: name for name, group in groups.items() for patient in group for slide in patient.slides}
    # Each slide's first line is the last to be stored.
    first_lines = {line["slide"]: line for line in reversed(lines)}
    at_a_glance = [first_lines[name] | {"group": group_of.get(name)} for name in rows]
    with staged(folder, _JOINT_FILES, overwrite=True, inputs=[]) as scratch:
        write_table(scratch / REGIONS, lines, ["slide", "patient", "region", "phenotype"])
        write_table(scratch / _PATIENTS, by_patient, ["patient", "slides"])
        if by:
            write_table(scratch / _COMPARISONS, comparisons, () if comparisons else comparing.COLUMNS)
        if slides:
            own = {
                name: {"patient": row.text("patient")} | _further_columns(row, {"slide"}) for name, row in rows.items()
            }
            join_anndata(scratch / ANNDATA, slides, own)
        write_report(scratch / REPORT, at_a_glance, slides, by, analysed, comparisons, warnings)
        note_table(scratch / TABLE_NOTE, next(iter(rows.values())).table, folder)
    return replace(cohort, patients=by_patient, comparisons=comparisons, warnings=warnings)


def _member(patient: Patient, rows: Mapping[str, Row], slides: Mapping[str, Analysis]) -> comparing.Member:
    """Of the table's own columns, the patient's line has those on which all their slides agree."""
    analysed = [name for name in patient.slides if name in slides]
    figures = pooled([slides[name] for name in analysed])
    our_columns = {"slides", *map(plain_name, figures)}
    stated = [_further_columns(rows[name], our_columns) for name in patient.slides]
    further: Line = {}
    for key in stated[0]:
        texts = {each[key].casefold(): each[key] for each in reversed(stated) if each[key]}
        further[key] = next(iter(texts.values())) if len(texts) == 1 else None
    scanners = frozenset(rows[name].identity("scanner") or slides[name].scanner for name in analysed)
    identity: Line = {"patient": patient.name, "slides": len(analysed)}
    return comparing.Member(identity | further | figures, scanners)


def _warnings(cohort: Cohort, rows: Mapping[str, Row], groups: Mapping[str, Sequence[Patient]]) -> list[str]:
    shares: list[Any] = [each.regions[0]["unlike_share"] for each in cohort.slides.values()]
    counts = {
        "failed, and are in no figure": len(cohort.failed),
        "could not be compared with the model's training data": shares.count(None),
        f"have over {MOST_UNLIKE_SHARE:.0%} of their tissue unlike the training data, but are counted": sum(
            (share or 0) > MOST_UNLIKE_SHARE for share in shares
        ),
    }
    if groups:
        in_groups = sum(len(patient.slides) for group in groups.values() for patient in group)
        counts["are in no group, and are not compared"] = len(rows) - in_groups
        counts["name no patient, and each is taken for another one"] = sum(
            not row.text("patient") for row in rows.values()
        )
    return [f"{count} of {len(rows)} slides {problem}." for problem, count in counts.items() if count]


def _analysed(row: Row, folder: Path, first: Analysis | None, overwrite: bool, options: Mapping[str, Any]) -> Analysis:
    """One row's analysis. It must be of the same model and markers as the `first` that succeeded."""
    # In the summary of mvs-run, such a line's file is absent, or is not the stain that was asked for.
    if is_line_of_summary(row) and row.text("state").casefold() not in ("stained", "skipped"):
        raise row.error(f"{row.text('he')} is {row.text('state')}.\nStain it first.")
    own_files = {column: row.file(column) for column in ("annotations", "nuclei") if row.text(column)}
    options = {**options, **own_files}
    try:
        result = analyze(row.file("stain"), row.path("he"), folder, overwrite=overwrite, skip_finished=True, **options)
    except ExistsError as error:
        raise MvsError(
            f"The analysis of {folder.name} is stale: it had other inputs or options.\nPass --overwrite to replace it."
        ) from error
    if first and (result.model_hash, result.markers) != (first.model_hash, first.markers):
        raise row.error(
            "another model or other markers made this stain than the first.\nAnalyse each model's stains apart."
        )
    return result


def _lines(
    rows: Mapping[str, Row], slides: Mapping[str, Analysis], failed: Mapping[str, str]
) -> Sequence[dict[str, Any]]:
    """The table's own further columns are carried along. One that is named like ours gets the prefix table_."""
    lines_by_slide = {name: analysis.regions for name, analysis in slides.items()}
    for name, reason in failed.items():
        lines_by_slide[name] = [{"phenotype": "failed", "reason": _without_folders(reason, rows[name])}]
    our_columns = {"slide", "region"}
    for slide_lines in lines_by_slide.values():
        our_columns.update(map(plain_name, slide_lines[0]))
    lines = []
    for name, row in rows.items():
        identity = {"slide": name, "patient": row.text("patient")}
        further = _further_columns(row, our_columns)
        lines += [identity | line | further for line in lines_by_slide[name]]
    return lines


def _further_columns(row: Row, our_columns: set[str]) -> dict[str, str]:
    used = ["patient", *COLUMNS]
    if is_line_of_summary(row):
        used += _COLUMNS_OF_A_RUN
    return {f"table_{key}" if key in our_columns else key: text for key, text in row.cells.items() if key not in used}


def _without_folders(reason: str, row: Row) -> str:
    """On one line. The table is handed on, and a folder's name may be a patient's."""
    files = [row.table, *(row.path(column) for column in COLUMNS if row.text(column))]
    folders = {file.parent for file in files} - {Path()}
    for folder in sorted(map(str, folders), key=len, reverse=True):
        reason = reason.replace(folder + os.sep, "")
    return " ".join(reason.splitlines())
