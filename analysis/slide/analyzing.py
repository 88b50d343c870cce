"""Analysing one stained slide: checking its files, and writing what is found."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from multivstain import __version__
from multivstain.analysis.cells.detector import Detector
from multivstain.analysis.pictures.composites import composites
from multivstain.analysis.slide.folder import FILES, SUMMARY, Analysis, finished_in, write_summary
from multivstain.analysis.slide.gating import model_thresholds, read_gates
from multivstain.analysis.slide.inputs import open_he_of, with_figures_of
from multivstain.analysis.slide.results import find_results
from multivstain.analysis.slide.writing import write_results
from multivstain.errors import check_choice
from multivstain.files import PathLike, file_digest
from multivstain.runtime.model import Model
from multivstain.slides.output.reader import open_stained
from multivstain.staging import staged
from multivstain.workers import Workers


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
    backend: str = "auto",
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
        provenance = with_figures_of(model, stained.metadata.provenance, stain)
        chosen_gates = read_gates(gates_file, stained.markers, model_thresholds(provenance))
        shown = composites(stained.markers, composite)
        with open_he_of(provenance, stain, he) as slide, Workers() as workers:
            file_digests = [_digest_of_file(annotations_file), _digest_of_file(nuclei_file)]
            digest = _digest_of(provenance, stained.mask.to_text(), chosen_gates, shown, frame, file_digests)
            if skip_finished and (earlier := finished_in(folder, digest)):
                return earlier
            inputs = [Path(stain), *slide.files, *filter(None, (annotations_file, nuclei_file, gates_file))]
            geojson_mpp = stained.metadata.mpp if frame == "stain" else slide.mpp
            source = _source_of_cells(nuclei_file, backend)
            with staged(folder, FILES, overwrite=overwrite, inputs=inputs) as scratch:
                results = find_results(
                    stained,
                    slide,
                    provenance,
                    chosen_gates,
                    workers,
                    annotations=annotations_file,
                    nuclei=source,
                    geojson_mpp=geojson_mpp if frame else None,
                    progress=progress,
                )
                write_results(scratch, results, stained, slide, shown, geojson_mpp, workers)
                slide.check_unchanged()
                analysis = Analysis(
                    folder=str(folder),
                    cells=len(results.cells),
                    phenotype=str(results.regions.lines[0]["phenotype"]),
                    regions=results.regions.lines,
                    gates=results.gates,
                    notes=results.notes,
                    markers=results.markers,
                    model_hash=provenance.model_hash,
                    model_note=provenance.model_note,
                    digest=digest,
                    scanner=f"{slide.scanner or 'unnamed scanner'}, {slide.mpp[0]:.2f} µm",
                    has_given_cells=nuclei_file is not None,
                    seconds=time.perf_counter() - started,
                )
                write_summary(scratch / SUMMARY, analysis)
    return analysis


def _source_of_cells(nuclei: Path | None, backend: str) -> Path | Detector:
    return nuclei if nuclei and nuclei.suffix.lower() != ".onnx" else Detector.load(nuclei, backend)


def _digest_of_file(path: Path | None) -> str | None:
    return file_digest(path) if path and path.is_file() else None


def _digest_of(*inputs: object) -> str:
    """Another release gives another digest, because it may find other results."""
    encoded = msgspec.json.encode([*inputs, __version__])
    return hashlib.sha256(encoded).hexdigest()[:16]
