"""The `tensorrt` back end: an engine for each GPU, and an execution context and pycuda stream for each lane."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from multivstain.errors import BackendError
from multivstain.runtime.backends.cuda.pycuda_device import PycudaDevice
from multivstain.runtime.backends.cuda.streams import Addresses, Buffer, Launch, StreamLane
from multivstain.runtime.backends.interface import LANES_PER_GPU, Lane, Request, gpu_name
from multivstain.runtime.backends.tensorrt import engines
from multivstain.runtime.graph.prepare import CHECKSUM, STAIN


class TensorRt:
    """Without `may_build`, an engine that is absent, stale or damaged is an error instead of being built."""

    resamples = False

    def __init__(self, request: Request, *, may_build: bool) -> None:
        if not may_build and not engines.any_exists(request):
            raise BackendError("No engine is built for this model.\nBuild one with: mvs-export --tensorrt")
        self.name = gpu_name("tensorrt", request)
        self.gpus = request.devices
        self._request = request
        self._may_build = may_build
        devices = [PycudaDevice(index) for index in request.devices]
        self.host_bytes = devices[0].host_bytes
        launchers = [partial(self._launcher, device, *self._load(device)) for device in devices]
        self.lanes: Sequence[Lane] = [
            StreamLane(device, launcher)
            for _ in range(LANES_PER_GPU)
            for device, launcher in zip(devices, launchers, strict=True)
        ]

    def _load(self, device: PycudaDevice) -> tuple[Any, Any]:
        with device.current():
            runtime = engines.tensorrt().Runtime(engines.logger())
            plan = engines.find(self._request, device.index)
            engine = plan and runtime.deserialize_cuda_engine(plan)
            if not engine and self._may_build:
                engine = runtime.deserialize_cuda_engine(engines.build(self._request, device.index))
        if not engine:
            fix = "Choose another --backend." if self._may_build else "To build one, pass --backend tensorrt."
            raise BackendError(f"No engine fits this model, TensorRT version, GPU and options.\n{fix}")
        return runtime, engine

    def _launcher(self, device: PycudaDevice, runtime: Any, engine: Any, stream: int) -> Launch:
        # Left to itself, each context takes memory for the largest window of the engine, whatever --tile is.
        strategy = engines.tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        if (context := engine.create_execution_context(strategy)) is None:
            raise BackendError("TensorRT cannot start the engine.\nChoose another --backend.")
        input_name = self._request.model.graph.graph.input[0].name
        # The runtime and the engine have to outlive their contexts.
        return partial(_launch, (runtime, engine, context), Buffer(device), input_name, stream)


def _launch(held: tuple[Any, Any, Any], scratch: Buffer, input_name: str, stream: int, at: Addresses) -> None:
    _runtime, _engine, context = held
    refusal = BackendError(f"TensorRT refused a window of shape {at.window_shape}.\nChoose another --backend.")
    if not context.set_input_shape(input_name, at.window_shape):
        raise refusal
    needed = max(1, context.update_device_memory_size_for_shapes())
    context.set_device_memory(scratch.holding(needed), needed)
    addresses = {input_name: at.window, STAIN: at.stain, CHECKSUM: at.checksum}
    is_bound = all(context.set_tensor_address(name, address) for name, address in addresses.items())
    if not (is_bound and context.execute_async_v3(stream)):
        raise refusal
