"""From a table of raw files to a folder that `mvs-train` reads."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from multivstain.card import Colour
from multivstain.errors import MvsError, check_choice
from multivstain.files import PathLike
from multivstain.progress import Progress
from multivstain.slides.multiplex import write_multiplex
from multivstain.slides.pair_images import HE_MPP
from multivstain.staging import staged
from multivstain.tables import write_table
from multivstain.train.prepare.imc import NeverAcquiredError, acquisitions_in
from multivstain.train.prepare.panel import Channel, Panel, read_panel
from multivstain.train.prepare.regions import Region, align
from multivstain.train.prepare.scaling import RegionCounts, Scaling
from multivstain.train.prepare.sources import Source, histoplexer_rows, raw_rows, sources_of
from multivstain.train.prepare.splits import Split, balance, fold_patients, split_patients, strata_of
from multivstain.workers import usable_cores

_OF_A_SPLIT = ("pairs.csv", "balance.csv", "protein/roi-*.ome.tif")
_OF_THE_FOLDS = tuple(f"fold-*/{name}" for name in _OF_A_SPLIT)
_OF_A_REGION = ("he/roi-*.png", "overlays/roi-*.png", "cells/roi-*")
_WRITTEN = (*_OF_A_SPLIT, *_OF_THE_FOLDS, "alignment.csv", *_OF_A_REGION)
# Values may lie below zero by this share of the largest.
_NEGATIVE_TOLERANCE = 0.01
# Each region in flight takes about half a gigabyte for each mm².
_MOST_THREADS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """`tables` has one pairs.csv, or one for each fold. It is empty if no region was accepted."""

    tables: list[Path]
    alignment: Path
    markers: list[str]
    accepted: int
    # The reason, by region.
    set_aside: dict[str, str]
    seconds: float


def prepare(
    table: PathLike,
    out: PathLike,
    *,
    panel: PathLike | None = None,
    markers: Sequence[str] | None = None,
    nuclear: Sequence[str] | None = None,
    channels: Sequence[str] | None = None,
    scaled: bool = False,
    colour: Colour = "raw",
    folds: int | None = None,
    seed: int = 0,
    histoplexer: tuple[PathLike, PathLike] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Prepared:
    """Align, scale and split the regions of `table`, into the folder `out`.

    With `histoplexer`, its folders of H&E and of IMC, `table` is its split file. `channels` names, in order, the
    channels of files that do not name their own. `scaled` leaves the values as they are.
    The `colour` "srgb" applies each H&E's embedded profile, as `stain` then will for the model.
    """
    check_choice("colour", colour, ["raw", "srgb"])
    started = time.perf_counter()
    table = Path(table)
    folder = Path(out)
    given = read_panel(Path(panel)) if panel else None
    rows = histoplexer_rows(table, *map(Path, histoplexer)) if histoplexer else raw_rows(table)
    sources = sources_of(rows, partial(acquisitions_in, panel=given, order=channels), table)
    if folds is not None:
        # Folds that cannot be made are refused now, and not after the slow alignment.
        _splits(sources, folds, seed)
    known = given or _panel_of(sources)
    chosen = known.choose(markers)
    # Pairs that come aligned need no nuclear channel.
    searched = nuclear is not None or any(source.hint.word not in ("aligned", "reject") for source in sources)
    nuclei = known.nuclear(nuclear, needed=searched)
    names = [channel.name for channel in chosen]
    inputs = [*_files_of(sources), table]
    if panel:
        inputs.append(Path(panel))
    with staged(folder, _WRITTEN, overwrite=overwrite, inputs=inputs) as scratch:
        regions = _align_all(sources, chosen, nuclei, colour, scratch, progress=progress)
        write_table(scratch / "alignment.csv", (_alignment_line(region) for region in regions))
        accepted = [region for region in regions if not region.problem]
        if accepted and not scaled and all(region.looks_scaled for region in accepted):
            log.info("The images are 8-bit or run from 0 to 1. They hold no counts, and are left as they are.")
            scaled = True
        splits = _splits([region.source for region in accepted], folds, seed) if accepted else {}
        for name, split in splits.items():
            _write_split(accepted, names, split, scratch, name, scaled=scaled)
    set_aside = {region.name: region.problem for region in regions if region.problem}
    tables = [folder / name / "pairs.csv" for name in splits]
    return Prepared(tables, folder / "alignment.csv", names, len(accepted), set_aside, time.perf_counter() - started)


def _files_of(sources: Sequence[Source]) -> list[Path]:
    files = []
    for source in sources:
        files += [source.he, source.acquisition.path]
        files += [source.row.file(column) for column in ("mask", "nuclei") if source.row.text(column)]
    return files


def _panel_of(sources: Sequence[Source]) -> Panel:
    """Without a panel, the first file's own names serve."""
    for source in sources:
        try:
            return Panel(tuple(source.acquisition.read().channels))
        except NeverAcquiredError:
            continue
    raise MvsError("None of the regions was ever acquired.\nCheck the column acquisition against mvs-prepare --list.")


def _align_all(
    sources: Sequence[Source],
    markers: Sequence[Channel],
    nuclear: Sequence[Channel],
    colour: Colour,
    scratch: Path,
    *,
    progress: bool,
) -> list[Region]:
    for name in ("he", "overlays", "cells"):
        (scratch / name).mkdir()
    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    regions = []
    try:
        jobs = [
            pool.submit(align, source, f"roi-{number:04}", markers, nuclear, colour, scratch)
            for number, source in enumerate(sources, 1)
        ]
        with Progress("align", len(jobs), "regions", shown=progress) as bar:
            for job in jobs:
                region = job.result()
                regions.append(region)
                if region.problem:
                    log.warning("Set aside %s (%s): %s.", region.name, region.source.acquisition, region.problem)
                bar.advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return regions


def _alignment_line(region: Region) -> dict[str, object]:
    source = region.source
    return {
        "region": region.name,
        "line": source.row.line,
        "he": source.row.text("he"),
        "imc": source.row.text("imc"),
        "acquisition": source.acquisition.number,
        "state": "set aside" if region.problem else "accepted",
        "reason": region.problem,
    } | region.report


def _splits(sources: Sequence[Source], folds: int | None, seed: int) -> dict[str, Split]:
    """By the subfolder that each is written to."""
    strata = strata_of([(source.patient, source.row.text("stratum")) for source in sources])
    if folds is not None:
        if sources[0].split:
            raise MvsError(
                "The table gives a split, and --folds would train on its test patients.\nLeave out one of them."
            )
        return {f"fold-{index}": split for index, split in enumerate(fold_patients(strata, folds, seed), 1)}
    if sources[0].split:
        return {"": {source.patient: source.split for source in sources}}
    return {"": split_patients(strata, seed)}


def _write_split(
    regions: Sequence[Region], names: list[str], split: Split, scratch: Path, subfolder: str, *, scaled: bool
) -> None:
    folder = scratch / subfolder
    to_root = "../" if subfolder else ""
    (folder / "protein").mkdir(parents=True)
    counts = [RegionCounts(scratch / region.counts, region.source.sample) for region in regions]
    splits_of_regions = [split[region.source.patient] for region in regions]
    training = [each for each, name in zip(counts, splits_of_regions, strict=True) if name == "train"]
    if not training and not scaled:
        raise MvsError("No accepted region is in the training split.\nCheck the column split, and add hints.")
    scaling = None if scaled else Scaling(names, training, counts)

    def write(region: Region, its_counts: RegionCounts) -> dict[str, object]:
        source = region.source
        protein = f"protein/{region.name}.ome.tif"
        values = scaling.applied_to(its_counts) if scaling else its_counts.planes
        if values.min() < -_NEGATIVE_TOLERANCE * values.max():
            raise MvsError(f"{source.acquisition} has negative values.\nScale it from 0 to 1, or give the counts.")
        stored = values.astype(np.float32) if values.dtype.kind == "f" or values.itemsize > 4 else values
        write_multiplex(folder / protein, stored, names, region.mpp, scaling.markers if scaling else None)
        return _pairs_line(region, protein, split[source.patient], to_root)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        write_table(folder / "pairs.csv", pool.map(write, regions, counts))
    members = [(region.source.patient, region.source.row.text("stratum")) for region in regions]
    write_table(folder / "balance.csv", balance(members, split))


def _pairs_line(region: Region, protein: str, split: str, to_root: str) -> dict[str, object]:
    """`to_root` leads from the table to the files that all folds share. The user's own columns come last."""
    row = region.source.row
    line: dict[str, object] = {
        "he": to_root + region.he,
        "protein": protein,
        "patient": row.text("patient"),
        "split": split,
        "he_mpp": HE_MPP,
        "he_colour": region.colour,
        "he_scanner": region.scanner or row.text("he_scanner"),
        "region": region.name,
        "score": region.report["score"],
    }
    for column, file in region.files.items():
        line[column] = to_root + file
    for column, text in row.cells.items():
        if column not in ("imc", "hint", "imc_mpp"):
            line.setdefault(column, text)
    return line
