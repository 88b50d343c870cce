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
from multivstain.analysis.slide.report.viewer import Composite, composites
from multivstain.analysis.slide.results import Results, find_results
from multivstain.errors import MvsError, check_choice
from multivstain.files import PathLike, file_digest
from multivstain.runtime.model import Model, load_model
from multivstain.slides.multiplex import write_multiplex
from multivstain.slides.output.metadata import Provenance
from multivstain.slides.output.reader import Stained, open_stained
from multivstain.slides.raster import Mpp
from multivstain.slides.slide import Slide
from multivstain.staging import staged
from multivstain.tables import write_table
from multivstain.workers import Workers

SUMMARY = "summary.json"
REGIONS = "regions.csv"
ANNDATA = "cells.h5ad"
_CSV = "cells.csv"
_GEOJSON = "cells.geojson"
_TRUST_MAP = "trust.ome.tif"
_REPORT = "report.html"
FILES = (SUMMARY, REGIONS, ANNDATA, _CSV, _GEOJSON, _TRUST_MAP, _REPORT)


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
    annotations_file = Path(annotations) if annotations else None
    nuclei_file = Path(nuclei) if nuclei else None
    gates_file = Path(gates) if gates else None
    with open_stained(stain) as stained:
        provenance = _with_figures_of(model, stained.metadata.provenance, stain)
        chosen_gates = read_gates(gates_file, stained.markers, provenance.validation.get("threshold", {}))
        shown = composites(stained.markers, stained.colours, composite)
        with (
            Slide(Path(he), mpp=provenance.options.get("mpp"), colour=provenance.colour) as slide,
            Workers() as workers,
        ):
            _check_is_stain_of(slide, provenance, stain, he)
            file_digests = [_digest_of_file(annotations_file), _digest_of_file(nuclei_file)]
            digest = _digest_of(provenance, stained.mask.to_text(), chosen_gates, shown, frame, file_digests)
            if skip_finished and (earlier := _finished(folder, digest)):
                return earlier
            inputs = [Path(stain), *slide.files, *filter(None, (annotations_file, nuclei_file, gates_file))]
            geojson_mpp = stained.metadata.mpp if frame == "stain" else slide.mpp
            with staged(folder, FILES, overwrite=overwrite, inputs=inputs) as scratch:
                results = find_results(
                    stained,
                    slide,
                    provenance,
                    chosen_gates,
                    workers,
                    annotations=annotations_file,
                    nuclei=nuclei_file,
                    geojson_mpp=geojson_mpp if frame else None,
                    progress=progress,
                )
                _write_results(scratch, results, stained, slide, shown, geojson_mpp, workers)
                slide.check_unchanged()
                analysis = Analysis(
                    folder=str(folder),
                    cells=len(results.centres),
                    phenotype=str(results.regions.lines[0]["phenotype"]),
                    regions=results.regions.lines,
                    gates=chosen_gates,
                    notes=results.notes,
                    markers=results.markers,
                    model_hash=provenance.model_hash,
                    digest=digest,
                    seconds=time.perf_counter() - started,
                )
                _write_summary(scratch / SUMMARY, analysis)
    return analysis


def _with_figures_of(model: PathLike | Model | None, provenance: Provenance, stain: PathLike) -> Provenance:
    """The stain's provenance, with the figures that its model's card has now."""
    if model is None:
        return provenance
    loaded = load_model(model)
    if loaded.hash != provenance.model_hash:
        raise MvsError(f"{stain} was not made by {loaded.path}.\nGive that model, or leave out --model.")
    card = loaded.card
    figures = {"validation": card.validation, "appearance": card.appearance, "model_note": card.statement}
    return msgspec.structs.replace(provenance, **figures)


def _check_is_stain_of(slide: Slide, provenance: Provenance, stain: PathLike, he: PathLike) -> None:
    if not any(slide.fingerprint(file) == provenance.source_fingerprint for file in slide.files):
        raise MvsError(f"{stain} was not made from {he}.\nGive the very file that mvs-run stained.")
    if not provenance.is_of(slide.bounds):
        raise MvsError(f"{stain} shows another part of {he} than QuPath does.\nStain the slide again.")


def _digest_of_file(path: Path | None) -> str | None:
    return file_digest(path) if path and path.is_file() else None


def _digest_of(*inputs: object) -> str:
    """Another release gives another digest, because it may find other results."""
    encoded = msgspec.json.encode([*inputs, __version__])
    return hashlib.sha256(encoded).hexdigest()[:16]


def _finished(folder: Path, digest: str) -> Analysis | None:
    """The analysis in `folder`, if it had the same inputs and all its files are there."""
    try:
        earlier = msgspec.json.decode((folder / SUMMARY).read_bytes(), type=Analysis)
    except (OSError, msgspec.DecodeError):
        return None
    # Not every model gives a trust map.
    is_whole = all((folder / name).exists() for name in FILES if name != _TRUST_MAP)
    if earlier.digest != digest or not is_whole:
        return None
    return replace(earlier, folder=str(folder), seconds=0)


def _write_results(
    folder: Path,
    results: Results,
    stain: Stained,
    he: Slide,
    shown: Sequence[Composite],
    geojson_mpp: Mpp,
    workers: Workers,
) -> None:
    # Writing the cells holds Python's lock, and drawing the report's pictures mostly does not, so they can overlap.
    report = workers.in_background(
        lambda: write_report(folder / _REPORT, results, stain, he.levels, shown, workers.spread("report"))
    )
    write_csv(folder / _CSV, results)
    write_anndata(folder / ANNDATA, results)
    write_geojson(folder / _GEOJSON, results, geojson_mpp)
    write_table(folder / REGIONS, results.regions.lines)
    if results.provenance.appearance:
        write_multiplex(folder / _TRUST_MAP, results.he_pass.unlikeness[None], ["unlikeness"], SQUARE_UM)
    report.result()


def _write_summary(path: Path, analysis: Analysis) -> None:
    # A folder's name may be a patient's.
    anonymous = replace(analysis, folder=".")
    path.write_bytes(msgspec.json.format(msgspec.json.encode(anonymous)))
