"""Checking many JPEG tiles for damage in one call of the decoder, which then needs Python's lock only once.

Tiles that share a header are joined into one tall image, with a restart marker after each. A restart resets the
decoder just as a new file does, and the decoder complains if a tile's data ends before it or runs on past it.
"""

import itertools
import struct
from collections.abc import Sequence

import simplejpeg

from multivstain.geometry import Rect

MOST_HEIGHT = 65500

# In a frame's segment, the height is two bytes that start here. The width and the components follow.
_HEIGHT_OFFSET = 5

_BASELINE_FRAME = 0xC0
_RESTART_INTERVAL = 0xDD
_SCAN = 0xDA
_RESTARTS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
_END = b"\xff\xd9"


def all_sound(jpegs: Sequence[bytes], tile: Rect) -> bool:
    """False also where they cannot be joined, so that each must be checked alone."""
    try:
        header, tall_header = _headers(jpegs[0], tile, len(jpegs))
        if not all(jpeg.startswith(header) and jpeg.endswith(_END) for jpeg in jpegs):
            return False
        scans = (memoryview(jpeg)[len(header) : -len(_END)] for jpeg in jpegs)
        parts = [part for pair in zip(scans, itertools.cycle(_RESTARTS)) for part in pair]
        # At the smallest size and in grey, every bit is still read.
        tall = b"".join([tall_header, *parts[:-1], _END])
        simplejpeg.decode_jpeg(tall, colorspace="gray", min_height=1, min_width=1, strict=True)
    except ValueError, KeyError, struct.error:
        return False
    return True


def _headers(jpeg: bytes, tile: Rect, count: int) -> tuple[bytes, bytes]:
    """All of a tile before its data, and the same for `count` tiles one above another."""
    segments = _segments(jpeg)
    height_at = segments[_BASELINE_FRAME].start + _HEIGHT_OFFSET
    scan = segments[_SCAN]
    height, width, components, *factors = struct.unpack_from(">HHB" + "xBx" * 3, jpeg, height_at)
    unit_width = 8 * max(factor >> 4 for factor in factors)
    unit_height = 8 * max(factor & 15 for factor in factors)
    if (height, width, components) != (*tile.shape, 3) or not unit_width * unit_height or height % unit_height:
        raise ValueError("not such a tile")
    # The last interval that a header states is the one that holds.
    interval = struct.pack(">BBHH", 0xFF, _RESTART_INTERVAL, 4, tile.on_grid(unit_width, unit_height).area)
    before_height = jpeg[:height_at]
    after_height = jpeg[height_at + 2 : scan.start]
    tall_header = before_height + struct.pack(">H", count * height) + after_height + interval + jpeg[scan]
    return jpeg[: scan.stop], tall_header


def _segments(jpeg: bytes) -> dict[int, slice]:
    """By marker, up to the start of the scan."""
    segments = dict[int, slice]()
    start = 2
    while _SCAN not in segments:
        marker, length = struct.unpack_from(">xBH", jpeg, start)
        segments[marker] = slice(start, start + 2 + length)
        start += 2 + length
    return segments
