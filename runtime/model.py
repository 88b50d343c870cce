"""A loaded model, and its prediction for an image in memory."""

from collections.abc import Sequence
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from multivstain.card import Card
from multivstain.errors import MvsError, SlideError
from multivstain.files import PathLike
from multivstain.geometry import Rect
from multivstain.runtime import choice
from multivstain.runtime.graph import Tail
from multivstain.runtime.model_file import model_hash, read_model_file
from multivstain.runtime.pipeline import Job, Runner, Workers, run_job
from multivstain.runtime.plan import Layout
from multivstain.runtime.stitch import lanes_give_uint8
from multivstain.slides.mask import Mask
from multivstain.slides.pixel_size import check_fine_enough, checked_mpp
from multivstain.slides.raster import ArrayRaster, Spread
from multivstain.slides.resample import as_model_input


class Model:
    """Keeps its last back end running, so that many images pay for one start."""

    def __init__(self, path: Path, graph: onnx.ModelProto, card: Card) -> None:
        self.path, self.graph, self.card = path, graph, card
        self._started: dict[tuple[str, Tail], Runner] = {}

    @property
    def markers(self) -> list[str]:
        return self.card.marker_names

    @cached_property
    def hash(self) -> str:
        return model_hash(self.graph)

    def output_mpp(self, mpp: float) -> float:
        """The pixel size of the prediction for an image of `mpp`."""
        geometry = self.card.geometry
        return mpp * geometry.downscale if geometry.takes(mpp) else geometry.output_mpp

    def predict(
        self,
        rgb: ArrayLike,
        mpp: float,
        *,
        backend: str = "auto",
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
        layout, mask = (
            Layout.choose(geometry, tile=tile, blend=blend),
            Mask.full(source.extent.on_grid(geometry.downscale)),
        )
        job = Job(source, mask, layout, layout.blocks(mask), np.dtype(np.float32))
        result = np.empty((len(self.markers), *mask.extent.shape), np.float32)

        def store(rect: Rect, block: NDArray[Any], _: Spread) -> None:
            result[:, *rect.slices] = block

        with Workers() as workers:
            run_job(job, self.runner(job, self.channels_of(None), backend), workers, store)
        return result

    def channels_of(self, markers: Sequence[str] | str | None) -> tuple[int, ...]:
        """The channels of the named markers, in the order given and in any letter case; all for None."""
        if markers is None:
            return tuple(range(len(self.markers)))
        names = [name.strip() for name in (markers.split(",") if isinstance(markers, str) else markers)]
        known = {name.casefold(): channel for channel, name in enumerate(self.markers)}
        unknown = [name for name in names if name and name.casefold() not in known]
        if unknown or not any(names):
            problem = f"The model has no marker {', '.join(unknown)}" if unknown else "--markers names no marker"
            raise MvsError(f"{problem}.\nChoose from {', '.join(self.markers)}.")
        return tuple(dict.fromkeys(known[name.casefold()] for name in names if name))

    def runner(self, job: Job, channels: tuple[int, ...], backend: str) -> Runner:
        """A back end that is ready and checked for `job`."""
        key = backend, Tail(channels, lanes_give_uint8(job.layout, job.dtype))
        shape = job.layout.input_of(job.largest_window).shape
        if (runner := self._started.get(key)) is None:
            self._started = {}
            runner = choice.start(backend, self.graph, self.card, key[1], shape)
            self._started = {key: runner}
        runner.prepare(shape)
        return runner


def load_model(model: PathLike | Model) -> Model:
    """Load a file that `mvs-export` wrote, or "demo" for the bundled demonstration model."""
    if isinstance(model, Model):
        return model
    path = Path(str(resources.files("multivstain.models") / "demo.onnx")) if model == "demo" else Path(model)
    return Model(path, *read_model_file(path))
