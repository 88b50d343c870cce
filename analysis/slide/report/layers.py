"""The pictures of the report, as tiles at several sizes. Their total is bounded, whatever the slide's size."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.pages import as_address
from multivstain.analysis.slide.measuring import by_block
from multivstain.analysis.slide.results import Results
from multivstain.geometry import Rect
from multivstain.slides.colours import as_rgb, type_colours
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Raster, Rgb, read_mirrored_into
from multivstain.slides.resample import from_pyramid
from multivstain.workers import Spread

_TILE = 512
# No level is kept whose layers have more pixels than this in all.
_MOST_PIXELS = 100e6
_NUCLEUS_RADIUS_UM = 3


def tile_levels(stain: Stained, he: Sequence[Raster], results: Results, spread: Spread) -> list[dict[str, Any]]:
    """Finest first. A tile has its place in µm, and a picture for each marker, then the H&E, then the cells."""
    levels: list[dict[str, Any]] = []
    stained_pixels = results.provenance.stained_mm2 * 1e6 / stain.scale[0] / stain.scale[1]
    layer_count = len(stain.markers) + 2
    for index, pixels in enumerate(stain.levels):
        _, height, width = pixels.shape
        extent = Rect.sized(width, height)
        is_last = index == len(stain.levels) - 1
        rects = [square & extent for square in extent.squares(_TILE)]
        is_overview = is_last or max(extent.shape) <= 2 * _TILE
        stained = [rect for rect in rects if is_overview or stain.mask.touched_by(rect.scaled(2**index)).any()]
        # Glass takes time to encode, but next to no space.
        pixel_count = max(stained_pixels / 4**index, sum(rect.area for rect in stained) / 4)
        if is_overview or pixel_count * layer_count <= _MOST_PIXELS:
            level = _Level(stain, he, results, index)
            levels.append({"um": max(level.mpp), "tiles": spread(level.tile, stained)})
        if is_overview:
            break
    return levels


class _Level:
    def __init__(self, stain: Stained, he: Sequence[Raster], results: Results, index: int) -> None:
        self._stain = stain
        self._results = results
        self._index = index
        self.mpp = stain.metadata.mpp[0] * 2**index, stain.metadata.mpp[1] * 2**index
        self._he = from_pyramid(he, self.mpp)
        self._pixels = (results.centres / self.mpp).astype(np.int32)
        self._cells = by_block(self._pixels, _TILE)
        self._radius = int(_NUCLEUS_RADIUS_UM / max(self.mpp))
        self._colours = np.array([(0, 0, 0), *map(as_rgb, type_colours(results.gates.types))], np.uint8)

    def tile(self, rect: Rect) -> dict[str, Any]:
        stain = self._stain
        he = np.empty((*rect.shape, 3), np.uint8)
        read_mirrored_into(self._he, rect, he)
        pictures = [as_address(self._marker(rect, channel), "jpeg") for channel in range(len(stain.markers))]
        pictures.append(as_address(he, "jpeg"))
        pictures.append(as_address(self._cell_picture(rect)))
        mpp_x, mpp_y = self.mpp
        return {
            "um": self.mpp,
            "box": [rect.left * mpp_x, rect.top * mpp_y, rect.width * mpp_x, rect.height * mpp_y],
            "pictures": pictures,
        }

    def _marker(self, rect: Rect, channel: int) -> NDArray[np.uint8]:
        plane = self._stain.read(rect, channel, self._index)
        return np.asarray(cv2.convertScaleAbs(plane, alpha=255 / self._stain.display_range[1]), np.uint8)

    def _cell_picture(self, rect: Rect) -> Rgb:
        """Where cells share a pixel no type is preferred, so none looks more common than it is."""
        held = rect.grown(self._radius, self._radius)
        none = np.empty(0, np.intp)
        cells = np.concatenate([self._cells.get(place, none) for place in held.on_grid(_TILE).points()])
        x, y = (self._pixels[cells] - (held.left, held.top)).T
        inside = (x >= 0) & (x < held.width) & (y >= 0) & (y < held.height)
        # A code of 0 is the black between the cells.
        codes = np.zeros(held.shape, np.uint16)
        codes[y[inside], x[inside]] = self._results.types[cells[inside]] + 1
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * self._radius + 1,) * 2)
        discs = np.asarray(cv2.dilate(codes, disc), np.uint16)
        return np.asarray(self._colours[discs[rect.within(held)]])
