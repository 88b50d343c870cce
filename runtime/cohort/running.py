"""A whole cohort, on this machine or on a cluster."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from multivstain.errors import MvsError
from multivstain.files import PathLike, partial_of
from multivstain.runtime.cohort.ledger import Ledger
from multivstain.runtime.cohort.listing import list_slides
from multivstain.runtime.cohort.summary import SUMMARY
from multivstain.runtime.cohort.task import Result, Task
from multivstain.runtime.model import Model, load_model
from multivstain.runtime.options import OptionKeywords, Options
from multivstain.runtime.outputs import is_folder

# The whole summary is written each time, which for many quick slides would outweigh them.
_RECORD_EVERY_S = 2

# Takes tasks and the keyword `wait`, and gives each task with its result as it ends.
RunTasks = Callable[..., Iterator[tuple[Task, Result]]]

log = logging.getLogger(__name__)


def stain_cohort(
    slides: PathLike | Sequence[PathLike],
    model: PathLike | Model,
    out: PathLike,
    *,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Unpack[OptionKeywords],
) -> list[Result]:
    """Stain slides, folders of them, or tables of them into the folder `out`. The `options` are those of `stain`.

    A slide that fails does not stop the rest: its result says why. One that is finished and unchanged is skipped, and
    an immunostain is passed over. Among several slides, `mpp` serves only those that state no sound size.
    """
    model = load_model(model)
    chosen = Options(**options)
    given = [Path(slides)] if isinstance(slides, str | os.PathLike) else [Path(each) for each in slides]
    # A bad option is refused before any slide is opened. The machine that hands out the work need not have a GPU.
    checked_here = replace(chosen, backend="cpu") if scheduler else chosen
    checked_here.setup(model)
    ledger = Ledger(Path(out)) if is_folder(out) else None
    if ledger and Path(out, SUMMARY).resolve() in map(Path.resolve, given):
        raise MvsError(f"{Path(out, SUMMARY)} is written anew by every run.\nGive a copy of it.")
    entries = list_slides(given, mpp=chosen.mpp, roi=Path(chosen.roi) if chosen.roi else None)
    if not ledger and len(entries) > 1:
        raise MvsError(f"{len(entries)} slides cannot share the file {out}.\nGive -o a folder.")
    with ExitStack() as stack:
        run: RunTasks = partial(_in_turn, model=model, progress=progress)
        if scheduler:
            from multivstain.runtime.cohort.cluster import Cluster

            run = stack.enter_context(Cluster(scheduler, model)).run
        outputs = ledger.outputs_for(entries) if ledger else dict.fromkeys(entries, Path(out))
        again = overwrite and not ledger
        tasks = [Task(key, entry, outputs[key], chosen, overwrite, again) for key, entry in entries.items()]
        if scheduler:
            tasks = [task.absolute() for task in tasks]
        log.info("%s", model.card.describe())
        results = _run_all(tasks, run, ledger)
    return [results[key] for key in entries]


def _in_turn(tasks: Sequence[Task], *, wait: bool, model: Model, progress: bool) -> Iterator[tuple[Task, Result]]:
    return ((task, task.run(model, wait=wait, progress=progress)) for task in tasks)


def _run_all(tasks: Sequence[Task], run: RunTasks, ledger: Ledger | None) -> dict[str, Result]:
    """Slides that other runs hold are waited for at the end, and taken over if such a run has died."""
    results: dict[str, Result] = {}
    unrecorded: dict[str, Result] = {}
    # An interrupted slide goes last: it may be the one that brought the last run down.
    waiting = sorted(tasks, key=lambda task: os.path.exists(partial_of(task.output)))  # noqa: PTH110
    recorded = time.monotonic()
    for wait in (False, True):
        unfinished = [task for task in waiting if task.key not in results]
        for task, result in run(unfinished, wait=wait):
            if result.state == "busy":
                log.info("Another run is staining %s.", result.slide)
                continue
            results[task.key] = unrecorded[task.key] = result
            if len(tasks) > 1:
                log.info("[%d/%d] %s: %s", len(results), len(tasks), result.slide, result.state)
            if result.scanner_in_training is False:
                log.warning("%s is from a scanner that training never saw: %s.", result.slide, result.scanner)
            if ledger and time.monotonic() - recorded > _RECORD_EVERY_S:
                _record_if_possible(ledger, unrecorded)
                recorded = time.monotonic()
    if ledger:
        _record_if_possible(ledger, unrecorded)
    return results


def _record_if_possible(ledger: Ledger, unrecorded: dict[str, Result]) -> None:
    """A summary that a spreadsheet holds open, or a full disk, must not hide what happened to the slides."""
    try:
        ledger.record(unrecorded)
        unrecorded.clear()
    except MvsError as error:
        log.warning("The summary is out of date. %s", error)
