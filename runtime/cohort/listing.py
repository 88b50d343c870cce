"""From the files, folders and tables that the user names to a list of slides."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tifffile

from multivstain.errors import MvsError
from multivstain.files import PathLike, bare_name
from multivstain.runtime.outputs import TIFF_SUFFIXES
from multivstain.slides.multiplex import SOFTWARE
from multivstain.slides.readers.openslide import companions_of
from multivstain.slides.readers.signatures import FOREIGN, is_dicom, is_zarr
from multivstain.slides.slide import Slide
from multivstain.tables import TABLE_SUFFIXES, read_table

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
_SCANS = (
    *TIFF_SUFFIXES,
    *(".svs", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".bif", ".svslide", ".czi", ".qptiff", ".avs"),
    # These cannot be read. They are listed so that the summary says so, and no slide is silently left out.
    *FOREIGN,
)
_SIDECAR = re.compile(r"(^|[\W_])(label|macro|thumb|thumbnail|preview|overview)$", re.IGNORECASE)
_COLUMNS = {
    "slide": ("he", "path", "file", "filename", "image"),
    "mpp": ("he_mpp", "pixel_size", "pixel_size_um"),
    "roi": ("roi_file", "geojson"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """One slide of the list. Its output is named after `called`. With a `problem`, it has failed already.

    An `mpp` that `is_shared` by many slides is no statement about this one.
    """

    slide: Path
    called: Path
    mpp: float | None = None
    roi: Path | None = None
    problem: str = ""
    is_shared: bool = False

    def pixel_size(self) -> float | None:
        """What is to replace the size that the slide states, if anything is."""
        if self.is_shared:
            with Slide(self.slide) as slide:
                if slide.states_sound_size:
                    log.info("%s states %.3g µm per pixel, which is kept in spite of --mpp.", self.slide, slide.mpp[0])
                    return None
        return self.mpp


def list_slides(given: Sequence[PathLike], *, mpp: float | None, roi: Path | None) -> dict[str, Entry]:
    """Each slide once, by a key that is the same in every run. `mpp` and `roi` serve where a table gives none."""
    paths = [Path(each) for each in given]
    listed: dict[tuple[Path, Path | None], Entry] = {}
    series = _Series()
    for path in paths:
        for entry in _entries_in(path):
            own = replace(entry, roi=entry.roi or roi)
            if own.mpp is None and mpp is not None:
                own = replace(own, mpp=mpp, is_shared=True)
            key = series.main_file(own.slide), own.roi and own.roi.resolve()
            if key not in listed:
                listed[key] = own
            elif listed[key].mpp != own.mpp:
                listed[key] = replace(listed[key], problem=f"{own.slide} is listed with two pixel sizes.\nKeep one.")
    entries = _by_lasting_key(listed)
    if mpp is not None and len(entries) == 1 and not any(map(_is_many, paths)):
        return {key: replace(entry, is_shared=False) for key, entry in entries.items()}
    return entries


def _entries_in(path: Path) -> list[Entry]:
    found = list(_from_table(path) if _is_table(path) else _from_path(path))
    if not found:
        raise MvsError(f"{path} holds no slide.\nGive slides, folders of them, or a table with the column slide.")
    return found


def _by_lasting_key(listed: dict[tuple[Path, Path | None], Entry]) -> dict[str, Entry]:
    """A slide is known by its path. If it is listed with several ROIs, each adds its own to the key and the name."""
    times = Counter(slide for slide, _ in listed)
    entries = {}
    for (slide, own_roi), entry in listed.items():
        if own_roi and times[slide] > 1:
            called = entry.called.absolute().with_name(f"{bare_name(entry.called)}_{own_roi.stem}{slide.suffix}")
            entries[f"{slide}|{own_roi}"] = replace(entry, called=called)
        else:
            entries[str(slide)] = entry
    return entries


def _is_many(path: Path) -> bool:
    """A table, or a folder that is not itself a slide, may list one slide today and more tomorrow."""
    is_folder_of_files = os.path.isdir(path) and not is_zarr(path) and not any(map(is_dicom, path.iterdir()))  # noqa: PTH112
    return is_folder_of_files or _is_table(path)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


class _Series:
    """Any file of a DICOM series stands for its finest level. Each folder is read once."""

    def __init__(self) -> None:
        self._main: dict[Path, dict[Path, Path]] = {}

    def main_file(self, path: Path) -> Path:
        path = path.parent.resolve() / path.name
        if not is_dicom(path):
            return path.resolve()
        from multivstain.slides.readers.dicom import main_files

        if path.parent not in self._main:
            self._main[path.parent] = main_files(path.parent)
        return self._main[path.parent].get(path, path).resolve()


def _from_table(table: Path) -> Iterator[Entry]:
    for row in read_table(table, required=(), present=["slide"], aliases=_COLUMNS):
        slide = row.path("slide")
        roi = row.path("roi") if row.text("roi") else None
        try:
            if not row.text("slide"):
                slide = table.with_name(f"line {row.line} of {table.stem}")
                raise row.error("column slide is empty.\nFill it in, or remove the line.")
            mpp = row.number("mpp")
            # A folder without slides stays on the list, so that its line fails in plain sight.
            for entry in list(_from_path(slide)) or [Entry(slide, slide)]:
                yield replace(entry, mpp=mpp, roi=roi)
        except MvsError as error:
            yield Entry(slide, slide, problem=str(error))


def _from_path(path: Path) -> Iterator[Entry]:
    if not os.path.isdir(path) or is_zarr(path):  # noqa: PTH112  # It never raises.
        yield Entry(path, path)
        return
    seen = set()
    unreadable = list[OSError]()
    for parent, subfolders, names in os.walk(path, onerror=unreadable.append, followlinks=True):
        folder = Path(parent)
        # Links can lead in a circle.
        if folder.resolve() in seen:
            subfolders.clear()
            continue
        seen.add(folder.resolve())
        files = [folder / name for name in sorted(names) if not name.startswith(".")]
        # A MIRAX slide keeps its pixels in a folder of its own name.
        mirax_folders = {file.stem for file in files if file.suffix.lower() == ".mrxs"}
        visible = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        candidates = [name for name in visible if name not in mirax_folders]
        zarr_stores = [name for name in candidates if is_zarr(folder / name)]
        # The walk enters only those that stay in its list.
        subfolders[:] = [name for name in candidates if name not in zarr_stores]
        yield from (Entry(folder / name, folder / name) for name in zarr_stores)
        yield from _in_folder(folder, files)
    for error in unreadable:
        folder = Path(error.filename)
        yield Entry(folder, folder, problem=f"Cannot read {folder}: {error.strerror}.\nCheck its permissions.")


def _in_folder(folder: Path, files: Sequence[Path]) -> list[Entry]:
    """The slides among a folder's own files, without their labels, thumbnails and stains."""
    scans = [file for file in files if file.suffix.lower() in _SCANS]
    companions = {companion for scan in scans for companion in companions_of(scan)}
    names = {name.casefold() for scan in scans for name in (scan.name, bare_name(scan))}

    def is_slide(file: Path) -> bool:
        suffix = file.suffix.lower()
        if suffix in _PICTURES and (file in companions or file.stem.casefold() in names):
            return False
        if suffix in (*_PICTURES, *TIFF_SUFFIXES):
            return not _SIDECAR.search(bare_name(file)) and not _is_ours(file)
        return suffix in _SCANS

    slides = list(filter(is_slide, files))
    left_out = [file for file in files if file.suffix.lower() in (*_PICTURES, *_SCANS) and file not in slides]
    if left_out:
        log.info("Passing over %d sidecars and stains in %s, such as %s.", len(left_out), folder, left_out[0].name)
    others = [file for file in files if file.suffix.lower() not in (*_PICTURES, *_SCANS)]
    if not any(file.suffix.lower() == ".dcm" or is_dicom(file) for file in others):
        return [Entry(slide, slide) for slide in slides]
    from multivstain.slides.readers.dicom import main_files

    series = sorted(set(main_files(folder).values()))
    # A series' files have meaningless names, so one that has a folder to itself takes the folder's.
    if len(series) == 1 and not slides:
        return [Entry(series[0], folder)]
    return [Entry(slide, slide) for slide in slides + series]


def _is_ours(file: Path) -> bool:
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return False
    try:
        with tifffile.TiffFile(file) as tiff:
            return tiff.pages.first.software == SOFTWARE
    except Exception:  # Opening it as a slide will tell what is wrong.
        return False
