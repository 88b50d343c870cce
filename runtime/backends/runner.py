"""A started back end: its lanes, checked, and lent to one thread at a time."""

import math
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from multivstain.runtime.backends.cuda.nvjpeg import Decoders
from multivstain.runtime.backends.interface import Backend, GpuLane, Lane, Request, Undecoded, Window
from multivstain.runtime.backends.reference import check_lanes
from multivstain.slides.raster import Rgb


class Runner:
    def __init__(self, backend: Backend, request: Request) -> None:
        self.backend = backend
        self.request = request
        self.decoders = Decoders()
        self._checked = (0, 0)
        self._gathering = threading.Lock()
        self._free: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in backend.lanes:
            self._free.put(lane)

    def prepare(self, shape: tuple[int, int]) -> None:
        """Check the lanes on a window of `shape`, unless they have passed on one at least as large."""
        if math.prod(shape) <= math.prod(self._checked):
            return
        with self._all_lanes():
            self._checked = (0, 0)
            check_lanes(self.backend, self.request, shape)
            self._checked = shape

    def decoded_by_each_gpu(self, window: Undecoded) -> list[Rgb]:
        lanes = self.backend.lanes[: len(self.backend.gpus)]
        with self._all_lanes():
            return [lane.decoded(window) for lane in lanes if isinstance(lane, GpuLane)]

    @contextmanager
    def _all_lanes(self) -> Iterator[None]:
        with self._gathering:
            held = [self._free.get() for _ in self.backend.lanes]
            try:
                yield
            finally:
                for lane in held:
                    self._free.put(lane)

    def run(self, window: Window, out: NDArray[Any]) -> tuple[float, float]:
        """Wait for a lane and run it. Returns the checksum, and the seconds for which the lane was held."""
        lane = self._free.get()
        try:
            started = time.perf_counter()
            return lane.run(window, out), time.perf_counter() - started
        finally:
            self._free.put(lane)
