"""Staining slides: from a scanner's file to a finished OME-TIFF."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multivstain import __version__
from multivstain.files import PathLike, check_replaceable, written_whole
from multivstain.progress import Progress
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.model import Model, load_model
from multivstain.runtime.outputs import output_paths
from multivstain.runtime.pipeline import Job, read_ahead, run_job
from multivstain.runtime.reading import Reader
from multivstain.runtime.setup import Setup, check_choice
from multivstain.runtime.workers import Workers
from multivstain.slides.mask import Mask
from multivstain.slides.metadata import Metadata, Provenance
from multivstain.slides.pixel_size import check_fine_enough
from multivstain.slides.raster import Mpp, Raster
from multivstain.slides.resample import as_model_input
from multivstain.slides.slide import Slide
from multivstain.slides.tissue import find_tissue
from multivstain.slides.writer import PyramidWriter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """What `stain` did. It also serves as the path of the output.

    `busy_s` gives each stage's processor seconds, but for "start" and "infer", which are elapsed seconds.
    """

    slide: Path
    output: Path
    markers: list[str]
    width: int
    height: int
    mpp: tuple[float, float]
    stained_mm2: float
    backend: str
    lanes: int
    decoder: str
    model_hash: str
    model_note: str
    seconds: float
    busy_s: dict[str, float]

    def __fspath__(self) -> str:
        return str(self.output)


def stain(
    slide: PathLike,
    model: PathLike | Model,
    out: PathLike,
    *,
    mpp: float | None = None,
    markers: Sequence[str] | str | None = None,
    dtype: str = "uint8",
    tissue: str = "auto",
    backend: str = "auto",
    devices: Sequence[int] | str = (0,),
    decode: str = "auto",
    tile: int | None = None,
    blend: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Summary:
    """Stain an H&E slide, and write a pyramidal OME-TIFF to the file or folder `out`.

    `model` is an exported file, "demo", or what `load_model` returned. The options are those of `mvs-run`.
    """
    started = time.perf_counter()
    model, path, (output,) = load_model(model), Path(slide), output_paths([slide], out)
    check_choice("tissue", tissue, ["auto", "all"])
    check_choice("decode", decode, ["auto", "cpu"])
    setup = Setup.choose(
        model.file, markers=markers, dtype=dtype, backend=backend, devices=devices, tile=tile, blend=blend
    )
    scale = model.card.geometry.downscale
    with (
        Slide(path, mpp=mpp) as opened,
        written_whole(output, overwrite=overwrite, inputs=[path, model.path]) as partial,
        Workers() as workers,
    ):
        check_fine_enough(opened.mpp, model.card.geometry.input_mpp, name=str(path))
        source = as_model_input(opened.levels[0], model.card.geometry)
        setup = setup.fitted_to(source.extent.on_grid(scale))
        output_mpp = source.mpp[0] * scale, source.mpp[1] * scale
        job, runner = _start(opened, source, output_mpp, model, setup, workers, skip_glass=tissue == "auto")
        if not job.blocks:
            log.warning("%s shows no tissue, so its stain is empty. To stain it anyway: --tissue all.", path)
        if decode == "auto":
            job.reader.allow_gpu(runner)
        provenance = Provenance(
            model_note=model.card.note,
            model_hash=model.hash,
            version=__version__,
            backend=runner.backend.name,
            options={
                "mpp": None if mpp is None else float(mpp),
                "dtype": dtype,
                "tissue": tissue,
                "decode": decode,
                "tile": int(setup.layout.step * scale),
                "blend": int(setup.layout.overlap * scale),
            },
            source_fingerprint=opened.fingerprint(),
            source_size_px=(opened.bounds.width, opened.bounds.height),
            source_origin_px=(opened.bounds.left, opened.bounds.top),
            source_mpp=opened.mpp,
            stained_mm2=job.mask.pixel_count * output_mpp[0] * output_mpp[1] / 1e6,
            markers=tuple(model.card.markers[channel] for channel in setup.request.tail.channels),
            validation=model.card.validation,
        )
        _write(partial, Metadata(provenance, job.dtype, output_mpp, job.mask), job, runner, workers, progress=progress)
    return Summary(
        slide=path,
        output=output,
        markers=[marker.name for marker in provenance.markers],
        width=job.mask.extent.width,
        height=job.mask.extent.height,
        mpp=output_mpp,
        stained_mm2=provenance.stained_mm2,
        backend=provenance.backend,
        lanes=len(runner.backend.lanes),
        decoder=job.reader.decoder,
        model_hash=provenance.model_hash,
        model_note=provenance.model_note,
        seconds=time.perf_counter() - started,
        busy_s=dict(workers.busy_s),
    )


def stain_all(
    slides: Sequence[PathLike],
    model: PathLike | Model,
    out: PathLike,
    *,
    overwrite: bool = False,
    **options: Any,
) -> list[Summary]:
    """`stain` for each slide in turn, with one start of the back end. The first error stops the rest."""
    outputs, model = output_paths(slides, out), load_model(model)
    for output in outputs:
        check_replaceable(output, overwrite=overwrite, inputs=map(Path, slides))
    if model.card.note:
        log.info("%s", model.card.note)
    log.info("%s", model.card.describe_validation())
    return [
        stain(slide, model, output, overwrite=overwrite, **options)
        for slide, output in zip(slides, outputs, strict=True)
    ]


def _start(
    slide: Slide, source: Raster, output_mpp: Mpp, model: Model, setup: Setup, workers: Workers, *, skip_glass: bool
) -> tuple[Job, Runner]:
    """Find the tissue and decode the first windows in the background, while this thread starts the back end."""
    extent, running = source.extent.on_grid(model.card.geometry.downscale), threading.Event()

    def plan() -> Job:
        mask = Mask.full(extent)
        with workers.timing("tissue"):
            if skip_glass:
                mask = find_tissue(slide.levels, extent, output_mpp, workers.spread("tissue"))
            job = Job(Reader(source), mask, setup.layout, setup.layout.blocks(mask), setup.dtype)
        # On a CPU, starting and decoding would only take turns on the same cores.
        if setup.has_gpu:
            read_ahead(job, workers, until=running)
        return job

    planned = workers.in_background(plan)
    try:
        with workers.timing("start", time.perf_counter):
            runner = model.runner(setup, extent)
    finally:
        running.set()
    return planned.result(), runner


def _write(path: Path, metadata: Metadata, job: Job, runner: Runner, workers: Workers, *, progress: bool) -> None:
    megapixels = job.layout.geometry.downscale**2 / 1e6
    total = megapixels * sum(window.area for window in job.windows())
    with (
        PyramidWriter(path, metadata, block_side=job.layout.block_side) as writer,
        Progress(runner.backend.name, total, "Mpx", shown=progress) as bar,
    ):
        run_job(job, runner, workers, writer.write_block, lambda pixels: bar.advance(pixels * megapixels))
        writer.finish(workers.spread("write"))
