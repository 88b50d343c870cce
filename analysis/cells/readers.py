"""Cells that another program found: GeoJSON, HoVer-Net's or CellViT's JSON, a table of centres, or a label image."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ijson
import numpy as np
import shapely
from numpy.typing import NDArray

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.gathering import Found, Ring, gathered
from multivstain.analysis.cells.label_images import cells_in_labels
from multivstain.analysis.cells.stars import ROUNDING_UM, Points, moved_inside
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
_ALIASES = _UM_ALIASES | {"classification": ("class",), "image": ("slide",), "cell_id": ("object_id", "id", "label")}
_EXPECTED = "GeoJSON, or the JSON of HoVer-Net or CellViT"
# QuPath's kinds of object that are no cells.
_OTHER_TYPES = ("annotation", "tile", "tma core", "image", "root")
_JSON_SUFFIXES = (".json", ".geojson")
# A cell whose centre is just past the edge is left out. One that lies further out is another image's.
_PAST_EDGE_UM = 20
_WIDEST_CELL_UM = 60
_MOST_REACH_UM = 500
# QuPath 0.2 wrote the kind of an object as its id.
_OLD_KIND = re.compile(r"Path\w+Object")
_CELLVIT_KEYS = ("wsi_metadata", "type_map", "processed_patches", "cells")


@dataclass(frozen=True)
class Origin:
    """What other programs knew of the H&E: its file's names, the `whole` file in pixels, and the `objective`."""

    names: Sequence[str] = ()
    whole: Rect | None = None
    objective: float | None = None

    @classmethod
    def of(cls, slide: Slide) -> Origin:
        return cls([slide.path.name], slide.whole, slide.objective)


def read_cells(
    path: Path, bounds: Rect, mpp: Mpp, *, geojson_mpp: Mpp | None = None, origin: Origin | None = None
) -> Cells:
    """In µm, for an H&E with those bounds and pixel size. GeoJSON is in its pixels, unless it has a size of its own.

    They have what the file gives, and are not yet `completed`.
    """
    if not path.is_file():
        raise MvsError(f"There is no file {path}.\nCheck the path.")
    suffix = path.suffix.lower()
    origin = origin or Origin()
    if suffix in TABLE_SUFFIXES:
        cells = _from_table(path, origin.names)
    elif suffix not in _JSON_SUFFIXES:
        cells = cells_in_labels(path, bounds, origin.whole or bounds, mpp)
    elif (prefix := features_prefix(path, _EXPECTED)) is not None:
        cells = _from_geojson(path, prefix, stated_pixel_size(path, _EXPECTED) or geojson_mpp or mpp)
    else:
        cells = _from_own_json(path, bounds, mpp, origin.objective)
    size_um = np.array([bounds.width, bounds.height]) * mpp

    def lie_within(margin_um: float) -> NDArray[np.bool_]:
        return np.asarray(((cells.centres >= -margin_um) & (cells.centres <= size_um + margin_um)).all(axis=1))

    if not lie_within(_PAST_EDGE_UM).all():
        raise MvsError(f"Some cells in {path} lie outside the H&E.\nGive the cells that were found on that very image.")
    if not all(np.abs(each.offsets).max(initial=0) <= _MOST_REACH_UM for each in (cells.nuclei, cells.bodies)):
        raise MvsError(f"An outline in {path} is far too large for a cell.\nExport the cells alone.")
    cells = cells.where(lie_within(ROUNDING_UM))
    return replace(cells, centres=moved_inside(cells.centres, bounds, mpp))


def read_centres(path: Path, bounds: Rect, mpp: Mpp, **options: Any) -> Points:
    return read_cells(path, bounds, mpp, **options).centres


def needs_frame(path: Path) -> bool:
    """Whether its coordinates are pixels, of an image that it does not name."""
    is_geojson = path.suffix.lower() in _JSON_SUFFIXES and features_prefix(path, _EXPECTED) is not None
    return is_geojson and stated_pixel_size(path, _EXPECTED) is None


def _from_table(path: Path, names: Sequence[str]) -> Cells:
    """QuPath exports the objects of every kind, from every image of a project, as one table."""
    by_image = defaultdict[str, list[Found]](list)
    others = 0
    for row in rows_of(path, required=list(_UM_ALIASES), aliases=_ALIASES):
        cells = by_image[row.text("image")]
        kind = row.identity("object_type")
        if kind not in ("", *CELL_TYPES, *_OTHER_TYPES):
            raise row.error(f"the object type is {row.text('object_type')!r}.\nWrite Cell, Detection or Annotation.")
        if kind not in _OTHER_TYPES:
            centre = row.number("x_um") or 0, row.number("y_um") or 0
            cells.append(Found(row.text("cell_id"), row.text("given_class") or row.text("classification"), centre))
        else:
            others += 1
    cells = _of_this_image(by_image, names, path)
    if others and not cells:
        raise _no_cells(path)
    return gathered(cells)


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


def _from_geojson(path: Path, prefix: str, mpp: Mpp) -> Cells:
    """In a file without detections, annotations count if each part of them is a point, or as small as a cell."""
    widest_px = _WIDEST_CELL_UM / min(mpp)
    kinds = set[str]()

    def objects(stream: Any, wanted: Sequence[str]) -> Iterator[Found]:
        for feature in ijson.items(stream, prefix, use_float=True):
            kind = object_type(feature, "detection")
            kinds.add(kind)
            if kind not in wanted:
                continue
            if kind == "annotation" and not _is_cell_sized(feature["geometry"], widest_px):
                raise _no_cells(path)
            yield from _in_feature(feature, kind, widest_px)

    def cells_among(wanted: Sequence[str]) -> Cells:
        with json_stream(path, _EXPECTED) as stream:
            return gathered(objects(stream, wanted), mpp)

    cells = cells_among(CELL_TYPES)
    if not kinds or kinds & set(CELL_TYPES):
        return cells
    if "annotation" not in kinds:
        raise _no_cells(path)
    return cells_among(["annotation"])


def _in_feature(feature: Any, kind: str, widest_px: float) -> list[Found]:
    """Each point is a cell. Of one cell in several parts the largest counts, but parts far apart are not one cell."""
    properties = feature.get("properties") or {}
    stated = [properties.get("cell_id"), feature.get("id"), properties.get("id"), properties.get("label")]
    name = next((str(each) for each in stated if each is not None and not _OLD_KIND.fullmatch(str(each))), "")
    # In our own files, the class shows our type unless the cell came with one.
    metadata = properties.get("metadata") or {}
    class_name = metadata.get("given_class", "") if "cell_type" in metadata else class_of(feature)
    nucleus = feature.get("nucleusGeometry")
    geometry = nucleus or feature["geometry"]
    if geometry["type"] == "Point":
        return [Found(name, class_name, geometry["coordinates"][:2])]
    if geometry["type"].endswith("Point"):
        return [Found("", class_name, point[:2]) for point in geometry["coordinates"]]
    rings = _outlines(geometry)
    if len(rings) > 1 and (kind == "annotation" or np.ptp([ring[0] for ring in rings], axis=0).max() > widest_px):
        return [Found("", class_name, None, ring) for ring in rings]
    if nucleus:
        return [Found(name, class_name, None, _largest(rings), _largest(_outlines(feature["geometry"])))]
    if kind == "cell":
        return [Found(name, class_name, None, body=_largest(rings))]
    return [Found(name, class_name, None, _largest(rings))]


def _largest(rings: Sequence[Ring]) -> Ring:
    return rings[0] if len(rings) == 1 else max(rings, key=lambda ring: shapely.Polygon(ring).area)


def _no_cells(path: Path) -> MvsError:
    return MvsError(f"{path} holds annotations, and no cells.\nExport the detections.")


def _outlines(geometry: Any) -> list[Any]:
    polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    return [rings[0] for rings in polygons]


def _is_cell_sized(geometry: Any, widest_px: float) -> bool:
    if not geometry["type"].endswith("Polygon"):
        return bool(geometry["type"].endswith("Point"))
    return all(np.ptp(outline, axis=0).max() <= widest_px for outline in _outlines(geometry))


def _from_own_json(path: Path, bounds: Rect, mpp: Mpp, objective: float | None) -> Cells:
    """CellViT lists its cells in QuPath's frame. HoVer-Net numbers them, and knows nothing of bounds."""
    with json_stream(path, _EXPECTED) as stream:
        opening = (value for prefix, _, value in ijson.parse(stream, use_float=True) if prefix in ("", "mag"))
        # The first event is the opening brace, and the third is a magnification only if the first key is "mag".
        next(opening, None)
        first_key = next(opening, None)
        magnification = next(opening, None)
    if first_key in _CELLVIT_KEYS:
        with json_stream(path, _EXPECTED) as stream:
            names: dict[str, str] = next(ijson.items(stream, "type_map"), {})
        with json_stream(path, _EXPECTED) as stream:
            cells = ijson.items(stream, "cells.item", use_float=True)
            return gathered((_in_entry("", cell, names) for cell in cells), mpp)
    with json_stream(path, _EXPECTED) as stream:
        zoom = _zoom_from(magnification, objective, mpp) if first_key == "mag" and magnification else 1
        nuclei = ijson.kvitems(stream, "nuc" if first_key in ("mag", "nuc") else "", use_float=True)
        found = gathered((_in_entry(name, nucleus, {}) for name, nucleus in nuclei), np.multiply(mpp, zoom))
    return found.placed(1, -np.multiply((bounds.left, bounds.top), mpp))


def _in_entry(name: str, entry: Any, class_names: Mapping[str, str]) -> Found:
    code = "" if entry.get("type") is None else str(entry["type"])
    return Found(name, class_names.get(code, code), entry["centroid"], entry.get("contour") or ())


def _zoom_from(magnification: float, objective: float | None, mpp: Mpp) -> float:
    """HoVer-Net scales a slide by the objective that it states. A converted file has only its pixel size to go by."""
    if objective:
        return objective / magnification
    # A 10x objective gives pixels of about 1 µm, and objectives differ by powers of two.
    return 2.0 ** round(math.log2(10 / magnification / mpp[0]))
