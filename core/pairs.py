"""The table of training pairs, and its split by patient."""

import logging
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from multivstain.card import Colour
from multivstain.errors import MvsError
from multivstain.files import file_digest
from multivstain.tables import TABLE_SUFFIXES, Row, read_table

SPLITS = ("train", "valid", "test")

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_VALIDATION_SHARE = 0.15

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    """One line of the table: an H&E image, and the protein image that is aligned with it."""

    he: Path
    protein: Path
    patient: str
    he_mpp: float | None
    # For the optional columns.
    row: Row | None = field(default=None, compare=False)

    def text(self, column: str) -> str:
        return self.row.text(column) if self.row else ""

    def file(self, column: str) -> Path | None:
        return self.row.file(column) if self.row and self.row.text(column) else None

    @property
    def colour(self) -> Colour:
        return "srgb" if self.text("he_colour").casefold() == "srgb" else "raw"

    @property
    def hash(self) -> str:
        """What a model's card knows the pair by."""
        return file_digest(self.he)


def read_pairs(table: Path, *, to_train: bool = True) -> dict[str, list[Pair]]:
    """The pairs of "train", "valid" and "test". A table that validates on nothing lends training patients."""
    rows = read_table(table, required=("he", "protein", "patient"))
    splits: dict[str, list[Pair]] = {name: [] for name in SPLITS}
    given = given_splits(rows)
    _refuse_mixed_colours(rows)
    _refuse_two_sides(rows, given, lambda row: (row.file("he").resolve(), row.file("he").name))
    for row, split in zip(rows, given, strict=True):
        pair = Pair(row.file("he"), row.file("protein"), row.identity("patient"), row.number("he_mpp"), row)
        splits[split or "train"].append(pair)
    if not to_train and len({pair.patient for pair in splits["train"]}) < 2:
        return splits
    if not splits["train"]:
        raise MvsError(f"{table} has no training pairs.\nAdd rows, with the split train or with no split column.")
    if not splits["valid"]:
        splits["train"], splits["valid"] = _hold_out(splits["train"], table)
    return splits


def pairs_and_slides(paths: Sequence[Path], *, expects_slides: bool) -> tuple[list[Path], list[Path]]:
    """The tables of pairs, and all else: slides, folders, and tables of slides.

    Where no slides are expected, every table is taken for pairs, so that reading it tells what it lacks.
    """
    tables = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES]
    pairs = [table for table in tables if not expects_slides or _has_protein(table)]
    return pairs, [path for path in paths if path not in pairs]


def _has_protein(table: Path) -> bool:
    try:
        return bool(read_table(table, required=(), present=["protein"]))
    except MvsError:
        return False


def given_splits(rows: Sequence[Row]) -> list[str]:
    """Each row's split, or all empty if the table gives none."""
    if not any(row.text("split") for row in rows):
        return [""] * len(rows)
    splits = [_split_of(row) for row in rows]
    _refuse_two_sides(rows, splits, lambda row: (row.identity("patient"), f"patient {row.text('patient')}"))
    return splits


def _refuse_mixed_colours(rows: Sequence[Row]) -> None:
    colours = [row.text("he_colour").casefold() or "raw" for row in rows]
    for row, colour in zip(rows, colours, strict=True):
        if colour not in ("raw", "srgb") or colour != colours[0]:
            raise row.error(f"he_colour is {colour!r}.\nWrite raw or srgb, and the same on every line.")


def _refuse_two_sides(
    rows: Sequence[Row], splits: Sequence[str], known_as: Callable[[Row], tuple[Hashable, str]]
) -> None:
    """Nothing may be in two splits. `known_as` gives what must not be shared, and its name for the message."""
    first_seen: dict[Hashable, tuple[str, int]] = {}
    for row, split in zip(rows, splits, strict=True):
        key, name = known_as(row)
        other, line = first_seen.setdefault(key, (split, row.line))
        if other != split:
            raise row.error(
                f"{name} is in split {split} here, and in {other} on line {line}.\n"
                "Keep each patient in one split, or the scores will flatter the model."
            )


def _split_of(row: Row) -> str:
    if (name := row.text("split").casefold()) not in _SPLIT_NAMES:
        raise row.error(f"the split is {row.text('split')!r}.\nWrite train, valid or test.")
    return _SPLIT_NAMES[name]


def _hold_out(pairs: list[Pair], table: Path) -> tuple[list[Pair], list[Pair]]:
    patients = sorted({pair.patient for pair in pairs})
    if len(patients) < 2:
        raise MvsError(f"{table} has one training patient, and none to validate on.\nAdd a second patient.")
    count = max(1, round(_VALIDATION_SHARE * len(patients)))
    held = set(random.Random(0).sample(patients, count))
    log.info("The table has no validation split: holding out %d of %d patients.", len(held), len(patients))
    train = [pair for pair in pairs if pair.patient not in held]
    valid = [pair for pair in pairs if pair.patient in held]
    return train, valid
