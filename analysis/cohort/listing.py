"""A cohort's table of stains, and the way back to it from the cohort's folder."""

import os
from pathlib import Path

from multivstain.errors import MvsError
from multivstain.runtime.cohort.summary import PASSED_OVER
from multivstain.runtime.outputs import distinct_names
from multivstain.tables import Row, read_table

COLUMNS = {"stain": ("stained", "output"), "he": ("slide",), "annotations": ("annotation",), "nuclei": ("cells",)}
SLIDES = "slides"
TABLE_NOTE = ".mvs-table"


def listed_slides(table: Path) -> dict[str, Row]:
    """The table's rows, by a name for each slide that no other has."""
    rows = read_table(table, required=("stain", "he"), aliases=COLUMNS)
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


def note_table(path: Path, table: Path, folder: Path) -> None:
    """Relative to the `folder`, so that the two can move together. The slides' own paths may name patients."""
    table = table.resolve()
    is_on_one_drive = table.anchor == folder.resolve().anchor
    path.write_bytes(os.fsencode(os.path.relpath(table, folder.resolve()) if is_on_one_drive else table))


def noted_table(folder: Path) -> Path:
    return folder.resolve() / os.fsdecode((folder / TABLE_NOTE).read_bytes())
