"""The areas that a user drew in QuPath."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ijson
import msgspec
import numpy as np
import shapely
import shapely.geometry
from shapely.geometry.base import BaseGeometry

from multivstain.errors import MvsError
from multivstain.limits import MOST_VERTICES
from multivstain.slides.regions.geojson import (
    CELL_TYPES,
    PIXEL_SIZE,
    class_of,
    features_prefix,
    json_stream,
    object_type,
    too_many_vertices,
)
from multivstain.slides.regions.outline import Outline

IGNORE = "ignore"
TUMOUR = "tumour"
NECROSIS = "necrosis"
LEFT_OUT = (IGNORE, NECROSIS)

_EXPECTED = "GeoJSON"
# QuPath's own classes of tissue. Any other part of a derived class, such as Positive, only qualifies the one before.
_TISSUES = (TUMOUR, "stroma", NECROSIS, "immune cells", "other", "normal")
# QuPath's class for an area that merely holds others. Its asterisk keeps it out of classifiers, not out of analyses.
_CONTAINER = "region"
_QUPATH_NAMES = {TUMOUR: "Tumor", IGNORE: "Ignore*", _CONTAINER: "Region*"}


@dataclass(frozen=True)
class Annotation:
    """`kind` is what `class_name` makes of its class."""

    name: str
    kind: str
    shape: BaseGeometry


def read_annotations(path: Path) -> list[Annotation]:
    """In the file's own pixels. Cells, points and lines are passed over."""
    prefix = features_prefix(path, _EXPECTED)
    found = []
    vertices = 0
    with json_stream(path, _EXPECTED, most_vertices=MOST_VERTICES) as stream:
        if prefix is None:
            raise ValueError("it has no features")
        for feature in ijson.items(stream, prefix, use_float=True):
            geometry = feature.get("geometry", feature)
            if object_type(feature, "annotation") in (*CELL_TYPES, "tile") or not geometry:
                continue
            shape = _shape_of(geometry)
            vertices += int(shapely.get_num_coordinates(shape))
            if vertices > MOST_VERTICES:
                raise too_many_vertices(path, MOST_VERTICES)
            if shapely.get_dimensions(shape) == 2:
                # A hand-drawn outline often crosses itself.
                valid = shapely.make_valid(shape, method="structure", keep_collapsed=False)
                found.append(_annotation(feature, valid))
    found = [each for each in found if each.shape.area > 0]
    if not found:
        raise MvsError(f"{path} holds no annotation with an area.\nDraw one in QuPath, and export it as GeoJSON.")
    return found


def read_roi(path: Path, size_px: tuple[int, int]) -> Outline:
    """Every annotation, less those classed Ignore. If there are only those, the rest of the slide."""
    annotations = read_annotations(path)
    slide = shapely.box(0, 0, *size_px)
    wanted = [each for each in annotations if each.kind != IGNORE]
    ignored = joined(each for each in annotations if each.kind == IGNORE)
    chosen = joined(wanted) if wanted else slide
    area = (chosen - ignored) & slide
    if not area.area:
        raise MvsError(
            f"{path} marks nothing inside the slide's {size_px[0]:,} × {size_px[1]:,} pixels.\n"
            "Give annotations that were drawn on this slide, in its pixels at full size."
        )
    return Outline(shapely.union_all([part for part in shapely.get_parts(area) if part.area]))


def as_geojson(annotations_um: Sequence[Annotation], mpp: tuple[float, float]) -> bytes:
    """For QuPath, in pixels of `mpp`. `read_annotations` gives them back with the same names and kinds."""
    features = []
    for each in annotations_um:
        properties: dict[str, Any] = {"objectType": "annotation"}
        if each.name:
            properties["name"] = each.name
        if each.kind:
            properties["classification"] = {"name": _QUPATH_NAMES.get(each.kind, each.kind.capitalize())}
        shape = shapely.transform(each.shape, lambda points: (points / mpp).round(3))
        features.append({"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": properties})
    return msgspec.json.encode({"type": "FeatureCollection", PIXEL_SIZE: mpp, "features": features})


def joined(annotations: Iterable[Annotation]) -> BaseGeometry:
    return shapely.union_all(np.array([each.shape for each in annotations], object))


def tumour_of(annotations: Sequence[Annotation]) -> Outline | None:
    """Where an annotation of another class lies inside a tumour's, the inner one holds."""
    tumours = [each.shape for each in annotations if each.kind == TUMOUR]
    others = shapely.STRtree([each.shape for each in annotations if each.kind not in ("", TUMOUR, _CONTAINER)])

    def carved(tumour: BaseGeometry) -> BaseGeometry:
        touching = others.geometries[others.query(tumour, "intersects")]
        return tumour - shapely.union_all(touching[shapely.area(touching) < tumour.area])

    return Outline(shapely.union_all(list(map(carved, tumours)))) if tumours else None


def left_out_of(annotations: Sequence[Annotation]) -> Outline | None:
    """What counts for neither cells nor areas."""
    left_out = [each for each in annotations if each.kind in LEFT_OUT]
    return Outline(joined(left_out)) if left_out else None


def class_name(text: str) -> str:
    """In lower case. As in QuPath, a class that ends in an asterisk is ignored, and "Tumor: Stroma" is stroma."""
    parts = [part.strip().casefold().replace("tumor", TUMOUR) for part in text.split(":")]
    if parts[0].rstrip(" *") == _CONTAINER and len(parts) == 1:
        return _CONTAINER
    if any(part.endswith("*") or part == IGNORE for part in parts):
        return IGNORE
    return next((part for part in reversed(parts) if part in _TISSUES), parts[0])


def _shape_of(geometry: Any) -> BaseGeometry:
    """Raises ValueError, which `json_stream` takes to mean that the file is not GeoJSON."""
    try:
        shape: BaseGeometry = shapely.force_2d(shapely.geometry.shape(geometry))
    except shapely.errors.ShapelyError as error:
        raise ValueError(error) from error
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise ValueError("a coordinate is missing")
    return shape


def _annotation(feature: dict[str, Any], shape: BaseGeometry) -> Annotation:
    properties = feature.get("properties") or {}
    name = str(properties.get("name") or "").strip()
    kind = class_name(class_of(feature))
    # A core of a tissue microarray that fell off, or that the user has rejected.
    if properties.get("isMissing"):
        return Annotation(name, IGNORE, shape)
    # Many write the class into the name's field.
    if not kind and name.rstrip("*").casefold() in (IGNORE, TUMOUR, "tumor"):
        return Annotation("", class_name(name), shape)
    return Annotation(name, kind, shape)
