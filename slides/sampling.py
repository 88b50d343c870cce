"""How a resampled view follows from a slide's JPEG tiles, in a form that a GPU can repeat after decoding them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.slides.raster import Raster
from multivstain.slides.readers.jpeg_tiles import Halved, JpegTiles
from multivstain.slides.resample import Reduced, Warped

# With more, a window's source would take gigabytes of the GPU's memory.
_MOST_FACTOR = 2


@dataclass(frozen=True)
class Sampling:
    """First the means over squares of `factor` pixels, and then bilinear values at these positions among them."""

    factor: int
    columns: NDArray[np.float32]
    rows: NDArray[np.float32]


@dataclass(frozen=True)
class Recipe:
    """The view has `extent` pixels, each `step` pixels wide and high of the tiles reduced by `factor`."""

    tiles: JpegTiles
    extent: Rect
    factor: int = 1
    step: tuple[float, float] = (1, 1)
    # Decoding straight to half size takes each sample of colour as it is.
    interpolates_chroma: bool = True

    def source_of(self, rect: Rect) -> Rect:
        """The pixels of the tiles that a `rect` of the view needs. It may reach past the view, which is mirrored."""
        columns, rows = self._positions(rect)
        reduced = Rect(int(columns.min()), int(rows.min()), math.ceil(columns.max()) + 1, math.ceil(rows.max()) + 1)
        return reduced.scaled(self.factor) & self.tiles.extent

    def sampling_of(self, rect: Rect) -> Sampling | None:
        """From its source to `rect`. None where they are the same."""
        if (self.factor, self.step) == (1, (1, 1)) and rect & self.extent == rect:
            return None
        columns, rows = ((each - int(each.min())).astype(np.float32) for each in self._positions(rect))
        return Sampling(self.factor, columns, rows)

    def _positions(self, rect: Rect) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Of its columns and its rows, among the reduced pixels."""
        reduced = self.tiles.extent.on_grid(self.factor)
        columns = _mirrored(np.arange(rect.left, rect.right), self.extent.width)
        rows = _mirrored(np.arange(rect.top, rect.bottom), self.extent.height)
        x = (columns + 0.5) * self.step[0] - 0.5
        y = (rows + 0.5) * self.step[1] - 0.5
        return x.clip(0, reduced.width - 1), y.clip(0, reduced.height - 1)


def recipe_of(view: Raster) -> Recipe | None:
    """None for a view of anything but JPEG tiles, or with any other change than that of size."""
    extent = view.extent
    step = (1.0, 1.0)
    if isinstance(view, Halved):
        return Recipe(view.tiles, extent, factor=2, interpolates_chroma=False)
    if isinstance(view, Warped):
        step = view.step
        view = view.source
    factor = 1
    if isinstance(view, Reduced):
        factor = view.factor
        view = view.source
    if isinstance(view, JpegTiles) and factor <= _MOST_FACTOR:
        return Recipe(view, extent, factor, step)
    return None


def _mirrored(indices: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    """As numpy's "reflect" padding has them."""
    period = max(1, 2 * (size - 1))
    return np.minimum(indices % period, -indices % period)
