"""The pictures of the report, as tiles at several sizes. Their total is bounded, whatever the slide's size."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from multivstain.analysis.pages import as_address
from multivstain.analysis.slide.measuring import by_block
from multivstain.analysis.slide.results import Findings
from multivstain.geometry import Rect
from multivstain.slides.colours import as_rgb, type_colours
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Raster, Rgb, read_mirrored_into
from multivstain.slides.resample import from_pyramid
from multivstain.workers import Spread

_TILE = 512
# Over all layers of the finest level that is kept.
_MOST_PIXELS = 100e6
_NUCLEUS_UM = 3


def tile_levels(stain: Stained, he: Sequence[Raster], found: Findings, spread: Spread) -> list[dict[str, Any]]:
    """Finest first. A tile has its place in µm, and a picture for each marker, then the H&E, then the cells."""
    levels: list[dict[str, Any]] = []
    stained_pixels = found.made.stained_mm2 * 1e6 / stain.scale[0] / stain.scale[1]
    for index, pixels in enumerate(stain.levels):
        extent = Rect.sized(*pixels.shape[:0:-1])
        is_last = index == len(stain.levels) - 1
        rects = [cell & extent for cell in extent.squares(_TILE)]
        is_overview = is_last or max(extent.shape) <= 2 * _TILE
        stained = [rect for rect in rects if is_overview or stain.mask.touched_by(rect.scaled(2**index)).any()]
        # Glass takes time to encode, but next to no space.
        pixel_count = max(stained_pixels / 4**index, sum(rect.area for rect in stained) / 4)
        if is_overview or pixel_count * (len(stain.markers) + 2) <= _MOST_PIXELS:
            level = _Level(stain, he, found, index)
            levels.append({"um": max(level.mpp), "tiles": spread(level.tile, stained)})
        if is_overview:
            break
    return levels


class _Level:
    def __init__(self, stain: Stained, he: Sequence[Raster], found: Findings, index: int) -> None:
        self._stain = stain
        self._found = found
        self._index = index
        self.mpp = stain.metadata.mpp[0] * 2**index, stain.metadata.mpp[1] * 2**index
        self._he = from_pyramid(he, self.mpp)
        self._pixels = (found.centres / self.mpp).astype(np.int32)
        self._cells = by_block(self._pixels, _TILE)
        self._radius = int(_NUCLEUS_UM / max(self.mpp))
        self._colours = np.array([(0, 0, 0), *map(as_rgb, type_colours(found.gates.types))], np.uint8)

    def tile(self, rect: Rect) -> dict[str, Any]:
        stain = self._stain
        he = np.empty((*rect.shape, 3), np.uint8)
        read_mirrored_into(self._he, rect, he)
        planes = (stain.read(rect, channel, self._index) for channel in range(len(stain.markers)))
        markers = [np.asarray(cv2.convertScaleAbs(p, alpha=255 / stain.display_range[1]), np.uint8) for p in planes]
        return {
            "um": self.mpp,
            "box": np.multiply([rect.left, rect.top, rect.width, rect.height], self.mpp * 2).tolist(),
            "pictures": [*(as_address(each, "jpeg") for each in (*markers, he)), as_address(self._cell_map(rect))],
        }

    def _cell_map(self, rect: Rect) -> Rgb:
        """Where cells share a pixel no type is preferred, so none looks more common than it is."""
        held = rect.grown(self._radius, self._radius)
        none = np.empty(0, np.intp)
        cells = np.concatenate([self._cells.get(place, none) for place in held.on_grid(_TILE).points()])
        x, y = (self._pixels[cells] - (held.left, held.top)).T
        inside = (x >= 0) & (x < held.width) & (y >= 0) & (y < held.height)
        codes = np.zeros(held.shape, np.uint16)
        codes[y[inside], x[inside]] = self._found.types[cells[inside]] + 1
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * self._radius + 1,) * 2)
        return np.asarray(self._colours[np.asarray(cv2.dilate(codes, disc), np.uint16)[rect.within(held)]])
