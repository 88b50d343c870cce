"""The regions to prepare, from a table of raw files or from HistoPlexer's folders."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from multivstain.errors import MvsError
from multivstain.pairs import SPLITS, given_splits
from multivstain.tables import Row, read_table
from multivstain.train.prepare.hints import Hint, read_hint
from multivstain.train.prepare.imc import Acquisition

ALIASES = {"imc": ("protein",)}

Opener = Callable[[Path], list[Acquisition]]


@dataclass(frozen=True)
class Source:
    """`split` is empty where the table gives none."""

    row: Row
    he: Path
    acquisition: Acquisition
    hint: Hint
    split: str

    @property
    def patient(self) -> str:
        return self.row.identity("patient")

    @property
    def sample(self) -> tuple[str, str]:
        return self.patient, self.row.identity("sample")


def raw_rows(table: Path) -> list[Row]:
    return read_table(table, required=("he", "imc", "patient"), aliases=ALIASES)


def histoplexer_rows(table: Path, he_folder: Path, imc_folder: Path) -> list[Row]:
    """Its split file lists names, of the form SAMPLE_ROI, and says nothing of patients. So the sample stands in."""
    rows = []
    for line in read_table(table, required=(), present=("train",), aliases={"valid": ("val", "validation")}):
        for split in SPLITS:
            if name := line.text(split).removesuffix(".npy"):
                cells = {
                    "he": str((he_folder / f"{name}.npy").resolve()),
                    "imc": str((imc_folder / f"{name}.npy").resolve()),
                    "patient": name.rpartition("_")[0] or name,
                    "split": split,
                    "hint": "aligned",
                    "name": name,
                }
                rows.append(Row(table, line.line, cells))
    return rows


def sources_of(rows: list[Row], opener: Opener, table: Path) -> list[Source]:
    if not rows:
        raise MvsError(f"{table} has no rows.\nAdd one for each IMC file or acquisition.")
    sources = []
    opener = cache(opener)
    lines: dict[tuple[Path, str], int] = {}
    for row, split in zip(rows, given_splits(rows), strict=True):
        he = row.file("he")
        hint = read_hint(row)
        acquisitions = chosen_acquisitions(row, opener)
        if (hint.places or row.text("mask")) and len(acquisitions) > 1:
            raise row.error("one hint or mask cannot serve several regions.\nGive each acquisition its own line.")
        for acquisition in acquisitions:
            key = acquisition.path.resolve(), acquisition.number
            if key in lines:
                raise row.error(f"{acquisition} is also on line {lines[key]}.\nRemove one of the two.")
            lines[key] = row.line
            sources.append(Source(row, he, acquisition, hint, split))
    return sources


def chosen_acquisitions(row: Row, opener: Opener) -> list[Acquisition]:
    """The one that the row gives by number or description, or else all in its file."""
    held = opener(row.file("imc"))
    wanted = row.text("acquisition").casefold()
    if not wanted or (len(held) == 1 and not held[0].number):
        return held
    # A spreadsheet may have turned 2 into 002 or 2.0.
    by_number = [each for each in held if re.fullmatch(rf"0*{each.number}([.,]0*)?", wanted)]
    found = by_number or [each for each in held if each.description.casefold() == wanted]
    if len(found) != 1:
        choices = ", ".join(f"{each.number} ({each.description})" for each in held)
        raise row.error(
            f"{row.text('imc')} has {'more than one' if found else 'no'} acquisition {row.text('acquisition')}.\n"
            f"Give one of the numbers {choices}."
        )
    return found
