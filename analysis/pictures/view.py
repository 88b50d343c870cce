"""The part of a slide that a picture shows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.slides.raster import Mpp

# Left, top, right and bottom, in µm.
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class View:
    """A picture of `width` × `height` pixels, each `um` wide, whose corner lies at `left_um` and `top_um`."""

    left_um: float
    top_um: float
    um: float
    width: int
    height: int

    @classmethod
    def of_box(cls, box: Box, most_side: int) -> View:
        left, top, right, bottom = map(float, box)
        um = max(right - left, bottom - top) / most_side
        return cls(left, top, um, max(1, round((right - left) / um)), max(1, round((bottom - top) / um)))

    @property
    def box(self) -> Box:
        return self.left_um, self.top_um, self.left_um + self.width * self.um, self.top_um + self.height * self.um

    def pixels_of(self, points_um: NDArray[Any]) -> NDArray[np.float64]:
        """As OpenCV counts them: from the middle of the first."""
        return np.asarray((points_um - (self.left_um, self.top_um)) / self.um - 0.5)

    def filled_from(
        self,
        read: Callable[[Rect], NDArray[np.uint8]],
        extent: Rect,
        mpp: Mpp,
        background: tuple[int, ...],
        *,
        smooth: bool = True,
    ) -> NDArray[np.uint8]:
        """The picture, from an image of that extent and pixel size. `read` gives a rectangle inside it."""
        left, top, right, bottom = np.divide(self.box, mpp * 2).clip(-1, (extent.width + 1, extent.height + 1) * 2)
        rect = Rect(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)).grown(1, 1) & extent
        picture = np.empty((self.height, self.width, len(background)), np.uint8)
        picture[:] = background
        if not rect:
            return picture
        pixels = read(rect)
        size_um = np.multiply(rect.shape[::-1], mpp)
        if smooth and self.um > 1.5 * max(mpp):
            reduced = np.ceil(size_um / self.um).astype(int).tolist()
            pixels = np.asarray(cv2.resize(pixels, reduced, interpolation=cv2.INTER_AREA), np.uint8)
        scale = size_um / pixels.shape[1::-1] / self.um
        corner = self.pixels_of(np.multiply((rect.left, rect.top), mpp))
        inside = Rect(*np.rint([*corner + 0.5, *corner + 0.5 + size_um / self.um]).astype(int).tolist())
        inside &= Rect.sized(self.width, self.height)
        if inside:
            warp = np.column_stack([np.diag(scale), corner + scale / 2 - (inside.left, inside.top)])
            method = cv2.INTER_LINEAR if smooth else cv2.INTER_NEAREST
            warped = cv2.warpAffine(pixels, warp, inside.shape[::-1], None, method, cv2.BORDER_REPLICATE)
            picture[inside.slices] = warped.reshape(*inside.shape, -1)
        return picture
