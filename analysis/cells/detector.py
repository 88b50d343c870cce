"""Finding and outlining nuclei in H&E, with a small network that the runtime runs as it runs a stainer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells import maps
from multivstain.analysis.cells.stars import Stars
from multivstain.errors import ModelError
from multivstain.geometry import Rect
from multivstain.progress import Progress
from multivstain.runtime.job import Job
from multivstain.runtime.model import Model, load_model
from multivstain.runtime.pipeline import run_job
from multivstain.runtime.setup import Setup
from multivstain.runtime.window_reader import Reader
from multivstain.slides.output.mask import Mask
from multivstain.slides.raster import Mpp, Raster
from multivstain.slides.resample import as_model_input
from multivstain.workers import Spread, Workers

# In µm. With windows of twice this side, two lanes take 2 GB.
_MOST_CPU_STEP = 512


@dataclass(frozen=True)
class Detector:
    model: Model
    backend: str = "auto"

    @classmethod
    def load(cls, path: Path | None = None, backend: str = "auto") -> Detector:
        """The built-in one, or a file from `mvs-train-nuclei`."""
        model = load_model(path) if path else _built_in()
        if tuple(model.markers) != maps.NAMES:
            raise ModelError(f"{path} is a stainer, and finds no nuclei.\nGive a file from mvs-train-nuclei.")
        return cls(model, backend)

    def nuclei_in(
        self,
        he: Raster,
        workers: Workers,
        *,
        wanted: Callable[[Rect, Mpp], Mask] | None = None,
        retouch: Callable[[Raster], Raster] | None = None,
        progress: bool = False,
    ) -> Stars:
        """In µm, from the top down. `wanted` says where to look, on an image of that extent and pixel size."""
        geometry = self.model.card.geometry
        source = as_model_input(he, geometry)
        extent = source.extent.on_grid(geometry.downscale)
        mpp = source.mpp[0] * geometry.downscale, source.mpp[1] * geometry.downscale
        mask = wanted(extent, mpp) if wanted else Mask.full(extent)
        setup = Setup.choose(self.model.file, backend=self.backend).fitted_to(extent, _MOST_CPU_STEP)
        reader = Reader(retouch(source) if retouch else source)
        job = Job(reader, mask, setup.layout, setup.layout.blocks(mask), setup.dtype)
        found = []

        def store(rect: Rect, block: NDArray[Any], _: Spread) -> None:
            found.append(maps.candidates_in(block, rect, mpp, full=255))

        total_mpx = sum(block.area for block in job.blocks) / 1e6
        with Progress("nuclei", total_mpx, "Mpx", shown=progress) as bar:
            if job.blocks:
                run_job(job, self.model.runner(setup, extent), workers, store, lambda done: bar.advance(done / 1e6))
        nuclei, _ = maps.nuclei_among(found)
        return nuclei.cut_to(np.multiply([he.extent.width, he.extent.height], he.mpp))


@cache
def _built_in() -> Model:
    return load_model(Path(str(resources.files("multivstain.models") / "nuclei.onnx")))
