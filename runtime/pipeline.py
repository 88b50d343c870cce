"""The threads that carry blocks from an image, through the lanes, to whatever stores them.

A few feeders each take one block at a time through reading, a lane, stitching and storing, so those stages
overlap while memory stays at a few blocks. Feeders hand their decoding and compression to the workers.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.runtime.backends.cuda.nvjpeg import DecoderError
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.batching import run_in_batches
from multivstain.runtime.job import POLL_S, Job, Store, check_finite
from multivstain.runtime.plan import Block
from multivstain.runtime.stitch import Canvas
from multivstain.slides.raster import Rgb
from multivstain.workers import Workers

# Beyond the feeders that hold a lane, some read and some store.
_SPARE_ON_CPU = 1
_SPARE_ON_GPU = 6


def run_job(
    job: Job, runner: Runner, workers: Workers, store: Store, advance: Callable[[int], None] = lambda _: None
) -> None:
    """Call `store` with each finished block, on some thread, and `advance` with output pixels done, on this one.

    The first error in any thread stops the others, and is raised here.
    """
    if job.layout.geometry.fixed_side:
        run_in_batches(job, runner, workers, store, advance)
        return
    feed = _Feed(job, runner, workers, store)
    lanes = len(runner.backend.lanes)
    spare = _SPARE_ON_GPU if runner.backend.gpus else _SPARE_ON_CPU
    count = min(len(job.blocks), lanes + spare)
    with ThreadPoolExecutor(max(count, 1), "mvs-feeder") as feeders:
        try:
            running = {feeders.submit(feed.run) for _ in range(count)}
            while running:
                ended, running = wait(running, POLL_S, "FIRST_EXCEPTION")
                for future in ended:
                    future.result()
                while not feed.done.empty():
                    advance(feed.done.get())
        finally:
            feed.stop.set()


class _Feed:
    """What the feeders share. Each of them calls `run`."""

    def __init__(self, job: Job, runner: Runner, workers: Workers, store: Store) -> None:
        self._job = job
        self._runner = runner
        self._workers = workers
        self._store = store
        self._waiting = iter(job.blocks)
        self._taking = threading.Lock()
        self.done = queue.SimpleQueue[int]()
        self.stop = threading.Event()

    def run(self) -> None:
        job = self._job
        tail = self._runner.request.tail
        host_bytes = self._runner.backend.host_bytes
        markers = len(tail.channels)
        largest = job.layout.largest_window(job.mask.extent)
        inputs = host_bytes(3 * job.layout.input_of(largest).area)
        outputs = host_bytes(markers * largest.area * tail.dtype.itemsize)
        while block := self._next_block():
            canvas = Canvas(block.rect, markers, job.layout, job.dtype)
            windows = list(block.windows)
            for window in windows:
                values: NDArray[Any] = np.ndarray((markers, *window.shape), tail.dtype, outputs)
                if not self._stain(window, inputs, values):
                    return
                with self._workers.timing("stitch"):
                    canvas.add(window, values, is_only=len(windows) == 1)
                self.done.put(window.area)
            with self._workers.timing("stitch"):
                finished = canvas.finished(job.mask)
            self._store(block.rect, finished, self._workers.spread("write"))

    def _next_block(self) -> Block | None:
        with self._taking:
            return None if self.stop.is_set() else next(self._waiting, None)

    def _stain(self, window: Rect, inputs: NDArray[np.uint8], values: NDArray[Any]) -> bool:
        """Fill `values`, or return False if the job has been stopped."""
        needed = self._job.layout.input_of(window)
        reader = self._job.reader
        space: Rgb = np.ndarray((*needed.shape, 3), np.uint8, inputs)
        with self._workers.timing("read"):
            pixels = reader.read(needed, space, self._workers.spread("read"))
        if self.stop.is_set():
            return False
        try:
            checksum, seconds = self._runner.run(pixels, values)
        except DecoderError as error:
            reader.give_up_gpu(error)
            return self._stain(window, inputs, values)
        self._workers.count("infer", seconds)
        check_finite(checksum, window, self._runner)
        return True
