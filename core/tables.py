"""Reading CSV tables as people and spreadsheets save them, and writing tables that spreadsheets open safely."""

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from multivstain.errors import MvsError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_MOST_TITLE_LINES = 1000
# It follows the last line, and shows whether a quoted cell is still open there. No text has this character.
_END = "\uffff"
# A spreadsheet would run such a cell as a formula, unless an apostrophe stands before it.
_FORMULA = re.compile(r"'*[=+@\t\r-]")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")
# Categories of Unicode.
_DASH = "Pd"
_INVISIBLE = "Cf"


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
        return _identity(self.text(column))

    def number(self, column: str) -> float | None:
        """A decimal point or comma is read alike; an empty cell is None."""
        text = self.text(column)
        if not text:
            return None
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is {text!r}.\nWrite a plain number, such as 0.25.")
        return value

    def path(self, column: str) -> Path:
        """Named relative to the table."""
        return self.table.parent / self.text(column).replace("\\", "/")

    def file(self, column: str) -> Path:
        if not (path := self.path(column)).is_file():
            raise self.error(f"there is no file {path}.\nPaths in column {column} are relative to the table.")
        return path


class _Header(NamedTuple):
    separator: str
    line: int
    names: list[str]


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
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header = _find_header(file, columns, aliases)
            if header is None:
                raise MvsError(f"{path} has no line that names the columns {', '.join(columns)}.\nAdd that header.")
            if doubled := [name for name in header.names if name and header.names.count(name) > 1]:
                raise MvsError(f"{path} has two columns named {doubled[0]}.\nRemove or rename one.")
            yield from _rows_below(header, file, path, required)
    except OSError as error:
        raise MvsError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from error
    except UnicodeDecodeError as error:
        raise MvsError(f"{path} is not UTF-8 text.\nSave it as 'CSV UTF-8'.") from error


def _rows_below(header: _Header, file: IO[str], path: Path, required: Collection[str]) -> Iterator[Row]:
    separator, header_line, names = header
    header_cells = None
    titles = {}
    previous_line = 0
    try:
        for line, cells in _lines(file, separator):
            if line == header_line:
                header_cells = cells
                titles = dict(zip(names, cells, strict=True))
            elif line > header_line:
                spans_lines = line > previous_line + 1
                if spans_lines and _holds_rows(cells, separator, len(names)):
                    raise _unclosed_quote(path, previous_line + 1)
                # Tables that were joined repeat their header.
                if any(cells) and cells != header_cells:
                    yield _row(Row(path, line, {}, titles), names, cells, required)
            previous_line = line
    except csv.Error as error:
        # A cell whose quote is never closed swallows the rest of the file, and so passes the limit of a cell's length.
        raise _unclosed_quote(path, previous_line + 1) from error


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
    """A value as a table stores it: a float with six digits, and text that no spreadsheet runs as a formula."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


# A column of a million cells holds the same few words.
@lru_cache(maxsize=1024)
def _identity(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    visible = [character for character in folded if unicodedata.category(character) != _INVISIBLE]
    plain = "".join("-" if unicodedata.category(character) == _DASH else character for character in visible)
    return " ".join(plain.split())


def _lines(file: IO[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """From the file's start, each row's cells, with the number of the line on which the row ends."""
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


def _find_header(file: IO[str], columns: Sequence[str], aliases: Mapping[str, Sequence[str]]) -> _Header | None:
    for separator in ",;\t|":
        with suppress(csv.Error):
            for line, cells in itertools.islice(_lines(file, separator), _MOST_TITLE_LINES):
                names = _as_header(cells, aliases)
                if set(columns) <= set(names):
                    return _Header(separator, line, names)
    return None


def _as_header(cells: list[str], aliases: Mapping[str, Sequence[str]]) -> list[str]:
    header = list(map(plain_name, cells))
    for name, others in aliases.items():
        if found := next((other for other in (name, *others) if other in header), None):
            header[header.index(found)] = name
    return header


def _row(row: Row, header: list[str], cells: list[str], required: Collection[str]) -> Row:
    """`row`, filled with the `cells`."""
    # This takes away the apostrophe that `as_cell` puts before a formula.
    texts = [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells]
    padded = texts + [""] * len(header)
    row.cells.update((name, text) for name, text in zip(header, padded, strict=False) if name)
    if any(cells[len(header) :]):
        raise row.error("it has more cells than the header.\nQuote a value that holds the separator.")
    if empty := [name for name in required if not row.text(name)]:
        raise row.error(f"column {empty[0]} is empty.\nFill it in, or remove the line.")
    return row
