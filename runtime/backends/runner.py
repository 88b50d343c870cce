"""A started back end: its lanes, checked, and lent to one thread at a time."""

import math
import queue
import threading
import time
from typing import Any

from numpy.typing import NDArray

from multivstain.runtime.backends.interface import Backend, Lane, Request, Window
from multivstain.runtime.backends.nvjpeg import Decoder
from multivstain.runtime.backends.reference import check_lanes


class Runner:
    def __init__(self, backend: Backend, request: Request) -> None:
        self.backend, self.request = backend, request
        # For each GPU and stream. They are slow to make, so they outlive a slide.
        self.decoders: dict[tuple[int, int], Decoder] = {}
        self._checked = (0, 0)
        self._preparing = threading.Lock()
        self._free: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in backend.lanes:
            self._free.put(lane)

    def prepare(self, shape: tuple[int, int]) -> None:
        """Check the lanes on a window of `shape`, unless they have passed on one at least as large."""
        with self._preparing:
            if math.prod(shape) <= math.prod(self._checked):
                return
            held = [self._free.get() for _ in self.backend.lanes]
            try:
                self._checked = (0, 0)
                check_lanes(self.backend, self.request.model.card, self.request.tail, shape)
                self._checked = shape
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
