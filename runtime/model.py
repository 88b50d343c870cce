"""A loaded model, and its prediction for an image in memory."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from multivstain.errors import SlideError
from multivstain.files import PathLike
from multivstain.geometry import Rect
from multivstain.runtime.backends import choice
from multivstain.runtime.backends.interface import Request
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.job import Job
from multivstain.runtime.model_file import ModelFile, read_model_file
from multivstain.runtime.pipeline import run_job
from multivstain.runtime.setup import Setup
from multivstain.runtime.window_reader import Reader
from multivstain.slides.checks.pixel_size import check_fine_enough, checked_mpp
from multivstain.slides.output.mask import Mask
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.resample import as_model_input
from multivstain.workers import Spread, Workers


class Model:
    """Keeps its last back end running, so that many images pay for one start."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.path = file.path
        self.card = file.card
        self._started: dict[tuple[str, Request], Runner] = {}

    @property
    def markers(self) -> list[str]:
        return self.card.marker_names

    @property
    def hash(self) -> str:
        return self.file.hash

    def output_mpp(self, mpp: float) -> float:
        """The pixel size of the prediction for an image of `mpp`."""
        return self.card.geometry.output_mpp_for(mpp)

    def predict(
        self,
        rgb: ArrayLike,
        mpp: float,
        *,
        backend: str = "auto",
        devices: Sequence[int] | str = (0,),
        tile: int | None = None,
        blend: int | None = None,
    ) -> NDArray[np.float32]:
        """Stain uint8 height × width × 3, of `mpp` µm a pixel, to float32 markers × h × w in 0 to 1.

        Every pixel is stained: there is no tissue mask. The other options are those of `stain`.
        """
        pixels = np.asarray(rgb)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise SlideError(
                f"The image is {pixels.dtype} of shape {pixels.shape}.\nGive uint8 RGB of shape (height, width, 3)."
            )
        geometry = self.card.geometry
        size = checked_mpp(None, mpp, name="The image", option="mpp=")
        check_fine_enough(size, geometry.input_mpp, name="The image", option="mpp=")
        source = as_model_input(ArrayRaster(pixels, size), geometry)
        mask = Mask.full(source.extent.on_grid(geometry.downscale))
        setup = Setup.choose(self.file, dtype="float32", backend=backend, devices=devices, tile=tile, blend=blend)
        setup = setup.fitted_to(mask.extent)
        job = Job(Reader(source), mask, setup.layout, setup.layout.blocks(mask), setup.dtype)
        result = np.empty((len(self.markers), *mask.extent.shape), np.float32)

        def store(rect: Rect, block: NDArray[Any], _: Spread) -> None:
            result[:, *rect.slices] = block

        with Workers() as workers:
            run_job(job, self.runner(setup, mask.extent), workers, store)
        return result

    def runner(self, setup: Setup, extent: Rect) -> Runner:
        """A back end that is ready and checked for an output of `extent`."""
        key = (setup.backend, setup.request)
        shape = setup.largest_input(extent)
        runner = self._started.get(key)
        if runner is None:
            self.release()
            runner = choice.start(setup.backend, setup.request, shape)
            self._started = {key: runner}
        runner.prepare(shape)
        return runner

    def release(self) -> None:
        """Give back the memory of the back end. It starts again when it is next needed."""
        self._started = {}


def load_model(model: PathLike | Model) -> Model:
    """Load a file that `mvs-export` wrote, or "demo" for the bundled demonstration model."""
    if isinstance(model, Model):
        return model
    path = Path(str(resources.files("multivstain.models") / "demo.onnx")) if model == "demo" else Path(model)
    return Model(read_model_file(path))
