"""What is drawn into a picture of tissue: cells, compartments, the trust map, regions and a scale bar."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from multivstain.analysis.cells.outlines import Outlines
from multivstain.analysis.pictures.view import View
from multivstain.analysis.slide.trust_map import SQUARE_UM, UNLIKE, VERY_UNLIKE
from multivstain.geometry import Rect
from multivstain.slides.colours import as_rgb
from multivstain.slides.raster import Rgb
from multivstain.slides.regions.annotations import LEFT_OUT, TUMOUR, Annotation

COMPARTMENT_COLOURS = {"tumour": "#E0202A", "margin": "#FFB000", "stroma": "#1E90FF"}
AGGREGATE_COLOUR = "#7A00CC"
TRUST_COLOURS = {
    "like the training data": "#2CA25F",
    "unlike": "#FFB000",
    "very unlike": "#A50026",
    "not checked": "#707070",
}

# Cells are drawn as outlines while pixels are finer than this, and as dots beyond.
OUTLINED_UM = 1.2

_OPACITY = 0.55
_DOT_UM = 7
_CELL_REACH_UM = 40
_MOST_LABELS = 60
_MOST_LETTERS = 40
# OpenCV takes fractions of a pixel as whole numbers, with this many bits behind the point.
_BITS = 3
_FAR_PX = 2**20


def cells_in(view: View, centres: NDArray[np.float64]) -> NDArray[np.intp]:
    """The cells that may reach into the view."""
    left, top, right, bottom = view.box
    x, y = centres.T
    (near,) = np.nonzero((x > left - _CELL_REACH_UM) & (x < right + _CELL_REACH_UM))
    return np.asarray(near[(y[near] > top - _CELL_REACH_UM) & (y[near] < bottom + _CELL_REACH_UM)])


def draw_cells(
    picture: Rgb,
    view: View,
    centres: NDArray[np.float64],
    outlines: Callable[[], Outlines],
    codes: NDArray[np.integer],
    colours: Sequence[str],
) -> None:
    """Each cell takes the colour of its code. `outlines` is called only if the view is close enough for them."""
    palette = np.array([as_rgb(colour) for colour in colours], np.uint8)
    if view.um > OUTLINED_UM:
        _draw_dots(picture, view, centres, palette[codes])
        return
    shapes = outlines()
    corners = _fixed(view.pixels_of(shapes.corners()))
    starts = shapes.starts.tolist()
    thickness = 1 if view.um > 0.3 else 2
    # The rarest type is drawn last, and so stays whole where outlines touch.
    for code in np.argsort(-np.bincount(codes, minlength=1)).tolist():
        rings = [corners[starts[cell] : starts[cell + 1]] for cell in np.flatnonzero(codes == code).tolist()]
        cv2.polylines(picture, rings, True, palette[code].tolist(), thickness, cv2.LINE_AA, _BITS)


def _draw_dots(picture: Rgb, view: View, centres: NDArray[np.float64], colours: NDArray[np.uint8]) -> None:
    """Where cells share a pixel no type is preferred, so none looks more common than it is."""
    side = max(1, round(_DOT_UM / view.um))
    columns, rows = np.rint(view.pixels_of(centres) - (side - 1) / 2).astype(np.intp).T
    for down, across in np.ndindex(side, side):
        y, x = rows + down, columns + across
        inside = (x >= 0) & (x < view.width) & (y >= 0) & (y < view.height)
        picture[y[inside], x[inside]] = colours[inside]


def draw_compartments(picture: Rgb, view: View, squares: NDArray[np.uint8], side_um: float) -> None:
    _tint(picture, _codes_in(view, squares, side_um), COMPARTMENT_COLOURS.values())


def trust_codes(unlikeness: NDArray[np.float32]) -> NDArray[np.uint8]:
    """For each square, 1 more than its index among `TRUST_COLOURS`."""
    grades = 1 + (unlikeness > UNLIKE).astype(np.uint8) + (unlikeness > VERY_UNLIKE)
    return np.where(np.isnan(unlikeness), len(TRUST_COLOURS), grades).astype(np.uint8)


def draw_trust(
    picture: Rgb, view: View, unlikeness: NDArray[np.float32], squares: NDArray[np.uint8], side_um: float
) -> None:
    """On the tissue that counts, which is where `squares` are not 0."""
    codes = _codes_in(view, trust_codes(unlikeness), SQUARE_UM) * (_codes_in(view, squares, side_um) > 0)
    _tint(picture, codes, TRUST_COLOURS.values())


def _codes_in(view: View, codes: NDArray[np.uint8], side_um: float) -> NDArray[np.uint8]:
    extent = Rect.sized(*codes.shape[::-1])
    return view.filled_from(lambda rect: codes[rect.slices], extent, (side_um, side_um), (0,), smooth=False)[..., 0]


def _tint(picture: Rgb, codes: NDArray[np.uint8], colours: Iterable[str]) -> None:
    """A code of 0 leaves its pixel alone. The tissue turns grey beneath, so that each colour looks like its key."""
    palette = np.zeros((256, 1, 3), np.uint8)
    for code, colour in enumerate(colours, 1):
        palette[code] = as_rgb(colour)
    grey = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    cv2.copyTo(cv2.addWeighted(grey, 1 - _OPACITY, cv2.applyColorMap(codes, palette), _OPACITY, 0), codes, picture)


def colour_of(region: Annotation) -> str:
    if region.kind in LEFT_OUT:
        return "#808080"
    return COMPARTMENT_COLOURS["tumour"] if region.kind == TUMOUR else "#00B050"


def draw_regions(picture: Rgb, view: View, regions: Sequence[Annotation], colour: str | None = None) -> None:
    """Each is outlined, and has its name at its top."""
    frame = shapely.box(*view.box)
    labels = []
    for region in regions:
        if not shapely.intersects(frame, shapely.envelope(region.shape)):
            continue
        own_colour = colour or colour_of(region)
        lines = shapely.get_rings(shapely.get_parts(region.shape))
        rings = [view.pixels_of(shapely.get_coordinates(line)) for line in lines]
        cv2.polylines(picture, list(map(_fixed, rings)), True, as_rgb(own_colour), 2, cv2.LINE_AA, _BITS)
        if region.name and rings:
            corners = np.concatenate(rings)
            labels.append((region.name[:_MOST_LETTERS], corners[corners[:, 1].argmin()].clip(-_FAR_PX, _FAR_PX)))
    size = _letter_px(view)
    for name, (x, y) in labels if len(labels) <= _MOST_LABELS else ():
        # A name at the picture's top edge moves down into it.
        _write(picture, name, x, max(y - 1.5 * size, min(y, 0)), size)


def draw_aggregates(picture: Rgb, view: View, aggregates: Sequence[Annotation]) -> None:
    """Each shows only the number that ends its name."""
    numbered = [replace(each, name=each.name.rpartition(" ")[2]) for each in aggregates]
    draw_regions(picture, view, numbered, AGGREGATE_COLOUR)


def draw_scale_bar(picture: Rgb, view: View) -> None:
    """It is 1, 2 or 5 times a power of ten, and at most a quarter of the picture's width."""
    most_um = view.width * view.um / 4
    power = 10.0 ** math.floor(math.log10(most_um))
    length_um = max(step * power for step in (1, 2, 5) if step * power <= most_um)
    length = round(length_um / view.um)
    size = _letter_px(view)
    text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    right = view.width - size
    bottom = view.height - size // 2
    left = right - max(length, round(_font(size).getlength(text)))
    cv2.rectangle(picture, (left - size // 3, bottom - 2 * size), (right + size // 3, bottom), (255, 255, 255), -1)
    cv2.rectangle(picture, (right - length, bottom - size // 2), (right - 1, bottom - size // 4), (0, 0, 0), -1)
    _write(picture, text, left, bottom - 1.9 * size, size)


def with_key(picture: Rgb, view: View, entries: Sequence[tuple[str, str]]) -> Rgb:
    """With lines of words beneath it. Each entry is a text, and the colour of a swatch before it or ''."""
    size = _letter_px(view)
    places = []
    x = y = size // 2
    for text, colour in entries:
        width = round(_font(size).getlength(text)) + size * (2 if colour else 1)
        if x + width > picture.shape[1] and x > size:
            x, y = size // 2, y + round(1.5 * size)
        places.append((x, y))
        x += width
    key = np.full((y + 2 * size, picture.shape[1], 3), 255, np.uint8)
    for (text, colour), (x, y) in zip(entries, places, strict=True):
        if colour:
            cv2.rectangle(key, (x, y + size // 4), (x + 3 * size // 4, y + size), as_rgb(colour), -1)
        _write(key, text, x + size * bool(colour), y, size)
    return np.vstack([picture, key])


def _letter_px(view: View) -> int:
    return max(14, max(view.width, view.height) // 45)


def _write(picture: Rgb, text: str, x: float, y: float, size: int) -> None:
    """Black on white. OpenCV's own letters are ASCII alone."""
    text = " ".join(text.split())
    font = _font(size)
    place = Rect.sized(round(font.getlength(text)) + 4, round(1.25 * size)).moved(round(x) - 2, round(y))
    seen = place & Rect.sized(*picture.shape[1::-1])
    if seen:
        image = Image.new("RGB", (seen.width, seen.height), "white")
        corner = place.left + 2 - seen.left, place.top - seen.top
        ImageDraw.Draw(image).text(corner, text, "black", font)
        picture[seen.slices] = np.asarray(image)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib brings this font along, and is slow to import."""
    matplotlib = find_spec("matplotlib")
    if matplotlib is None:
        raise ModuleNotFoundError(name="matplotlib")
    return ImageFont.truetype(Path(str(matplotlib.origin)).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _fixed(pixels: NDArray[Any]) -> NDArray[np.int32]:
    return np.asarray(np.rint(pixels.clip(-_FAR_PX, _FAR_PX) * 2**_BITS), np.int32)
