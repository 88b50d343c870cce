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
_OF_A_RUN = ("state", "seconds", "reason")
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
            try:
                slides[name] = _analysed(
                    row, folder / _SLIDES / name, next(iter(slides.values()), None), overwrite, options
                )
            except Exception as error:  # Not even a fault of ours may cost the other slides.
                failed[name] = in_words(error, row.text("stain"))
            state = "failed" if name in failed else "analysed" if slides[name].seconds else "skipped"
            log.info("[%d/%d] %s: %s", index, len(rows), name, state)
        # Joint files without a slide that they had would pass for the whole cohort.
        kept = (folder / REGIONS).exists() and any((folder / _SLIDES / name / SUMMARY).exists() for name in failed)
        if not kept:
            with staged(folder, (REGIONS, ANNDATA), overwrite=True, inputs=[]) as scratch:
                write_table(
                    scratch / REGIONS, _lines(rows, slides, failed), ["slide", "patient", "region", "phenotype"]
                )
                if slides:
                    join_anndata(scratch / ANNDATA, slides, {name: row.text("patient") for name, row in rows.items()})
    return Cohort(folder / REGIONS, folder / ANNDATA if (folder / ANNDATA).exists() else None, slides, failed, kept)


def _rows(table: Path) -> dict[str, Row]:
    rows = read_table(table, required=("stain", "he"), aliases=_COLUMNS)
    if not (rows := [row for row in rows if row.text("state").casefold() != PASSED_OVER]):
        raise MvsError(f"{table} lists no slide.\nAdd a line for each stain.")
    by_stain: dict[str, Row] = {}
    for row in rows:
        if (first := by_stain.setdefault(str(row.path("stain").resolve()), row)) is not row:
            raise row.error(f"the stain is on line {first.line} too, and would count twice.\nRemove one.")
    names = distinct_names({key: row.path("stain") for key, row in by_stain.items()})
    return {names[key]: row for key, row in by_stain.items()}


def _analysed(row: Row, folder: Path, first: Analysis | None, overwrite: bool, options: Mapping[str, Any]) -> Analysis:
    # In the summary of mvs-run, such a line's file is absent, or is not the stain that was asked for.
    if is_line_of_summary(row) and row.text("state").casefold() not in ("stained", "skipped"):
        raise row.error(f"{row.text('he')} is {row.text('state')}.\nStain it first.")
    own = {column: row.file(column) for column in ("annotations", "nuclei") if row.text(column)}
    try:
        result = analyze(
            row.file("stain"), row.path("he"), folder, overwrite=overwrite, skip_finished=True, **{**options, **own}
        )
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
    found = {name: each.regions for name, each in slides.items()}
    found |= {
        name: [{"phenotype": "failed", "reason": _without_folders(text, rows[name])}] for name, text in failed.items()
    }
    ours = {"slide", "region", *(plain_name(key) for lines in found.values() for key in lines[0])}
    lines = []
    for name, row in rows.items():
        used = ("patient", *_COLUMNS, *(_OF_A_RUN if is_line_of_summary(row) else ()))
        own = {f"table_{key}" if key in ours else key: text for key, text in row.cells.items() if key not in used}
        lines += [{"slide": name, "patient": row.text("patient")} | line | own for line in found[name]]
    return lines


def _without_folders(reason: str, row: Row) -> str:
    """On one line. The table is handed on, and a folder's name may be a patient's."""
    folders = {row.table.parent, *(row.path(column).parent for column in _COLUMNS if row.text(column))} - {Path()}
    for folder in sorted(map(str, folders), key=len, reverse=True):
        reason = reason.replace(folder + os.sep, "")
    return " ".join(reason.splitlines())
