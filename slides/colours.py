"""The display colour of each marker."""

import colorsys
from collections.abc import Sequence

from multivstain.markers import nuclear_position

_BLUE = "#0050FF"
_DISTINCT = (
    "#00FF00",
    "#FFFF00",
    "#FF0000",
    "#FF00FF",
    "#00FFFF",
    "#FF8000",
    "#FFFFFF",
    "#A060FF",
    "#80FFA0",
)
_OF_TYPES = ("#00D0FF", "#FFE030", "#20D020", "#FF60FF", "#2060FF", "#A060FF")


def marker_colours(names: Sequence[str]) -> list[str]:
    """Blue for the first nuclear stain, as is the custom, and a different colour for each other marker."""
    colours = [*_DISTINCT, *(by_golden_angle(index) for index in range(len(names)))]
    if (position := nuclear_position(names)) is not None:
        colours.insert(position, _BLUE)
    return colours[: len(names)]


def type_colours(types: Sequence[str]) -> list[str]:
    """For cell types, on black or on H&E. The tumour is red, other epithelium orange, and cells of no type grey."""
    fixed = {"tumour": "#E04030", "tumor": "#E04030", "epithelial": "#FF9020", "other": "#606060"}
    others = iter(_OF_TYPES)
    return [fixed.get(name.casefold()) or next(others, by_golden_angle(index)) for index, name in enumerate(types)]


def as_rgb(colour: str) -> tuple[int, int, int]:
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return red, green, blue


def by_golden_angle(index: int) -> str:
    channels = colorsys.hsv_to_rgb((0.93 + 0.381966 * index) % 1, 0.7, 1)
    return "#" + bytes(round(255 * value) for value in channels).hex().upper()
