"""Growing, shrinking and sorting out the flagged parts of a grid. Radii and sizes are in its squares."""

import cv2
import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


def grown(flags: Flags, radius: int) -> Flags:
    return np.asarray(cv2.dilate(_bytes(flags), _disc(radius)), np.uint8).view(bool)


def shrunk(flags: Flags, radius: int) -> Flags:
    """What touches the grid's edge is taken to go on beyond it."""
    return np.asarray(cv2.erode(_bytes(flags), _disc(radius)), np.uint8).view(bool)


def opened(flags: Flags, radius: int) -> Flags:
    """Without what is too narrow to hold a disc."""
    return grown(shrunk(flags, radius), radius)


def closed(flags: Flags, radius: int, *, margin: int = 0) -> Flags:
    """With the gaps bridged that are too narrow to hold a disc, and a `margin` added."""
    beyond = 2 * (radius + margin) + 1
    inner = slice(beyond, -beyond)
    return shrunk(grown(np.pad(flags, beyond, mode="edge"), radius + margin), radius)[inner, inner]


def parts_of(flags: Flags, *, connectivity: int = 8) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each square's part, where 0 is the rest, and each part's size."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(_bytes(flags), connectivity=connectivity)
    return np.asarray(labels, np.int32), np.asarray(statistics[:, cv2.CC_STAT_AREA], np.int32)


def without_islands(flags: Flags, least: float) -> Flags:
    labels, sizes = parts_of(flags)
    return flags & (sizes >= least).take(labels)


def without_holes(flags: Flags, most: float, *, most_at_edge: float = 0) -> Flags:
    """A gap that reaches the grid's edge may be far larger than it looks, and has a limit of its own."""
    labels, sizes = parts_of(~flags, connectivity=4)
    filled = sizes <= most
    at_edge = rim_of(labels)
    filled[at_edge] = sizes[at_edge] <= most_at_edge
    return flags | filled.take(labels)


def rim_of(grid: NDArray[np.generic]) -> NDArray[np.intp]:
    return np.concatenate([grid[0], grid[-1], grid[:, 0], grid[:, -1]]).astype(np.intp)


def _bytes(flags: Flags) -> NDArray[np.uint8]:
    return np.ascontiguousarray(flags).view(np.uint8)


def _disc(radius: int) -> NDArray[np.uint8]:
    shape = cv2.MORPH_RECT if radius == 1 else cv2.MORPH_ELLIPSE
    return np.asarray(cv2.getStructuringElement(shape, (2 * radius + 1,) * 2), np.uint8)
