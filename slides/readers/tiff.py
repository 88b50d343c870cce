"""The TIFFs that OpenSlide refuses or misreads: OME, untiled, deeper than 8 bits, or in other codecs."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.checks.pixel_size import UM_PER_UNIT, physical_size
from multivstain.slides.raster import Mpp, Raster, read
from multivstain.slides.readers.bit_depth import Samples, rgb_order
from multivstain.slides.readers.jpeg_tiles import JpegTiles, is_plain_jpeg
from multivstain.slides.readers.opened import (
    Scan,
    check_decodable,
    check_sides,
    damaged,
    level_mpp,
    not_colour,
    scanner_name,
)
from multivstain.slides.readers.openslide import quickhash_of
from multivstain.slides.readers.tiff_levels import Page, TiffLevel, spooled, tags_of
from multivstain.workers import in_turn

_OPENSLIDE_CODECS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.JPEG,
    COMPRESSION.PACKBITS,
    COMPRESSION.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE,
)
_APERIO_CODECS = (COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.APERIO_JP2000_YCBC)
_COLOUR = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
_UM_PER_RESUNIT: dict[int, float] = {RESUNIT.INCH: 25400, RESUNIT.CENTIMETER: 1e4}
# A label or an overview is smaller.
_LEAST_SCAN_SIDE = 4096


def check_headers(path: Path, tiff: tifffile.TiffFile) -> None:
    """OpenSlide believes them, and can bring the process down on what they claim."""
    pages = [tiff.pages.first] if tiff.is_ome else tiff.pages
    for page in pages:
        _check_header(path, page)


def suits_openslide(tiff: tifffile.TiffFile) -> bool:
    page = tiff.pages.first
    codecs = _OPENSLIDE_CODECS + (_APERIO_CODECS if page.is_svs else ())
    plain = page.is_tiled and page.dtype == np.uint8 and page.samplesperpixel == 3 and page.photometric in _COLOUR
    # Where tiles at the edge are missing, OpenSlide crops a plain TIFF, and QuPath does not.
    is_whole = page.is_svs or all(page.databytecounts)
    return plain and is_whole and not page.is_ome and page.compression in codecs


def open_tiff(path: Path, tiff: tifffile.TiffFile, stack: ExitStack) -> Scan:
    """The largest image in the file is the slide. The others are labels and overviews."""
    series = max(tiff.series, key=lambda each: _extent_of(each.keyframe).area)
    first = series.keyframe
    bounds = _extent_of(series.keyframe)
    pixels = _ome_pixels(tiff, bounds, path)
    order = _page_order(series, pixels, path)
    pyramid = [_pages_of(level, order, path) for level in series.levels]

    def levels(mpp: Mpp) -> list[Raster]:
        alpha = first.samplesperpixel == 4 and EXTRASAMPLE.UNSPECIFIED not in first.extrasamples
        premultiplied = EXTRASAMPLE.ASSOCALPHA in first.extrasamples
        samples = Samples(opaque=255 * alpha, premultiplied=premultiplied)
        if first.dtype != np.uint8:
            some = TiffLevel(pyramid[-1], mpp, samples).some_values()
            samples = Samples.judged_by(some, path, alpha=alpha, premultiplied=premultiplied)
        found = []
        for pages in pyramid:
            extent = _extent_of(tags_of(pages[0]))
            level = TiffLevel(pages, level_mpp(mpp, bounds, extent), samples)
            found.append(_quickest(path, level, stack))
        return found

    # An OME-TIFF may keep its channels in other files.
    holding = dict.fromkeys(Path(page.parent.filehandle.path) for page in pyramid[0])
    holding.pop(path.resolve(), None)
    claimed_mpp = _claimed_mpp(tiff, first) if pixels is None else (physical_size(pixels, path) or _resolution(first))
    return Scan(
        files=[path, *holding],
        bounds=bounds,
        claimed_mpp=claimed_mpp,
        levels=levels,
        profile=lambda: first.iccprofile,
        scanner=scanner_name(first.is_svs and "aperio", first.tags.valueof("Make"), first.tags.valueof("Model")),
        quickhash=quickhash_of(path) if first.is_tiled else None,
        objective=_objective(tiff),
    )


def _objective(tiff: tifffile.TiffFile) -> float | None:
    """As Aperio or OME-XML states it."""
    found = re.search(r'(?:AppMag = |NominalMagnification=")(\d+\.?\d*)', tiff.pages.first.description)
    return float(found[1]) if found else None


def _extent_of(page: tifffile.TiffPage) -> Rect:
    return Rect.sized(page.imagewidth, page.imagelength)


def _check_header(path: Path, page: Page) -> None:
    tags = tags_of(page)
    check_sides(path, _extent_of(tags))
    check_decodable(path, tags.tilewidth * tags.tilelength)
    if len(page.dataoffsets) < math.prod(tags.chunked):
        raise damaged(path, "it holds fewer tiles than its size needs")


def _ome_pixels(tiff: tifffile.TiffFile, bounds: Rect, path: Path) -> ElementTree.Element | None:
    """The element Pixels of the image that has these `bounds`. A file of several scans is refused."""
    images = ElementTree.fromstring(tiff.ome_metadata or "<none/>").findall("{*}Image/{*}Pixels")
    size = str(bounds.width), str(bounds.height)
    own = next((each for each in images if (each.get("SizeX"), each.get("SizeY")) == size), None)
    stated = None if own is None else own.get("PhysicalSizeX")
    alike = [each for each in images if stated and each.get("PhysicalSizeX") == stated]
    # Some converters give a label the slide's own pixel size.
    least_width = min(bounds.width / 2, _LEAST_SCAN_SIDE)
    scenes = [each for each in alike if int(each.get("SizeX", 0)) > least_width]
    if len(scenes) > 1:
        raise SlideError(f"{path} holds {len(scenes)} scans.\nExport each to a file of its own.")
    return own


def _page_order(series: tifffile.TiffPageSeries, pixels: ElementTree.Element | None, path: Path) -> list[int]:
    """Which pages hold red, green and blue. Some converters store them as three channels."""
    page = series.keyframe
    if page.samplesperpixel in (3, 4) and page.photometric in _COLOUR:
        if len(series) > 1:
            raise SlideError(f"{path} holds {len(series)} planes, such as focal planes.\nExport the sharpest alone.")
        return [0]
    if page.samplesperpixel == 1 and series.sizes.get("C") == len(series) == 3:
        if pixels is not None:
            return rgb_order([channel.get("Name", "") for channel in pixels.iterfind("{*}Channel")], path)
        if (imagej := page.parent.imagej_metadata) is not None:
            return rgb_order(list(map(_colour_of, imagej.get("LUTs", ()))), path)
    raise not_colour(path)


def _colour_of(lut: NDArray[np.uint8]) -> str:
    """ImageJ shows each channel of a composite through a table of colours."""
    return "".join(letter for letter, brightest in zip("rgb", lut[:, -1], strict=True) if brightest)


def _pages_of(level: tifffile.TiffPageSeries, order: Sequence[int], path: Path) -> list[Page]:
    pages = []
    for index in order:
        page = level[index]
        if page is None:
            raise damaged(path, "a plane is missing")
        _check_header(path, page)
        end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if end > page.parent.filehandle.size:
            raise damaged(path, "some of its pixels lie beyond the end of the file")
        pages.append(page)
    return pages


def _quickest(path: Path, level: TiffLevel, stack: ExitStack) -> Raster:
    """The same level, in the form that is quickest to read."""
    page = tags_of(level.pages[0])
    if not page.is_tiled:
        return level if page.is_final else spooled(level, stack)
    if level.pages != [page] or not is_plain_jpeg(level, page):
        return level
    # Here the tag RGB often stands over JPEG's usual YCbCr. One tile, decoded both ways, shows which it is.
    row, column = divmod(int(np.argmax(page.databytecounts)), page.chunked[1])
    probe = Rect.of_grid(column, row, page.tilewidth, page.tilelength) & level.extent
    for ycbcr in (True, False):
        tiles = JpegTiles(path, level, page, ycbcr=ycbcr)
        if tiles.sound_jpegs(probe, in_turn) and np.array_equal(read(tiles, probe), read(level, probe)):
            return tiles
    return level


def _claimed_mpp(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Mpp | None:
    if page.is_svs and (found := re.search(r"\|\s*MPP = ([\d.]+)", page.description)):
        return float(found[1]), float(found[1])
    imagej_unit = (tiff.imagej_metadata or {}).get("unit", "")
    return _resolution(page, UM_PER_UNIT.get(imagej_unit))


def _resolution(page: tifffile.TiffPage, unit_um: float | None = None) -> Mpp | None:
    unit_um = unit_um or _UM_PER_RESUNIT.get(page.resolutionunit)
    x, y = page.resolution
    return (unit_um / x, unit_um / y) if unit_um and x and y and "XResolution" in page.tags else None
