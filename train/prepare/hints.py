"""What a row's `hint` says about where its region lies."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.slides.align.matching import Affine
from multivstain.tables import TABLE_SUFFIXES, Row, read_table

_WORDS = ("accept", "reject", "aligned")
_LANDMARKS = ("imc_x", "imc_y", "he_x", "he_y")
# A hint has no numbers, the two of a centre, or the six of an affine.
_NUMBER_COUNTS = (0, 2, 6)
# No true placement stretches one direction this many times as much as the other.
_MOST_SQUEEZE = 2


@dataclass(frozen=True)
class Hint:
    """Coordinates are pixels from the top left corner: of the IMC image, and of the H&E at full size, as in QuPath."""

    word: str = ""
    centre: tuple[float, float] | None = None
    imc_to_he: Affine | None = None

    @property
    def places(self) -> bool:
        """Whether it says where the region lies."""
        return self.centre is not None or self.imc_to_he is not None


def read_hint(row: Row) -> Hint:
    text = row.text("hint")
    if text.casefold().endswith(TABLE_SUFFIXES):
        return Hint(imc_to_he=_from_landmarks(row))
    tokens = [token.strip(",") for token in re.findall(r"[^\s;()\[\]]+", text.casefold())]
    words = [token for token in tokens if token in _WORDS]
    rest = [token for token in tokens if token and token not in _WORDS]
    numbers = _numbers_in(rest)
    if numbers is None or len(words) > 1 or (rest and "aligned" in words):
        raise row.error(
            f"the hint is {text!r}.\nWrite accept, reject or aligned; the centre as 'x y' in H&E pixels; "
            "the six numbers of an affine; or the name of a .csv of landmarks."
        )
    word = words[0] if words else ""
    if len(numbers) == 6:
        affine = np.vstack([numbers.reshape(2, 3), (0, 0, 1)])
        return Hint(word, imc_to_he=_checked(affine, row))
    if len(numbers) == 2:
        return Hint(word, centre=(float(numbers[0]), float(numbers[1])))
    return Hint(word)


def _numbers_in(tokens: list[str]) -> NDArray[np.float64] | None:
    """None unless all are finite numbers, and as many as a hint can have."""
    # A comma is a decimal one where the other separators alone give a whole hint.
    if len(tokens) in _NUMBER_COUNTS:
        parts = [token.replace(",", ".") for token in tokens]
    else:
        parts = ",".join(tokens).split(",")
    try:
        numbers = np.array(parts, np.float64)
    except ValueError:
        return None
    return numbers if len(numbers) in _NUMBER_COUNTS and np.isfinite(numbers).all() else None


def _from_landmarks(row: Row) -> Affine:
    marks = read_table(row.file("hint"), required=_LANDMARKS)
    points = np.array([[mark.number(name) for name in _LANDMARKS] for mark in marks], np.float64).reshape(-1, 4)
    imc_xy = points[:, :2]
    he_xy = points[:, 2:]
    fit, _, rank, _ = np.linalg.lstsq(np.column_stack([imc_xy, np.ones(len(points))]), he_xy)
    if rank < 3:
        raise row.error(f"{row.text('hint')} does not fix a placement.\nGive three or more landmarks, not in a line.")
    return _checked(np.vstack([fit.T, (0, 0, 1)]), row)


def _checked(affine: Affine, row: Row) -> Affine:
    if not np.linalg.cond(affine[:2, :2]) < _MOST_SQUEEZE:
        raise row.error(
            "the hint would squeeze the region flat.\n"
            "Check the landmarks, or write the affine as a b c d e f: he_x = a x + b y + c and he_y = d x + e y + f."
        )
    return affine
