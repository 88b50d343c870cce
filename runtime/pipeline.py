"""The threads that carry blocks from an image, through the lanes, to whatever stores them.

A few feeders each take one block at a time through reading, a lane, stitching and storing, so those stages
overlap while memory stays at a few blocks. Feeders hand their decoding and compression to one pool of workers.
"""

import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.card import Card
from multivstain.errors import ModelError
from multivstain.geometry import Rect
from multivstain.runtime.backend import Backend, Lane
from multivstain.runtime.graph import Tail
from multivstain.runtime.plan import Block, Layout
from multivstain.runtime.reference import check_lanes
from multivstain.runtime.stitch import Canvas
from multivstain.slides.mask import Mask
from multivstain.slides.raster import Raster, Rgb, Spread, read_mirrored_into

# Beyond the feeders that hold a lane, one reads ahead and one stores.
_SPARE_FEEDERS = 2
# An endless wait would hold back Ctrl-C on Windows.
_POLL_S = 0.1


def usable_cores() -> int:
    """OpenCV's count honours both the process's affinity and a container's limit."""
    return cv2.getNumberOfCPUs()


class Workers:
    """One thread for each core, and the processor time that each stage has used. A context manager."""

    def __init__(self) -> None:
        self.busy_s: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(usable_cores(), "mvs-worker")

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    @contextmanager
    def timing(self, stage: str, clock: Callable[[], float] = time.thread_time) -> Iterator[None]:
        started = clock()
        yield
        with self._lock:
            self.busy_s.update({stage: clock() - started})

    def spread(self, stage: str) -> Spread:
        """Its functions must not wait on the workers themselves."""

        def run_all(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
            return list(self._pool.map(self.timing(stage)(function), items))

        return run_all


class Runner:
    """A back end whose lanes have been checked, and are lent to one thread at a time."""

    def __init__(self, backend: Backend, card: Card, tail: Tail) -> None:
        self.backend, self.tail, self._card = backend, tail, card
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
                check_lanes(self.backend, self._card, self.tail, shape)
                self._checked = shape
            finally:
                for lane in held:
                    self._free.put(lane)

    def run(self, window: Rgb, out: NDArray[Any], workers: Workers) -> float:
        lane = self._free.get()
        try:
            with workers.timing("infer", time.perf_counter):
                return lane.run(window, out)
        finally:
            self._free.put(lane)


@dataclass(frozen=True)
class Job:
    """`source` is at the model's input pixel size; `mask` covers the output."""

    source: Raster
    mask: Mask
    layout: Layout
    blocks: Sequence[Block]
    dtype: np.dtype[Any]

    @property
    def largest_window(self) -> Rect:
        windows = (window for block in self.blocks for window in block.windows)
        smallest = Rect.sized(self.layout.stride, self.layout.stride)
        return max(windows, key=lambda window: self.layout.input_of(window).area, default=smallest)


def run_job(
    job: Job,
    runner: Runner,
    workers: Workers,
    store: Callable[[Rect, NDArray[Any], Spread], None],
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Call `store` with each finished block, on some thread, and `advance` with output pixels done, on this one.

    The first error in any thread stops the others, and is raised here.
    """
    waiting, done, stop = iter(job.blocks), queue.SimpleQueue[int](), threading.Event()
    markers, taking = len(runner.tail.channels), threading.Lock()
    windows = [window for block in job.blocks for window in block.windows]
    input_bytes = 3 * job.layout.input_of(job.largest_window).area
    output_bytes = markers * max((window.area for window in windows), default=0) * runner.tail.dtype.itemsize

    def next_block() -> Block | None:
        with taking:
            return next(waiting, None)

    def feed() -> None:
        inputs, outputs = runner.backend.host_bytes(input_bytes), runner.backend.host_bytes(output_bytes)
        while block := next_block():
            canvas = Canvas(block.rect, markers, job.layout, job.dtype)
            for window in block.windows:
                if stop.is_set():
                    return
                needed = job.layout.input_of(window)
                pixels: Rgb = np.ndarray((*needed.shape, 3), np.uint8, inputs)
                values: NDArray[Any] = np.ndarray((markers, *window.shape), runner.tail.dtype, outputs)
                with workers.timing("read"):
                    read_mirrored_into(job.source, needed, pixels, workers.spread("read"))
                if stop.is_set():
                    return
                if not math.isfinite(runner.run(pixels, values, workers)):
                    raise ModelError(
                        f"The network gave NaN or infinity near output pixel ({window.left}, {window.top}) "
                        f"on back end {runner.backend.name}.\nTry --backend cpu; if that fails too, retrain the model."
                    )
                with workers.timing("stitch"):
                    canvas.add(window, values)
                done.put(window.area)
            with workers.timing("stitch"):
                finished = canvas.finished(job.mask)
            store(block.rect, finished, workers.spread("write"))

    count = min(len(job.blocks), len(runner.backend.lanes) + _SPARE_FEEDERS)
    with ThreadPoolExecutor(max(count, 1), "mvs-feeder") as feeders:
        try:
            running = {feeders.submit(feed) for _ in range(count)}
            while running:
                ended, running = wait(running, _POLL_S, "FIRST_EXCEPTION")
                for future in ended:
                    future.result()
                while not done.empty():
                    advance(done.get())
        finally:
            stop.set()
