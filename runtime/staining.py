"""Staining slides: from a scanner's file to a finished OME-TIFF."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from multivstain import __version__
from multivstain.errors import MvsError
from multivstain.files import PathLike, check_replaceable, written_whole
from multivstain.progress import Progress
from multivstain.runtime.model import Model, load_model
from multivstain.runtime.outputs import output_paths
from multivstain.runtime.pipeline import Job, Workers, run_job
from multivstain.runtime.plan import Layout
from multivstain.slides.mask import Mask
from multivstain.slides.metadata import FULL_SCALE, Metadata, Provenance
from multivstain.slides.pixel_size import check_fine_enough
from multivstain.slides.resample import as_model_input
from multivstain.slides.slide import Slide
from multivstain.slides.tissue import find_tissue
from multivstain.slides.writer import PyramidWriter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """What `stain` did. It also serves as the path of the output.

    `busy_s` gives each stage's processor seconds, but for "check" and "infer", which are elapsed seconds.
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
    geometry, channels = model.card.geometry, model.channels_of(markers)
    layout = Layout.choose(geometry, tile=tile, blend=blend)
    _check_choice("dtype", dtype, list(FULL_SCALE))
    _check_choice("tissue", tissue, ["auto", "all"])
    with Slide(path, mpp=mpp) as opened:
        check_fine_enough(opened.mpp, geometry.input_mpp, name=str(path))
        source = as_model_input(opened.levels[0], geometry)
        extent = source.extent.on_grid(geometry.downscale)
        output_mpp = source.mpp[0] * geometry.downscale, source.mpp[1] * geometry.downscale
        with (
            written_whole(output, overwrite=overwrite, inputs=[path, model.path]) as partial,
            Workers() as workers,
        ):
            mask = Mask.full(extent)
            if tissue == "auto":
                with workers.timing("tissue"):
                    mask = find_tissue(opened.levels, extent, output_mpp, workers.spread("tissue"))
            job = Job(source, mask, layout, layout.blocks(mask), np.dtype(dtype))
            if not job.blocks:
                log.warning("%s shows no tissue, so its stain is empty. To stain it anyway: --tissue all.", path)
            with workers.timing("check", time.perf_counter):
                runner = model.runner(job, channels, backend)
            provenance = Provenance(
                model_note=model.card.note,
                model_hash=model.hash,
                version=__version__,
                backend=runner.backend.name,
                options={
                    "mpp": None if mpp is None else float(mpp),
                    "dtype": dtype,
                    "tissue": tissue,
                    "tile": int(layout.step * geometry.downscale),
                    "blend": int(layout.overlap * geometry.downscale),
                },
                source_fingerprint=opened.fingerprint(),
                source_size_px=(opened.bounds.width, opened.bounds.height),
                source_origin_px=(opened.bounds.left, opened.bounds.top),
                source_mpp=opened.mpp,
                stained_mm2=mask.pixel_count * output_mpp[0] * output_mpp[1] / 1e6,
                markers=tuple(model.card.markers[channel] for channel in channels),
            )
            metadata = Metadata(provenance, job.dtype, output_mpp, mask)
            megapixels = geometry.downscale**2 / 1e6
            total = megapixels * sum(window.area for block in job.blocks for window in block.windows)
            with (
                PyramidWriter(partial, metadata, block_side=layout.block_side) as writer,
                Progress(runner.backend.name, total, "Mpx", shown=progress) as bar,
            ):
                run_job(job, runner, workers, writer.write_block, lambda pixels: bar.advance(pixels * megapixels))
                writer.finish(workers.spread("write"))
    return Summary(
        slide=path,
        output=output,
        markers=[marker.name for marker in provenance.markers],
        width=extent.width,
        height=extent.height,
        mpp=output_mpp,
        stained_mm2=provenance.stained_mm2,
        backend=provenance.backend,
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
    return [
        stain(slide, model, output, overwrite=overwrite, **options)
        for slide, output in zip(slides, outputs, strict=True)
    ]


def _check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise MvsError(f"--{option} is {value!r}.\nChoose from {', '.join(choices)}.")
