"""Staining with a network that takes small windows of one size.

Threads read batches of windows and run them on the lanes. The calling thread takes their results in order, and blends
them into blocks. A window that reaches into several blocks is run once, and kept until the last has had it.
"""

import itertools
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect, round_up
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.job import POLL_S, Job, Store, check_finite
from multivstain.runtime.plan import Block
from multivstain.runtime.stitch import Canvas
from multivstain.slides.raster import Rgb
from multivstain.workers import Workers

# Blocks are taken in upright bands of about this many windows, so that what is kept does not grow with the slide.
_BAND_WINDOWS = 96
# Beyond the threads that hold a lane, some read.
_SPARE_ON_CPU = 1
_SPARE_ON_GPU = 4


@dataclass(frozen=True)
class _Turn:
    """A block, and those windows that earlier blocks have run and that it or a later one may need."""

    block: Block
    known: frozenset[Rect]


def run_in_batches(job: Job, runner: Runner, workers: Workers, store: Store, advance: Callable[[int], None]) -> None:
    to_run, to_blend = itertools.tee(_turns(job))
    windows = (window for turn in to_run for window in turn.block.windows if window not in turn.known)
    markers = len(runner.request.tail.channels)
    kept: dict[Rect, NDArray[Any]] = {}
    stored = None
    with closing(_stained(windows, job, runner, workers)) as results, ThreadPoolExecutor(1, "mvs-store") as storing:
        for turn in to_blend:
            rect = turn.block.rect
            kept = {window: kept[window] for window in turn.known}
            canvas = Canvas(rect, markers, job.layout, job.dtype)
            with workers.timing("stitch"):
                for window in turn.block.windows:
                    values = kept[window] if window in kept else next(results)
                    canvas.add(window, values)
                    if window & rect != window:
                        kept[window] = values.copy()
                    advance(window.area)
                finished = canvas.finished(job.mask)
            if stored:
                _result_of(stored)
            stored = storing.submit(store, rect, finished, workers.spread("write"))
        if stored:
            _result_of(stored)


def _turns(job: Job) -> Iterator[_Turn]:
    band = round_up(_BAND_WINDOWS * job.layout.step, job.layout.block_side)
    known = frozenset[Rect]()
    for block in sorted(job.blocks, key=lambda each: (each.rect.left // band, each.rect.top, each.rect.left)):
        rect = block.rect
        left = rect.left // band * band
        rest_of_row = Rect(rect.left, rect.top, left + band, rect.bottom)
        rows_below = Rect(left, rect.bottom, left + band, job.mask.extent.bottom)
        known = frozenset(window for window in known if window & rest_of_row or window & rows_below)
        yield _Turn(block, known)
        known |= {window for window in block.windows if window & rect != window}


def _stained(windows: Iterator[Rect], job: Job, runner: Runner, workers: Workers) -> Generator[NDArray[Any]]:
    """Each window's values, in order. Closing it stops the threads."""
    count = len(runner.backend.lanes) + (_SPARE_ON_GPU if runner.backend.gpus else _SPARE_ON_CPU)
    stainer = _Stainer(job, runner, workers, count)
    batches = itertools.batched(windows, runner.request.batch, strict=False)
    threads = ThreadPoolExecutor(count, "mvs-feeder")
    try:
        started = (threads.submit(stainer.stain, batch) for batch in batches)
        running = deque(itertools.islice(started, 2 * count))
        while running:
            yield from _result_of(running.popleft())
            running.extend(itertools.islice(started, 1))
    finally:
        threads.shutdown(cancel_futures=True)


def _result_of[T](future: Future[T]) -> T:
    while not future.done():
        wait([future], POLL_S)
    return future.result()


class _Stainer:
    """Reads and runs a batch, for up to `threads` threads at a time."""

    def __init__(self, job: Job, runner: Runner, workers: Workers, threads: int) -> None:
        self._job = job
        self._runner = runner
        self._workers = workers
        # The memory that lanes copy fastest is slow to get, so it is made when first needed, and then lent.
        self._buffers = queue.LifoQueue[tuple[Rgb, NDArray[Any]] | None]()
        for _ in range(threads):
            self._buffers.put(None)

    def stain(self, windows: Sequence[Rect]) -> NDArray[Any]:
        buffers = self._buffers.get() or self._new_buffers(windows[0])
        try:
            pixels, values = (buffer[: len(windows)] for buffer in buffers)
            with self._workers.timing("read"):
                self._read(map(self._job.layout.input_of, windows), pixels)
            checksum, seconds = self._runner.run(pixels, values)
            self._workers.count("infer", seconds)
            check_finite(checksum, windows[0], self._runner)
            return values.copy()
        finally:
            self._buffers.put(buffers)

    def _new_buffers(self, window: Rect) -> tuple[Rgb, NDArray[Any]]:
        request = self._runner.request
        host_bytes = self._runner.backend.host_bytes
        inputs = (request.batch, *self._job.layout.input_of(window).shape, 3)
        outputs = (request.batch, len(request.tail.channels), *window.shape)
        dtype = request.tail.dtype
        pixels = host_bytes(int(np.prod(inputs))).reshape(inputs)
        return pixels, host_bytes(int(np.prod(outputs)) * dtype.itemsize).view(dtype).reshape(outputs)

    def _read(self, rects: Iterable[Rect], out: Rgb) -> None:
        """Windows that overlap in a row are read as one strip."""
        places = iter(out)
        for run in _runs(rects):
            strip = Rect(run[0].left, run[0].top, run[-1].right, run[-1].bottom)
            pixels = self._job.reader.decoded(strip)
            for rect in run:
                next(places)[...] = pixels[rect.within(strip)]


def _runs(rects: Iterable[Rect]) -> list[list[Rect]]:
    runs: list[list[Rect]] = []
    for rect in rects:
        if runs and rect.top == runs[-1][-1].top and runs[-1][-1].left < rect.left <= runs[-1][-1].right:
            runs[-1].append(rect)
        else:
            runs.append([rect])
    return runs
