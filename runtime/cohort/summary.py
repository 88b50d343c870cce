"""mvs-summary.csv: how each slide of a folder fared, beside whatever its users have added."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from multivstain.errors import MvsError
from multivstain.files import written_whole
from multivstain.tables import Row, read_table, write_table

SUMMARY = "mvs-summary.csv"
PASSED_OVER = "passed over"

log = logging.getLogger(__name__)


def write_summary(folder: Path, columns: Sequence[str], lines: Iterable[Mapping[str, object]]) -> None:
    """`columns` are ours. Others that were added to the last one are kept, and so are added lines, by their output."""
    path = folder / SUMMARY
    try:
        before = read_table(path, required=(), present=["output"]) if path.exists() and path.stat().st_size else []
    except MvsError as error:
        log.warning("The summary is left as it is, and is out of date. Move it away to get a new one. %s", error)
        return
    ours = {line["output"]: line for line in lines}
    by_output = dict[object, list[Row]]()
    for row in before:
        by_output.setdefault(row.text("output"), []).append(row)
    merged: list[Mapping[str, object]] = []
    for output, line in ours.items():
        if output in by_output:
            merged += [{**line, **_added(row, columns)} for row in by_output[output]]
        else:
            merged.append(line)
    for row in before:
        if row.text("output") not in ours and any(_added(row, columns).values()):
            merged.append({name: row.text(name) for name in columns} | _added(row, columns))
    with written_whole(path, overwrite=True, resumable=True) as partial:
        write_table(partial, merged, columns)


def is_line_of_summary(row: Row) -> bool:
    """Whatever the table is now called, and even if some columns are gone."""
    has_our_columns = bool({"seconds", "scanner_in_training", "stained_mm2"} & row.cells.keys())
    state = row.text("state").casefold()
    return "state" in row.cells and (has_our_columns or state in ("stained", "skipped", "stale", PASSED_OVER))


def _added(row: Row, columns: Sequence[str]) -> dict[str, str]:
    """The cells of the columns that users have added, under their own titles."""
    return {row.title(name): text for name, text in row.cells.items() if name not in columns}
