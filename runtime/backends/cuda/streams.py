"""A lane for runtimes that take plain addresses and a stream, and what it needs from a CUDA binding."""

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from multivstain.runtime.backends.interface import Undecoded, Window, as_batch
from multivstain.slides.raster import Rgb


class Stream(Protocol):
    """Its methods need the device to be current. Copies are only queued, until `wait` returns."""

    @property
    def handle(self) -> int: ...

    def upload(self, address: int, array: NDArray[Any]) -> None: ...

    def download(self, array: NDArray[Any], address: int) -> None: ...

    def wait(self) -> None: ...


class Device(ABC):
    """One GPU's primary context, which all CUDA libraries in the process share."""

    index: int

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make it this thread's GPU."""

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def allocate(self, count: int, *, pinned: bool) -> tuple[int, Callable[[], object]]:
        """The address of new memory, and the function that frees it."""

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Any thread may drop the owner last, so the context is entered for the release."""
        weakref.finalize(owner, self._release, release)

    def _release(self, release: Callable[[], object]) -> None:
        with self.current():
            release()

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        with self.current():
            address, free = self.allocate(count, pinned=True)
        memory = (ctypes.c_uint8 * count).from_address(address)
        self.release_with(memory, free)
        return np.frombuffer(memoryview(memory), np.uint8)


def _call_each(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()


class Buffer:
    """Device memory that grows on demand. Its stream must be idle when it does."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._address = 0
        self._count = 0
        self._free: list[Callable[[], object]] = []
        # The release holds the list and not the buffer, which it would keep alive.
        device.release_with(self, partial(_call_each, self._free))

    def holding(self, count: int) -> int:
        """The address of at least `count` bytes."""
        if count > self._count:
            self._count = 0
            if self._free:
                self._free.pop()()
            self._address, free = self._device.allocate(count, pinned=False)
            self._count = count
            self._free.append(free)
        return self._address


@dataclass(frozen=True)
class Addresses:
    """Where a window, its stain and its checksum lie on the device. Shapes have the batch axis."""

    window: int
    window_shape: tuple[int, ...]
    stain: int
    stain_shape: tuple[int, ...]
    checksum: int


Launch = Callable[[Addresses], None]


class StreamLane:
    """`launcher` takes the stream's handle, and gives the function that queues the network on that stream."""

    def __init__(self, device: Device, launcher: Callable[[int], Launch]) -> None:
        self._device = device
        self._window = Buffer(device)
        self._stain = Buffer(device)
        self._checksum = Buffer(device)
        self._host_checksum = device.host_bytes(4).view(np.float32)
        with device.current():
            self._stream = device.new_stream()
            # The runtime is dropped first, while the stream that it uses still exists.
            self._launch = [launcher(self._stream.handle)]
        device.release_with(self, self._launch.clear)

    def prepare(self, shape: tuple[int, ...]) -> None:
        """Buffers grow with the first window, which is the largest."""

    def run(self, window: Window, out: NDArray[Any]) -> float:
        with self._drained():
            at = Addresses(
                window=self._window.holding(int(np.prod(window.shape))),
                window_shape=as_batch(window.shape),
                stain=self._stain.holding(out.nbytes),
                stain_shape=as_batch(out.shape),
                checksum=self._checksum.holding(4),
            )
            if isinstance(window, np.ndarray):
                self._stream.upload(at.window, window)
            else:
                window.decode_to(at.window, self._device.index, self._stream.handle)
            self._launch[0](at)
            self._stream.download(out, at.stain)
            self._stream.download(self._host_checksum, at.checksum)
        return float(self._host_checksum[0])

    def decoded(self, window: Undecoded) -> Rgb:
        pixels = np.empty(window.shape, np.uint8)
        with self._drained():
            address = self._window.holding(pixels.nbytes)
            window.decode_to(address, self._device.index, self._stream.handle)
            self._stream.download(pixels, address)
        return pixels

    @contextmanager
    def _drained(self) -> Iterator[None]:
        """After a failure too, no queued copy may outlive its arrays."""
        with self._device.current():
            try:
                yield
            finally:
                self._stream.wait()
