"""Telling whether GeoJSON was drawn on the H&E or on the stain, whose pixels differ. The file does not say."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely

from multivstain.analysis.cells.stars import Points
from multivstain.errors import MvsError
from multivstain.slides.output.metadata import Metadata
from multivstain.slides.regions.annotations import Annotation, joined
from multivstain.slides.regions.outline import Outline
from multivstain.slides.tissue.places import Place, Places

# People draw a little past an image's edge.
_OVERSHOOT = 1.03
# The H&E's frame is believed if it puts this much more of the points on tissue.
_CLEARLY_MORE = 0.25
_SAMPLES = 20_000
# Pixel sizes that differ by less than this share are one frame.
_SAME_PIXEL_SIZE = 0.005


def check_is_of_he(path: Path, points_um: Points, stain: Metadata, places: Places) -> None:
    """`points_um` were read as pixels of the H&E. Where the stain's fit as well, only the user can tell."""
    zoom = np.divide(stain.mpp, stain.provenance.source_mpp)
    if not len(points_um) or np.allclose(zoom, 1, atol=_SAME_PIXEL_SIZE):
        return
    if_of_stain_um = points_um * zoom
    size_um = np.multiply(stain.mask.extent.shape[::-1], stain.mpp)
    if (if_of_stain_um > _OVERSHOOT * size_um).any():
        return

    def share_on_tissue(points: Points) -> float:
        return float((places.at(points) == Place.TISSUE).mean())

    if share_on_tissue(points_um) < share_on_tissue(if_of_stain_um) + _CLEARLY_MORE:
        raise MvsError(
            f"{path} fits the pixels of the stain as well as those of the H&E, and does not say which it means.\n"
            "Pass --frame he or --frame stain, for the image that was open when it was made."
        )


def points_in(annotations: Sequence[Annotation]) -> Points:
    """Points that are spread evenly over the annotations, and the corners of the box around them."""
    shape = joined(annotations)
    corners = shapely.bounds(shape).reshape(2, 2)
    points = np.random.default_rng(0).uniform(corners[0], corners[1], (_SAMPLES, 2))
    return np.vstack([corners, points[Outline(shape).holds(points)]])
