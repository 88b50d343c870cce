"""The acquisitions in each kind of IMC file."""

import logging
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from readimc import MCDFile, TXTFile

from multivstain.errors import MvsError, SlideError
from multivstain.slides.multiplex import read_array, read_multiplex
from multivstain.train.prepare.panel import Channel, Panel, mass_of, read_panel

SUFFIXES = (".mcd", ".txt", ".tif", ".tiff", ".npy")
# steinbock's recommended threshold, in counts.
HOT_PIXEL_COUNTS = 50

_DAMAGE = (OSError, ValueError, KeyError, IndexError)
# In an .mcd file, each pixel is a record of float32 values: x, y and z, and then its channels.
_COORDINATES = 3

log = logging.getLogger(__name__)


class NeverAcquiredError(MvsError):
    """A region was drawn, but the laser never ran over it."""


@dataclass(frozen=True)
class Pixels:
    """`values` are channels × height × width. Only `raw` ones are certain to be counts."""

    values: NDArray[Any]
    channels: Sequence[Channel]
    mpp: float | None = None
    raw: bool = False


@dataclass(frozen=True)
class Acquisition:
    """`number` is empty where the file holds one region and does not number it."""

    path: Path
    number: str
    description: str
    read: Callable[[], Pixels]

    def __str__(self) -> str:
        return f"{self.path}, acquisition {self.number}" if self.number else str(self.path)


def acquisitions_in(path: Path, *, panel: Panel | None = None, order: Sequence[str] | None = None) -> list[Acquisition]:
    """`order` names the channels of a file that does not name them itself."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise SlideError(f"{path} is no kind of IMC file that can be read.\nGive one of {', '.join(SUFFIXES)}.")
    if suffix == ".mcd":
        return _in_mcd(path)
    if suffix == ".txt":
        return [Acquisition(path, "", "", partial(_read_txt, path))]
    return [Acquisition(path, "", "", partial(_read_image, path, panel, order))]


def txt_copies(mcd: Path) -> dict[str, tuple[Path, str]]:
    """The instrument writes each acquisition again as NAME_DESCRIPTION_NUMBER.txt.

    This gives the file and the description for each number. A number that two files claim is left out.
    """
    pattern = re.compile(rf"{re.escape(mcd.stem)}_(?P<description>.*)_(?P<number>\d+)\.txt", re.IGNORECASE)
    neighbours = list(mcd.parent.iterdir())
    # The copies of NAME_2.mcd would pass for those of NAME.mcd.
    other_mcds = [path for path in neighbours if path.suffix.lower() == ".mcd" and len(path.stem) > len(mcd.stem)]
    other_prefixes = tuple(f"{path.stem}_" for path in other_mcds)
    claims: dict[str, list[tuple[Path, str]]] = {}
    for path in neighbours:
        match = pattern.fullmatch(path.name)
        if match and not path.name.startswith(other_prefixes):
            claims.setdefault(match["number"], []).append((path, match["description"]))
    return {number: claims[number][0] for number in sorted(claims, key=int) if len(claims[number]) == 1}


def without_hot_pixels(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    """A pixel far above all eight neighbours takes the highest of them."""
    ring = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
    highest = cv2.dilate(plane, ring, borderType=cv2.BORDER_REFLECT_101)
    return np.where(plane - highest > HOT_PIXEL_COUNTS, highest, plane).astype(np.float32)


def _in_mcd(path: Path) -> list[Acquisition]:
    try:
        with MCDFile(path) as file:
            found = [acquisition for slide in file.slides for acquisition in slide.acquisitions]
    except _DAMAGE as error:
        copies = txt_copies(path)
        if not copies:
            raise _unrecoverable(path, error) from error
        log.warning("%s is damaged, so its %d .txt files are read instead.", path, len(copies))
        return [Acquisition(path, number, text, partial(_read_txt, txt)) for number, (txt, text) in copies.items()]
    return [Acquisition(path, str(each.id), each.description or "", partial(_read_mcd, path, each)) for each in found]


def _read_mcd(path: Path, acquisition: Any) -> Pixels:
    start = int(acquisition.metadata.get("DataStartOffset", 0))
    end = int(acquisition.metadata.get("DataEndOffset", 0))
    txt, _ = txt_copies(path).get(str(acquisition.id), (None, ""))
    if end <= start and txt is None:
        raise NeverAcquiredError("never acquired")
    try:
        with MCDFile(path) as file, warnings.catch_warnings(action="ignore"):
            values = file.read_acquisition(acquisition)
        rows = _whole_rows(path, start, end, values)
    except _DAMAGE as error:
        if txt is None:
            raise _unrecoverable(f"Acquisition {acquisition.id} of {path}", error) from error
        log.warning("Acquisition %s of %s is damaged, and is recovered from %s.", acquisition.id, path, txt.name)
        return replace(_read_txt(txt), mpp=acquisition.pixel_size_x_um)
    return Pixels(values[:, :rows], _channels_of(acquisition), acquisition.pixel_size_x_um, raw=True)


def _whole_rows(path: Path, start: int, end: int, values: NDArray[np.float32]) -> int:
    """How many rows the records from byte `start` to `end` fill. It raises OSError if they leave a gap.

    readimc leaves zeros where pixels are missing, which would pass for no signal.
    """
    channels, _, width = values.shape
    record_length = _COORDINATES + channels
    count = (end - start) // (record_length * np.dtype(np.float32).itemsize)
    records = np.memmap(path, np.float32, "r", start, (count, record_length))
    x = records[:, 0]
    y = records[:, 1].astype(np.float64)
    has_no_gap = np.array_equal(np.sort(y * width + x), np.arange(count))
    rows = int(count // width)
    if not (rows and has_no_gap and np.isfinite(values).all()):
        raise OSError("some pixels are missing")
    return rows


def _read_txt(path: Path) -> Pixels:
    try:
        with TXTFile(path) as file, path.open("rb") as lines:
            channels = _channels_of(file)
            count = sum(bool(line.strip()) for line in lines) - 1
            if count < 1:
                raise NeverAcquiredError("never acquired")
            with warnings.catch_warnings(action="ignore"):
                values = file.read_acquisition(strict=False)
    except _DAMAGE as error:
        raise SlideError(f"Cannot read {path}: {error}.\nGive the .txt file as the instrument wrote it.") from error
    # A run that was stopped leaves its last row unfinished.
    height, width = values.shape[1:]
    whole = count >= height * width and np.isfinite(values[:, -1]).all()
    if not whole:
        values = values[:, :-1]
    if not values.size:
        raise NeverAcquiredError("never acquired")
    if count < values[0].size or not np.isfinite(values).all():
        raise SlideError(f"{path} is damaged: some pixels are missing.\nCopy it again, or leave it out.")
    return Pixels(values, channels, raw=True)


def _channels_of(acquisition: Any) -> list[Channel]:
    pairs = zip(acquisition.channel_names, acquisition.channel_labels, strict=True)
    return [Channel(tag, (label or "").strip() or tag) for tag, label in pairs]


def _unrecoverable(what: Path | str, error: Exception) -> SlideError:
    return SlideError(f"{what} is damaged: {error}.\nPut the instrument's .txt files beside it, or leave it out.")


def _read_image(path: Path, panel: Panel | None, order: Sequence[str] | None) -> Pixels:
    if path.suffix.lower() != ".npy" and _names_its_channels(path):
        image = read_multiplex(path)
        if image.markers:
            raise SlideError(f"{path} is already prepared.\nGive the raw file that it came from.")
        # imctools and napari-imc give the metal as the channel's fluorophore.
        tags = [fluor if mass_of(fluor) else name for fluor, name in zip(image.fluors, image.names, strict=True)]
        mpp = image.mpp[0] if image.mpp else None
        return Pixels(image.channels, list(map(Channel, tags, image.names, strict=True)), mpp)
    channels = _declared_channels(path, panel, order)
    # Transposed, a lone plane gains its channel axis in front.
    values = np.atleast_3d(read_array(path).T).T
    count = len(channels)
    is_npy = path.suffix.lower() == ".npy"
    # HistoPlexer stores channels last, and steinbock first.
    likely_axes = (2, 0) if is_npy else (0, 2)
    axes = [axis for axis in likely_axes if values.ndim == 3 and values.shape[axis] == count]
    if not axes:
        raise SlideError(
            f"{path} has the shape {values.shape}, which does not hold the {count} channels "
            f"{', '.join(channel.name for channel in channels)}.\nName all of its channels, in order, with --channels."
        )
    return Pixels(np.moveaxis(values, axes[0], 0), channels)


def _names_its_channels(path: Path) -> bool:
    try:
        with tifffile.TiffFile(path) as tiff:
            return bool(re.search(r"<(\w+:)?Channel\b[^>]*\bName=", tiff.ome_metadata or ""))
    except _DAMAGE as error:
        raise SlideError(f"Cannot read {path}: {error}.\nCopy it again, or leave it out.") from error


def _declared_channels(path: Path, panel: Panel | None, order: Sequence[str] | None) -> Sequence[Channel]:
    """steinbock writes the kept rows of its panel.csv in their order. ImcSegmentationPipeline sorts them by mass."""
    if order:
        return [Channel(name, name) for name in order]
    if listed := _listed_beside(path):
        return listed
    beside = [folder / "panel.csv" for folder in path.resolve().parents[:2] if (folder / "panel.csv").is_file()]
    own = read_panel(beside[0]) if beside else panel
    if own and own.is_steinbocks and (own.kept or beside):
        return own.kept or own.channels
    if own and own.kept and all(mass_of(channel.tag) for channel in own.kept):
        by_mass = sorted(own.kept, key=lambda channel: mass_of(channel.tag) or 0)
        if by_mass == list(own.kept):
            return by_mass
        raise SlideError(
            f"{path} does not name its channels, which may follow the panel's lines or the metals' masses.\n"
            f"If ImcSegmentationPipeline wrote it, put its {path.stem}.csv beside it, or pass "
            f"--channels {','.join(channel.tag for channel in by_mass)}"
        )
    raise SlideError(
        f"{path} does not name its channels, and markers are never matched by position.\n"
        "Name them all, in order, with --channels, or put steinbock's panel.csv beside the folder of images."
    )


def _listed_beside(path: Path) -> list[Channel]:
    """ImcSegmentationPipeline writes each stack's metal tags, one a line, to a table of the same name."""
    try:
        tags = path.with_suffix(".csv").read_text("utf-8-sig").split()
    except OSError, UnicodeDecodeError:
        return []
    return [Channel(tag, tag) for tag in tags] if all(map(mass_of, tags)) else []
