"""A stand-in for two GPUs, so that the code which drives one runs on any machine.

It shows that calls come in a legal order, with a context current, inside their buffers, and that nothing is read
before its stream was waited for: queued work runs only then. It cannot show that NVIDIA's libraries agree.
"""

import contextlib
import ctypes
import itertools
import re
import sys
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import simplejpeg
import torch

from multivstain.runtime.backends import ort
from multivstain.runtime.backends.cuda import driver, nvjpeg
from multivstain.runtime.backends.torch import lanes as torch_lanes
from multivstain.runtime.graph.prepare import CHECKSUM, STAIN


def as_library(implementation, signatures, faults):
    """Real C function pointers, so that ctypes converts every argument as it would for the real library."""

    def guarded(function, *arguments):
        try:
            return function(*arguments) or 0
        except Exception as error:
            faults.append(error)
            return 999

    return SimpleNamespace(
        **{
            name: ctypes.CFUNCTYPE(ctypes.c_int, *types)(partial(guarded, getattr(implementation, name)))
            for name, types in signatures.items()
        }
    )


class Driver:
    def __init__(self):
        self.memory_bytes = 80 * 2**30
        self.faults = []
        self.memory = {}
        self.streams = {}
        self.events = {}
        self.windows_run = [0, 0]
        self.captures = []
        self.local = threading.local()
        self.handles = itertools.count(100)

    @property
    def gpu(self):
        return self.local.stack[-1] - 1

    @contextlib.contextmanager
    def on(self, gpu):
        self.cuCtxPushCurrent_v2(gpu + 1)
        yield
        self.local.stack.pop()

    def at(self, address, count):
        """The bytes of one live allocation of the current GPU."""
        for start, (gpu, block) in list(self.memory.items()):
            if gpu == self.gpu and start <= address and address + count <= start + len(block):
                return block[address - start :][:count]
        raise AssertionError("outside every allocation of this GPU")

    def queue(self, stream, work):
        gpu, queued = self.streams[stream]
        assert gpu == self.gpu
        queued.append(work)

    def drain(self, stream):
        queued = self.streams[stream][1]
        while queued:
            queued.pop(0)()

    def new_stream(self):
        self.streams[handle := next(self.handles)] = self.gpu, []
        return handle

    def allocate(self, count, pinned=False):
        block = np.full(count, 0xAB, np.uint8)
        gpu = self.gpu
        self.memory[block.ctypes.data] = None if pinned else gpu, block
        return block.ctypes.data

    def free(self, address):
        assert self.memory.pop(address)[0] in (None, self.gpu)

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorName(self, status, name):
        name[0] = None

    def cuDriverGetVersion(self, version):
        version[0] = 13020

    def cuDeviceGetCount(self, count):
        count[0] = 2

    def cuDeviceGet(self, device, index):
        device[0] = index

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Simulated\0", 10)

    def cuDeviceTotalMem_v2(self, count, device):
        count[0] = self.memory_bytes

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = device + 1

    def cuCtxPushCurrent_v2(self, context):
        vars(self.local).setdefault("stack", []).append(context)

    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.local.stack.pop()

    def cuMemAlloc_v2(self, address, count):
        address[0] = self.allocate(count)

    def cuMemHostAlloc(self, address, count, flags):
        address[0] = self.allocate(count, pinned=True)

    cuMemFree_v2 = cuMemFreeHost = free

    def cuMemcpyHtoDAsync_v2(self, target, source, count, stream):
        self.queue(stream, partial(ctypes.memmove, self.at(target, count).ctypes.data, source, count))

    def cuMemcpyDtoHAsync_v2(self, target, source, count, stream):
        self.queue(stream, partial(ctypes.memmove, target, self.at(source, count).ctypes.data, count))

    def rows(self, address, pitch, width, height):
        return np.lib.stride_tricks.as_strided(
            self.at(address, pitch * (height - 1) + width), (height, width), (pitch, 1)
        )

    def cuMemcpy2DAsync_v2(self, copy, stream):
        c = copy[0]
        source = self.rows(c.srcDevice, c.srcPitch, c.WidthInBytes, c.Height)
        self.queue(stream, partial(np.copyto, self.rows(c.dstDevice, c.dstPitch, c.WidthInBytes, c.Height), source))

    def cuStreamCreate(self, stream, flags):
        stream[0] = self.new_stream()

    def cuStreamDestroy_v2(self, stream):
        assert self.streams.pop(stream) == (self.gpu, [])

    def cuEventCreate(self, event, flags):
        event[0] = next(self.handles)

    def cuEventDestroy_v2(self, event):
        self.events.pop(event, None)

    def cuEventRecord(self, event, stream):
        self.events[event] = stream

    def cuEventSynchronize(self, event):
        self.drain(self.events[event])

    def queue_network(self, stream, session, window, shape, stain, checksum):
        def run():
            self.windows_run[self.gpu] += 1
            pixels = self.at(window, int(np.prod(shape))).reshape(shape)
            for address, result in zip((stain, checksum), session.run([STAIN, CHECKSUM], {"rgb": pixels}), strict=True):
                self.at(address, result.nbytes)[:] = np.frombuffer(result.tobytes(), np.uint8)

        self.queue(stream, run)


class Nvjpeg:
    """Like the real one, it converts colours whenever it is asked for RGB, and takes no notice of damage."""

    def __init__(self, cuda):
        self.cuda = cuda
        self.batches = {}
        self.batches_decoded = 0
        self.error = 0
        self.fails_after = np.inf

    def nvjpegCreateEx(self, backend, device_allocator, pinned_allocator, flags, handle):
        handle[0] = self.cuda.gpu + 1
        self.interpolates = bool(flags)

    def nvjpegJpegStateCreate(self, handle, state):
        state[0] = next(self.cuda.handles)

    def nvjpegDestroy(self, handle):
        assert handle == self.cuda.gpu + 1

    def nvjpegJpegStateDestroy(self, state):
        self.batches.pop(state, None)

    def nvjpegDecodeBatchedInitialize(self, handle, state, count, threads, output):
        self.batches[state] = count, output

    def nvjpegDecodeBatched(self, handle, state, data, sizes, images, stream):
        if self.batches_decoded >= self.fails_after:
            return 4
        self.batches_decoded += 1
        count, output = self.batches[state]
        pointers, lengths = ((ctypes.c_size_t * count).from_address(array) for array in (data, sizes))
        planes = np.frombuffer(ctypes.string_at(images, 64 * count), np.uint64).reshape(count, 8).tolist()
        for pointer, length, plane in zip(pointers, lengths, planes, strict=True):
            jpeg = bytearray(ctypes.string_at(pointer, length))
            jpeg[jpeg.index(b"Adobe") + 11] = output == 5
            pixels = simplejpeg.decode_jpeg(jpeg, strict=False, fastupsample=not self.interpolates)
            target = self.cuda.rows(plane[0], plane[4], 3 * pixels.shape[1], len(pixels))
            self.cuda.queue(stream, partial(np.copyto, target, pixels.reshape(target.shape) ^ self.error))
        return 0


def pycuda(cuda):
    class Allocation(int):
        def free(self):
            cuda.free(int(self))

    def pagelocked_empty(shape, dtype, mem_flags):
        address = Allocation(cuda.allocate(shape, pinned=True))
        return SimpleNamespace(ctypes=SimpleNamespace(data=int(address)), base=address)

    def device(index):
        context = SimpleNamespace(push=partial(cuda.cuCtxPushCurrent_v2, index + 1), pop=lambda: cuda.local.stack.pop())
        return SimpleNamespace(retain_primary_context=lambda: context)

    return SimpleNamespace(
        Error=ArithmeticError,
        MemoryError=OverflowError,
        init=partial(cuda.cuInit, 0),
        Device=device,
        Stream=lambda: SimpleNamespace(handle=cuda.new_stream()),
        Event=lambda flags: event(cuda, "handle"),
        event_flags=SimpleNamespace(BLOCKING_SYNC=1, DISABLE_TIMING=2),
        host_alloc_flags=SimpleNamespace(PORTABLE=1),
        pagelocked_empty=pagelocked_empty,
        mem_alloc=lambda count: Allocation(cuda.allocate(count)),
        memcpy_htod_async=lambda to, a, stream: cuda.cuMemcpyHtoDAsync_v2(to, a.ctypes.data, a.nbytes, stream.handle),
        memcpy_dtoh_async=lambda a, at, stream: cuda.cuMemcpyDtoHAsync_v2(a.ctypes.data, at, a.nbytes, stream.handle),
    )


def event(cuda, attribute):
    handle = next(cuda.handles)
    return SimpleNamespace(
        record=lambda stream: cuda.cuEventRecord(handle, getattr(stream, attribute)),
        synchronize=partial(cuda.cuEventSynchronize, handle),
    )


def fitting(method, function):
    """`function`, accepting only arguments that fit one of the real binding's own signatures."""
    kinds = {"str": str, "tuple": tuple, "list": list, "SupportsInt": int, "Buffer": bytes}
    kinds["ExecutionContextAllocationStrategy"] = object
    overloads = [
        re.findall(r", \w+: (?:\w+\.)*(\w+)(?: \| [\w.]+)?( =)?", line)
        for line in method.__doc__.splitlines()
        if f"{method.__name__}(self" in line
    ]

    def checked(*arguments):
        assert any(
            len(arguments) <= len(parameters)
            and all(
                isinstance(value, kinds.get(kind, ())) for value, (kind, _) in zip(arguments, parameters, strict=False)
            )
            and all(default for _, default in parameters[len(arguments) :])
            for parameters in overloads
        ), f"{method.__name__} does not take {arguments}"
        return function(*arguments)

    return checked


def tensorrt(cuda, real):
    """The real builder. What it parsed is then executed by ONNX Runtime, behind TensorRT's signatures."""
    graphs = {}
    parsed = []

    class OnnxParser(real.OnnxParser):
        def parse(self, model, path):
            parsed.append(model)
            return super().parse(model, path)

    class Builder(real.Builder):
        def build_serialized_network(self, network, config):
            plan = super().build_serialized_network(network, config)
            graphs[bytes(plan)] = parsed[-1]
            return plan

    def context(session, strategy):
        assert strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        state = {}
        api = real.IExecutionContext

        def execute(stream):
            cuda.at(*state["scratch"])
            cuda.queue_network(stream, session, state["rgb"], state["shape"], state[STAIN], state[CHECKSUM])
            return True

        return SimpleNamespace(
            set_input_shape=fitting(api.set_input_shape, lambda _, shape: not state.update(shape=shape)),
            set_tensor_address=fitting(api.set_tensor_address, lambda name, at: not state.update({name: at})),
            update_device_memory_size_for_shapes=fitting(
                api.update_device_memory_size_for_shapes, lambda: int(np.prod(state["shape"]))
            ),
            set_device_memory=fitting(api.set_device_memory, lambda *memory: state.update(scratch=memory)),
            execute_async_v3=fitting(api.execute_async_v3, execute),
        )

    def engine(plan):
        session = ort.cpu_session(onnx.load_model_from_string(graphs[plan]), 2)
        create = fitting(real.ICudaEngine.create_execution_context, partial(context, session))
        return SimpleNamespace(create_execution_context=create)

    runtime = SimpleNamespace(deserialize_cuda_engine=fitting(real.Runtime.deserialize_cuda_engine, engine))
    changed = {"OnnxParser": OnnxParser, "Builder": Builder, "Runtime": lambda _: runtime, "built": parsed}
    return SimpleNamespace(**vars(real) | changed)


def ort_session(cuda, real, model, threads, folder, provider, **options):
    session = real(model, 2, folder, "CPUExecutionProvider")
    if provider == "CPUExecutionProvider":
        return session

    def io_binding():
        bound = {}

        def bind(name, device, index, dtype, shape, address):
            assert (device, index) == ("cuda", cuda.gpu)
            bound[name] = address, shape

        return SimpleNamespace(bind_input=bind, bind_output=bind, bound=bound)

    def run(binding, run_options):
        bound = binding.bound
        cuda.queue_network(options["user_compute_stream"], session, *bound["rgb"], bound[STAIN][0], bound[CHECKSUM][0])

    return SimpleNamespace(
        get_providers=lambda: [provider], get_inputs=session.get_inputs, io_binding=io_binding, run_with_iobinding=run
    )


def install_torch(cuda, monkeypatch):
    """Tensors stay on the CPU and compute at once, after the work that is already queued on their stream."""
    local = threading.local()
    computed = torch_lanes._CudaLane._computed
    sampled = torch_lanes.sampled

    def drained_then_computed(lane, image):
        cuda.drain(lane._stream.cuda_stream)
        cuda.windows_run[cuda.gpu] += 1
        results = computed(lane, image)
        if graph := getattr(local, "capturing", None):
            graph.replay = lambda: [
                a.copy_(b) for a, b in zip(results, drained_then_computed(lane, image), strict=True)
            ]
        return results

    class Graph:
        def capture_begin(self, *, pool, capture_error_mode):
            local.capturing = self
            cuda.captures.append(threading.current_thread().name)

        def capture_end(self):
            local.capturing = None

        def pool(self):
            return 0

    def drained_then_sampled(pixels, sampling):
        cuda.drain(local.stream.cuda_stream)
        return sampled(pixels, sampling)

    def on_stream(stream):
        local.stream = stream
        return contextlib.nullcontext()

    def tensor(shape, *, dtype, device=None, pin_memory=False):
        if device is None:
            return torch.zeros(shape, dtype=dtype)
        count = int(np.prod(shape))
        return torch.from_numpy(cuda.at(cuda.allocate(count), count)).view(shape)

    def stream(device):
        with cuda.on(device.index):
            return SimpleNamespace(cuda_stream=cuda.new_stream())

    api = SimpleNamespace(
        is_available=lambda: True,
        synchronize=lambda gpu: None,
        Stream=stream,
        Event=lambda blocking: event(cuda, "cuda_stream"),
        CUDAGraph=Graph,
        device=lambda device: cuda.on(device.index),
        stream=on_stream,
    )
    graph = torch_lanes.TorchGraph
    monkeypatch.setattr(
        torch_lanes, "torch", SimpleNamespace(**vars(torch) | {"cuda": api, "empty": tensor, "zeros": tensor})
    )
    monkeypatch.setattr(torch_lanes, "TorchGraph", lambda model, _: graph(model, torch.device("cpu")))
    monkeypatch.setattr(torch_lanes._CudaLane, "_computed", drained_then_computed)
    monkeypatch.setattr(torch_lanes, "sampled", drained_then_sampled)


def install(monkeypatch):
    cuda = Driver()
    cuda.jpeg = Nvjpeg(cuda)
    libraries = as_library(cuda, driver.SIGNATURES, cuda.faults), as_library(cuda.jpeg, nvjpeg.SIGNATURES, cuda.faults)
    monkeypatch.setattr(driver, "library", lambda: libraries[0])
    monkeypatch.setattr(nvjpeg, "library", lambda: libraries[1])
    monkeypatch.setitem(sys.modules, "pycuda.driver", pycuda(cuda))
    monkeypatch.setattr(ort, "_session", partial(ort_session, cuda, ort._session))
    monkeypatch.setattr(ort.onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort.onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    install_torch(cuda, monkeypatch)
    return cuda
