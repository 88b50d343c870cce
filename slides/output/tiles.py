"""The pixels of a pyramid: halving a plane, and its tiles as the bytes that a TIFF holds."""

from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from isal import isal_zlib
from numpy.typing import NDArray

from multivstain.geometry import Rect

TILE = 256

# A stain hardly repeats itself further back than two rows. Not looking there is quicker, and gives smaller tiles.
_WINDOW_BITS = 9


def level_extents(extent: Rect) -> list[Rect]:
    """Each level is half the last, rounded down, until one tile holds it."""
    extents = [extent]
    while max(extent.shape) > TILE and min(extent.shape) > 1:
        extent = Rect.sized(extent.width // 2, extent.height // 2)
        extents.append(extent)
    return extents


def level_pages(tiff: tifffile.TiffFile) -> list[list[tifffile.TiffPage]]:
    """For each channel its pages, finest first."""
    channels = []
    for top in tiff.pages:
        finest = top.aspage()
        coarser = [page.aspage() for page in finest.pages or ()]
        channels.append([finest, *coarser])
    return channels


def halved(plane: NDArray[Any]) -> NDArray[Any]:
    """Means of 2 × 2 pixels; an odd last row or column is dropped."""
    height, width = (side // 2 for side in plane.shape)
    if not height or not width:
        return plane[:height, :width]
    return cv2.resize(plane[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)


def uses_predictor(dtype: np.dtype[Any]) -> bool:
    """Not every reader knows the floating-point predictor."""
    return dtype.kind == "u"


def encode_tiles(plane: NDArray[Any]) -> list[bytes]:
    """The plane's tiles, row by row, with b"" for one that is all zero."""
    grid = Rect.sized(*plane.shape[::-1]).on_grid(TILE)
    whole = grid.scaled(TILE)
    if whole.shape != plane.shape:
        plane = np.pad(plane, [(0, whole.height - plane.shape[0]), (0, whole.width - plane.shape[1])])
    tiles = plane.reshape(grid.height, TILE, grid.width, TILE).swapaxes(1, 2).copy().reshape(-1, TILE, TILE)
    used = tiles.max(axis=(1, 2)) > 0
    if uses_predictor(plane.dtype):
        # One subtraction over all rows end to end is far quicker than one for each row.
        flat = tiles.reshape(-1)
        tiles = np.empty_like(tiles)
        np.subtract(flat[1:], flat[:-1], out=tiles.reshape(-1)[1:])
        tiles.reshape(-1)[::TILE] = flat[::TILE]
    return [
        isal_zlib.compress(tile.data, 1, _WINDOW_BITS) if flag else b"" for tile, flag in zip(tiles, used, strict=True)
    ]


def blank_tile(dtype: np.dtype[Any]) -> bytes:
    return isal_zlib.compress(bytes(TILE * TILE * dtype.itemsize))


def decode_tile(data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    tile = np.frombuffer(isal_zlib.decompress(data, bufsize=TILE * TILE * dtype.itemsize), dtype).reshape(TILE, TILE)
    return np.asarray(imagecodecs.delta_decode(tile, axis=1)) if uses_predictor(dtype) else tile
