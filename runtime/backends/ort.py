"""The `cpu` and `cuda` back ends: ONNX Runtime."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from multivstain.errors import BackendError
from multivstain.geometry import ceil_div
from multivstain.runtime.backends.cuda.driver import DriverDevice
from multivstain.runtime.backends.cuda.streams import Addresses, Launch, StreamLane
from multivstain.runtime.backends.interface import LANES_PER_GPU, Lane, Request, Window, as_batch, gpu_name
from multivstain.runtime.graph.cpu import reshape_for_cpu
from multivstain.runtime.graph.prepare import CHECKSUM, STAIN, prepared
from multivstain.workers import usable_cores

# ONNX Runtime reports to its makers unless this is set before it loads. Patients' slides pass through here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

onnxruntime.disable_telemetry_events()

_INSTALL = 'Install the CUDA libraries: pip install ".[gpu]"'
_CUDA = "CUDAExecutionProvider"
# Shuffles, slices and joins run on one thread, so cores are better spent on several windows than all on one.
# Each window in flight takes half a gigabyte, which keeps the number small.
_CPU_LANES = 4
_CPU_LANES_ON_MANY_CORES = 8
_MANY_CORES = 12

log = logging.getLogger(__name__)


@contextmanager
def _explained(fix: str) -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base.
        # These libraries are loaded at the first convolution, long after the session was made.
        if re.search(r"(?i)(cudnn|cublas).*(unavailable|not found|load|No such file)", str(error)):
            fix = _INSTALL
        raise BackendError(f"ONNX Runtime failed: {error}\n{fix}") from error


def _session(
    model: onnx.ModelProto,
    threads: int,
    folder: Path | None,
    provider: str,
    *,
    whole: bool = False,
    **provider_options: object,
) -> Any:
    """`folder` holds the weights that are not in the graph. With `whole`, `provider` must run every node."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    options.intra_op_num_threads = threads
    # Between operators, waiting threads must leave their cores to decoding and compression.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A plan for each window shape would hold memory for each.
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    providers = [(provider, {name: str(value) for name, value in provider_options.items()})]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers, enable_fallback=False)


def cpu_session(model: onnx.ModelProto, threads: int, folder: Path | None = None) -> Any:
    return _session(model, threads, folder, "CPUExecutionProvider")


def _run(session: Any, device: tuple[str, int], dtype: np.dtype[Any], at: Addresses) -> None:
    binding = session.io_binding()
    options = onnxruntime.RunOptions()
    # Its own wait spins on a core. The lane sleeps on an event instead.
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    with _explained("If memory ran out, pass a smaller --tile."):
        binding.bind_input(session.get_inputs()[0].name, *device, np.uint8, at.window_shape, at.window)
        binding.bind_output(STAIN, *device, dtype, at.stain_shape, at.stain)
        binding.bind_output(CHECKSUM, *device, np.float32, (), at.checksum)
        session.run_with_iobinding(binding, options)


def _cpu_lane_count(request: Request, cores: int) -> int:
    # Each lane holds all the weights, so a model with gigabytes of them gets one.
    if request.model.weights_folder:
        return 1
    most = _CPU_LANES if cores < _MANY_CORES else _CPU_LANES_ON_MANY_CORES
    return max(len(request.devices), min(cores, most))


class OrtCpu:
    """Always float32. The lanes share the cores, and there is at least one for each named device."""

    name = "cpu"
    gpus = ()
    resamples = False

    def __init__(self, request: Request) -> None:
        graph = prepared(request.model.graph, request.tail, half=False)
        cores = usable_cores()
        count = _cpu_lane_count(request, cores)
        folder = request.model.weights_folder
        with _explained("Copy or export the model again."):
            reshape_for_cpu(graph, request.model.card.geometry.stride)
            sessions = [cpu_session(graph, ceil_div(cores, count), folder) for _ in range(count)]
        self.lanes: Sequence[Lane] = list(map(_CpuLane, sessions))

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        return np.empty(count, np.uint8)


@dataclass(frozen=True)
class _CpuLane:
    session: Any

    def prepare(self, shape: tuple[int, ...]) -> None:
        """One session serves every shape."""

    def run(self, window: Window, out: NDArray[Any]) -> float:
        assert isinstance(window, np.ndarray)
        checksum = np.zeros((), np.float32)
        at = Addresses(
            window=window.ctypes.data,
            window_shape=as_batch(window.shape),
            stain=out.ctypes.data,
            stain_shape=as_batch(out.shape),
            checksum=checksum.ctypes.data,
        )
        _run(self.session, ("cpu", 0), out.dtype, at)
        return float(checksum)


class OrtCuda:
    """One session for each lane, bound to that lane's stream and buffers."""

    resamples = False

    def __init__(self, request: Request) -> None:
        if _CUDA not in onnxruntime.get_available_providers():
            raise BackendError(f"This build of ONNX Runtime has no CUDA support.\n{_INSTALL}")
        self.name = gpu_name("cuda", request)
        self.gpus = request.devices
        self._request = request
        self._is_whole = True
        self._graph = prepared(request.model.graph, request.tail, half=request.model.card.float16_safe)
        devices = [DriverDevice(index) for index in request.devices]
        self.host_bytes = devices[0].host_bytes
        # It prints what it cannot find, and standard output is for results alone.
        with _explained(_INSTALL), redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
            self.lanes: Sequence[Lane] = [
                StreamLane(device, partial(self._launcher, device.index))
                for _ in range(LANES_PER_GPU)
                for device in devices
            ]
        if not self._is_whole:
            log.warning("Some of this model's operators run on the CPU, since CUDA lacks them. That may be slow.")

    def _launcher(self, gpu: int, stream: int) -> Launch:
        try:
            session = self._session(gpu, stream)
        except Exception:  # If it was not for an operator, it fails again.
            self._is_whole = False
            session = self._session(gpu, stream)
        # Without its libraries, ONNX Runtime takes the CPU and says nothing.
        if _CUDA not in session.get_providers():
            raise BackendError(f"ONNX Runtime cannot load CUDA and cuDNN.\n{_INSTALL}")
        return partial(_run, session, ("cuda", gpu), self._request.tail.dtype)

    def _session(self, gpu: int, stream: int) -> Any:
        model = self._request.model
        return _session(
            self._graph,
            1,
            model.weights_folder,
            _CUDA,
            whole=self._is_whole,
            device_id=gpu,
            user_compute_stream=stream,
            prefer_nhwc=1,
            # Timing every kernel anew for each window shape would cost more than it saves.
            cudnn_conv_algo_search="HEURISTIC",
            arena_extend_strategy="kSameAsRequested",
            # TensorFloat-32 rounds as coarsely as float16. Turning it off drops the tensor cores for both.
            use_tf32=int(model.card.float16_safe),
        )
