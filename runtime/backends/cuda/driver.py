"""The NVIDIA driver, called directly: it is on every machine with such a GPU, and needs no import time.

NVIDIA's cuda-bindings has no build for macOS, and would add its import to the start of every run.
The tests compare the signatures and the structure below with cuda.h.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from numpy.typing import NDArray

from multivstain.errors import BackendError
from multivstain.runtime.backends.cuda.streams import Device, Stream
from multivstain.runtime.backends.interface import GPU_OUT_OF_MEMORY

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_ON_DEVICE = 2  # CU_MEMORYTYPE_DEVICE
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_PORTABLE = 1  # CU_MEMHOSTALLOC_PORTABLE
# A blocking event sleeps where a stream's own wait would spin on a core that decoding needs.
_BLOCKING_AND_UNTIMED = 3  # CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING


class Copy2D(ctypes.Structure):
    """The driver's CUDA_MEMCPY2D."""

    _fields_ = (
        ("srcXInBytes", c_size_t),
        ("srcY", c_size_t),
        ("srcMemoryType", c_int),
        ("srcHost", c_void_p),
        ("srcDevice", c_uint64),
        ("srcArray", c_void_p),
        ("srcPitch", c_size_t),
        ("dstXInBytes", c_size_t),
        ("dstY", c_size_t),
        ("dstMemoryType", c_int),
        ("dstHost", c_void_p),
        ("dstDevice", c_uint64),
        ("dstArray", c_void_p),
        ("dstPitch", c_size_t),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpy2DAsync_v2": [POINTER(Copy2D), c_void_p],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
}


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    memory_bytes: int


@cache
def library() -> Any:
    loaded = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    for name, arguments in SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    return loaded


def _call(name: str, *arguments: Any) -> None:
    status = getattr(library(), name)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise BackendError(GPU_OUT_OF_MEMORY)
    if status:
        text = c_char_p()
        library().cuGetErrorName(status, byref(text))
        error_name = (text.value or b"?").decode()
        raise BackendError(f"{name} failed: {error_name}.\nCheck the GPU with nvidia-smi.")


def _get(name: str, *arguments: Any) -> int:
    """Call a function whose first argument receives the result."""
    result = SIGNATURES[name][0]._type_()
    _call(name, byref(result), *arguments)
    return int(result.value)


@cache
def find_gpus() -> tuple[Gpu, ...]:
    """The GPUs that this process may use; none where there is no working driver."""
    try:
        _call("cuInit", 0)
    except OSError, BackendError:
        return ()
    gpus = []
    for index in range(_get("cuDeviceGetCount")):
        device = _get("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        gpus.append(Gpu(index, name.value.decode(), _get("cuDeviceTotalMem_v2", device)))
    return tuple(gpus)


def cuda_version() -> str:
    """The newest CUDA that the driver runs."""
    version = _get("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


class DriverDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self._context = _get("cuDevicePrimaryCtxRetain", _get("cuDeviceGet", index))

    @contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _get("cuCtxPopCurrent_v2")

    def new_stream(self) -> Stream:
        handle = _get("cuStreamCreate", _NON_BLOCKING)
        event = _get("cuEventCreate", _BLOCKING_AND_UNTIMED)
        stream = _DriverStream(handle, event)
        self.release_with(stream, lambda: _call("cuEventDestroy_v2", event))
        self.release_with(stream, lambda: _call("cuStreamDestroy_v2", handle))
        return stream

    def allocate(self, count: int, *, pinned: bool) -> tuple[int, Callable[[], object]]:
        if pinned:
            address = _get("cuMemHostAlloc", count, _PORTABLE)
            return address, lambda: _call("cuMemFreeHost", address)
        address = _get("cuMemAlloc_v2", count)
        return address, lambda: _call("cuMemFree_v2", address)


def copy_rows(target: int, source: int, *, source_pitch: int, row_bytes: int, rows: int, stream: int) -> None:
    """Queue a copy, within the current GPU, of spaced rows to adjoining ones."""
    copy = Copy2D(
        srcMemoryType=_ON_DEVICE,
        srcDevice=source,
        srcPitch=source_pitch,
        dstMemoryType=_ON_DEVICE,
        dstDevice=target,
        dstPitch=row_bytes,
        WidthInBytes=row_bytes,
        Height=rows,
    )
    _call("cuMemcpy2DAsync_v2", byref(copy), stream)


@dataclass(frozen=True)
class _DriverStream:
    handle: int
    event: int

    def upload(self, address: int, array: NDArray[Any]) -> None:
        _call("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, self.handle)

    def download(self, array: NDArray[Any], address: int) -> None:
        _call("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, self.handle)

    def wait(self) -> None:
        _call("cuEventRecord", self.event, self.handle)
        _call("cuEventSynchronize", self.event)
