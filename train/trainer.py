"""Taking one network through its steps: batches, validation, checkpoints, and stopping so that it can go on."""

import logging
import math
import statistics
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from multivstain.card import Card
from multivstain.errors import MvsError
from multivstain.progress import Progress
from multivstain.train.checkpoint import Checkpoint, save_checkpoint
from multivstain.train.data.augment import Batch, Batches, Cut
from multivstain.train.data.sources import Examples
from multivstain.train.distributed import Team
from multivstain.train.networks.registry import Shape
from multivstain.train.run_folder import RunFolder
from multivstain.train.settings import Settings
from multivstain.train.step import Learner, Losses
from multivstain.train.validation import Validation, validate
from multivstain.workers import usable_cores

# Healthy losses are below 10, and healthy outputs near 1.
_DIVERGED_LOSS = 1e6
_DIVERGED_OUTPUT = 1e3
_STEPS_AHEAD = 2
_MOST_CUTTERS = 8
_CURVE_EVERY = 10

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """`data_digest` identifies the examples. Only the team's leader validates and writes."""

    learner: Learner
    card: Card
    shape: Shape
    settings: Settings
    batches: Batches
    examples: Examples
    data_digest: str
    folder: RunFolder
    team: Team
    _step: int = field(init=False, default=0)
    _best_step: int = field(init=False, default=0)
    _best_score: float = field(init=False, default=-math.inf)
    _dead: list[str] = field(init=False, default_factory=list)

    def run(self, stop: threading.Event, *, progress: bool) -> None:
        """Go on from last.pt if there is one. Once `stop` is set, write last.pt and raise."""
        if state := self.folder.state(self.data_digest):
            self._resume(state)
        if self._step < self.settings.steps:
            self._take_steps(stop, progress=progress and self.team.leads)
        self.team.once(self._require_best)

    def _resume(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self._best_step = state["best_step"]
        self._best_score = state["best_score"]
        self._dead = state["dead"]
        if state["learner"]:
            self.learner.load_state_dict(state["learner"])
            if self.team.leads:
                log.info("Going on from step %d of %s.", self._step, self.folder.last)

    def _take_steps(self, stop: threading.Event, *, progress: bool) -> None:
        settings = self.settings
        team = self.team
        first = self._step + 1
        with ExitStack() as stack:
            label = self.card.marker_names[0] if settings.singleplex else "train"
            bar = stack.enter_context(Progress(label, settings.steps - self._step, "steps", shown=progress))
            batches = stack.enter_context(closing(self._upcoming(first)))
            if team.leads:
                self._curves = stack.enter_context(SummaryWriter(str(self.folder.curves), purge_step=first))
            for self._step in range(first, settings.steps + 1):
                own_losses = self.learner.step(next(batches), self._step)
                losses, stopping = self._shared(own_losses, stop)
                self._require_sound(sum(losses.values()) < _DIVERGED_LOSS)
                bar.advance(1, ", ".join(f"{name} {loss:.3g}" for name, loss in losses.items() if name != "r1"))
                if team.leads and (self._step - 1) % _CURVE_EVERY == 0:
                    for name, loss in losses.items():
                        self._curves.add_scalar(f"loss/{name}", loss, self._step)
                if self._step % settings.validate_every == 0 or self._step == settings.steps:
                    team.once(self._validate_and_save)
                elif stopping:
                    team.once(self._save_last)
                if stopping and self._step < settings.steps:
                    raise MvsError(
                        f"Stopped at step {self._step}, in {self.folder.last}.\nRepeat the command to go on."
                    )

    def _shared(self, losses: Losses, stop: threading.Event) -> tuple[dict[str, float], bool]:
        """The team's mean losses, and whether any process was asked to stop. Both leave the device together."""
        asked = torch.tensor(float(stop.is_set()), device=self.team.device)
        share_asked, *means = self.team.mean(torch.stack([asked, *losses.values()])).tolist()
        return dict(zip(losses, means, strict=True)), share_asked > 0

    def _upcoming(self, first: int) -> Generator[Batch]:
        """This process's part of each batch from step `first` on. Threads cut the crops a few steps ahead."""
        places = range(self.team.rank, self.settings.batch, self.team.size)
        cutters = min(_MOST_CUTTERS, max(1, usable_cores() // 2))
        with ThreadPoolExecutor(cutters) as pool:

            def start_cutting(step: int) -> list[Future[Cut]]:
                return [pool.submit(self.batches.cut, step, place) for place in places]

            ahead = deque(start_cutting(first + offset) for offset in range(_STEPS_AHEAD))
            for step in range(first, self.settings.steps + 1):
                ahead.append(start_cutting(step + _STEPS_AHEAD))
                cuts = [future.result() for future in ahead.popleft()]
                yield self.batches.finish(cuts)

    def _validate_and_save(self) -> None:
        """Real pairs choose the best checkpoint. Only without any does the teacher's stain."""
        names = self.card.marker_names
        network = self.learner.average
        real = validate(network, self.examples.validation) if self.examples.validation else None
        taught = validate(network, self.examples.held) if self.examples.held else None
        result = real or taught
        assert result is not None
        card = self.card.at_step(self._step, self._pearson_by_marker(real), self._pearson_by_marker(taught))
        self._require_sound(result.largest < _DIVERGED_OUTPUT)
        score = statistics.fmean(result.pearson)
        self._dead = [name for name, dead in zip(names, result.dead, strict=True) if dead]
        self._plot(result, score)
        if self._dead:
            log.warning("Step %d: %s is blank or constant, so this is not kept as best.", self._step, self._dead_names)
        elif self._step <= self.settings.warm_up_steps:
            log.info("Step %d: validation r %.3f, in the warm-up.", self._step, score)
        else:
            if score > self._best_score:
                self._best_step = self._step
                self._best_score = score
                # It goes first. If a kill parts the two files, going on from the older last.pt writes it again.
                save_checkpoint(Checkpoint(card, self.shape, network), self.folder.best)
            log.info("Step %d: validation r %.3f (best %.3f).", self._step, score, self._best_score)
        self._save_last(card)

    def _pearson_by_marker(self, result: Validation | None) -> dict[str, float]:
        return dict(zip(self.card.marker_names, result.pearson, strict=True)) if result else {}

    def _plot(self, result: Validation, score: float) -> None:
        self._curves.add_scalar("validation r/mean", score, self._step)
        for name, r in self._pearson_by_marker(result).items():
            self._curves.add_scalar(f"validation r/marker/{name}", r, self._step)
        for number, picture in enumerate(result.pictures, 1):
            self._curves.add_image(f"true above predicted/{number}", picture, self._step, dataformats="HWC")
        self._curves.flush()

    def _save_last(self, card: Card | None = None) -> None:
        run = {
            "data": self.data_digest,
            "step": self._step,
            "best_step": self._best_step,
            "best_score": self._best_score,
            "dead": self._dead,
            "learner": self.learner.state_dict() if self._step < self.settings.steps else None,
        }
        card = card or self.card.at_step(self._step, {}, {})
        save_checkpoint(Checkpoint(card, self.shape, self.learner.average, run), self.folder.last)

    @property
    def _dead_names(self) -> str:
        return ", ".join(self._dead)

    def _require_sound(self, sound: bool) -> None:
        if not sound:
            raise MvsError(
                f"Training diverged at step {self._step}; earlier checkpoints are kept.\nLower --learning-rate."
            )

    def _require_best(self) -> None:
        if not self._best_step:
            raise MvsError(
                f"{self._dead_names} was blank or constant at every validation, so there is no best.pt.\n"
                "Train for longer, keep the linear head, or leave out a marker that is all but absent."
            )
