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
import weakref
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
    """Its methods that begin with cu are the driver's own. A context is its GPU's number plus one, as 0 is null."""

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
        handle = next(self.handles)
        self.streams[handle] = self.gpu, []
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
        memory = self.at(address, pitch * (height - 1) + width)
        return np.lib.stride_tricks.as_strided(memory, (height, width), (pitch, 1))

    def cuMemcpy2DAsync_v2(self, pointer, stream):
        copy = pointer[0]
        source = self.rows(copy.srcDevice, copy.srcPitch, copy.WidthInBytes, copy.Height)
        target = self.rows(copy.dstDevice, copy.dstPitch, copy.WidthInBytes, copy.Height)
        self.queue(stream, partial(np.copyto, target, source))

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
            results = session.run([STAIN, CHECKSUM], {session.get_inputs()[0].name: pixels})
            for address, result in zip((stain, checksum), results, strict=True):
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
        pointers = (ctypes.c_size_t * count).from_address(data)
        lengths = (ctypes.c_size_t * count).from_address(sizes)
        # An nvjpegImage_t is four addresses and then four pitches.
        planes = np.frombuffer(ctypes.string_at(images, 64 * count), np.uint64).reshape(count, 8).tolist()
        for pointer, length, plane in zip(pointers, lengths, planes, strict=True):
            jpeg = bytearray(ctypes.string_at(pointer, length))
            # This byte of Adobe's marker tells the decoder whether to convert colours.
            jpeg[jpeg.index(b"Adobe") + 11] = output == nvjpeg.CONSTANTS["NVJPEG_OUTPUT_RGBI"]
            pixels = simplejpeg.decode_jpeg(jpeg, strict=False, fastupsample=not self.interpolates)
            target = self.cuda.rows(plane[0], plane[4], 3 * pixels.shape[1], len(pixels))
            self.cuda.queue(stream, partial(np.copyto, target, pixels.reshape(target.shape) ^ self.error))
        return 0


class PycudaError(Exception):
    pass


class PycudaMemoryError(PycudaError):
    pass


class Pycuda:
    """The module pycuda.driver, as far as it is used, after wrap_cudadrv.cpp and cuda.hpp of pycuda 2026.1.

    pycuda keeps its own stack of contexts for each thread, and sees none that another library has pushed.
    What it creates belongs to the context on top of that stack, which must be on top again to release it.
    """

    Error = PycudaError
    MemoryError = PycudaMemoryError
    event_flags = SimpleNamespace(BLOCKING_SYNC=1, DISABLE_TIMING=2)
    host_alloc_flags = SimpleNamespace(PORTABLE=1)

    def __init__(self, cuda):
        self._cuda = cuda
        self._local = threading.local()

    @property
    def _stack(self):
        return vars(self._local).setdefault("stack", [])

    def _push(self, context):
        """The driver's stack holds only the topmost of pycuda's contexts."""
        if self._stack:
            self._cuda.local.stack.pop()
        self._cuda.cuCtxPushCurrent_v2(context.handle)
        self._stack.append(context)

    def _pop(self):
        if not self._stack:
            raise PycudaError("cannot pop non-current context")
        self._cuda.local.stack.pop()
        self._stack.pop()
        if self._stack:
            self._cuda.cuCtxPushCurrent_v2(self._stack[-1].handle)

    def _owned(self, create, destroy):
        """Create something in the current context. Returns its handle, and the function that destroys it."""
        if not self._stack:
            raise PycudaError("no currently active context")
        context = self._stack[-1]
        handle = create()

        def release():
            # It often runs in a finaliser, where an exception would go unseen.
            try:
                assert self._stack[-1] is context, "released outside its context"
                destroy(handle)
            except Exception as error:
                self._cuda.faults.append(error)

        return handle, release

    def init(self, flags=0):
        self._cuda.cuInit(flags)

    def Device(self, index):
        def retain_primary_context():
            context = SimpleNamespace(handle=index + 1, pop=self._pop)
            context.push = partial(self._push, context)
            return context

        return SimpleNamespace(retain_primary_context=retain_primary_context)

    def Stream(self, flags=0):
        return PycudaResource(*self._owned(self._cuda.new_stream, self._cuda.cuStreamDestroy_v2))

    def Event(self, flags=0):
        cuda = self._cuda
        handle, release = self._owned(partial(next, cuda.handles), cuda.cuEventDestroy_v2)
        event = PycudaResource(handle, release)
        event.record = lambda stream: cuda.cuEventRecord(handle, stream.handle)
        event.synchronize = partial(cuda.cuEventSynchronize, handle)
        return event

    def mem_alloc(self, count, /):
        return PycudaAllocation(*self._owned(partial(self._cuda.allocate, count), self._cuda.free))

    def pagelocked_empty(self, shape, dtype, order="C", mem_flags=0):
        """A real array, whose base is the allocation."""
        dtype = np.dtype(dtype)
        allocate = partial(self._cuda.allocate, shape * dtype.itemsize, pinned=True)
        memory = PycudaAllocation(*self._owned(allocate, self._cuda.free))
        memory.__array_interface__ = {"version": 3, "shape": (shape,), "typestr": dtype.str, "data": (int(memory), 0)}
        return np.asarray(memory)

    def memcpy_htod_async(self, dest, src, stream):
        assert src.flags.forc, "pycuda takes only contiguous arrays"
        self._cuda.cuMemcpyHtoDAsync_v2(dest, src.ctypes.data, src.nbytes, stream.handle)

    def memcpy_dtoh_async(self, dest, src, stream):
        assert dest.flags.forc, "pycuda takes only contiguous arrays"
        assert dest.flags.writeable
        self._cuda.cuMemcpyDtoHAsync_v2(dest.ctypes.data, src, dest.nbytes, stream.handle)


class PycudaResource:
    """It is destroyed as soon as Python drops it."""

    def __init__(self, handle, release):
        self.handle = handle
        self._release = weakref.finalize(self, release)
        self._release.atexit = False


class PycudaAllocation(PycudaResource):
    def __int__(self):
        return self.handle

    def free(self):
        if not self._release.alive:
            raise PycudaError("it is already freed")
        self._release()


def torch_event(cuda):
    handle = next(cuda.handles)
    return SimpleNamespace(
        record=lambda stream: cuda.cuEventRecord(handle, stream.cuda_stream),
        synchronize=partial(cuda.cuEventSynchronize, handle),
    )


def fitting(method, function):
    """`function`, accepting only arguments that fit one of the real binding's own signatures."""
    kinds = {"str": str, "tuple": tuple, "list": list, "SupportsInt": int, "Buffer": bytes}
    kinds["ExecutionContextAllocationStrategy"] = object
    # From the docstring: for each parameter of each overload, its type's name and whether it has a default.
    overloads = [
        re.findall(r", \w+: (?:\w+\.)*(\w+)(?: \| [\w.]+)?( =)?", line)
        for line in method.__doc__.splitlines()
        if f"{method.__name__}(self" in line
    ]

    def fits(arguments, parameters):
        if len(arguments) > len(parameters):
            return False
        given = zip(arguments, parameters, strict=False)
        are_of_their_kinds = all(isinstance(value, kinds.get(kind, ())) for value, (kind, _) in given)
        return are_of_their_kinds and all(has_default for _, has_default in parameters[len(arguments) :])

    def checked(*arguments):
        assert any(fits(arguments, each) for each in overloads), f"{method.__name__} does not take {arguments}"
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

        def set_shape(name, shape):
            state["shape"] = shape
            return True

        def set_address(name, address):
            state[name] = address
            return True

        def execute(stream):
            cuda.at(*state["scratch"])
            window = state[session.get_inputs()[0].name]
            cuda.queue_network(stream, session, window, state["shape"], state[STAIN], state[CHECKSUM])
            return True

        return SimpleNamespace(
            set_input_shape=fitting(api.set_input_shape, set_shape),
            set_tensor_address=fitting(api.set_tensor_address, set_address),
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
    """A real session on the CPU. Asked for CUDA, it runs as queued work on the stream that it was given."""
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
        window = bound[session.get_inputs()[0].name]
        cuda.queue_network(options["user_compute_stream"], session, *window, bound[STAIN][0], bound[CHECKSUM][0])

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
            graph.replay = partial(replay, lane, image, results)
        return results

    def replay(lane, image, results):
        for captured, fresh in zip(results, drained_then_computed(lane, image), strict=True):
            captured.copy_(fresh)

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
        Event=lambda blocking: torch_event(cuda),
        CUDAGraph=Graph,
        device=lambda device: cuda.on(device.index),
        stream=on_stream,
    )
    graph = torch_lanes.TorchGraph
    monkeypatch.setattr(
        torch_lanes, "torch", SimpleNamespace(**vars(torch) | {"cuda": api, "empty": tensor, "zeros": tensor})
    )
    monkeypatch.setattr(torch_lanes, "TorchGraph", lambda model, _, folder: graph(model, torch.device("cpu"), folder))
    monkeypatch.setattr(torch_lanes._CudaLane, "_computed", drained_then_computed)
    monkeypatch.setattr(torch_lanes, "sampled", drained_then_sampled)


def install(monkeypatch):
    cuda = Driver()
    cuda.jpeg = Nvjpeg(cuda)
    driver_library = as_library(cuda, driver.SIGNATURES, cuda.faults)
    nvjpeg_library = as_library(cuda.jpeg, nvjpeg.SIGNATURES, cuda.faults)
    monkeypatch.setattr(driver, "library", lambda: driver_library)
    monkeypatch.setattr(nvjpeg, "library", lambda: nvjpeg_library)
    monkeypatch.setitem(sys.modules, "pycuda.driver", Pycuda(cuda))
    monkeypatch.setattr(ort, "_session", partial(ort_session, cuda, ort._session))
    monkeypatch.setattr(ort.onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort.onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    install_torch(cuda, monkeypatch)
    return cuda
