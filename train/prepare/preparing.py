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
from multivstain.train.prepare.scaling import Counts, Scaling
from multivstain.train.prepare.sources import Source, histoplexer_rows, raw_rows, sources_of
from multivstain.train.prepare.splits import Split, balance, fold_patients, split_patients, strata_of
from multivstain.workers import usable_cores

_OF_A_SPLIT = ("pairs.csv", "balance.csv", "protein/roi-*.ome.tif")
_WRITTEN = (*(f"{prefix}{name}" for name in _OF_A_SPLIT for prefix in ("", "fold-*/")), "alignment.csv")
_OF_A_REGION = ("he/roi-*.png", "overlays/roi-*.png", "cells/roi-*")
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
        _splits(sources, folds, seed)
    known = given or _panel_of(sources)
    chosen = known.choose(markers)
    # Pairs that come aligned need no nuclear channel.
    searched = nuclear is not None or any(source.hint.word not in ("aligned", "reject") for source in sources)
    nuclei = known.nuclear(nuclear, needed=searched)
    names = [channel.name for channel in chosen]
    inputs = [p for s in sources for p in (s.he, s.acquisition.path)]
    inputs += [s.row.file(column) for s in sources for column in ("mask", "nuclei") if s.row.text(column)]
    inputs += [table, *([Path(panel)] if panel else [])]
    with staged(folder, _WRITTEN + _OF_A_REGION, overwrite=overwrite, inputs=inputs) as scratch:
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
            pool.submit(align, s, f"roi-{i:04}", markers, nuclear, colour, scratch) for i, s in enumerate(sources, 1)
        ]
        with Progress("align", len(jobs), "regions", shown=progress) as bar:
            for job in jobs:
                regions.append(region := job.result())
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
    return {"": {s.patient: s.split for s in sources} if sources[0].split else split_patients(strata, seed)}


def _write_split(
    regions: Sequence[Region], names: list[str], split: Split, scratch: Path, subfolder: str, *, scaled: bool
) -> None:
    folder = scratch / subfolder
    up = "../" if subfolder else ""
    (folder / "protein").mkdir(parents=True)
    counts = [Counts(scratch / region.counts, region.source.sample) for region in regions]
    training = [c for c, region in zip(counts, regions, strict=True) if split[region.source.patient] == "train"]
    if not training and not scaled:
        raise MvsError("No accepted region is in the training split.\nCheck the column split, and add hints.")
    scaling = None if scaled else Scaling(names, training, counts)

    def write(region: Region, its_counts: Counts) -> dict[str, object]:
        source = region.source
        protein = f"protein/{region.name}.ome.tif"
        values = scaling.applied_to(its_counts) if scaling else its_counts.planes
        if values.min() < -0.01 * values.max():
            raise MvsError(f"{source.acquisition} has negative values.\nScale it from 0 to 1, or give the counts.")
        stored = values.astype(np.float32) if values.dtype.kind == "f" or values.itemsize > 4 else values
        write_multiplex(folder / protein, stored, names, region.mpp, scaling.markers if scaling else None)
        ours = {
            "he": up + region.he,
            "protein": protein,
            "patient": source.row.text("patient"),
            "split": split[source.patient],
            "he_mpp": HE_MPP,
            "he_colour": region.colour,
            "he_scanner": region.scanner or source.row.text("he_scanner"),
            "region": region.name,
            "score": region.report["score"],
        } | {column: up + file for column, file in region.files.items()}
        return ours | {
            key: text for key, text in source.row.cells.items() if key not in (*ours, "imc", "hint", "imc_mpp")
        }

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        write_table(folder / "pairs.csv", pool.map(write, regions, counts))
    members = [(region.source.patient, region.source.row.text("stratum")) for region in regions]
    write_table(folder / "balance.csv", balance(members, split))
