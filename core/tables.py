"""Reading CSV tables as people and spreadsheets save them, and writing tables that spreadsheets open safely."""

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from multivstain.errors import MvsError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_MOST_TITLE_LINES = 1000
# It follows the last line, and shows whether a quoted cell is still open there. No text has this character.
_END = "\uffff"
# A spreadsheet would run such a cell as a formula, unless an apostrophe stands before it.
_FORMULA = re.compile(r"'*[=+@\t\r-]")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Row:
    """One line of a table. Column names are in lower case, with underscores between words."""

    table: Path
    line: int
    cells: dict[str, str]
    titles: Mapping[str, str] = field(default_factory=dict, compare=False)

    def title(self, column: str) -> str:
        """The column's name as the table spells it."""
        return self.titles.get(column, column)

    def error(self, problem: str) -> MvsError:
        return MvsError(f"{self.table}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def identity(self, column: str) -> str:
        """The same for names that look alike: whatever their case, spaces, dashes, or coding of accents."""
        text = unicodedata.normalize("NFKC", self.text(column)).casefold()
        kinds = ((character, unicodedata.category(character)) for character in text)
        return " ".join("".join("-" if kind == "Pd" else each for each, kind in kinds if kind != "Cf").split())

    def number(self, column: str) -> float | None:
        """A decimal point or comma is read alike; an empty cell is None."""
        text = self.text(column)
        try:
            if not text or math.isfinite(value := float(text.replace(",", "."))):
                return value if text else None
        except ValueError:
            pass
        raise self.error(f"{column} is {text!r}.\nWrite a plain number, such as 0.25.")

    def path(self, column: str) -> Path:
        """Named relative to the table."""
        return self.table.parent / self.text(column).replace("\\", "/")

    def file(self, column: str) -> Path:
        if not (path := self.path(column)).is_file():
            raise self.error(f"there is no file {path}.\nPaths in column {column} are relative to the table.")
        return path


def read_table(
    path: Path, *, required: Collection[str], present: Collection[str] = (), aliases: Mapping[str, Sequence[str]] = {}
) -> list[Row]:
    return list(rows_of(path, required=required, present=present, aliases=aliases))


def rows_of(
    path: Path, *, required: Collection[str], present: Collection[str] = (), aliases: Mapping[str, Sequence[str]] = {}
) -> Iterator[Row]:
    """The rows below the first line that names the `required` and `present` columns, one at a time.

    Each row has a value in all `required` ones. A column that is absent may go by one of its `aliases`.
    """
    columns = [*required, *present]
    last = 0
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if found := _find_header(file, columns, aliases):
                separator, start, header = found
                if doubled := [name for name in header if name and header.count(name) > 1]:
                    raise MvsError(f"{path} has two columns named {doubled[0]}.\nRemove or rename one.")
                first = None
                titles = {}
                for line, cells in _lines(file, separator):
                    if line == start:
                        first = cells
                        titles = dict(zip(header, cells, strict=True))
                    if line > max(start, last + 1) and _holds_rows(cells, separator, len(header)):
                        raise _unclosed_quote(path, last + 1)
                    # Tables that were joined repeat their header.
                    if line > start and any(cells) and cells != first:
                        yield _row(Row(path, line, {}, titles), header, cells, required)
                    last = line
                return
    except OSError as error:
        raise MvsError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from error
    except csv.Error as error:
        # Such a cell swallows the rest of the file, and so passes the limit of a cell's length.
        raise _unclosed_quote(path, last + 1) from error
    except UnicodeDecodeError as error:
        raise MvsError(f"{path} is not UTF-8 text.\nSave it as 'CSV UTF-8'.") from error
    raise MvsError(f"{path} has no line that names the columns {', '.join(columns)}.\nAdd that header.")


def write_table(path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """`columns` come first, then any others that the rows have. None and NaN are left empty."""
    rows = list(rows)
    header = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(as_cell, header))
        writer.writerows([as_cell(row.get(name)) for name in header] for row in rows)


def plain_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def as_cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _lines(file: IO[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    reader = csv.reader(itertools.chain(file, [_END]), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader if cells != [_END])


def _holds_rows(cells: list[str], separator: str, columns: int) -> bool:
    """A quoted cell may have several lines. But not the file's end, nor a line that is as wide as the table."""
    later_lines = (line for cell in cells for line in cell.splitlines()[1:])
    return cells[-1].endswith(_END) or any(line.count(separator) >= max(1, columns - 1) for line in later_lines)


def _unclosed_quote(path: Path, line: int) -> MvsError:
    return MvsError(
        f"{path}, line {line}: a quotation mark opens a cell and is not closed, so later lines would be lost.\n"
        "Close it, or remove it."
    )


def _find_header(
    file: IO[str], columns: Sequence[str], aliases: Mapping[str, Sequence[str]]
) -> tuple[str, int, list[str]] | None:
    """Its separator, its line and its names."""
    for separator in ",;\t|":
        with suppress(csv.Error):
            for line, cells in itertools.islice(_lines(file, separator), _MOST_TITLE_LINES):
                if set(columns) <= set(header := _as_header(cells, aliases)):
                    return separator, line, header
    return None


def _as_header(cells: list[str], aliases: Mapping[str, Sequence[str]]) -> list[str]:
    header = list(map(plain_name, cells))
    for name, others in aliases.items():
        if found := next((other for other in (name, *others) if other in header), None):
            header[header.index(found)] = name
    return header


def _row(row: Row, header: list[str], cells: list[str], required: Collection[str]) -> Row:
    """`row`, filled with the `cells`."""
    texts = [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells]
    row.cells.update((name, text) for name, text in zip(header, texts + [""] * len(header), strict=False) if name)
    if any(cells[len(header) :]):
        raise row.error("it has more cells than the header.\nQuote a value that holds the separator.")
    if empty := [name for name in required if not row.text(name)]:
        raise row.error(f"column {empty[0]} is empty.\nFill it in, or remove the line.")
    return row
