"""Images in which each cell has a number of its own."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

from multivstain.analysis.cells.means import Labels, as_labels, mask_centres
from multivstain.analysis.cells.nuclei import Points
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.multiplex import read_array
from multivstain.slides.raster import Mpp
from multivstain.slides.readers.opened import decoding

_BAND_PIXELS = 2**22


def read_labels(path: Path, aspect: float) -> Labels:
    """It may have any size, but must be `aspect` times as wide as high."""
    labels = _read_whole(path)
    if not _has_aspect(labels.shape, aspect):
        raise _another_field(path, labels.shape)
    return labels


def centres_in_labels(path: Path, bounds: Rect, whole: Rect, mpp: Mpp) -> Points:
    """In µm from the corner of `bounds`. The image shows either those, or the `whole` file that they lie in."""
    centres, shape = _centres_and_shape(path)
    fitting = [field for field in {bounds, whole} if _has_aspect(shape, _aspect_of(field, mpp))]
    if of_same_size := [field for field in fitting if field.shape == shape]:
        fitting = of_same_size
    if not fitting:
        raise _another_field(path, shape)
    if len(fitting) > 1:
        raise MvsError(
            f"{path} could show the scanned area of the slide, or the whole of its file.\n"
            f"Save it at full size: {bounds.width} × {bounds.height} or {whole.width} × {whole.height} pixels."
        )
    field = fitting[0].moved(-bounds.left, -bounds.top)
    slide_xy = centres * field.shape[::-1] / shape[::-1] + (field.left, field.top)
    return np.asarray(slide_xy * mpp)


def _centres_and_shape(path: Path) -> tuple[Points, tuple[int, ...]]:
    """In its own pixels. A TIFF of numbered cells is read piece by piece, and so may be of a whole slide."""
    if path.suffix.lower() in (".tif", ".tiff"):
        with decoding(path), tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            is_plain = len(tiff.series[0]) == 1 and page.ndim == 2 and np.dtype(page.dtype).kind in "ui"
            if is_plain:
                centres = _numbered_centres(_pieces(page))
                # One number for all cells makes it a mask, whose separate parts are the cells.
                if len(centres) != 1:
                    return centres, page.shape
    labels = _read_whole(path)
    return mask_centres(labels, (1, 1)), labels.shape


def _read_whole(path: Path) -> Labels:
    is_array = path.suffix.lower() in (".tif", ".tiff", ".npy")
    image = read_array(path) if is_array else cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None or image.squeeze().ndim != 2 or (image != image.round()).any():
        raise MvsError(f"{path} is not a label image.\nSave one plane of whole numbers, with 0 between the cells.")
    return as_labels(image.squeeze())


def _aspect_of(field: Rect, mpp: Mpp) -> float:
    return field.width * mpp[0] / (field.height * mpp[1])


def _has_aspect(shape: tuple[int, ...], aspect: float) -> bool:
    """It may be off by a pixel on each side, or by 1% of its width."""
    return abs(shape[1] - aspect * shape[0]) <= max(1 + aspect, 0.01 * shape[1])


def _another_field(path: Path, shape: tuple[int, ...]) -> MvsError:
    return MvsError(f"{path} has the shape {shape}, and so shows another field.\nGive the mask of this image.")


def _pieces(page: tifffile.TiffPage) -> Iterator[tuple[int, int, Labels]]:
    """Each with its left and top."""
    for values, (_, _, top, left, _), _ in page.segments(maxworkers=1):
        if values is not None:
            inside = values[0, : page.imagelength - top, : page.imagewidth - left, 0]
            rows = max(1, _BAND_PIXELS // inside.shape[1])
            for y in range(0, len(inside), rows):
                yield left, top + y, inside[y : y + rows]


def _numbered_centres(pieces: Iterable[tuple[int, int, Labels]]) -> Points:
    def totals(labels: Labels, *columns: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """The labels that occur, and each column's sum for each of them."""
        present, index = np.unique(labels, return_inverse=True)
        return present, *(np.bincount(index, column, len(present)) for column in columns)

    parts = []
    for left, top, labels in pieces:
        y, x = (labels > 0).nonzero()
        parts.append(totals(labels[y, x], np.ones(len(x)), x + (left + 0.5), y + (top + 0.5)))
    if not parts:
        return np.empty((0, 2))
    # A cell may lie in several pieces, so their totals are added up in turn.
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    _, count, sum_x, sum_y = totals(*columns)
    return np.column_stack([sum_x / count, sum_y / count])
