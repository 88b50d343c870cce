"""Opening a stain that `mvs-run` wrote, without reading its pixels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import dask.array
import msgspec
import tifffile
import zarr

from multivstain.errors import SlideError
from multivstain.files import PathLike
from multivstain.geometry import Rect
from multivstain.slides.mask import Mask
from multivstain.slides.metadata import FULL_SCALE, Metadata, from_ome_xml


@dataclass(frozen=True)
class Stained:
    """`levels` are lazy arrays of markers × height × width, finest first.

    The file stays open until `close`, or the end of a `with` block.
    """

    levels: list[dask.array.Array]
    _metadata: Metadata
    _tiff: tifffile.TiffFile

    @property
    def markers(self) -> list[str]:
        return [marker.name for marker in self._metadata.markers]

    @property
    def colours(self) -> list[str]:
        return [marker.colour for marker in self._metadata.markers]

    @property
    def scale(self) -> tuple[float, float]:
        """µm a pixel of the finest level, as (y, x)."""
        return self._metadata.mpp[1], self._metadata.mpp[0]

    @property
    def display_range(self) -> tuple[int, int]:
        """The pixel values for none and for full scale: the same for every marker and slide."""
        return 0, FULL_SCALE[self._metadata.dtype.name]

    @property
    def formulas(self) -> dict[str, str]:
        return self._metadata.formulas

    @property
    def provenance(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self._metadata.provenance))

    @property
    def mask(self) -> Mask:
        """Where the model ran. Elsewhere a zero means not stained, rather than negative."""
        return self._metadata.mask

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

    def close(self) -> None:
        self._tiff.close()

    def __enter__(self) -> "Stained":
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
        levels = []
        for level in range(len(tiff.series[0].levels)):
            array = dask.array.from_zarr(zarr.open_array(tiff.series[0].aszarr(level=level), mode="r"))
            levels.append(array if array.ndim == 3 else array.reshape(len(metadata.markers), *array.shape[-2:]))
    except (OSError, ValueError, KeyError, IndexError, ParseError) as error:
        if tiff is not None:
            tiff.close()
        raise SlideError(f"Cannot open {path}: {error}.\nGive an OME-TIFF that mvs-run wrote.") from error
    return Stained(levels, metadata, tiff)
