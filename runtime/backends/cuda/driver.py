"""The NVIDIA driver, called directly: it is on every machine with such a GPU, and needs no import time."""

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

_OUT_OF_MEMORY = 2
_ON_DEVICE = 2
_NON_BLOCKING = _PORTABLE = 1
# A blocking event sleeps where a stream's own wait would spin on a core that decoding needs.
_BLOCKING_AND_UNTIMED = 3


class Copy2D(ctypes.Structure):
    _fields_ = (
        *(
            (f"{side}{name}", kind)
            for side in ("src", "dst")
            for name, kind in (
                ("XInBytes", c_size_t),
                ("Y", c_size_t),
                ("MemoryType", c_int),
                ("Host", c_void_p),
                ("Device", c_uint64),
                ("Array", c_void_p),
                ("Pitch", c_size_t),
            )
        ),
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
    if status := getattr(library(), name)(*arguments):
        if status == _OUT_OF_MEMORY:
            raise BackendError(GPU_OUT_OF_MEMORY)
        text = c_char_p()
        library().cuGetErrorName(status, byref(text))
        raise BackendError(f"{name} failed: {(text.value or b'?').decode()}.\nCheck the GPU with nvidia-smi.")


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
    except (OSError, BackendError):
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
        address = _get("cuMemHostAlloc", count, _PORTABLE) if pinned else _get("cuMemAlloc_v2", count)
        return address, lambda: _call("cuMemFreeHost" if pinned else "cuMemFree_v2", address)


def copy_rows(target: int, source: int, *, source_pitch: int, row_bytes: int, rows: int, stream: int) -> None:
    """Queue a copy, within the current GPU, of spaced rows to adjoining ones."""
    copy = Copy2D(
        srcMemoryType=_ON_DEVICE, srcDevice=source, srcPitch=source_pitch, WidthInBytes=row_bytes, Height=rows
    )
    copy.dstMemoryType = _ON_DEVICE
    copy.dstDevice = target
    copy.dstPitch = row_bytes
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
