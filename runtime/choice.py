"""Choosing and starting a back end."""

import ctypes
import logging
import sys
from collections.abc import Callable
from importlib.util import find_spec

import onnx

from multivstain.card import Card
from multivstain.errors import BackendError
from multivstain.runtime.backend import Backend
from multivstain.runtime.graph import Tail
from multivstain.runtime.pipeline import Runner, usable_cores

log = logging.getLogger(__name__)


def _cpu(graph: onnx.ModelProto, card: Card, tail: Tail) -> Backend:
    from multivstain.runtime.ort_backend import OrtCpu

    return OrtCpu(graph, tail, threads=usable_cores())


def _torch(graph: onnx.ModelProto, card: Card, tail: Tail) -> Backend:
    if find_spec("torch") is None:
        raise BackendError('PyTorch is not installed.\nIn the project\'s folder, run: pip install ".[gpu]"')
    from multivstain.runtime.torch_backend import TorchBackend

    return TorchBackend(graph, tail, half=card.float16_safe)


BACKENDS: dict[str, Callable[[onnx.ModelProto, Card, Tail], Backend]] = {"cpu": _cpu, "torch": _torch}


def has_nvidia_gpu() -> bool:
    """Asks the driver, which takes far less time than importing torch."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return bool(driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value)


def start(name: str, graph: onnx.ModelProto, card: Card, tail: Tail, shape: tuple[int, int]) -> Runner:
    """A runner that has reproduced the reference at `shape`. Only "auto" may pass over one that fails."""
    if name == "auto":
        if has_nvidia_gpu():
            try:
                return start("torch", graph, card, tail, shape)
            except BackendError as error:
                log.warning("Using the CPU although there is a GPU: %s", error)
        name = "cpu"
    if name not in BACKENDS:
        raise BackendError(f"There is no back end {name!r}.\nChoose auto, {', '.join(BACKENDS)}.")
    runner = Runner(BACKENDS[name](graph, card, tail), card, tail)
    runner.prepare(shape)
    return runner
