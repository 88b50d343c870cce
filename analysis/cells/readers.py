"""Cells that another program found: GeoJSON, HoVer-Net's or CellViT's JSON, a table of centres, or a label image."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ijson
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from multivstain.analysis.cells.label_images import centres_in_labels
from multivstain.analysis.cells.nuclei import Points
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.raster import Mpp
from multivstain.slides.regions.geojson import (
    CELL_TYPES,
    class_of,
    features_prefix,
    json_stream,
    object_type,
    stated_pixel_size,
)
from multivstain.slides.slide import Slide
from multivstain.tables import TABLE_SUFFIXES, rows_of

_UM_ALIASES = {
    f"{axis}_um": (f"centroid_{axis}_µm", f"centroid_{axis}_μm", f"centroid_{axis}_um", f"{axis}_μm") for axis in "xy"
}
_ALIASES = _UM_ALIASES | {"classification": ("class",), "image": ("slide",)}
_EXPECTED = "GeoJSON, or the JSON of HoVer-Net or CellViT"
# QuPath's kinds of object that are no cells.
_OTHER_TYPES = ("annotation", "tile", "tma core", "image", "root")
_JSON_SUFFIXES = (".json", ".geojson")
# A cell whose centre is just past the edge is left out. One that lies further out is another image's.
_PAST_EDGE_UM = 20
_ROUNDING_UM = 0.02
_WIDEST_CELL_UM = 60
# A body whose middle is this near to a nucleus is the same cell.
_NUCLEUS_TO_MIDDLE_UM = 10
_CELLVIT_KEYS = ("wsi_metadata", "type_map", "processed_patches", "cells")

# What an object's class says that it is.
_CELL, _NUCLEUS, _BODY, _NO_CELL = range(4)

# Its x and y, and what its class says.
Found = tuple[float, float, int]


@dataclass(frozen=True)
class Origin:
    """What other programs knew of the H&E: its file's names, the `whole` file in pixels, and the `objective`."""

    names: Sequence[str] = ()
    whole: Rect | None = None
    objective: float | None = None

    @classmethod
    def of(cls, slide: Slide) -> "Origin":
        return cls([slide.path.name], slide.whole, slide.objective)


def read_centres(
    path: Path, bounds: Rect, mpp: Mpp, *, geojson_mpp: Mpp | None = None, origin: Origin | None = None
) -> Points:
    """In µm, for an H&E with those bounds and pixel size. GeoJSON is in its pixels, unless it has a size of its own."""
    if not path.is_file():
        raise MvsError(f"There is no file {path}.\nCheck the path.")
    suffix = path.suffix.lower()
    origin = origin or Origin()
    if suffix in TABLE_SUFFIXES:
        centres = _from_table(path, origin.names)
    elif suffix not in _JSON_SUFFIXES:
        centres = centres_in_labels(path, bounds, origin.whole or bounds, mpp)
    elif (prefix := features_prefix(path, _EXPECTED)) is not None:
        centres = _from_geojson(path, prefix, stated_pixel_size(path, _EXPECTED) or geojson_mpp or mpp)
    else:
        centres = _from_own_json(path, bounds, mpp, origin.objective)
    size_um = np.array([bounds.width, bounds.height]) * mpp

    def lie_within(margin_um: float) -> NDArray[np.bool_]:
        return np.asarray(((centres >= -margin_um) & (centres <= size_um + margin_um)).all(axis=1))

    if not lie_within(_PAST_EDGE_UM).all():
        raise MvsError(f"Some cells in {path} lie outside the H&E.\nGive the cells that were found on that very image.")
    return moved_inside(centres[lie_within(_ROUNDING_UM)], bounds, mpp)


def moved_inside(centres: Points, bounds: Rect, mpp: Mpp) -> Points:
    """Rounding can put a centre just past the image's edge."""
    return np.asarray(centres.clip(0, np.multiply([bounds.width, bounds.height], mpp) - _ROUNDING_UM))


def needs_frame(path: Path) -> bool:
    """Whether its coordinates are pixels, of an image that it does not name."""
    is_geojson = path.suffix.lower() in _JSON_SUFFIXES and features_prefix(path, _EXPECTED) is not None
    return is_geojson and stated_pixel_size(path, _EXPECTED) is None


@cache
def _meaning(class_name: str) -> int:
    name = class_name.strip().casefold()
    if name.endswith("*") or name.startswith("subcellular"):
        return _NO_CELL
    return {"nuclei": _NUCLEUS, "nucleus": _NUCLEUS, "cells": _BODY, "cell": _BODY}.get(name, _CELL)


def _each_cell_once(objects: Iterable[Found], scale: Mpp = (1, 1)) -> Points:
    """InstanSeg gives a cell's nucleus and its body as two objects, and overlapping tiles give one cell twice."""
    found = np.asarray(np.fromiter(objects, np.dtype((np.float64, 3))), np.float64).reshape(-1, 3)
    centres = found[:, :2] * scale
    meanings = found[:, 2]
    kept = meanings != _NO_CELL
    nuclei = meanings == _NUCLEUS
    bodies = meanings == _BODY
    if nuclei.any() and bodies.any() and np.isfinite(centres).all():
        to_nucleus_um, _ = KDTree(centres[nuclei]).query(centres[bodies])
        kept[bodies] = to_nucleus_um > _NUCLEUS_TO_MIDDLE_UM
    centres = centres[kept]
    # As complex numbers, points are sorted far more quickly than as rows.
    _, firsts = np.unique(centres.round(2) @ (1, 1j), return_index=True)
    return np.asarray(centres[np.sort(firsts)])


def _from_table(path: Path, names: Sequence[str]) -> Points:
    """QuPath exports the objects of every kind, from every image of a project, as one table."""
    by_image = defaultdict[str, list[Found]](list)
    others = 0
    for row in rows_of(path, required=list(_UM_ALIASES), aliases=_ALIASES):
        cells = by_image[row.text("image")]
        kind = row.identity("object_type")
        if kind not in ("", *CELL_TYPES, *_OTHER_TYPES):
            raise row.error(f"the object type is {row.text('object_type')!r}.\nWrite Cell, Detection or Annotation.")
        if kind not in _OTHER_TYPES:
            cells.append((row.number("x_um") or 0, row.number("y_um") or 0, _meaning(row.text("classification"))))
        else:
            others += 1
    cells = _of_this_image(by_image, names, path)
    if others and not cells:
        raise _no_cells(path)
    return _each_cell_once(cells)


def _of_this_image(by_image: Mapping[str, list[Found]], names: Sequence[str], path: Path) -> list[Found]:
    if len(by_image) <= 1:
        return next(iter(by_image.values()), [])
    # QuPath may add the name of a series to that of the file.
    pattern = "|".join(rf"{re.escape(name)}( - .*)?" for name in names)
    own = [image for image in by_image if image and re.fullmatch(pattern, image, re.IGNORECASE)]
    if len(own) != 1:
        raise MvsError(
            f"{path} has the cells of {len(by_image)} images, such as {' and '.join(list(by_image)[:2])}, and their "
            "names do not tell which is this slide.\nExport this slide's cells alone."
        )
    return by_image[own[0]]


def _from_geojson(path: Path, prefix: str, mpp: Mpp) -> Points:
    """In a file without detections, annotations count if each part of them is a point, or as small as a cell."""
    widest_px = _WIDEST_CELL_UM / min(mpp)
    kinds = set[str]()

    def objects(wanted: Sequence[str]) -> Iterator[Found]:
        with json_stream(path, _EXPECTED) as stream:
            for feature in ijson.items(stream, prefix, use_float=True):
                kind = object_type(feature, "cell")
                kinds.add(kind)
                if kind not in wanted:
                    continue
                geometry = feature.get("nucleusGeometry") or feature["geometry"]
                meaning = _meaning(class_of(feature))
                if kind == "annotation" and not _is_cell_sized(geometry, widest_px):
                    raise _no_cells(path)
                for x, y in _centres(geometry, widest_px, is_one=kind != "annotation"):
                    yield float(x), float(y), meaning

    centres = _each_cell_once(objects(CELL_TYPES), mpp)
    if not kinds or kinds & set(CELL_TYPES):
        return centres
    if "annotation" not in kinds:
        raise _no_cells(path)
    return _each_cell_once(objects(["annotation"]), mpp)


def _no_cells(path: Path) -> MvsError:
    return MvsError(f"{path} holds annotations, and no cells.\nExport the detections.")


def _outlines(geometry: Any) -> list[Any]:
    polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    return [rings[0] for rings in polygons]


def _is_cell_sized(geometry: Any, widest_px: float) -> bool:
    if not geometry["type"].endswith("Polygon"):
        return bool(geometry["type"].endswith("Point"))
    return all(np.ptp(outline, axis=0).max() <= widest_px for outline in _outlines(geometry))


def _centres(geometry: Any, widest_px: float, *, is_one: bool) -> list[Any]:
    """Each point is a cell. Of one cell in several parts the largest counts, but parts far apart are not one cell."""
    kind = geometry["type"]
    coordinates = geometry["coordinates"]
    if kind == "Point":
        return [coordinates[:2]]
    if kind.endswith("Point"):
        return [point[:2] for point in coordinates]
    parts = list(map(_area_and_centre, _outlines(geometry)))
    centres = [centre for _, centre in parts]
    if len(parts) > 1 and is_one and np.ptp(centres, axis=0).max() <= widest_px:
        _, of_largest = max(parts)
        return [of_largest]
    return centres


def _area_and_centre(ring: list[list[float]]) -> tuple[float, tuple[float, float]]:
    """By the shoelace formula. For so few points, an array would take longer to make."""
    left, top = ring[0][:2]
    area = sum_x = sum_y = last_x = last_y = 0.0
    for point in ring:
        x, y = point[0] - left, point[1] - top
        cross = last_x * y - x * last_y
        area += cross
        sum_x += (last_x + x) * cross
        sum_y += (last_y + y) * cross
        last_x = x
        last_y = y
    if not area:
        return 0.0, (left, top)
    return abs(area), (left + sum_x / 3 / area, top + sum_y / 3 / area)


def _from_own_json(path: Path, bounds: Rect, mpp: Mpp, objective: float | None) -> Points:
    """CellViT lists its cells in QuPath's frame. HoVer-Net numbers them, and knows nothing of bounds."""
    with json_stream(path, _EXPECTED) as stream:
        opening = (value for prefix, _, value in ijson.parse(stream, use_float=True) if prefix in ("", "mag"))
        # The first event is the opening brace, and the third is a magnification only if the first key is "mag".
        next(opening, None)
        first_key = next(opening, None)
        magnification = next(opening, None)
    if first_key in _CELLVIT_KEYS:
        with json_stream(path, _EXPECTED) as stream:
            centroids = ijson.items(stream, "cells.item.centroid", use_float=True)
            return _each_cell_once(((x, y, _CELL) for x, y in centroids), mpp)
    with json_stream(path, _EXPECTED) as stream:
        nuclei = ijson.kvitems(stream, "nuc" if first_key in ("mag", "nuc") else "", use_float=True)
        centroids = (nucleus["centroid"] for _, nucleus in nuclei)
        centres = _each_cell_once((x, y, _CELL) for x, y in centroids)
        zoom = _zoom_from(magnification, objective, mpp) if first_key == "mag" and magnification else 1
    return np.asarray((centres * zoom - (bounds.left, bounds.top)) * mpp)


def _zoom_from(magnification: float, objective: float | None, mpp: Mpp) -> float:
    """HoVer-Net scales a slide by the objective that it states. A converted file has only its pixel size to go by."""
    if objective:
        return objective / magnification
    # A 10x objective gives pixels of about 1 µm, and objectives differ by powers of two.
    return 2.0 ** round(math.log2(10 / magnification / mpp[0]))
