"""Training methods. Each owns its losses, optimisers and any further networks; the loop knows none of them."""

import copy
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from multivstain.train.augment import Batch
from multivstain.train.settings import Settings
from multivstain.train.translator import Translator

# The running average remembers about this share of the run.
_AVERAGED_SHARE = 0.01


class Method(Protocol):
    @property
    def translator(self) -> Translator:
        """The network to validate and keep."""

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Learn from one batch, and return its losses by name."""


class Regression:
    """Mean squared error at the finest scale, with AdamW on a one-cycle schedule.

    What is kept is a running average of the weights, so that no checkpoint is best by the luck of one batch.
    """

    def __init__(self, translator: Translator, settings: Settings) -> None:
        self._learner = translator
        self.translator = copy.deepcopy(translator)
        self._average_share = 1 / max(1.0, _AVERAGED_SHARE * settings.steps)
        self._optimiser = torch.optim.AdamW(translator.parameters(), settings.learning_rate, fused=True)
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(
            self._optimiser, settings.learning_rate, total_steps=settings.steps
        )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        loss = functional.mse_loss(self._learner(batch.he), batch.protein)
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self._schedule.step()
        states = self.translator.state_dict().values(), self._learner.state_dict().values()
        for average, current in zip(*states, strict=True):
            if average.is_floating_point():
                average.lerp_(current, self._average_share)
        return {"mse": loss.detach()}


METHODS: dict[str, Callable[[Translator, Settings], Method]] = {"regression": Regression}
