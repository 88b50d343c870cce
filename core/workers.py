"""The pool of threads that decodes and compresses, and the time that each stage has used."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import cv2

# Calls a function on every item, perhaps on many threads, and returns the results in order.
Spread = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]


def in_turn(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """The `Spread` that stays on the calling thread."""
    return [function(item) for item in items]


def usable_cores() -> int:
    """OpenCV's count honours both the process's affinity and a container's limit."""
    return cv2.getNumberOfCPUs()


class Workers:
    """One thread for each core. Use it as a context manager, which drops unfinished work on leaving."""

    def __init__(self) -> None:
        self.busy_s: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(usable_cores(), "mvs-worker")
        self._background = ThreadPoolExecutor(2, "mvs-background")

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._background.shutdown(cancel_futures=True)

    def count(self, stage: str, seconds: float) -> None:
        with self._lock:
            self.busy_s[stage] += seconds

    @contextmanager
    def timing(self, stage: str, clock: Callable[[], float] = time.thread_time) -> Iterator[None]:
        started = clock()
        yield
        self.count(stage, clock() - started)

    def spread(self, stage: str) -> Spread:
        """Its functions must not wait on the workers themselves."""

        def run_all(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
            return list(self._pool.map(self.timing(stage)(function), items))

        return run_all

    def in_background[T](self, function: Callable[[], T]) -> Future[T]:
        """Two of these run at a time. They may use `spread`."""
        return self._background.submit(function)
