"""Decoding a TIFF's JPEG tiles directly: OpenSlide's pixels, several times as fast."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray

from multivstain.errors import SlideError
from multivstain.geometry import Rect, ceil_div
from multivstain.slides.raster import Mpp, Raster, Rgb, read
from multivstain.slides.readers.jpeg_check import MOST_HEIGHT, all_sound
from multivstain.workers import Spread, in_turn

_START = b"\xff\xd8"
_FIRST_RESTART = b"\xff\xd0"
_END = b"\xff\xd9"
# An Adobe segment, less its last byte: 0 where the samples are RGB, 1 where they are YCbCr.
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_COLOUR_SPACES = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
# Pixel rows for one worker. NDPI's tiles are only 8 high.
_BAND = 200
# JPEG can be decoded at an eighth of its size, which still reads every bit of it.
_SMALLEST_SCALE = 8
# For one worker, which takes about 20 ms over them.
_CHECKED_PIXELS = 2**23
# In bytes between two tiles. Reading over it is quicker than seeking.
_MOST_GAP = 4096


def with_direct_decoding(path: Path, levels: Sequence[Raster]) -> list[Raster]:
    """Replace each of OpenSlide's `levels` that is a page of plain JPEG tiles."""
    try:
        with tifffile.TiffFile(path) as tiff:
            pages = [page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]
            return [_direct(path, level, pages) or level for level in levels]
    except tifffile.TiffFileError:
        return list(levels)


def is_plain_jpeg(level: Raster, page: tifffile.TiffPage) -> bool:
    """Whether the page holds all of `level`, in tiles of 8-bit colour JPEG."""
    count = level.extent.on_grid(page.tilewidth, page.tilelength).area
    plain = page.compression == tifffile.COMPRESSION.JPEG and page.bitspersample == 8
    whole = page.shape == (*level.extent.shape, 3) and count == len(page.dataoffsets) == len(page.databytecounts)
    return plain and whole and page.photometric in _COLOUR_SPACES


def _direct(path: Path, level: Raster, pages: Sequence[tifffile.TiffPage]) -> JpegTiles | None:
    matching = [page for page in pages if page.shape == (*level.extent.shape, 3)]
    # Among pages of one size, such as focal planes, the choice is OpenSlide's.
    if len(matching) != 1 or not is_plain_jpeg(level, matching[0]):
        return None
    page = matching[0]
    # Like OpenSlide, believe the TIFF tag about the colour space: Aperio's RGB tiles carry no marker.
    tiles = JpegTiles(path, level, page, ycbcr=page.photometric == tifffile.PHOTOMETRIC.YCBCR)
    if tiles.restart_intervals:
        # Hamamatsu's layout is undocumented, so each file has to show that it is understood.
        x, y = level.extent.width // 2, level.extent.height // 2
        probe = Rect(x, y, x, y).grown(32, 32) & level.extent
        if not np.array_equal(read(tiles, probe), read(level, probe)):
            return None
    return tiles


def _without_preamble(jpeg: memoryview) -> memoryview:
    """What follows the start marker and the application segments, which may name a colour space."""
    start = len(_START)
    while b"\xff\xe0" <= bytes(jpeg[start : start + 2]) <= b"\xff\xef":
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4])
    return jpeg[start:]


class JpegTiles:
    """Any tile that is missing, or gives the decoder the least doubt, is left to `fallback` to draw or refuse."""

    def __init__(self, path: Path, fallback: Raster, page: tifffile.TiffPage, *, ycbcr: bool) -> None:
        self._path = path
        self.fallback = fallback
        self.extent = fallback.extent
        self.mpp = fallback.mpp
        self.tile = Rect.sized(page.tilewidth, page.tilelength)
        self.ycbcr = ycbcr
        # An NDPI level is one JPEG image, and its "tiles" are the runs between restart markers.
        self.restart_intervals = page.jpegheader is not None
        tables = memoryview(page.jpegheader or page.jpegtables or b"")
        shared = bytes(_without_preamble(tables)).removesuffix(_END)
        self._header = _START + _ADOBE + bytes([self.ycbcr]) + shared
        shape = self.grid_of(self.extent).shape
        self._offsets = np.array(page.dataoffsets, np.uint64).astype(np.int64).reshape(shape)
        self._sizes = np.array(page.databytecounts, np.uint64).astype(np.int64).reshape(shape)
        self._sound = np.zeros(shape, bool)

    def grid_of(self, rect: Rect) -> Rect:
        return rect.on_grid(self.tile.width, self.tile.height)

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        self.decode_into(rect, out, spread, shrink=1, fallback=self.fallback)

    def halved(self, fallback: Raster) -> Raster:
        """Decoded straight to half its size, which is less work. `fallback` is the same image, averaged down."""
        return fallback if self.tile.width % 2 or self.tile.height % 2 else Halved(self, fallback)

    def decode_into(self, rect: Rect, out: Rgb, spread: Spread, *, shrink: int, fallback: Raster) -> None:
        """`rect`, `out` and `fallback` are all of the image made `shrink` times smaller."""
        small = self.tile.on_grid(shrink)

        def read_band(band: Rect) -> None:
            scratch = np.empty((*small.shape, 3), np.uint8)
            for (column, row), jpeg in zip(band.points(), self._jpegs(self._numbers_in(band)), strict=True):
                tile = Rect.of_grid(column, row, small.width, small.height)
                part = tile & rect
                is_decoded = _decodes(jpeg, scratch) if shrink == 1 else _decodes_small(jpeg, self.tile, scratch)
                if is_decoded:
                    out[part.within(rect)] = scratch[part.within(tile)]
                else:
                    fallback.read_into(part, out[part.within(rect)], in_turn)

        spread(read_band, self._bands(rect.scaled(shrink)))

    def sound_jpegs(self, rect: Rect, spread: Spread) -> list[bytes] | None:
        """The tiles that `rect` touches as JPEG files, row by row, or None if any is missing or damaged.

        This serves decoders that would not notice damage.
        """
        grid = self.grid_of(rect)
        self.check([rect], spread)
        return self._jpegs(self._numbers_in(grid)) if self._sound[grid.slices].all() else None

    def check(self, rects: Iterable[Rect], spread: Spread, until: threading.Event | None = None) -> None:
        """Examine those of their tiles that are not yet known to be sound, from the top down."""
        grids = map(self.grid_of, rects)
        numbers = np.unique(np.concatenate([np.empty(0, np.intp), *map(self._numbers_in, grids)]))
        numbers = numbers[~self._sound.flat[numbers]]
        count = max(1, min(_CHECKED_PIXELS // self.tile.area, MOST_HEIGHT // self.tile.height))

        def check_some(start: int) -> None:
            if until and until.is_set():
                return
            some = numbers[start : start + count]
            jpegs = self._jpegs(some)
            if all_sound(jpegs, self.tile):
                self._sound.flat[some] = True
            else:
                scratch = np.empty((*self.tile.on_grid(_SMALLEST_SCALE).shape, 3), np.uint8)
                self._sound.flat[some] = [_decodes_small(jpeg, self.tile, scratch) for jpeg in jpegs]

        spread(check_some, range(0, len(numbers), count))

    def _bands(self, rect: Rect) -> list[Rect]:
        grid = self.grid_of(rect)
        rows = ceil_div(_BAND, self.tile.height)
        return [Rect(grid.left, top, grid.right, top + rows) & grid for top in range(grid.top, grid.bottom, rows)]

    def _numbers_in(self, grid: Rect) -> NDArray[np.intp]:
        """Tiles are numbered row by row."""
        firsts = np.arange(grid.top, grid.bottom) * self._sound.shape[1]
        return np.add.outer(firsts, np.arange(grid.left, grid.right)).ravel()

    def _jpegs(self, numbers: NDArray[np.intp]) -> list[bytes]:
        """Each tile as a JPEG file, or b"" where there is none. Tiles that follow each other are read at once."""
        jpegs = list[bytes]()
        try:
            with self._path.open("rb") as file:
                for run in self._runs(numbers):
                    offset = file.seek(run[0][0])
                    data = memoryview(file.read(run[-1][1] - offset))
                    available = offset + len(data)
                    for start, end in run:
                        jpegs.append(self._as_file(data[start - offset : end - offset]) if end <= available else b"")
        except (OSError, ValueError) as error:
            raise SlideError(
                f"Cannot read {self._path}: {error}.\nCheck the drive, or copy the slide again."
            ) from error
        return jpegs

    def _runs(self, numbers: NDArray[np.intp]) -> list[list[tuple[int, int]]]:
        """Where each tile starts and ends in the file, in groups of those that follow each other."""
        # No honest JPEG is this large, and a damaged size must not be allocated.
        most = 8 * self.tile.area + 2**20
        starts = self._offsets.flat[numbers]
        sizes = self._sizes.flat[numbers]
        ends = starts + np.where((sizes > 0) & (sizes <= most), sizes, 0)
        gaps = starts[1:] - ends[:-1]
        breaks = np.flatnonzero((gaps < 0) | (gaps > _MOST_GAP)) + 1
        cuts = [0, *breaks.tolist(), len(numbers)]
        spans = list(zip(starts.tolist(), ends.tolist(), strict=True))
        return [spans[first:last] for first, last in itertools.pairwise(cuts)]

    def _as_file(self, data: memoryview) -> bytes:
        if self.restart_intervals:
            ends_in_marker = _FIRST_RESTART <= bytes(data[-2:]) <= _END
            return b"".join([self._header, data[:-2], _END]) if ends_in_marker else b""
        return self._header + _without_preamble(data) if data[:2] == _START else b""


@dataclass(frozen=True)
class Halved:
    tiles: JpegTiles
    fallback: Raster

    @property
    def extent(self) -> Rect:
        return self.fallback.extent

    @property
    def mpp(self) -> Mpp:
        return self.fallback.mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        self.tiles.decode_into(rect, out, spread, shrink=2, fallback=self.fallback)
        # The half of an odd side ends in pixels that the tiles' padding would darken.
        whole = self.extent
        height, width = (side // 2 for side in self.tiles.extent.shape)
        for edge in (Rect(width, 0, whole.right, whole.bottom), Rect(0, height, whole.right, whole.bottom)):
            if part := edge & rect:
                self.fallback.read_into(part, out[part.within(rect)], spread)


def _decodes(jpeg: bytes, out: Rgb, **scaling: int) -> bool:
    """Whether `jpeg` fills `out` without a complaint from the decoder."""
    try:
        return bool(jpeg) and simplejpeg.decode_jpeg(jpeg, buffer=out, strict=True, **scaling).shape == out.shape
    except ValueError:
        return False


def _decodes_small(jpeg: bytes, tile: Rect, out: Rgb) -> bool:
    """Scaling hides the true size, so the header has to confirm it."""
    if not _decodes(jpeg, out, min_height=out.shape[0], min_width=out.shape[1]):
        return False
    height, width, colour_space, _ = simplejpeg.decode_jpeg_header(jpeg)
    return (height, width) == tile.shape and colour_space in ("RGB", "YCbCr")
