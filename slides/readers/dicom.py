"""DICOM slides: which files belong together, and reading those that OpenSlide refuses."""

import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from openslide import OpenSlideError

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import Mpp, Raster, Rgb
from multivstain.slides.readers.opened import Scan, check_sides, damaged, decoding, not_colour, scanner_name
from multivstain.slides.readers.openslide import open_vendor
from multivstain.slides.readers.signatures import is_dicom
from multivstain.workers import Spread

_READ_SIDE = 1024


def main_files(folder: Path) -> dict[Path, Path]:
    """For each file of a slide, the one that holds its finest level. A file that cannot be read stands for itself."""
    series, unreadable = _series_in(folder)
    mains = {path: path for path in unreadable}
    for each in series:
        mains |= dict.fromkeys(each.members, each.levels[0])
    return mains


def open_dicom(path: Path, stack: ExitStack) -> Scan:
    """`path` is the series' folder, or any one of its files."""
    files = _files_of(path)
    header = _header(files[0])
    check_sides(path, Rect.sized(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows))
    if header.SamplesPerPixel != 3:
        raise not_colour(path)
    scanner = scanner_name(header.get("Manufacturer"), header.get("ManufacturerModelName"))
    try:
        return replace(open_vendor(files[0], stack), files=files, scanner=scanner)
    except OpenSlideError:
        pass
    # It takes a second to import.
    from wsidicom import WsiDicom

    with warnings.catch_warnings(action="ignore"):
        slide = stack.enter_context(WsiDicom.open(files))

    def levels(mpp: Mpp) -> list[Raster]:
        found: list[Raster] = []
        for each in slide.levels:
            scale = 2**each.level
            extent = Rect.sized(*each.size.to_tuple())
            found.append(_Level(path, slide, each.level, extent, (mpp[0] * scale, mpp[1] * scale)))
        return found

    def profile() -> bytes | None:
        return next((each.get("ICCProfile") for each in header.get("OpticalPathSequence", ())), None)

    bounds = Rect.sized(*slide.size.to_tuple())
    mpp = (slide.mpp.width, slide.mpp.height)
    return Scan(files, bounds, mpp, levels, profile, scanner)


def _header(path: Path) -> pydicom.Dataset:
    with decoding(path), warnings.catch_warnings(action="ignore"):
        return pydicom.dcmread(path, stop_before_pixels=True, defer_size=4096)


@dataclass(frozen=True)
class _Series:
    """`levels` leaves out the label and the overview, and has the finest first."""

    members: list[Path]
    levels: list[Path]


def _series_in(folder: Path) -> tuple[list[_Series], list[Path]]:
    """The slides, and the files that cannot be read."""
    widths: dict[str, dict[Path, int]] = defaultdict(dict)
    unreadable = []
    for path in sorted(folder.glob("[!.]*")):
        if path.name.upper() == "DICOMDIR" or not (path.suffix.lower() == ".dcm" or is_dicom(path)):
            continue
        try:
            with decoding(path):
                series, width = _identity(path, path.stat().st_size, path.stat().st_mtime_ns)
            widths[series][path] = width
        except SlideError:
            unreadable.append(path)
    slides = []
    for width_of in widths.values():
        levels = [path for path, width in width_of.items() if width]
        if levels:
            levels.sort(key=width_of.__getitem__, reverse=True)
            slides.append(_Series(members=list(width_of), levels=levels))
    return slides, unreadable


@lru_cache(2**16)
def _identity(path: Path, *_state: int) -> tuple[str, int]:
    """Its series, and its width if it is a level. A folder of many slides is asked about once for each."""
    header = _header(path)
    with warnings.catch_warnings(action="ignore"):
        is_level = "VOLUME" in header.get("ImageType", ())
        width = header.TotalPixelMatrixColumns if is_level else 0
        return header.SeriesInstanceUID, width


def _files_of(path: Path) -> list[Path]:
    series, unreadable = _series_in(path if path.is_dir() else path.parent)
    # It might be the finest level, and the next would then be stained in its place.
    if unreadable and (len(series) < 2 or path in unreadable):
        raise damaged(path if path in unreadable else unreadable[0], "its DICOM header is not whole")
    series = [each for each in series if path.is_dir() or path in each.members]
    if not series:
        raise SlideError(f"{path} holds no whole-slide DICOM image.\nGive a slide, or the folder of one DICOM series.")
    if len(series) > 1:
        raise SlideError(f"{path} holds {len(series)} DICOM slides.\nGive one file of the slide that you mean.")
    return series[0].levels


@dataclass(frozen=True)
class _Level:
    path: Path
    slide: Any
    index: int
    extent: Rect
    mpp: Mpp

    def read_into(self, rect: Rect, out: Rgb, spread: Spread) -> None:
        def read_part(square: Rect) -> None:
            part = square & rect
            with decoding(self.path):
                region = self.slide.read_region((part.left, part.top), self.index, (part.width, part.height))
                out[part.within(rect)] = np.asarray(region)

        spread(read_part, rect.squares(_READ_SIDE))
