"""Analysing a table of stained slides, into one table of regions and one AnnData file."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multivstain.analysis.slide.analyzing import ANNDATA, REGIONS, SUMMARY, Analysis, analyze
from multivstain.analysis.slide.joining import join_anndata
from multivstain.errors import ExistsError, MvsError, in_words
from multivstain.files import PathLike, check_replaceable
from multivstain.locks import claimed
from multivstain.runtime.cohort.summary import PASSED_OVER, is_line_of_summary
from multivstain.runtime.outputs import distinct_names
from multivstain.staging import is_as_written, staged
from multivstain.tables import Row, plain_name, read_table, write_table

_COLUMNS = {"stain": ("stained", "output"), "he": ("slide",), "annotations": ("annotation",), "nuclei": ("cells",)}
_COLUMNS_OF_A_RUN = ("state", "seconds", "reason")
_SLIDES = "slides"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cohort:
    """By each slide's name: its analysis, or why it has none. `anndata` is None if no slide has one.

    If a slide that was analysed before has now failed, the two joint files are `kept` from that earlier run.
    """

    table: Path
    anndata: Path | None
    slides: dict[str, Analysis]
    failed: dict[str, str]
    kept: bool = False


def analyze_cohort(table: PathLike, out: PathLike, *, overwrite: bool = False, **options: Any) -> Cohort:
    """`analyze` for each line of `table`, into a folder of its own under `out`. Finished slides are skipped."""
    folder = Path(out)
    rows = _rows(Path(table))
    with claimed(folder / _SLIDES):
        for name in (REGIONS, ANNDATA):
            # The two joint files are made anew each time, unless someone has since saved their own work in them.
            is_ours = overwrite or is_as_written(folder, REGIONS, name)
            check_replaceable(folder / name, overwrite=is_ours, inputs=[Path(table)])
        slides: dict[str, Analysis] = {}
        failed: dict[str, str] = {}
        for index, (name, row) in enumerate(rows.items(), 1):
            first = next(iter(slides.values()), None)
            try:
                slides[name] = _analysed(row, folder / _SLIDES / name, first, overwrite, options)
                state = "analysed" if slides[name].seconds else "skipped"
            except Exception as error:  # Not even a fault of ours may cost the other slides.
                failed[name] = in_words(error, row.text("stain"))
                state = "failed"
            log.info("[%d/%d] %s: %s", index, len(rows), name, state)
        # Joint files without a slide that they had would pass for the whole cohort.
        has_lost_a_slide = any((folder / _SLIDES / name / SUMMARY).exists() for name in failed)
        kept = has_lost_a_slide and (folder / REGIONS).exists()
        if not kept:
            _write_joint_files(folder, rows, slides, failed)
    anndata = folder / ANNDATA if (folder / ANNDATA).exists() else None
    return Cohort(folder / REGIONS, anndata, slides, failed, kept)


def _write_joint_files(
    folder: Path, rows: Mapping[str, Row], slides: Mapping[str, Analysis], failed: Mapping[str, str]
) -> None:
    with staged(folder, (REGIONS, ANNDATA), overwrite=True, inputs=[]) as scratch:
        write_table(scratch / REGIONS, _lines(rows, slides, failed), ["slide", "patient", "region", "phenotype"])
        if slides:
            patients = {name: row.text("patient") for name, row in rows.items()}
            join_anndata(scratch / ANNDATA, slides, patients)


def _rows(table: Path) -> dict[str, Row]:
    """The table's rows, by a name for each slide that no other has."""
    rows = read_table(table, required=("stain", "he"), aliases=_COLUMNS)
    rows = [row for row in rows if row.text("state").casefold() != PASSED_OVER]
    if not rows:
        raise MvsError(f"{table} lists no slide.\nAdd a line for each stain.")
    by_stain: dict[str, Row] = {}
    for row in rows:
        first = by_stain.setdefault(str(row.path("stain").resolve()), row)
        if first is not row:
            raise row.error(f"the stain is on line {first.line} too, and would count twice.\nRemove one.")
    names = distinct_names({key: row.path("stain") for key, row in by_stain.items()})
    return {names[key]: row for key, row in by_stain.items()}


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
    used = ["patient", *_COLUMNS]
    if is_line_of_summary(row):
        used += _COLUMNS_OF_A_RUN
    return {f"table_{key}" if key in our_columns else key: text for key, text in row.cells.items() if key not in used}


def _without_folders(reason: str, row: Row) -> str:
    """On one line. The table is handed on, and a folder's name may be a patient's."""
    files = [row.table, *(row.path(column) for column in _COLUMNS if row.text(column))]
    folders = {file.parent for file in files} - {Path()}
    for folder in sorted(map(str, folders), key=len, reverse=True):
        reason = reason.replace(folder + os.sep, "")
    return " ".join(reason.splitlines())
