"""The interface of an inference back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from multivstain.runtime.graph.prepare import Tail
from multivstain.runtime.model_file import ModelFile
from multivstain.slides.raster import Rgb
from multivstain.slides.sampling import Sampling


@dataclass(frozen=True)
class Request:
    """What a back end is started for. No window will be higher or wider than `most_side`.

    A lane is given no more than `batch` windows at a time.
    """

    model: ModelFile
    tail: Tail
    most_side: int
    devices: tuple[int, ...] = (0,)
    batch: int = 1


class Undecoded(Protocol):
    """A window that is still compressed. Any `sampling` makes it from the pixels of `decoded_shape`."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    @property
    def decoded_shape(self) -> tuple[int, int, int]: ...

    @property
    def sampling(self) -> Sampling | None: ...

    def decode_to(self, address: int, gpu: int, stream: int) -> None:
        """Queue on `stream` the writing of the decoded bytes to `address`."""


Window = Rgb | Undecoded


def as_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one window, or of its stain, becomes that of a batch of one."""
    return (1, *shape)[-4:]


class Lane(Protocol):
    """Runs one window, or one batch of them, at a time. Several lanes of a back end run side by side."""

    def prepare(self, shape: tuple[int, ...]) -> None:
        """Most windows, or batches, will have this shape, less their colours. No lane is running during the call."""

    def run(self, window: Window, out: NDArray[Any]) -> float:
        """Stain height × width × 3 into markers × h × w, and return the checksum.

        Arrays are contiguous. In a batch, both have one more axis in front.
        """


@runtime_checkable
class GpuLane(Lane, Protocol):
    def decoded(self, window: Undecoded) -> Rgb:
        """The pixels that `run` would give to the network."""


class Backend(Protocol):
    """Failures are raised as BackendError."""

    @property
    def name(self) -> str: ...

    @property
    def lanes(self) -> Sequence[Lane]: ...

    @property
    def gpus(self) -> Sequence[int]:
        """The GPUs that it runs on, and that its first lanes are on, in turn. Only those take undecoded windows."""

    @property
    def resamples(self) -> bool:
        """Whether its lanes take undecoded windows that have a sampling."""

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        """Memory for windows and results, of the kind that the lanes copy fastest."""


# While one lane of a GPU decodes and one copies in, a third computes and a fourth copies out.
LANES_PER_GPU = 4

GPU_OUT_OF_MEMORY = "The GPU ran out of memory.\nPass a smaller --tile, such as 2048."


def gpu_name(backend: str, request: Request) -> str:
    precision = "float16" if request.model.card.float16_safe else "float32"
    return f"{backend} ({precision}, GPU {','.join(map(str, request.devices))})"
