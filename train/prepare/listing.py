"""Tables for a user to fill in: the acquisitions in some files, and each channel's signal-to-noise."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from skimage.filters import threshold_otsu

from multivstain.errors import MvsError
from multivstain.files import PathLike
from multivstain.progress import Progress
from multivstain.staging import staged
from multivstain.tables import read_table, write_table
from multivstain.train.prepare.imc import (
    Acquisition,
    NeverAcquiredError,
    acquisitions_in,
    txt_copies,
    without_hot_pixels,
)
from multivstain.train.prepare.panel import Channel, read_panel
from multivstain.train.prepare.sources import ALIASES, Opener, chosen_acquisitions

_COLUMNS = ("he", "imc", "patient", "acquisition", "sample", "stratum", "hint", "he_mpp")
_ACQUISITIONS = "acquisitions.csv"
_CHANNELS = "channels.csv"
_TEXT_HEADER = b"Start_push"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listed:
    """Filled in, `acquisitions` is a table for `prepare`, and `channels` a panel."""

    acquisitions: Path
    channels: Path
    count: int


def list_acquisitions(
    source: PathLike,
    out: PathLike,
    *,
    panel: PathLike | None = None,
    channels: Sequence[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Listed:
    """`source` is an IMC file, a folder of them, or a table with the column imc."""
    source = Path(source)
    folder = Path(out)
    given = read_panel(Path(panel)) if panel else None
    opener = cache(partial(acquisitions_in, panel=given, order=channels))
    found = _acquisitions_of(source, opener, folder)
    if not found:
        raise MvsError(f"There is no IMC file in {source}.\nGive an .mcd file, a folder of them, or a table.")
    lines = []
    sums = defaultdict[Channel, list[NDArray[np.float64]]](list)
    inputs = [source, Path(panel)] if panel else [source]
    with (
        staged(folder, [_ACQUISITIONS, _CHANNELS], overwrite=overwrite, inputs=inputs) as scratch,
        Progress("list", len(found), "regions", shown=progress) as bar,
    ):
        for acquisition, cells in found:
            bar.advance(1)
            try:
                pixels = acquisition.read()
            except NeverAcquiredError:
                log.warning("Skipped %s: never acquired.", acquisition)
                continue
            for channel, plane in zip(pixels.channels, pixels.values, strict=True):
                named = given.renamed(channel) if given else channel
                cleaned = without_hot_pixels(plane) if pixels.raw else plane
                sums[named].append(_signal_and_background(cleaned))
            known = {
                "imc": _relative(acquisition.path, folder),
                "acquisition": acquisition.number,
                "description": acquisition.description,
                "width_px": pixels.values.shape[2],
                "height_px": pixels.values.shape[1],
            }
            lines.append(cells | known)
        write_table(scratch / _ACQUISITIONS, lines, _COLUMNS)
        write_table(scratch / _CHANNELS, (_channel_line(channel, parts) for channel, parts in sums.items()))
    return Listed(folder / _ACQUISITIONS, folder / _CHANNELS, len(lines))


def _acquisitions_of(source: Path, opener: Opener, folder: Path) -> list[tuple[Acquisition, dict[str, str]]]:
    """Each comes with the cells of its row, if `source` is a table. Paths in them are made relative to `folder`."""
    found: list[tuple[Acquisition, dict[str, str]]] = []
    if source.suffix.lower() not in (".csv", ".tsv"):
        for path in _imc_files(source):
            found += [(acquisition, {}) for acquisition in opener(path)]
        return found
    for row in read_table(source, required=["imc"], aliases=ALIASES):
        cells = dict(row.cells)
        for column in ("he", "hint", "mask", "nuclei"):
            if row.text(column) and row.path(column).is_file():
                cells[column] = _relative(row.path(column), folder)
        found += [(acquisition, cells) for acquisition in chosen_acquisitions(row, opener)]
    return found


def _relative(path: Path, folder: Path) -> str:
    """No relative path leads to another drive, so there it stays absolute."""
    path = path.resolve()
    folder = folder.resolve()
    if path.drive != folder.drive:
        return path.as_posix()
    return Path(os.path.relpath(path, folder)).as_posix()


def _imc_files(source: Path) -> list[Path]:
    """Raw files, less the .txt copies of an .mcd. Images count only where there is no raw file."""
    if not source.is_dir():
        return [source] if source.is_file() else []
    files = sorted(path for path in source.rglob("*") if path.is_file() and not path.name.startswith("."))
    mcds = [path for path in files if path.suffix.lower() == ".mcd"]
    copies = {txt for mcd in mcds for txt, _ in txt_copies(mcd).values()}
    texts = [path for path in files if path.suffix.lower() == ".txt" and path not in copies and _is_imc_text(path)]
    images = [path for path in files if path.suffix.lower() in (".tif", ".tiff", ".npy")]
    # steinbock keeps masks beside its folder of images.
    return sorted(mcds + texts) or [path for path in images if path.parent.name == "img"] or images


def _is_imc_text(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_TEXT_HEADER)) == _TEXT_HEADER


def _signal_and_background(plane: NDArray[Any]) -> NDArray[np.float64]:
    """The count and the sum of the pixels above Otsu's threshold on arcsinh counts, and of the rest."""
    compressed = np.arcsinh(plane.astype(np.float32))
    signal = compressed > threshold_otsu(compressed)  # type: ignore[no-untyped-call]
    return np.array([(part.size, part.sum(dtype=np.float64)) for part in (plane[signal], plane[~signal])])


def _channel_line(channel: Channel, parts: list[NDArray[np.float64]]) -> dict[str, object]:
    counts, totals = np.sum(parts, axis=0).T
    signal, background = totals / counts.clip(min=1)
    return {
        "channel": channel.tag,
        "name": channel.name,
        "keep": 1,
        "signal_to_noise": float(signal / background) if background > 0 else None,
        "mean_signal": float(signal),
        "mean_background": float(background),
        "signal_share": float(counts[0] / counts.sum()),
        "regions": len(parts),
    }
