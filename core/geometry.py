"""Rectangles of pixels."""

from collections.abc import Iterator
from dataclasses import dataclass


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True, slots=True)
class Rect:
    """The pixels with left <= x < right and top <= y < bottom. False if there are none."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def sized(cls, width: int, height: int) -> Rect:
        return cls(0, 0, width, height)

    @classmethod
    def of_grid(cls, column: int, row: int, width: int, height: int) -> Rect:
        """One cell of a grid that starts at the origin."""
        return cls(column * width, row * height, (column + 1) * width, (row + 1) * height)

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """Rows and columns, for indexing an array that starts at the origin."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def __bool__(self) -> bool:
        return self.width > 0 and self.height > 0

    def __and__(self, other: Rect) -> Rect:
        return Rect(
            max(self.left, other.left),
            max(self.top, other.top),
            min(self.right, other.right),
            min(self.bottom, other.bottom),
        )

    def moved(self, dx: int, dy: int) -> Rect:
        return Rect(self.left + dx, self.top + dy, self.right + dx, self.bottom + dy)

    def within(self, outer: Rect) -> tuple[slice, slice]:
        """Rows and columns, for indexing an array that holds `outer`."""
        return self.moved(-outer.left, -outer.top).slices

    def grown(self, before: int, after: int) -> Rect:
        """With `before` more pixels at the top and left, and `after` more at the bottom and right."""
        return Rect(self.left - before, self.top - before, self.right + after, self.bottom + after)

    def scaled(self, factor: int) -> Rect:
        return Rect(self.left * factor, self.top * factor, self.right * factor, self.bottom * factor)

    def on_grid(self, width: int, height: int | None = None) -> Rect:
        """The columns and rows of the grid cells that this rectangle touches."""
        height = height or width
        return Rect(self.left // width, self.top // height, ceil_div(self.right, width), ceil_div(self.bottom, height))

    def halves(self) -> tuple[Rect, Rect]:
        """Cut across the longer side."""
        x = (self.left + self.right) // 2
        y = (self.top + self.bottom) // 2
        if self.width >= self.height:
            return Rect(self.left, self.top, x, self.bottom), Rect(x, self.top, self.right, self.bottom)
        return Rect(self.left, self.top, self.right, y), Rect(self.left, y, self.right, self.bottom)

    def points(self) -> Iterator[tuple[int, int]]:
        """Every (x, y), row by row."""
        return ((x, y) for y in range(self.top, self.bottom) for x in range(self.left, self.right))

    def squares(self, side: int) -> Iterator[Rect]:
        """The whole grid squares that this rectangle touches, row by row."""
        return (Rect.of_grid(column, row, side, side) for column, row in self.on_grid(side).points())
