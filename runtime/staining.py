"""Staining one slide: from a scanner's file to a finished OME-TIFF."""

import logging
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from multivstain import __version__
from multivstain.errors import SlideError
from multivstain.files import PathLike, written_whole
from multivstain.geometry import Rect
from multivstain.locks import claimed
from multivstain.progress import Progress
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.job import Job
from multivstain.runtime.model import Model, load_model
from multivstain.runtime.options import OptionKeywords, Options
from multivstain.runtime.outputs import output_path
from multivstain.runtime.pipeline import run_job
from multivstain.runtime.setup import Setup
from multivstain.runtime.window_reader import Reader
from multivstain.slides.checks.not_he import check_is_he, check_is_no_immunostain
from multivstain.slides.checks.pixel_size import check_fine_enough, check_fits_glass
from multivstain.slides.output.mask import Mask
from multivstain.slides.output.metadata import Metadata, Provenance
from multivstain.slides.output.writer import PyramidWriter
from multivstain.slides.raster import Mpp, Raster
from multivstain.slides.resample import as_model_input
from multivstain.slides.slide import Slide
from multivstain.slides.tissue.places import Places
from multivstain.workers import Spread, Workers

if TYPE_CHECKING:
    from multivstain.slides.regions.outline import Outline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """What `stain` did. It also serves as the path of the output.

    `busy_s` gives each stage's processor seconds, but for "start" and "infer", which are elapsed seconds.
    `resumed` is the share of the work that an interrupted run had left done.
    """

    slide: Path
    output: Path
    markers: list[str]
    width: int
    height: int
    mpp: tuple[float, float]
    stained_mm2: float
    backend: str
    model_hash: str
    model_note: str
    lanes: int = 0
    decoder: str = ""
    seconds: float = 0
    resumed: float = 0
    busy_s: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, slide: Path, output: Path, metadata: Metadata) -> Summary:
        """What a finished stain's metadata tells. It holds nothing about the run itself."""
        provenance = metadata.provenance
        return cls(
            slide=slide,
            output=output,
            markers=[marker.name for marker in provenance.markers],
            width=metadata.mask.extent.width,
            height=metadata.mask.extent.height,
            mpp=metadata.mpp,
            stained_mm2=provenance.stained_mm2,
            backend=provenance.backend,
            model_hash=provenance.model_hash,
            model_note=provenance.model_note,
        )

    def __fspath__(self) -> str:
        return str(self.output)


def stain(
    slide: PathLike,
    model: PathLike | Model,
    out: PathLike,
    *,
    overwrite: bool = False,
    progress: bool = False,
    **options: Unpack[OptionKeywords],
) -> Summary:
    """Stain an H&E slide, and write a pyramidal OME-TIFF to the file or folder `out`.

    `model` is an exported file, "demo", or what `load_model` returned. The `options` are those of `mvs-run`, with
    underscores for dashes, as in `markers="CD3,CD20"` or `skip_stain_check=True`.
    After an interruption, the same call goes on where that one stopped.
    """
    chosen = Options(**options)
    model = load_model(model)
    output = output_path(Path(slide), out)
    with Slide(Path(slide), mpp=chosen.mpp, colour=model.card.colour) as opened, claimed(output):
        return Staining(opened, model, chosen).write(output, overwrite=overwrite, progress=progress)


class Staining:
    """An open slide, with the model and options that it is to be stained with."""

    def __init__(self, slide: Slide, model: Model, options: Options) -> None:
        self._slide = slide
        self._model = model
        self._options = options
        self._roi = _read_roi(options.roi, slide)

    def change_since(self, provenance: Provenance) -> str | None:
        """Why the stain with that provenance is not this one, or None if it is."""
        if not provenance.options_digest:
            return "an earlier release made it"
        if not self._is_same_slide(provenance):
            return "the slide has changed"
        if not provenance.is_of(self._slide.bounds):
            return "it shows another part of the slide"
        if provenance.model_hash != self._model.hash:
            return "another model made it"
        if provenance.options_digest != self._options.digest(self._model, self._roi):
            return "it was made with other options"
        return None

    def _is_same_slide(self, provenance: Provenance) -> bool:
        """The cheapest evidence comes first, since the checksum reads the whole slide."""
        slide = self._slide
        if provenance.source_stamp == slide.stamp():
            return True
        return provenance.source_fingerprint == slide.fingerprint() and provenance.source_checksum == slide.checksum()

    def write(self, output: Path, *, overwrite: bool, progress: bool) -> Summary:
        """Check the slide, and stain it into `output`, which the caller has claimed."""
        started = time.perf_counter()
        slide = self._slide
        model = self._model
        options = self._options
        setup = options.setup(model)
        geometry = model.card.geometry
        check_fine_enough(slide.mpp, geometry.input_mpp, name=str(slide.path))
        check_fits_glass(slide.bounds, slide.mpp, name=str(slide.path))
        inputs = [*slide.files, model.path]
        if options.roi:
            inputs.append(Path(options.roi))
        with written_whole(output, overwrite=overwrite, inputs=inputs, resumable=True) as partial, Workers() as workers:
            source = as_model_input(slide.levels[0], geometry)
            if not options.skip_stain_check:
                check_is_he(slide.levels, str(slide.path), workers.spread("tissue"))
            setup = setup.fitted_to(source.extent.on_grid(geometry.downscale))
            output_mpp = source.mpp[0] * geometry.downscale, source.mpp[1] * geometry.downscale
            checksum = workers.in_background(slide.checksum)
            job, runner = self._start(source, output_mpp, setup, workers)
            if not job.blocks:
                log.warning("%s shows no tissue, so its stain is empty. To stain it anyway: --tissue all.", slide.path)
            job.reader.allow_gpu(runner)
            stained_mm2 = job.mask.pixel_count * output_mpp[0] * output_mpp[1] / 1e6
            provenance = self._provenance(setup, runner.backend.name, stained_mm2, checksum.result())
            metadata = Metadata(provenance, job.dtype, output_mpp, job.mask)
            resumed = _write(partial, metadata, job, runner, workers, progress=progress)
            try:
                slide.check_unchanged(provenance.source_checksum)
            except SlideError:
                # It may hold blocks of both slides, so no later run may go on with it.
                partial.unlink()
                raise
        return replace(
            Summary.of(slide.path, output, metadata),
            lanes=len(runner.backend.lanes),
            decoder=job.reader.decoder,
            seconds=time.perf_counter() - started,
            resumed=resumed,
            busy_s=dict(workers.busy_s),
        )

    def _start(self, source: Raster, output_mpp: Mpp, setup: Setup, workers: Workers) -> tuple[Job, Runner]:
        """Find the tissue and prepare its windows in the background, while this thread starts the back end."""
        slide = self._slide
        running = threading.Event()
        extent = source.extent.on_grid(setup.layout.geometry.downscale)

        def plan() -> Job:
            with workers.timing("tissue"):
                raster, mask = self._to_stain(source, extent, output_mpp, workers.spread("tissue"))
                if self._roi:
                    mask = mask.inside(self._roi.scaled(slide.mpp[0] / output_mpp[0], slide.mpp[1] / output_mpp[1]))
                reader = Reader(raster, may_use_gpu=self._options.decode == "auto")
                job = Job(reader, mask, setup.layout, setup.layout.blocks(mask), setup.dtype)
            # On a CPU, starting and decoding would only take turns on the same cores.
            if setup.has_gpu and not setup.layout.geometry.fixed_side:
                reader.work_ahead(job.inputs(), workers.spread("ahead"), until=running)
            return job

        planned = workers.in_background(plan)
        try:
            with workers.timing("start", time.perf_counter):
                runner = self._model.runner(setup, extent)
        finally:
            running.set()
        return planned.result(), runner

    def _to_stain(self, source: Raster, extent: Rect, output_mpp: Mpp, spread: Spread) -> tuple[Raster, Mask]:
        """The image that the network is to read, and which of the output's pixels to stain."""
        slide = self._slide
        options = self._options
        if options.tissue == "all" and options.skip_stain_check:
            return source, Mask.full(extent)
        places = Places(slide.levels, extent, output_mpp, spread)
        if not options.skip_stain_check:
            check_is_no_immunostain(slide.levels, places, str(slide.path), spread)
        if options.tissue == "all":
            return source, Mask.full(extent)
        return places.without_fill(source), places.to_stain

    def _provenance(self, setup: Setup, backend: str, stained_mm2: float, checksum: str) -> Provenance:
        slide = self._slide
        card = self._model.card
        options = self._options
        return Provenance(
            model_note=card.statement,
            model_hash=self._model.hash,
            version=__version__,
            backend=backend,
            options=options.for_provenance(setup),
            options_digest=options.digest(self._model, self._roi),
            source_fingerprint=slide.fingerprint(),
            source_checksum=checksum,
            source_stamp=slide.stamp(),
            source_size_px=(slide.bounds.width, slide.bounds.height),
            source_origin_px=(slide.bounds.left, slide.bounds.top),
            source_mpp=slide.mpp,
            stained_mm2=stained_mm2,
            markers=tuple(card.markers[channel] for channel in setup.request.tail.channels),
            validation=card.validation,
            colour=card.colour,
            appearance=card.appearance,
            licence=card.licence,
            citation=card.citation,
        )


def _read_roi(path: PathLike | None, slide: Slide) -> Outline | None:
    if path is None:
        return None
    from multivstain.slides.regions.annotations import read_roi

    return read_roi(Path(path), (slide.bounds.width, slide.bounds.height))


def _write(path: Path, metadata: Metadata, job: Job, runner: Runner, workers: Workers, *, progress: bool) -> float:
    """Stain the blocks that the file lacks, and return the share of the blocks that were there already."""
    input_mpx_per_pixel = job.layout.geometry.downscale**2 / 1e6
    with PyramidWriter(path, metadata, block_side=job.layout.block_side) as writer:
        rest = replace(job, blocks=[block for block in job.blocks if not writer.has_block(block.rect)])
        if resumed := len(job.blocks) - len(rest.blocks):
            log.info("Going on from an interrupted run: %d of %d blocks are done.", resumed, len(job.blocks))
        job.reader.keep_ahead(rest.inputs())
        total_mpx = input_mpx_per_pixel * sum(block.area for block in rest.blocks)
        with Progress(runner.backend.name, total_mpx, "Mpx", shown=progress) as bar:
            run_job(rest, runner, workers, writer.write_block, lambda pixels: bar.advance(pixels * input_mpx_per_pixel))
            writer.finish(workers.spread("write"))
    return resumed / max(1, len(job.blocks))
