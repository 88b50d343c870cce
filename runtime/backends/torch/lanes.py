"""The `torch` back end: CUDA streams and graphs, in float16 where export found that safe."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multivstain.errors import BackendError
from multivstain.runtime.backends.cuda.nvjpeg import DecoderError
from multivstain.runtime.backends.interface import (
    GPU_OUT_OF_MEMORY,
    LANES_PER_GPU,
    Lane,
    Request,
    Undecoded,
    Window,
    as_batch,
    gpu_name,
)
from multivstain.runtime.backends.torch.interpreter import TorchGraph
from multivstain.runtime.backends.torch.sampling import sampled
from multivstain.runtime.graph.prepare import prepared
from multivstain.slides.raster import Rgb

# A slide's windows have nine shapes at most. Blended ones may have more, which run without a graph.
_MOST_GRAPHS = 12
_CAPTURING = threading.Lock()


def is_out_of_memory(error: Exception) -> bool:
    """cuDNN says that it has no engine, when it has no memory for any."""
    return isinstance(error, torch.OutOfMemoryError) or "unable to find an engine" in str(error)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, KeyError) as error:
        if is_out_of_memory(error):
            raise BackendError(GPU_OUT_OF_MEMORY) from error
        raise BackendError(f"torch failed: {error}\nUpdate the NVIDIA driver, or use --backend cpu.") from error


class TorchBackend:
    """With `on_gpu` false it runs the same graph without streams, which is how it is tested on a CPU."""

    resamples = True

    def __init__(self, request: Request, *, on_gpu: bool = True) -> None:
        if on_gpu and not torch.cuda.is_available():
            raise BackendError(
                f"torch {torch.__version__} cannot use the GPU.\n"
                "Install a build for your driver's CUDA version, as pytorch.org describes."
            )
        half = request.model.card.float16_safe
        model = prepared(request.model.graph, request.tail, half=half)
        folder = request.model.weights_folder
        self.name = gpu_name("torch", request) if on_gpu else "torch on the CPU"
        self.gpus = request.devices if on_gpu else ()
        self.lanes: Sequence[Lane]
        with _explained():
            if not on_gpu:
                self.lanes = [_HostLane(TorchGraph(model, torch.device("cpu"), folder))]
                return
            graphs = {gpu: TorchGraph(model, torch.device("cuda", gpu), folder) for gpu in self.gpus}
            # The weights arrive on the default streams, for which the lanes' streams do not wait.
            for gpu in self.gpus:
                torch.cuda.synchronize(gpu)
            self.lanes = [_CudaLane(graphs[gpu], gpu) for _ in range(LANES_PER_GPU) for gpu in self.gpus]

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        with _explained():
            return torch.empty(count, dtype=torch.uint8, pin_memory=bool(self.gpus)).numpy()


@dataclass(frozen=True)
class _HostLane:
    graph: TorchGraph

    def prepare(self, shape: tuple[int, ...]) -> None:
        """There is nothing to capture on the CPU."""

    def run(self, window: Window, out: NDArray[Any]) -> float:
        assert isinstance(window, np.ndarray)
        with _explained():
            stain, checksum = self.graph(torch.from_numpy(window).view(as_batch(window.shape)))
        out[...] = stain.numpy()
        return float(checksum)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    image: Tensor
    results: tuple[Tensor, Tensor]


class _CudaLane:
    """Replays a CUDA graph for each shape of window that it has seen, which keeps Python's lock free.

    All its work is done on one lasting thread, because torch keeps cuDNN's plans for each thread.
    """

    def __init__(self, graph: TorchGraph, gpu: int) -> None:
        self._graph = graph
        self._device = torch.device("cuda", gpu)
        self._thread = ThreadPoolExecutor(1, "mvs-lane")
        self._stream = torch.cuda.Stream(self._device)
        # A blocking event sleeps where a stream's own wait would spin on a core that decoding needs.
        self._done = torch.cuda.Event(blocking=True)
        self._checksum = torch.empty((), dtype=torch.float32, pin_memory=True)
        self._captured: dict[tuple[int, ...], _Captured] = {}

    def prepare(self, shape: tuple[int, ...]) -> None:
        def capture() -> None:
            # cuDNN chooses its kernels on the first call, and may not do so during a capture.
            image = torch.zeros(as_batch((*shape, 3)), dtype=torch.uint8, device=self._device)
            self._computed(image)
            self._capture(image)

        self._captured = {}
        self._finished(capture)

    def run(self, window: Window, out: NDArray[Any]) -> float:
        def stain() -> None:
            captured = self._captured.get(as_batch(window.shape))
            image = captured.image if captured else self._new_image(window.shape)
            self._fill(image, window)
            if captured:
                captured.graph.replay()
                values, checksum = captured.results
            else:
                values, checksum = self._computed(image)
            torch.from_numpy(out).view(values.shape).copy_(values, non_blocking=True)
            self._checksum.copy_(checksum, non_blocking=True)
            if not captured and len(self._captured) < _MOST_GRAPHS:
                self._capture(image)

        self._finished(stain)
        return float(self._checksum)

    def decoded(self, window: Undecoded) -> Rgb:
        pixels = np.empty(window.shape, np.uint8)

        def decode() -> None:
            image = self._new_image(window.shape)
            self._fill(image, window)
            self._wait()
            torch.from_numpy(pixels).copy_(image[0])

        self._finished(decode)
        return pixels

    def _finished(self, work: Callable[[], None]) -> None:
        """Do `work` on the lane's thread and stream, and wait for both.

        After a failure too, no queued copy may outlive its arrays.
        """

        def on_stream() -> None:
            with _explained(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                try:
                    work()
                finally:
                    self._wait()

        self._thread.submit(on_stream).result()

    def _wait(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()

    def _new_image(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(as_batch(shape), dtype=torch.uint8, device=self._device)

    def _fill(self, image: Tensor, window: Window) -> None:
        if isinstance(window, np.ndarray):
            image.copy_(torch.from_numpy(window).view(image.shape), non_blocking=True)
            return
        try:
            decoded = self._new_image(window.decoded_shape) if window.sampling else image
            window.decode_to(decoded.data_ptr(), self._device.index, self._stream.cuda_stream)
            if window.sampling:
                image.copy_(sampled(decoded[0], window.sampling)[None])
        except torch.OutOfMemoryError as error:
            raise DecoderError("the GPU has no memory to spare for decoding") from error

    def _computed(self, image: Tensor) -> tuple[Tensor, Tensor]:
        stain, checksum = self._graph(image)
        return stain.contiguous(), checksum

    def _capture(self, image: Tensor) -> None:
        """A lane's graphs share their memory, since it runs one at a time and copies each result away at once.

        `torch.cuda.graph` would wait for the whole device, on which other lanes are working.
        """
        graph = torch.cuda.CUDAGraph()
        earlier = next(iter(self._captured.values()), None)
        with _CAPTURING:
            graph.capture_begin(pool=earlier.graph.pool() if earlier else None, capture_error_mode="thread_local")
            try:
                results = self._computed(image)
            finally:
                graph.capture_end()
        self._captured[tuple(image.shape)] = _Captured(graph, image, results)
