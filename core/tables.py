"""Reading CSV tables as people and spreadsheets save them."""

import csv
import io
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from multivstain.errors import MvsError


@dataclass(frozen=True)
class Row:
    """One line of a table. Column names are in lower case, with underscores between words."""

    table: Path
    line: int
    cells: dict[str, str]

    def error(self, problem: str) -> MvsError:
        return MvsError(f"{self.table}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str) -> float | None:
        """A decimal point or comma is read alike; an empty cell is None."""
        text = self.text(column)
        try:
            return float(text.replace(",", ".")) if text else None
        except ValueError:
            raise self.error(f"{column} is {text!r}.\nWrite a plain number, such as 0.25.") from None

    def file(self, column: str) -> Path:
        """An existing file, named relative to the table."""
        path = self.table.parent / self.text(column).replace("\\", "/")
        if not path.is_file():
            raise self.error(f"there is no file {path}.\nPaths in column {column} are relative to the table.")
        return path


def read_table(path: Path, *, required: Collection[str]) -> list[Row]:
    """The rows below the first line that names the `required` columns. Each has a value in all of those."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for separator in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
            for _, cells in lines:
                if set(required) <= set(header := _as_header(cells)):
                    body = [(line, row) for line, row in lines if any(row) and _as_header(row) != header]
                    return [_row(path, line, header, row, required) for line, row in body]
    except OSError as error:
        raise MvsError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise MvsError(f"{path} is not UTF-8 text.\nSave it as 'CSV UTF-8'.") from error
    raise MvsError(f"{path} has no line that names the columns {', '.join(required)}.\nAdd that header.")


def _as_header(cells: list[str]) -> list[str]:
    return ["_".join(cell.casefold().replace("-", " ").split()) for cell in cells]


def _row(path: Path, line: int, header: list[str], cells: list[str], required: Collection[str]) -> Row:
    row = Row(path, line, dict(zip(header, cells, strict=False)))
    if doubled := [name for name in header if name and header.count(name) > 1]:
        raise MvsError(f"{path} has two columns named {doubled[0]}.\nRemove or rename one.")
    if any(cells[len(header) :]):
        raise row.error("it has more cells than the header.\nQuote a value that holds the separator.")
    if empty := [name for name in required if not row.text(name)]:
        raise row.error(f"column {empty[0]} is empty.\nFill it in, or remove the line.")
    return row
