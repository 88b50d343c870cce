"""Decoding a TIFF's JPEG tiles directly: OpenSlide's pixels, several times as fast."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile

from multivstain.errors import SlideError
from multivstain.geometry import Rect, ceil_div
from multivstain.slides.raster import Mpp, Raster, Rgb, Spread, in_turn, read

_START, _END = b"\xff\xd8", b"\xff\xd9"
# An Adobe segment, less its last byte: 0 where the samples are RGB, 1 where they are YCbCr.
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_COLOUR_SPACES = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
# Pixel rows for one worker. NDPI's tiles are only 8 high.
_BAND = 200
# JPEG can be decoded at an eighth of its size, which still reads every bit of it.
_SMALLEST_SCALE = 8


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


def _direct(path: Path, level: Raster, pages: Sequence[tifffile.TiffPage]) -> "JpegTiles | None":
    matching = [page for page in pages if page.shape == (*level.extent.shape, 3)]
    # Among pages of one size, such as focal planes, the choice is OpenSlide's.
    if len(matching) != 1 or not is_plain_jpeg(level, page := matching[0]):
        return None
    # Like OpenSlide, believe the TIFF tag about the colour space: Aperio's RGB tiles carry no marker.
    tiles = JpegTiles(path, level, page, ycbcr=page.photometric == tifffile.PHOTOMETRIC.YCBCR)
    if tiles.restart_intervals:
        # Hamamatsu's layout is undocumented, so each file has to show that it is understood.
        x, y = level.extent.width // 2, level.extent.height // 2
        probe = Rect(x, y, x, y).grown(32, 32) & level.extent
        if not np.array_equal(read(tiles, probe), read(level, probe)):
            return None
    return tiles


def _without_preamble(jpeg: bytes) -> bytes:
    """What follows the start marker and the application segments, which may name a colour space."""
    start = len(_START)
    while b"\xff\xe0" <= jpeg[start : start + 2] <= b"\xff\xef":
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4])
    return jpeg[start:]


class JpegTiles:
    """Any tile that is missing, or gives the decoder the least doubt, is left to `fallback` to draw or refuse."""

    def __init__(self, path: Path, fallback: Raster, page: tifffile.TiffPage, *, ycbcr: bool) -> None:
        self._path, self.fallback = path, fallback
        self.extent, self.mpp = fallback.extent, fallback.mpp
        self.tile = Rect.sized(page.tilewidth, page.tilelength)
        self.ycbcr = ycbcr
        # An NDPI level is one JPEG image, and its "tiles" are the runs between restart markers.
        self.restart_intervals = page.jpegheader is not None
        shared = _without_preamble(page.jpegheader or page.jpegtables or b"").removesuffix(_END)
        self._header = _START + _ADOBE + bytes([self.ycbcr]) + shared
        shape = self.grid_of(self.extent).shape
        self._offsets = np.array(page.dataoffsets, np.uint64).reshape(shape)
        self._sizes = np.array(page.databytecounts, np.uint64).reshape(shape)
        self._sound = np.zeros(shape, bool)

    def grid_of(self, rect: Rect) -> Rect:
        return rect.on_grid(self.tile.width, self.tile.height)

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        self.decode_into(rect, out, spread, shrink=1, fallback=self.fallback)

    def halved(self, fallback: Raster) -> Raster:
        """Decoded straight to half its size, which is less work. `fallback` is the same image, averaged down."""
        return fallback if self.tile.width % 2 or self.tile.height % 2 else _Halved(self, fallback)

    def decode_into(self, rect: Rect, out: Rgb, spread: Spread, *, shrink: int, fallback: Raster) -> None:
        """`rect`, `out` and `fallback` are all of the image made `shrink` times smaller."""
        small = self.tile.on_grid(shrink)

        def read_band(band: Rect) -> None:
            scratch = np.empty((*small.shape, 3), np.uint8)
            for (column, row), jpeg in zip(band.points(), self._jpegs(band), strict=True):
                tile = Rect.cell(column, row, small.width, small.height)
                part = tile & rect
                if _decodes(jpeg, scratch) if shrink == 1 else _decodes_small(jpeg, self.tile, scratch):
                    out[part.within(rect)] = scratch[part.within(tile)]
                else:
                    fallback.read_into(part, out[part.within(rect)], in_turn)

        spread(read_band, self._bands(rect.scaled(shrink)))

    def sound_jpegs(self, rect: Rect, spread: Spread) -> list[bytes] | None:
        """The tiles that `rect` touches as JPEG files, row by row, or None if any is missing or damaged.

        This serves decoders that would not notice damage. Each tile is examined once.
        """

        def gather(band: Rect) -> list[bytes]:
            scratch = np.empty((*self.tile.on_grid(_SMALLEST_SCALE).shape, 3), np.uint8)
            jpegs = self._jpegs(band)
            for (column, row), jpeg in zip(band.points(), jpegs, strict=True):
                self._sound[row, column] = self._sound[row, column] or _decodes_small(jpeg, self.tile, scratch)
            return jpegs

        jpegs = [jpeg for band in spread(gather, self._bands(rect)) for jpeg in band]
        return jpegs if self._sound[self.grid_of(rect).slices].all() else None

    def _bands(self, rect: Rect) -> list[Rect]:
        grid, rows = self.grid_of(rect), ceil_div(_BAND, self.tile.height)
        return [Rect(grid.left, top, grid.right, top + rows) & grid for top in range(grid.top, grid.bottom, rows)]

    def _jpegs(self, grid: Rect) -> list[bytes]:
        """Each tile as a JPEG file, or b"" where there is none."""
        # No honest JPEG is this large, and a damaged size must not be allocated.
        most = 8 * self.tile.area + 2**20
        offsets, sizes = (array[grid.slices].ravel().tolist() for array in (self._offsets, self._sizes))
        jpegs = []
        try:
            # A row's tiles nearly always follow each other, so one buffer's worth saves many system calls.
            with self._path.open("rb", buffering=min(sum(sizes[: grid.width]), most) + 2) as file:
                for offset, size in zip(offsets, sizes, strict=True):
                    file.seek(offset)
                    data = file.read(min(size, most))
                    jpegs.append(self._as_file(data) if len(data) == size else b"")
        except (OSError, ValueError) as error:
            raise SlideError(
                f"Cannot read {self._path}: {error}.\nCheck the drive, or copy the slide again."
            ) from error
        return jpegs

    def _as_file(self, data: bytes) -> bytes:
        if self.restart_intervals:
            return self._header + data[:-2] + _END if b"\xff\xd0" <= data[-2:] <= _END else b""
        return self._header + _without_preamble(data) if data.startswith(_START) else b""


@dataclass(frozen=True)
class _Halved:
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
