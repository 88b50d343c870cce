"""The `torch` back end: CUDA streams and graphs, in float16 where export found that safe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from multivstain.errors import BackendError
from multivstain.runtime.backend import Lane
from multivstain.runtime.graph import Tail, prepared
from multivstain.runtime.torch_graph import TorchGraph
from multivstain.slides.raster import Rgb

# One lane copies in, one computes and one copies out.
_MOST_LANES = 3
# What to allow a lane at the default tile: a captured window's tensors, and a smaller window's beside them.
_LANE_BYTES = 3 * 2**30


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BackendError("The GPU ran out of memory.\nPass a smaller --tile, such as 2048.") from error
    except (RuntimeError, TypeError) as error:
        raise BackendError(f"torch failed: {error}\nUpdate the NVIDIA driver, or use --backend cpu.") from error


class TorchBackend:
    """With `device="cpu"` it runs the same graph without streams, which is how it is tested without a GPU."""

    def __init__(self, model: onnx.ModelProto, tail: Tail, *, half: bool, device: str = "cuda") -> None:
        self._on_gpu = device != "cpu"
        if self._on_gpu and not torch.cuda.is_available():
            raise BackendError(
                f"torch {torch.__version__} finds no CUDA GPU.\n"
                "Install an NVIDIA driver and a CUDA build of torch, or use --backend cpu."
            )
        self.name = f"torch {device} {'float16' if half else 'float32'}"
        self.lanes: Sequence[Lane]
        with _explained():
            graph = TorchGraph(prepared(model, tail, half=half), torch.device(device))
            if not self._on_gpu:
                self.lanes = [_HostLane(graph)]
                return
            if not half:
                # TensorFloat-32 rounds as coarsely as the float16 that export found unsafe.
                torch.backends.cudnn.allow_tf32 = False
            # The weights arrive on the default stream, for which the lanes' streams do not wait.
            torch.cuda.synchronize(device)
            free, _ = torch.cuda.mem_get_info(device)
            count = max(1, min(_MOST_LANES, free // (_LANE_BYTES if half else 2 * _LANE_BYTES)))
            self.lanes = [_CudaLane(graph, torch.device(device)) for _ in range(count)]

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        with _explained():
            return torch.empty(count, dtype=torch.uint8, pin_memory=self._on_gpu).numpy()


@dataclass(frozen=True)
class _HostLane:
    graph: TorchGraph

    def prepare(self, shape: tuple[int, int]) -> None:
        """There is nothing to capture on the CPU."""

    def run(self, window: Rgb, out: NDArray[Any]) -> float:
        with _explained():
            stain, checksum = self.graph(torch.from_numpy(window)[None])
        out[...] = stain[0].numpy()
        return float(checksum)


class _CudaLane:
    """Replays a CUDA graph for the usual window, which keeps Python's lock free, and runs others eagerly."""

    def __init__(self, graph: TorchGraph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._stream = torch.cuda.Stream(device)
        # A blocking event sleeps where a stream's own wait would spin on a core that decoding needs.
        self._done = torch.cuda.Event(blocking=True)
        self._checksum = torch.empty((), dtype=torch.float32, pin_memory=True)
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, tuple[Tensor, Tensor]] | None = None

    def _computed(self, image: Tensor) -> tuple[Tensor, Tensor]:
        stain, checksum = self._graph(image)
        return stain[0].contiguous(), checksum

    def prepare(self, shape: tuple[int, int]) -> None:
        self._captured = None
        with _explained(), torch.cuda.stream(self._stream):
            image = torch.zeros((1, *shape, 3), dtype=torch.uint8, device=self._device)
            # cuDNN chooses its kernels on the first call, and may not do so during a capture.
            self._computed(image)
            cuda_graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(cuda_graph, stream=self._stream, capture_error_mode="thread_local"):
                results = self._computed(image)
        self._captured = cuda_graph, image, results

    def run(self, window: Rgb, out: NDArray[Any]) -> float:
        pixels = torch.from_numpy(window)[None]
        with _explained(), torch.cuda.stream(self._stream):
            if self._captured and self._captured[1].shape == pixels.shape:
                cuda_graph, image, (stain, checksum) = self._captured
                image.copy_(pixels, non_blocking=True)
                cuda_graph.replay()
            else:
                stain, checksum = self._computed(pixels.to(self._device, non_blocking=True))
            torch.from_numpy(out).copy_(stain, non_blocking=True)
            self._checksum.copy_(checksum, non_blocking=True)
            self._done.record(self._stream)
            self._done.synchronize()
        return float(self._checksum)
