"""Writing a pyramidal OME-TIFF from blocks that arrive in any order, on any thread."""

import hashlib
import io
import itertools
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from multivstain.geometry import Rect, ceil_div
from multivstain.slides.multiplex import SOFTWARE
from multivstain.slides.output.journal import Place, Record, packed, sound_records
from multivstain.slides.output.metadata import Metadata, to_ome_xml
from multivstain.slides.output.tiles import (
    TILE,
    blank_tile,
    decode_tile,
    encode_tiles,
    halved,
    level_extents,
    level_pages,
    uses_predictor,
)
from multivstain.workers import Spread

# The disk is made to keep up, so that little is left to wait for when the file is finished.
_SYNC_BYTES = 64 * 2**20
# In place of a level: the record that names the job, and one that says that a block is whole.
_JOB = -1
_BLOCK = -2


class PyramidWriter:
    """tifffile writes the skeleton, tiles are appended as they come, and `finish` fills in where they lie.

    Blocks are the squares of a grid of `block_side` pixels. One that is never written reads as zero.
    If `path` is an unfinished file of the very same stain, its whole blocks are kept. Use it as a context manager.
    """

    def __init__(self, path: Path, metadata: Metadata, *, block_side: int) -> None:
        self._path = path
        self._dtype = metadata.dtype
        self._channels = len(metadata.markers)
        self._extents = level_extents(metadata.mask.extent)
        # A block makes those levels by itself in which it still fills whole tiles.
        whole = [level for level in range(len(self._extents)) if block_side % (TILE << level) == 0]
        self._block_levels = len(whole)
        self._lock = threading.Lock()
        self._kept = set[tuple[int, int]]()
        skeleton = self._skeleton(metadata)
        blank = blank_tile(self._dtype)
        job = packed(Place(_JOB, 0, 0, 0, block_side), [hashlib.sha256(skeleton).digest(), blank])
        # Every tile that is never written points to the blank one, which ends the job's record.
        self._blank_offset = len(skeleton) + len(job) - len(blank)
        self._blank = self._blank_offset, len(blank)
        # For each level: channel × row × column × (offset, size).
        self._places = [
            np.tile(np.array(self._blank, "<u8"), (self._channels, *extent.on_grid(TILE).shape, 1))
            for extent in self._extents
        ]
        path.touch()
        self._file = path.open("rb+")
        try:
            self._take_over(skeleton, job)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> PyramidWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def has_block(self, rect: Rect) -> bool:
        return (rect.left, rect.top) in self._kept

    def write_block(self, rect: Rect, pixels: NDArray[Any], spread: Spread) -> None:
        """`pixels` is channels × height × width, and `rect` is a block, cut to the image."""

        def write_channel(channel: int) -> None:
            plane = pixels[channel]
            for level in range(self._block_levels):
                if level:
                    plane = halved(plane)
                column = (rect.left >> level) // TILE
                row = (rect.top >> level) // TILE
                self._write_plane(level, channel, column, row, plane)

        spread(write_channel, range(self._channels))
        self._append(packed(Place(_BLOCK, 0, rect.left, rect.top, 0), []))

    def finish(self, spread: Spread) -> None:
        """Make the coarse levels, each from the tiles of the one below, and complete the file."""
        for level in range(self._block_levels, len(self._extents)):
            rows = range(self._places[level].shape[1])
            spread(self._write_coarse_row, itertools.product([level], range(self._channels), rows))
        self._file.close()
        with tifffile.TiffFile(self._path, mode="r+", is_ome=False) as tiff:
            for channel, pages in enumerate(level_pages(tiff)):
                for places, page in zip(self._places, pages, strict=True):
                    for column, name in enumerate(("TileOffsets", "TileByteCounts")):
                        values = places[channel, ..., column].tobytes()
                        page.tags[name].overwrite(values, dtype=tifffile.DATATYPE.LONG8)

    def _take_over(self, skeleton: bytes, job: bytes) -> None:
        """The skeleton is written anew, because an interrupted `finish` may have changed it."""
        size = self._file.seek(0, os.SEEK_END)
        end = len(skeleton) + len(job)
        self._file.seek(len(skeleton))
        is_same_job = self._file.read(len(job)) == job
        records = sound_records(self._file, size) if is_same_job else ()
        for record in records:
            if record.place.level >= self._block_levels:
                break
            end = record.offset + sum(record.sizes)
            if record.place.level == _BLOCK:
                self._kept.add((record.place.column, record.place.row))
            else:
                self._note(record)
        # Cut first: another job's records must never stand behind this one's name.
        self._file.truncate(min(end, size))
        self._file.seek(0)
        self._file.write(skeleton + job)
        self._file.flush()

    def _skeleton(self, metadata: Metadata) -> bytes:
        """The whole TIFF, with one byte in place of each tile."""
        buffer = io.BytesIO()
        with tifffile.TiffWriter(buffer, bigtiff=True, byteorder="<", ome=False, shaped=False) as tiff:
            for level, extent in enumerate(self._extents):
                tiff.write(
                    itertools.repeat(b"\0", self._channels * extent.on_grid(TILE).area),
                    shape=(self._channels, *extent.shape),
                    dtype=self._dtype,
                    tile=(TILE, TILE),
                    photometric="minisblack",
                    compression="adobe_deflate",
                    predictor=uses_predictor(self._dtype),
                    resolution=(1e4 / metadata.mpp[0] / 2**level, 1e4 / metadata.mpp[1] / 2**level),
                    resolutionunit="centimeter",
                    description=None if level else to_ome_xml(metadata),
                    software=SOFTWARE,
                    subifds=None if level else len(self._extents) - 1,
                    subfiletype=1 if level else 0,
                    metadata=None,
                )
        return buffer.getvalue()

    def _append(self, data: bytes) -> int:
        """Returns where it ends."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        if offset // _SYNC_BYTES != (offset + len(data)) // _SYNC_BYTES:
            os.fsync(self._file.fileno())
        return offset + len(data)

    def _write_plane(self, level: int, channel: int, column: int, row: int, plane: NDArray[Any]) -> None:
        """Store the tiles of `plane`, whose first lies at `column` and `row`."""
        if not plane.size:
            return
        tiles = encode_tiles(plane)
        place = Place(level, channel, column, row, ceil_div(plane.shape[1], TILE))
        sizes = list(map(len, tiles))
        end = self._append(packed(place, tiles))
        self._note(Record(place, sizes, offset=end - sum(sizes)))

    def _note(self, record: Record) -> None:
        """Remember where each of its tiles lies in the file."""
        level, channel, column, row, width = record.place
        offset = record.offset
        places = self._places[level][channel]
        for index, size in enumerate(record.sizes):
            places[row + index // width, column + index % width] = (offset, size) if size else self._blank
            offset += size

    def _write_coarse_row(self, task: tuple[int, int, int]) -> None:
        level, channel, row = task
        for column in range(self._places[level].shape[2]):
            below = (Rect.of_grid(column, row, TILE, TILE) & self._extents[level]).scaled(2)
            places = self._places[level - 1][channel][below.on_grid(TILE).slices]
            if (places[..., 0] != self._blank_offset).any():
                plane = np.block([[self._read_tile(*place) for place in line] for line in places.tolist()])
                self._write_plane(level, channel, column, row, halved(plane[: below.height, : below.width]))

    def _read_tile(self, offset: int, size: int) -> NDArray[Any]:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(size)
        return decode_tile(data, self._dtype)
