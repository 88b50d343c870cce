"""Running a cohort's tasks on Dask workers, which see the same files under the same paths."""

import functools
import logging
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from distributed import Client, KilledWorker, as_completed

from multivstain import __version__
from multivstain.errors import MvsError, in_words
from multivstain.runtime.cohort.task import Result, Task
from multivstain.runtime.model import Model, load_model

# One slide already uses the worker's whole GPU.
_ONE_AT_A_TIME = threading.Lock()

log = logging.getLogger(__name__)


class Cluster:
    """`scheduler` is an address, or a scheduler's JSON file. Use it as a context manager."""

    def __init__(self, scheduler: str, model: Model) -> None:
        self._model = model
        is_file = scheduler.lower().endswith(".json")
        fix = "Start it with `dask scheduler`, and give its address or its --scheduler-file."
        if is_file and not Path(scheduler).is_file():
            raise MvsError(f"There is no file {scheduler}.\n{fix}")
        try:
            where = {"scheduler_file" if is_file else "address": scheduler}
            self._client = Client(**where, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise MvsError(f"Cannot reach the scheduler {scheduler}: {error}.\n{fix}") from error
        if not self._client.nthreads():
            log.info("The scheduler has no worker yet. Waiting for one.")

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def run(self, tasks: Sequence[Task], *, wait: bool) -> Iterator[tuple[Task, Result]]:
        """Dask hands the task of a worker that dies to another, which goes on inside the slide."""
        expected = self._model.path.absolute(), self._model.hash, __version__
        futures = {}
        for index, task in enumerate(tasks):
            key = f"stain-{uuid.uuid4().hex}"
            future = self._client.submit(_on_worker, task, *expected, wait, key=key, priority=-index)
            futures[future] = task
        for future in as_completed(futures, loop=self._client.loop):
            task = futures[future]
            try:
                result = future.result()
            except KilledWorker:
                result = task.failed(f"Every worker that took {task.entry.slide} died.\nStain it alone to see why.")
            except Exception as error:  # A worker can lack the package, and a scheduler can go away.
                result = task.failed(in_words(error, task.entry.slide))
            yield task, result


def _on_worker(task: Task, path: Path, model_hash: str, version: str, wait: bool) -> Result:
    with _ONE_AT_A_TIME:
        model = _model(path, model_hash)
        if (model.hash, __version__) != (model_hash, version):
            return task.failed("A worker has another model file or release.\nGive all workers the same.")
        return task.run(model, wait=wait)


@functools.lru_cache(1)
def _model(path: Path, model_hash: str) -> Model:
    """Kept with its running back end, until the file changes."""
    return load_model(path)
