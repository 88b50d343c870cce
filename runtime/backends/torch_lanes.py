"""The `torch` back end: CUDA streams and graphs, in float16 where export found that safe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multivstain.errors import BackendError
from multivstain.runtime.backends.graph import prepared
from multivstain.runtime.backends.interface import GPU_OUT_OF_MEMORY, LANES_PER_GPU, Lane, Request, Window, gpu_name
from multivstain.runtime.backends.torch_graph import TorchGraph


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BackendError(GPU_OUT_OF_MEMORY) from error
    except (RuntimeError, TypeError, KeyError) as error:
        raise BackendError(f"torch failed: {error}\nUpdate the NVIDIA driver, or use --backend cpu.") from error


class TorchBackend:
    """With `on_gpu` false it runs the same graph without streams, which is how it is tested on a CPU."""

    def __init__(self, request: Request, *, on_gpu: bool = True) -> None:
        if on_gpu and not torch.cuda.is_available():
            raise BackendError(
                f"torch {torch.__version__} cannot use the GPU.\n"
                "Install a build for your driver's CUDA version, as pytorch.org describes."
            )
        half = request.model.card.float16_safe
        model = prepared(request.model.graph, request.tail, half=half)
        self.name = gpu_name("torch", request) if on_gpu else "torch on the CPU"
        self.gpus = request.devices if on_gpu else ()
        self.lanes: Sequence[Lane]
        with _explained():
            if not on_gpu:
                self.lanes = [_HostLane(TorchGraph(model, torch.device("cpu")))]
                return
            if not half:
                # TensorFloat-32 rounds as coarsely as the float16 that export found unsafe.
                torch.backends.cudnn.allow_tf32 = False
            graphs = {gpu: TorchGraph(model, torch.device("cuda", gpu)) for gpu in self.gpus}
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

    def prepare(self, shape: tuple[int, int]) -> None:
        """There is nothing to capture on the CPU."""

    def run(self, window: Window, out: NDArray[Any]) -> float:
        assert isinstance(window, np.ndarray)
        with _explained():
            stain, checksum = self.graph(torch.from_numpy(window)[None])
        out[...] = stain[0].numpy()
        return float(checksum)


class _CudaLane:
    """Replays a CUDA graph for the usual window, which keeps Python's lock free, and runs others eagerly."""

    def __init__(self, graph: TorchGraph, gpu: int) -> None:
        self._graph, self._device = graph, torch.device("cuda", gpu)
        self._stream = torch.cuda.Stream(self._device)
        # A blocking event sleeps where a stream's own wait would spin on a core that decoding needs.
        self._done = torch.cuda.Event(blocking=True)
        self._checksum = torch.empty((), dtype=torch.float32, pin_memory=True)
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, tuple[Tensor, Tensor]] | None = None

    def _computed(self, image: Tensor) -> tuple[Tensor, Tensor]:
        stain, checksum = self._graph(image)
        return stain[0].contiguous(), checksum

    def prepare(self, shape: tuple[int, int]) -> None:
        self._captured = None
        with _explained(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            image = torch.zeros((1, *shape, 3), dtype=torch.uint8, device=self._device)
            # cuDNN chooses its kernels on the first call, and may not do so during a capture.
            self._computed(image)
            cuda_graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(cuda_graph, stream=self._stream, capture_error_mode="thread_local"):
                results = self._computed(image)
        self._captured = cuda_graph, image, results

    def run(self, window: Window, out: NDArray[Any]) -> float:
        captured = self._captured if self._captured and self._captured[1].shape[1:] == window.shape else None
        with _explained(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            image = captured[1] if captured else torch.empty((1, *window.shape), dtype=torch.uint8, device=self._device)
            try:
                if isinstance(window, np.ndarray):
                    image.copy_(torch.from_numpy(window)[None], non_blocking=True)
                else:
                    window.decode_to(image.data_ptr(), self._device.index, self._stream.cuda_stream)
                if captured:
                    captured[0].replay()
                stain, checksum = captured[2] if captured else self._computed(image)
                torch.from_numpy(out).copy_(stain, non_blocking=True)
                self._checksum.copy_(checksum, non_blocking=True)
            finally:
                self._done.record(self._stream)
                self._done.synchronize()
        return float(self._checksum)
