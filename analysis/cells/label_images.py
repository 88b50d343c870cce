"""Images in which each cell has a number of its own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.means import Labels, as_labels
from multivstain.analysis.cells.outlines import Outlines
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.multiplex import read_array
from multivstain.slides.raster import Mpp
from multivstain.slides.readers.opened import decoding

# Stretches of one row that have one label. `right` is one past the last pixel.
Runs = NDArray[np.void]

_RUN = np.dtype([("label", np.int64), ("row", np.int32), ("left", np.int32), ("right", np.int32)])
_BAND_PIXELS = 2**22
_CELLS_AT_A_TIME = 10_000
_MOST_CELL_PIXELS = 2**22


def read_labels(path: Path, aspect: float) -> Labels:
    """It may have any size, but must be `aspect` times as wide as high."""
    labels = _read_whole(path)
    if not _has_aspect(labels.shape, aspect):
        raise _another_field(path, labels.shape)
    return labels


def cells_in_labels(path: Path, bounds: Rect, whole: Rect, mpp: Mpp) -> Cells:
    """In µm from the corner of `bounds`. The image shows either those, or the `whole` file that they lie in."""
    runs, shape = _runs_and_shape(path)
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
    scale = np.divide(field.shape, shape)[::-1] * mpp
    return _cells_of(runs).placed(scale, np.multiply((field.left, field.top), mpp))


def _runs_and_shape(path: Path) -> tuple[Runs, tuple[int, ...]]:
    """A TIFF of numbered cells is read piece by piece, and so may be of a whole slide."""
    if path.suffix.lower() in (".tif", ".tiff"):
        with decoding(path), tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            is_plain = len(tiff.series[0]) == 1 and page.ndim == 2 and np.dtype(page.dtype).kind in "ui"
            if is_plain:
                runs = _runs_in(_pieces(page))
                # One number for all cells makes it a mask, whose separate parts are the cells.
                if not len(runs) or np.ptp(runs["label"]):
                    return runs, page.shape
    labels = _read_whole(path)
    return _runs_in([(0, 0, labels)]), labels.shape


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


def _runs_in(pieces: Iterable[tuple[int, int, Labels]]) -> Runs:
    parts = [np.empty(0, _RUN)]
    for left, top, labels in pieces:
        padded = np.pad(labels, [(0, 0), (1, 1)])
        y, x = np.nonzero(padded[:, 1:] != padded[:, :-1])
        # A run ends where the next begins, since the last one of every row is of the padding.
        (starts,) = np.nonzero(padded[y, x + 1] > 0)
        columns = [labels[y[starts], x[starts]], top + y[starts], left + x[starts], left + x[starts + 1]]
        parts.append(np.rec.fromarrays(columns, dtype=_RUN))
    return np.concatenate(parts)


def _cells_of(runs: Runs) -> Cells:
    """In pixels. Each is named by its label."""
    runs = runs[np.argsort(runs["label"], kind="stable")]
    (starts,) = np.nonzero(np.diff(runs["label"], prepend=0))
    bounds = np.append(starts, len(runs)).tolist()
    parts = []
    for first in range(0, len(starts), _CELLS_AT_A_TIME):
        rings = [_outline_of(runs[start:end]) for start, end in pairwise(bounds[first : first + _CELLS_AT_A_TIME + 1])]
        parts.append(Outlines.of_corners(np.concatenate(rings).astype(np.float64), list(map(len, rings))))
    nuclei = Outlines.joined(parts)
    ids = np.array(list(map(str, runs["label"][starts].tolist())), object)
    return replace(Cells.at(nuclei.anchors), ids=ids, nuclei=nuclei)


def _outline_of(runs: Runs) -> NDArray[np.int32]:
    """Along the outer edges of its pixels. Of a cell in several parts, the largest counts."""
    _, rows, lefts, rights = zip(*runs.tolist(), strict=True)
    box = Rect(min(lefts), min(rows), max(rights), max(rows) + 1)
    if box.area > _MOST_CELL_PIXELS:
        raise MvsError(
            f"In the label image, the number {runs['label'][0]} is spread over {box.width:,} × {box.height:,} pixels.\n"
            "Give each cell a number of its own."
        )
    # OpenCV traces the middles of pixels. Halved pixels bring those within a quarter of the true corners.
    doubled = np.zeros((2 * box.height, 2 * box.width), np.uint8)
    for row, left, right in zip(rows, lefts, rights, strict=True):
        doubled[2 * (row - box.top) : 2 * (row - box.top + 1), 2 * (left - box.left) : 2 * (right - box.left)] = 1
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    corners = (max(contours, key=cv2.contourArea)[:, 0] + 1) // 2
    is_new = (corners != np.roll(corners, 1, axis=0)).any(axis=1)
    return np.asarray(corners[is_new] + (box.left, box.top), np.int32)
