"""The `cpu` back end: ONNX Runtime in float32."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from multivstain.errors import BackendError
from multivstain.runtime.backend import Lane
from multivstain.runtime.graph import CHECKSUM, STAIN, Tail, prepared
from multivstain.slides.raster import Rgb

# ONNX Runtime reports to its makers unless this is set before it loads. Patients' slides pass through here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

onnxruntime.disable_telemetry_events()


def cpu_session(model: onnx.ModelProto, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Between operators, waiting threads must leave their cores to decoding and compression.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A plan for each window shape would hold memory for each.
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class OrtCpu:
    """One lane, which is the back end itself, and which uses all the threads."""

    name = "cpu"

    def __init__(self, model: onnx.ModelProto, tail: Tail, *, threads: int) -> None:
        try:
            self._session = cpu_session(prepared(model, tail, half=False), threads)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise BackendError(f"ONNX Runtime cannot load the model: {error}\nCopy or export it again.") from error
        self._input = self._session.get_inputs()[0].name

    @property
    def lanes(self) -> Sequence[Lane]:
        return [self]

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        return np.empty(count, np.uint8)

    def prepare(self, shape: tuple[int, int]) -> None:
        """One session serves every shape."""

    def run(self, window: Rgb, out: NDArray[Any]) -> float:
        binding = self._session.io_binding()
        binding.bind_cpu_input(self._input, window[None])
        binding.bind_output(STAIN, "cpu", 0, out.dtype, (1, *out.shape), out.ctypes.data)
        binding.bind_output(CHECKSUM)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise BackendError(f"ONNX Runtime failed: {error}\nIf memory ran out, pass a smaller --tile.") from error
        return float(binding.get_outputs()[1].numpy())
