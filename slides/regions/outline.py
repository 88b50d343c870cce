"""An area with holes, and exactly which points and pixels lie in it."""

import base64
import threading
import zlib

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from multivstain.geometry import Rect

# A rectangle of this many squares, if the outline crosses it, is decided square by square.
_LEAF = 1024


class Outline:
    """Threads may share it."""

    def __init__(self, shape: BaseGeometry) -> None:
        self.shape = shape
        self._lock = threading.Lock()
        shapely.prepare(shape)

    @classmethod
    def from_text(cls, text: str) -> Outline:
        return cls(shapely.from_wkb(zlib.decompress(base64.b64decode(text))))

    def to_text(self) -> str:
        return base64.b64encode(zlib.compress(shapely.to_wkb(self.shape))).decode()

    def scaled(self, x: float, y: float) -> Outline:
        return Outline(shapely.transform(self.shape, lambda points: points * (x, y)))

    def reach(self, side: float = 1) -> Rect:
        """The squares of that `side` around it."""
        low, high = np.nan_to_num(shapely.bounds(self.shape)).reshape(2, 2) / side
        return Rect(*map(int, np.floor(low)), *map(int, np.ceil(high)))

    def holds(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        with self._lock:
            return np.asarray(shapely.intersects_xy(self.shape, *points.T), bool)

    def flags(self, grid: Rect, side: float = 1, *, touched: bool = False) -> NDArray[np.bool_]:
        """For each square of `grid`, whether its centre lies inside, or any of it if `touched`."""
        flags = np.zeros(grid.shape, bool)
        waiting = [grid]
        with self._lock:
            while waiting:
                part = waiting.pop()
                box = shapely.box(part.left * side, part.top * side, part.right * side, part.bottom * side)
                if not shapely.intersects(self.shape, box):
                    continue
                if shapely.contains(self.shape, box):
                    flags[part.within(grid)] = True
                elif part.area > _LEAF:
                    waiting += part.halves()
                else:
                    y, x = np.mgrid[part.slices] * side
                    flags[part.within(grid)] = (
                        shapely.intersects(self.shape, shapely.box(x, y, x + side, y + side))
                        if touched
                        else shapely.intersects_xy(self.shape, x + side / 2, y + side / 2)
                    )
        return flags
