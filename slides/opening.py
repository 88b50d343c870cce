"""Opening an H&E image of any kind, whole slide or region, as pyramid levels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from openslide import lowlevel

from multivstain.slides.images import OME_SUFFIXES, read_rgb, stated_mpp
from multivstain.slides.pixel_size import checked_mpp
from multivstain.slides.raster import ArrayRaster, Raster
from multivstain.slides.slide import Slide


@contextmanager
def open_he(
    path: Path, mpp: float | None, *, field_um: tuple[float, float] | None = None, option: str = "the column he_mpp"
) -> Iterator[Sequence[Raster]]:
    """`mpp` overrides the file. A region that states no pixel size has one if it is known to show `field_um`."""
    if lowlevel.detect_vendor(path) and not path.name.lower().endswith(OME_SUFFIXES):
        with Slide(path, mpp=mpp, option=option) as slide:
            yield slide.levels
        return
    pixels = read_rgb(path)
    implied = field_um and (field_um[0] / pixels.shape[1], field_um[1] / pixels.shape[0])
    yield [ArrayRaster(pixels, checked_mpp(stated_mpp(path) or implied, mpp, name=str(path), option=option))]
