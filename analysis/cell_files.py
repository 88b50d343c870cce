"""Cells that another program found: QuPath's GeoJSON, HoVer-Net's JSON, a table of centres, or a label image."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from multivstain.analysis.cells import Labels, as_labels, mask_centres
from multivstain.analysis.nuclei import Points
from multivstain.errors import MvsError
from multivstain.slides.images import read_array
from multivstain.slides.raster import Raster
from multivstain.tables import read_table

_UM_ALIASES = {"x_um": ("centroid_x_µm", "centroid_x_μm"), "y_um": ("centroid_y_µm", "centroid_y_μm")}


def read_centres(path: Path, he: Raster) -> Points:
    """The file is in pixels of `he` at full size, except for a table with the columns x_um and y_um."""
    suffix, size_um = path.suffix.lower(), np.array([he.extent.width, he.extent.height]) * he.mpp
    if suffix in (".json", ".geojson"):
        centres = _from_json(path) * he.mpp
    elif suffix in (".csv", ".tsv", ".txt"):
        rows = read_table(path, required=list(_UM_ALIASES), aliases=_UM_ALIASES)
        centres = np.array([[row.number(name) for name in _UM_ALIASES] for row in rows], np.float64).reshape(-1, 2)
    else:
        labels = read_labels(path, size_um[0] / size_um[1])
        centres = mask_centres(labels, (size_um[0] / labels.shape[1], size_um[1] / labels.shape[0]))
    if not ((centres >= 0) & (centres <= size_um)).all():
        raise MvsError(f"Some cells in {path} lie outside the H&E.\nGive the cells that were found on that very image.")
    return centres


def read_labels(path: Path, aspect: float) -> Labels:
    """It may have any size, but must be `aspect` times as wide as high."""
    is_array = path.suffix.lower() in (".tif", ".tiff", ".npy")
    image = read_array(path) if is_array else cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None or (image := image.squeeze()).ndim != 2 or (image != image.round()).any():
        raise MvsError(f"{path} is not a label image.\nSave one plane of whole numbers, with 0 between the cells.")
    if abs(image.shape[1] - aspect * image.shape[0]) > max(1 + aspect, 0.01 * image.shape[1]):
        raise MvsError(f"{path} has the shape {image.shape}, and so shows another field.\nGive the mask of this image.")
    return as_labels(image)


def _from_json(path: Path) -> Points:
    try:
        contents = json.loads(path.read_bytes())
        if isinstance(contents, list) or contents.get("type") == "FeatureCollection":
            features = contents if isinstance(contents, list) else contents["features"]
            centres = [_centre(each.get("nucleusGeometry") or each["geometry"]) for each in features if _is_cell(each)]
        else:
            centres = [nucleus["centroid"] for nucleus in contents.get("nuc", contents).values()]
        return np.array(centres, np.float64).reshape(len(centres), 2)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise MvsError(
            f"{path} is neither GeoJSON nor HoVer-Net's JSON.\nIn QuPath, use File > Export objects as GeoJSON."
        ) from error


def _is_cell(feature: Any) -> bool:
    return (feature.get("properties") or {}).get("objectType", "cell") in ("cell", "detection")


def _centre(geometry: Any) -> Points:
    ring = geometry["coordinates"]
    while isinstance(ring[0], list) and isinstance(ring[0][0], list):
        ring = ring[0]
    points = np.array(ring, np.float64, ndmin=2)[:, :2]
    moments = cv2.moments((points - points[0]).astype(np.float32))
    offset = np.array([moments["m10"], moments["m01"]]) / moments["m00"] if moments["m00"] else 0
    return np.asarray(points[0] + offset)
