"""Opening a stain that `mvs-run` wrote, without reading its pixels."""

import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4
from xml.etree.ElementTree import ParseError

import msgspec
import numpy as np
import tifffile
from isal.igzip_lib import IsalError
from numpy.typing import NDArray

from multivstain.errors import SlideError
from multivstain.files import PathLike
from multivstain.geometry import Rect, ceil_div
from multivstain.slides.output.mask import Mask
from multivstain.slides.output.metadata import FULL_SCALE, Metadata, from_ome_xml
from multivstain.slides.output.tiles import TILE, decode_tile, level_pages

if TYPE_CHECKING:
    import dask.array

_CHUNK = 4 * TILE


@dataclass(frozen=True)
class Stained:
    """The file stays open until `close`, or the end of a `with` block."""

    metadata: Metadata
    _tiff: tifffile.TiffFile
    _pages: list[list[tifffile.TiffPage]]

    @cached_property
    def levels(self) -> list[dask.array.Array]:
        """Lazy arrays of markers × height × width, finest first."""
        return [_lazy(channels, self.metadata.dtype) for channels in zip(*self._pages, strict=True)]

    @property
    def extents(self) -> list[Rect]:
        """Of each level."""
        return [Rect.sized(page.imagewidth, page.imagelength) for page in self._pages[0]]

    @property
    def markers(self) -> list[str]:
        return [marker.name for marker in self.metadata.markers]

    @property
    def colours(self) -> list[str]:
        return [marker.colour for marker in self.metadata.markers]

    @property
    def scale(self) -> tuple[float, float]:
        """µm a pixel of the finest level, as (y, x)."""
        return self.metadata.mpp[1], self.metadata.mpp[0]

    @property
    def display_range(self) -> tuple[int, int]:
        """The pixel values for none and for full scale: the same for every marker and slide."""
        return 0, FULL_SCALE[self.metadata.dtype.name]

    @property
    def formulas(self) -> dict[str, str]:
        return self.metadata.formulas

    @property
    def provenance(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self.metadata.provenance))

    @property
    def mask(self) -> Mask:
        """Where the model ran. Elsewhere a zero means not stained, rather than negative."""
        return self.metadata.mask

    @property
    def napari_options(self) -> dict[str, Any]:
        """The keywords for `viewer.add_image(stain.levels, ...)`."""
        return {
            "channel_axis": 0,
            "multiscale": True,
            "name": self.markers,
            "colormap": self.colours,
            "scale": self.scale,
            "contrast_limits": [self.display_range] * len(self.markers),
        }

    def read(self, rect: Rect, channel: int, level: int = 0) -> NDArray[Any]:
        """A rectangle inside a level. Threads may call this at the same time."""
        return _read(self._pages[channel][level], rect)

    def close(self) -> None:
        self._tiff.close()

    def __enter__(self) -> Stained:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_stained(path: PathLike) -> Stained:
    """Open a stain: lazy pyramid levels, marker names, scale and provenance."""
    tiff = None
    try:
        tiff = tifffile.TiffFile(Path(path))
        first = tiff.pages.first
        extent = Rect.sized(first.imagewidth, first.imagelength)
        metadata = from_ome_xml(tiff.ome_metadata or "<none/>", extent, tiff.series[0].dtype)
        tiff.filehandle.set_lock(True)
        pages = level_pages(tiff)
        if len(pages) != len(metadata.markers):
            raise ValueError("some of its markers are missing")
        if any(len(page.databytecounts) != np.prod(page.chunked) for own in pages for page in own):
            raise ValueError("it is cut short")
        if len(set(map(len, pages))) > 1:
            raise ValueError("some of its levels are missing")
    except (OSError, ValueError, KeyError, IndexError, ParseError, struct.error, zlib.error) as error:
        if tiff is not None:
            tiff.close()
        raise SlideError(f"Cannot open {path}: {error}.\nGive an OME-TIFF that mvs-run wrote.") from error
    return Stained(metadata, tiff, pages)


def _lazy(channels: Sequence[tifffile.TiffPage], dtype: np.dtype[Any]) -> dask.array.Array:
    def planes(rect: Rect, channel: int) -> NDArray[Any]:
        return _read(channels[channel], rect)[None]

    return lazy_planes(planes, (len(channels), *channels[0].shape), dtype)


def lazy_planes(
    planes: Callable[[Rect, int], NDArray[Any]], shape: tuple[int, ...], dtype: np.dtype[Any], together: int = 1
) -> dask.array.Array:
    """An array of channels × height × width. `planes` gives a rectangle of `together` channels, from the one named."""
    import dask.array
    from dask.array.core import normalize_chunks

    def read(block_info: dict[Any, Any]) -> NDArray[Any]:
        (channel, _), (top, bottom), (left, right) = block_info[None]["array-location"]
        return planes(Rect(left, top, right, bottom), channel)

    chunks = normalize_chunks((together, _CHUNK, _CHUNK), shape)
    meta = np.empty((0, 0, 0), dtype)
    lazy: dask.array.Array = dask.array.map_blocks(read, chunks=chunks, dtype=dtype, meta=meta, name=uuid4().hex)
    return lazy


def _read(page: tifffile.TiffPage, rect: Rect) -> NDArray[Any]:
    out = np.empty(rect.shape, page.dtype)
    file = page.parent.filehandle
    columns = ceil_div(page.imagewidth, TILE)
    for column, row in rect.on_grid(TILE).points():
        index = row * columns + column
        tile = Rect.of_grid(column, row, TILE, TILE)
        with file.lock:
            file.seek(page.dataoffsets[index])
            data = file.read(page.databytecounts[index])
        part = tile & rect
        try:
            out[part.within(rect)] = decode_tile(data, out.dtype)[part.within(tile)]
        except (IsalError, ValueError) as error:  # type: ignore[misc]  # isal's stub declares an instance.
            raise SlideError(f"{file.path} is damaged.\nCopy it again, or stain the slide again.") from error
    return out
