"""Analysing one stained slide: checking its files, and writing what is found."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from multivstain import __version__
from multivstain.analysis.slide.cell_outputs import write_anndata, write_csv, write_geojson
from multivstain.analysis.slide.gating import Gates, read_gates
from multivstain.analysis.slide.he_pass import SQUARE_UM
from multivstain.analysis.slide.regions import Line
from multivstain.analysis.slide.report.page import write_report
from multivstain.analysis.slide.report.viewer import composites
from multivstain.analysis.slide.results import find
from multivstain.errors import MvsError, check_choice
from multivstain.files import PathLike, file_digest
from multivstain.runtime.model import Model, load_model
from multivstain.slides.multiplex import write_multiplex
from multivstain.slides.output.metadata import Provenance
from multivstain.slides.output.reader import open_stained
from multivstain.slides.slide import Slide
from multivstain.staging import staged
from multivstain.tables import write_table
from multivstain.workers import Workers

SUMMARY = "summary.json"
REGIONS = "regions.csv"
ANNDATA = "cells.h5ad"
FILES = (SUMMARY, REGIONS, ANNDATA, "cells.csv", "cells.geojson", "trust.ome.tif", "report.html")


@dataclass(frozen=True)
class Analysis:
    """`regions` are the lines of regions.csv, the whole slide's first. `digest` stands for all inputs and options."""

    folder: str
    cells: int
    phenotype: str
    regions: list[Line]
    gates: Gates
    notes: list[str]
    markers: list[str]
    model_hash: str
    digest: str
    seconds: float


def analyze(
    stain: PathLike,
    he: PathLike,
    out: PathLike,
    *,
    annotations: PathLike | None = None,
    nuclei: PathLike | None = None,
    gates: PathLike | None = None,
    model: PathLike | Model | None = None,
    composite: Sequence[Sequence[str]] = (),
    frame: str | None = None,
    overwrite: bool = False,
    skip_finished: bool = False,
    progress: bool = False,
) -> Analysis:
    """Find the cells, their types and the immune phenotype of `stain`, which was made from the slide `he`.

    The options are those of `mvs-analyze`. With `skip_finished`, an analysis of the same inputs that is already in the
    folder `out` is returned, with 0 seconds.
    """
    started = time.perf_counter()
    folder = Path(out)
    check_choice("frame", frame or "he", ["he", "stain"])
    drawn, given, rules = (Path(path) if path else None for path in (annotations, nuclei, gates))
    with open_stained(stain) as stained:
        made = _with_figures_of(model, stained.metadata.provenance, stain)
        chosen = read_gates(rules, stained.markers, made.validation.get("threshold", {}))
        shown = composites(stained.markers, stained.colours, composite)
        with Slide(Path(he), mpp=made.options.get("mpp"), colour=made.colour) as slide, Workers() as workers:
            if not any(slide.fingerprint(file) == made.source_fingerprint for file in slide.files):
                raise MvsError(f"{stain} was not made from {he}.\nGive the very file that mvs-run stained.")
            if not made.is_of(slide.bounds):
                raise MvsError(f"{stain} shows another part of {he} than QuPath does.\nStain the slide again.")
            files = [file_digest(path) if path and path.is_file() else None for path in (drawn, given)]
            asked = msgspec.json.encode([made, stained.mask.to_text(), chosen, shown, frame, files, __version__])
            digest = hashlib.sha256(asked).hexdigest()[:16]
            if skip_finished and (earlier := _finished(folder, digest)):
                return earlier
            inputs = [Path(stain), *slide.files, *filter(None, (drawn, given, rules))]
            mpp = stained.metadata.mpp if frame == "stain" else slide.mpp
            with staged(folder, FILES, overwrite=overwrite, inputs=inputs) as scratch:
                found = find(
                    stained,
                    slide,
                    made,
                    chosen,
                    workers,
                    annotations=drawn,
                    nuclei=given,
                    geojson_mpp=mpp if frame else None,
                    progress=progress,
                )
                # These hold Python's lock, and the report's pictures mostly do not.
                report = workers.in_background(
                    lambda: write_report(
                        scratch / "report.html", found, stained, slide.levels, shown, workers.spread("report")
                    )
                )
                write_csv(scratch / "cells.csv", found)
                write_anndata(scratch / ANNDATA, found)
                write_geojson(scratch / "cells.geojson", found, mpp)
                write_table(scratch / REGIONS, lines := found.regions.lines)
                if made.appearance:
                    write_multiplex(scratch / "trust.ome.tif", found.survey.unlikeness[None], ["unlikeness"], SQUARE_UM)
                report.result()
                slide.check_unchanged()
                result = Analysis(
                    folder=str(folder),
                    cells=len(found.centres),
                    phenotype=str(lines[0]["phenotype"]),
                    regions=lines,
                    gates=chosen,
                    notes=found.notes,
                    markers=found.markers,
                    model_hash=made.model_hash,
                    digest=digest,
                    seconds=time.perf_counter() - started,
                )
                # A folder's name may be a patient's.
                (scratch / SUMMARY).write_bytes(msgspec.json.format(msgspec.json.encode(replace(result, folder="."))))
    return result


def _with_figures_of(model: PathLike | Model | None, made: Provenance, stain: PathLike) -> Provenance:
    if model is None:
        return made
    if (loaded := load_model(model)).hash != made.model_hash:
        raise MvsError(f"{stain} was not made by {loaded.path}.\nGive that model, or leave out --model.")
    return msgspec.structs.replace(made, validation=loaded.card.validation, appearance=loaded.card.appearance)


def _finished(folder: Path, digest: str) -> Analysis | None:
    try:
        earlier = msgspec.json.decode((folder / SUMMARY).read_bytes(), type=Analysis)
    except (OSError, msgspec.DecodeError):
        return None
    is_whole = all((folder / name).exists() for name in FILES if not name.startswith("trust"))
    return replace(earlier, folder=str(folder), seconds=0) if earlier.digest == digest and is_whole else None
