"""Decoding a TIFF's JPEG tiles directly: OpenSlide's pixels, several times as fast."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import Mpp, Raster, Rgb, Spread, in_turn

_START, _END = b"\xff\xd8", b"\xff\xd9"
# An Adobe segment, less its last byte: 0 where the samples are RGB, 1 where they are YCbCr.
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_TRANSFORMS = {tifffile.PHOTOMETRIC.RGB: b"\x00", tifffile.PHOTOMETRIC.YCBCR: b"\x01"}


def with_direct_decoding(path: Path, levels: Sequence[Raster]) -> list[Raster]:
    """Replace each of OpenSlide's `levels` that is a page of plain JPEG tiles."""
    try:
        with tifffile.TiffFile(path) as tiff:
            pages = [page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]
            return [_direct(path, level, pages) or level for level in levels]
    except tifffile.TiffFileError:
        return list(levels)


def _direct(path: Path, level: Raster, pages: Sequence[tifffile.TiffPage]) -> "JpegTiles | None":
    matching = [page for page in pages if page.shape == (*level.extent.shape, 3)]
    # Among pages of one size, such as focal planes, the choice is OpenSlide's.
    if len(matching) != 1:
        return None
    page = matching[0]
    grid = level.extent.on_grid(page.tilewidth, page.tilelength)
    plain = page.compression == tifffile.COMPRESSION.JPEG and page.bitspersample == 8
    if not plain or page.photometric not in _TRANSFORMS:
        return None
    if not grid.area == len(page.dataoffsets) == len(page.databytecounts):
        return None
    # Like OpenSlide, believe the TIFF tag about the colour space: Aperio's RGB tiles carry no marker.
    tables = _without_preamble(page.jpegtables).removesuffix(_END) if page.jpegtables else b""
    header = _START + _ADOBE + _TRANSFORMS[tifffile.PHOTOMETRIC(page.photometric)] + tables
    offsets, sizes = (np.array(tag, np.uint64).reshape(grid.shape) for tag in (page.dataoffsets, page.databytecounts))
    return JpegTiles(path, level, page.tilewidth, page.tilelength, header, offsets, sizes)


def _without_preamble(jpeg: bytes) -> bytes:
    """What follows the start marker and the application segments, which may name a colour space."""
    start = len(_START)
    while jpeg[start : start + 2] >= b"\xff\xe0" and jpeg[start + 1] <= 0xEF:
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4])
    return jpeg[start:]


@dataclass(frozen=True)
class JpegTiles:
    """Any tile that is missing, or gives the decoder the least doubt, is left to OpenSlide to draw or refuse."""

    path: Path
    openslide_level: Raster
    tile_width: int
    tile_height: int
    header: bytes
    offsets: NDArray[np.uint64]
    sizes: NDArray[np.uint64]

    @property
    def extent(self) -> Rect:
        return self.openslide_level.extent

    @property
    def mpp(self) -> Mpp:
        return self.openslide_level.mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        grid = rect.on_grid(self.tile_width, self.tile_height)

        def read_row(row: int) -> None:
            scratch = np.empty((self.tile_height, self.tile_width, 3), np.uint8)
            for column, jpeg in enumerate(self._raw_tiles(row, slice(grid.left, grid.right)), grid.left):
                tile = Rect.cell(column, row, self.tile_width, self.tile_height)
                part = tile & rect
                if self._decoded(jpeg, scratch):
                    out[part.within(rect)] = scratch[part.within(tile)]
                else:
                    self.openslide_level.read_into(part, out[part.within(rect)], in_turn)

        spread(read_row, range(grid.top, grid.bottom))

    def _raw_tiles(self, row: int, columns: slice) -> list[bytes]:
        # No honest JPEG is this large, and a damaged size must not be allocated.
        most = 8 * self.tile_width * self.tile_height + 2**20
        tiles = []
        try:
            with self.path.open("rb", buffering=0) as file:
                for offset, size in zip(
                    self.offsets[row, columns].tolist(), self.sizes[row, columns].tolist(), strict=True
                ):
                    file.seek(offset)
                    data = file.read(min(size, most))
                    tiles.append(data if len(data) == size else b"")
        except (OSError, OverflowError) as error:
            raise SlideError(f"Cannot read {self.path}: {error}.\nCheck the drive, or copy the slide again.") from error
        return tiles

    def _decoded(self, jpeg: bytes, out: Rgb) -> bool:
        if not jpeg.startswith(_START):
            return False
        try:
            pixels = simplejpeg.decode_jpeg(self.header + _without_preamble(jpeg), buffer=out, strict=True)
        except ValueError:
            return False
        return bool(pixels.shape == out.shape)
