"""Reading any rectangle of one level of a TIFF, in memory that does not grow with the level."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray

from multivstain.errors import SlideError
from multivstain.geometry import Rect, ceil_div
from multivstain.slides.raster import Mpp, Raster, Rgb, read
from multivstain.slides.readers.bit_depth import Samples
from multivstain.slides.readers.opened import check_decodable, decoding
from multivstain.workers import Spread

Page = tifffile.TiffPage | tifffile.TiffFrame

_MAPPED_SIDE = 512
_SAMPLED_PIECES = 64
_SPOOLED_PIXELS = 2**22


def tags_of(page: Page) -> tifffile.TiffPage:
    """A page of a series may leave its tags to the first."""
    assert page.keyframe is not None
    return page.keyframe


class TiffLevel:
    """`pages` is one page of all samples, or three of one. A piece is a tile, a strip, or a square of raw pixels."""

    def __init__(self, pages: Sequence[Page], mpp: Mpp, samples: Samples) -> None:
        self.pages = pages
        self.mpp = mpp
        self._samples = samples
        first = tags_of(pages[0])
        self.extent = Rect.sized(first.imagewidth, first.imagelength)
        self._path = Path(first.parent.filehandle.path)
        self._is_raw = first.is_final and not first.is_tiled
        if first.is_tiled:
            self.piece = Rect.sized(first.tilewidth, first.tilelength)
        elif self._is_raw:
            self.piece = Rect.sized(_MAPPED_SIDE, _MAPPED_SIDE)
        else:
            self.piece = Rect.sized(first.imagewidth, first.rowsperstrip)
        check_decodable(self._path, self.piece.area)
        self._grid = self.extent.on_grid(self.piece.width, self.piece.height)

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        def read_piece(place: tuple[int, int]) -> None:
            piece = Rect.of_grid(*place, self.piece.width, self.piece.height)
            values = self._values(*place)
            part = piece & rect
            # A tile that was never scanned is white.
            out[part.within(rect)] = 255 if values is None else self._samples.as_rgb(values[part.within(piece)])

        spread(read_piece, rect.on_grid(self.piece.width, self.piece.height).points())

    def some_values(self) -> NDArray[Any]:
        """Pixels × samples, as stored, from all over the level."""
        chosen = np.random.default_rng(0).permutation(self._grid.area)[:_SAMPLED_PIECES]
        found = []
        for index in chosen.tolist():
            row, column = divmod(index, self._grid.width)
            piece = self._values(column, row)
            if piece is not None:
                found.append(piece[::4, ::4].reshape(-1, piece.shape[2]))
        return np.vstack(found or [np.zeros((1, 4), np.uint8)])

    def _values(self, column: int, row: int) -> NDArray[Any] | None:
        piece = Rect.of_grid(column, row, self.piece.width, self.piece.height) & self.extent
        first = row * self._grid.width + column
        planes = []
        with decoding(self._path):
            for page in self.pages:
                for plane in range(tags_of(page).shaped[0]):
                    index = first + plane * self._grid.area
                    if self._is_raw:
                        planes.append(np.array(_mapped(page)[plane, 0, *piece.slices]))
                    elif page.databytecounts[index]:
                        planes.append(_decoded(page, index)[: piece.height, : piece.width])
                    else:
                        return None
            return planes[0] if len(planes) == 1 else np.dstack(planes)


def _mapped(page: Page) -> NDArray[Any]:
    dtype = np.dtype(tags_of(page).dtype).newbyteorder(page.parent.byteorder)
    return np.memmap(page.parent.filehandle.path, dtype, "r", page.dataoffsets[0], tags_of(page).shaped)


def _decoded(page: Page, index: int) -> NDArray[Any]:
    with Path(page.parent.filehandle.path).open("rb") as file:
        file.seek(page.dataoffsets[index])
        data = file.read(page.databytecounts[index])
    tags = tags_of(page)
    if tags.compression == tifffile.COMPRESSION.JPEG and tags.bitspersample == 8:
        # tifffile's decoder fills in a damaged tile without a word.
        whole = page.jpegtables[:-2] + data[2:] if page.jpegtables else data
        simplejpeg.decode_jpeg(whole, strict=True, min_height=1, min_width=1)
    volume, _, _ = tags.decode(data, index, jpegtables=page.jpegtables)
    # Its first axis is depth, of which a slide has one plane.
    plane: NDArray[Any] = np.asarray(volume)[0]
    return plane


@dataclass(frozen=True)
class _Spooled:
    file: IO[bytes]
    extent: Rect
    mpp: Mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        out[...] = np.memmap(self.file, np.uint8, "r", shape=(*self.extent.shape, 3))[rect.slices]


def spooled(level: TiffLevel, stack: ExitStack) -> Raster:
    """Each window would decode its strips' whole width. So they are decoded once, into a nameless temporary file."""
    extent = level.extent
    rows = ceil_div(_SPOOLED_PIXELS, level.piece.area) * level.piece.height
    try:
        file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        for top in range(0, extent.height, rows):
            read(level, Rect(0, top, extent.width, top + rows) & extent).tofile(file)
    except OSError as error:
        raise SlideError(
            f"An untiled slide needs {3 * extent.area / 1e9:.1f} GB in {tempfile.gettempdir()}: {error}.\n"
            "Set TMPDIR to a folder with that much space."
        ) from error
    return _Spooled(file, extent, level.mpp)
