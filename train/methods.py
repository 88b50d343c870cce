"""Training methods. Each owns its losses, optimisers and any further networks; the loop knows none of them."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from multivstain.train.augment import Batch
from multivstain.train.settings import Settings
from multivstain.train.translator import Translator


class Method(Protocol):
    @property
    def translator(self) -> Translator:
        """The network to validate and keep."""

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Learn from one batch, and return its losses by name."""


class Regression:
    """Mean squared error at the finest scale, with AdamW on a one-cycle schedule."""

    def __init__(self, translator: Translator, settings: Settings) -> None:
        self.translator = translator
        self._optimiser = torch.optim.AdamW(translator.parameters(), settings.learning_rate, fused=True)
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(
            self._optimiser, settings.learning_rate, total_steps=settings.steps
        )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        loss = functional.mse_loss(self.translator(batch.he), batch.protein)
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self._schedule.step()
        return {"mse": loss.detach()}


METHODS: dict[str, Callable[[Translator, Settings], Method]] = {"regression": Regression}
