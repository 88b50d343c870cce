"""Lymphoid aggregates: patches in which lymphocytes lie packed."""

import math

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from multivstain.analysis.cells.stars import Points

_SQUARE_UM = 8
_SMOOTHING_UM = 20
# A circle 100 µm across.
_LEAST_UM2 = 7850


def aggregates_among(lymphocytes: Points, least_per_mm2: float) -> list[BaseGeometry]:
    """In µm, the largest first. A hole, such as a germinal centre, belongs to its aggregate."""
    if not len(lymphocytes):
        return []
    padding = math.ceil(3 * _SMOOTHING_UM / _SQUARE_UM)
    squares = (lymphocytes // _SQUARE_UM).astype(np.intp)
    corner = squares.min(axis=0) - padding
    columns, rows = (squares - corner).T
    density = np.zeros((rows.max() + padding + 1, columns.max() + padding + 1), np.float32)
    np.add.at(density, (rows, columns), np.float32(1e6 / _SQUARE_UM**2))
    is_packed = cv2.GaussianBlur(density, (0, 0), _SMOOTHING_UM / _SQUARE_UM) >= least_per_mm2
    contours, _ = cv2.findContours(is_packed.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    rings = [(contour[:, 0] + corner + 0.5) * _SQUARE_UM for contour in contours if len(contour) > 2]
    # A contour runs through the middles of the outermost squares.
    shapes = [shapely.make_valid(shapely.Polygon(ring)).buffer(_SQUARE_UM / 2, quad_segs=2) for ring in rings]
    large = [shape.simplify(1) for shape in shapes if shape.area >= _LEAST_UM2]
    return sorted(large, key=lambda shape: -shape.area)
