"""The records in which tiles are appended to a stain. They make the unfinished file its own journal.

A TIFF reader sees only the tiles. After a crash, every record before the first that fails its CRC can be kept.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from isal import isal_zlib

# Before each record's body: its length and its CRC.
_FRAME = struct.Struct("<QI")
# The start of a body: its `Place`, and its number of tiles.
_FIELDS = struct.Struct("<6i")
_LONGEST_BODY = 2**30


class Place(NamedTuple):
    """Where a record's first tile belongs, and how many tiles make a row."""

    level: int
    channel: int
    column: int
    row: int
    width: int


class Record(NamedTuple):
    """`offset` is that of its first tile in the file."""

    place: Place
    sizes: Sequence[int]
    offset: int


def packed(place: Place, tiles: Sequence[bytes]) -> bytes:
    """The tiles come last, end to end."""
    fields = _FIELDS.pack(*place, len(tiles))
    sizes = struct.pack(f"<{len(tiles)}I", *map(len, tiles))
    body = b"".join([fields, sizes, *tiles])
    return _FRAME.pack(len(body), isal_zlib.crc32(body)) + body


def sound_records(file: IO[bytes], end: int) -> Iterator[Record]:
    """From the file's position on, up to its size `end`."""
    while len(frame := file.read(_FRAME.size)) == _FRAME.size:
        length, crc = _FRAME.unpack(frame)
        if not _FIELDS.size <= length <= min(end - file.tell(), _LONGEST_BODY):
            return
        body = file.read(length)
        if isal_zlib.crc32(body) != crc:
            return
        *place, count = _FIELDS.unpack_from(body)
        sizes = struct.unpack_from(f"<{count}I", body, _FIELDS.size)
        yield Record(Place(*place), sizes, file.tell() - sum(sizes))
