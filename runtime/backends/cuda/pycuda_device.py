"""A GPU through pycuda."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.errors import BackendError
from multivstain.runtime.backends.cuda.streams import Device, Stream
from multivstain.runtime.backends.interface import GPU_OUT_OF_MEMORY
from multivstain.runtime.backends.tensorrt.engines import INSTALL

# When pycuda drops a context it detaches it, even the primary one that other libraries are still using.
_RETAINED: list[Any] = []


class PycudaDevice(Device):
    def __init__(self, index: int) -> None:
        try:
            self._cuda = import_module("pycuda.driver")
        except ImportError as error:
            raise BackendError(
                f"pycuda cannot be imported: {error}.\nInstall the CUDA toolkit, then run: {INSTALL}"
            ) from error
        self.index = index
        with self._explained():
            self._cuda.init()
            self._context = self._cuda.Device(index).retain_primary_context()
        _RETAINED.append(self._context)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._cuda.MemoryError as error:
            raise BackendError(GPU_OUT_OF_MEMORY) from error
        except self._cuda.Error as error:
            raise BackendError(f"pycuda failed: {error}.\nCheck the GPU with nvidia-smi.") from error

    @contextmanager
    def current(self) -> Iterator[None]:
        with self._explained():
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()

    def new_stream(self) -> Stream:
        flags = self._cuda.event_flags
        held = [self._cuda.Stream(), self._cuda.Event(flags.BLOCKING_SYNC | flags.DISABLE_TIMING)]
        stream = _PycudaStream(self._cuda, held)
        self.release_with(stream, held.clear)
        return stream

    def allocate(self, count: int, *, pinned: bool) -> tuple[int, Callable[[], object]]:
        if pinned:
            array = self._cuda.pagelocked_empty(count, np.uint8, mem_flags=self._cuda.host_alloc_flags.PORTABLE)
            return array.ctypes.data, array.base.free
        allocation = self._cuda.mem_alloc(count)
        return int(allocation), allocation.free


@dataclass(frozen=True, eq=False)
class _PycudaStream:
    cuda: Any
    # pycuda destroys the stream and its event when this list lets go of them.
    held: list[Any]

    @property
    def handle(self) -> int:
        return int(self.held[0].handle)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self.cuda.memcpy_htod_async(address, array, self.held[0])

    def download(self, array: NDArray[Any], address: int) -> None:
        self.cuda.memcpy_dtoh_async(array, address, self.held[0])

    def wait(self) -> None:
        stream, event = self.held
        event.record(stream)
        event.synchronize()
