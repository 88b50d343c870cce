"""Choosing and starting a back end, and sizing windows for it."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec

import onnx

from multivstain.errors import BackendError
from multivstain.runtime.backends.cuda import driver
from multivstain.runtime.backends.interface import LANES_PER_GPU, Backend, Request
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.graph.prepare import typed
from multivstain.runtime.model_file import ModelFile
from multivstain.runtime.plan import DEFAULT_TILE

# The rest is for contexts, weights, the libraries' workspaces and the desktop.
_USABLE_SHARE = 0.7
_TILE_STEP = 1024
_LEAST_TILE = 512
# A batch of fixed windows has about this many pixels. A CPU slows down once a batch's tensors leave its cache.
_BATCH_PIXELS_ON_CPU = 2**17
_BATCH_PIXELS_ON_GPU = 2**21
# A smaller GPU gets smaller batches, in proportion.
_AMPLE_BYTES = 24 * 2**30

log = logging.getLogger(__name__)


def _tensorrt(request: Request, named: bool) -> Backend:
    from multivstain.runtime.backends.tensorrt.lanes import TensorRt

    return TensorRt(request, may_build=named)


def _torch(request: Request, named: bool) -> Backend:
    if find_spec("torch") is None:
        raise BackendError('PyTorch is not installed.\nIn the project\'s folder, run: pip install ".[gpu]"')
    # The driver makes the contexts without Python's lock, and so in the seconds that the import takes.
    for index in request.devices:
        threading.Thread(target=_make_context, args=[index]).start()
    from multivstain.runtime.backends.torch.lanes import TorchBackend

    return TorchBackend(request)


def _make_context(index: int) -> None:
    # Whatever fails here fails again, and is reported, in the back end.
    with suppress(BackendError, OSError):
        driver.DriverDevice(index)


def _cuda(request: Request, named: bool) -> Backend:
    from multivstain.runtime.backends.ort import OrtCuda

    return OrtCuda(request)


def _cpu(request: Request, named: bool) -> Backend:
    from multivstain.runtime.backends.ort import OrtCpu

    return OrtCpu(request)


# Fastest first. The flag says that the user named this one, and so will wait for an engine to be built.
BACKENDS: dict[str, Callable[[Request, bool], Backend]] = {
    "tensorrt": _tensorrt,
    "torch": _torch,
    "cuda": _cuda,
    "cpu": _cpu,
}
GPU_BACKENDS = ("tensorrt", "torch", "cuda")


def gpus_for(name: str, devices: Sequence[int]) -> list[driver.Gpu]:
    """The GPUs that the back end `name` would run on. Nothing heavy is imported to find out."""
    if name != "auto" and name not in BACKENDS:
        raise BackendError(f"There is no back end {name!r}.\nChoose auto, {', '.join(BACKENDS)}.")
    if name not in ("auto", *GPU_BACKENDS):
        return []
    found = driver.find_gpus()
    if not found:
        if name == "auto":
            return []
        raise BackendError(
            f"Back end {name} needs an NVIDIA GPU, and none was found.\nInstall the driver, or use --backend cpu."
        )
    if absent := [index for index in devices if index >= len(found)]:
        raise BackendError(f"There is no GPU {absent[0]}.\nGive --devices numbers from 0 to {len(found) - 1}.")
    return [found[index] for index in devices]


def start_checked(name: str, request: Request, shape: tuple[int, int], *, named: bool) -> Runner:
    """Start one back end, and have it reproduce the reference at `shape`."""
    gpus_for(name, request.devices)
    try:
        runner = Runner(BACKENDS[name](request, named), request)
    except (ImportError, OSError, RuntimeError) as error:
        # A half-installed or mismatched CUDA library fails as it loads, in its own way.
        raise BackendError(f"Back end {name} cannot start: {error}\nReinstall it, as docs/gpu.md describes.") from error
    runner.prepare(shape)
    return runner


def start(name: str, request: Request, shape: tuple[int, int]) -> Runner:
    """Only "auto" may pass over a back end that fails, and it says why."""
    if name != "auto":
        return start_checked(name, request, shape, named=True)
    if not gpus_for(name, request.devices):
        log.info("Back end: cpu, because no NVIDIA GPU was found.")
        return start_checked("cpu", request, shape, named=False)
    for candidate in GPU_BACKENDS:
        try:
            runner = start_checked(candidate, request, shape, named=False)
        except BackendError as error:
            log.info("Passed over %s: %s", candidate, " ".join(str(error).split()))
        else:
            log.info("Back end: %s.", runner.backend.name)
            return runner
    log.warning("Back end: cpu, although there is a GPU. mvs-doctor shows why, and what to install.")
    return start_checked("cpu", request, shape, named=False)


def largest_tile(model: ModelFile, gpus: Sequence[driver.Gpu]) -> int:
    """The default tile, or a smaller one whose lanes fit the smallest of `gpus`."""
    if not gpus or model.card.geometry.fixed_side:
        return DEFAULT_TILE
    budget = _USABLE_SHARE * min(gpu.memory_bytes for gpu in gpus) / LANES_PER_GPU
    # Beside the memory of its graphs, a torch lane holds as much again for a shape's first window.
    per_pixel = 2 * _bytes_per_pixel(model)
    side = math.isqrt(int(budget / per_pixel)) - model.card.geometry.context
    rounded_down = side // _TILE_STEP * _TILE_STEP
    return min(DEFAULT_TILE, max(rounded_down, _LEAST_TILE))


def batch_size(model: ModelFile, gpus: Sequence[driver.Gpu]) -> int:
    """The number of windows that a lane takes at once."""
    side = model.card.geometry.fixed_side
    if not side or not model.takes_batches:
        return 1
    if not gpus:
        return max(1, _BATCH_PIXELS_ON_CPU // side**2)
    share = min(1, *(gpu.memory_bytes / _AMPLE_BYTES for gpu in gpus))
    return max(1, int(share * _BATCH_PIXELS_ON_GPU) // side**2)


@lru_cache(maxsize=1)
def _bytes_per_pixel(model: ModelFile) -> float:
    """A window, and its tensors that are alive together at the worst moment."""
    half = model.card.float16_safe
    graph = typed(model.graph, half=half)
    side = DEFAULT_TILE + model.card.geometry.context
    for dimension in graph.graph.input[0].type.tensor_type.shape.dim[1:3]:
        dimension.dim_value = side
    bytes_per_value = 2 if half else 4
    return 3 + _most_values_alive(graph) * bytes_per_value / side**2


def _most_values_alive(model: onnx.ModelProto) -> int:
    """A tensor lives from the node that makes it to the last one that takes it."""
    sizes = {}
    for tensor in onnx.shape_inference.infer_shapes(model).graph.value_info:
        sizes[tensor.name] = math.prod(dimension.dim_value for dimension in tensor.type.tensor_type.shape.dim)
    last_use = {name: index for index, node in enumerate(model.graph.node) for name in node.input}
    alive = most = 0
    for index, node in enumerate(model.graph.node):
        alive += sum(sizes.get(name, 0) for name in node.output)
        most = max(most, alive)
        alive -= sum(sizes.get(name, 0) for name in set(node.input) if last_use[name] == index)
    return most
