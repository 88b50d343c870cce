"""The translator's optimiser, and its schedule."""

from typing import Any

import torch
from torch import Tensor, nn

from multivstain.train.precision import native_products
from multivstain.train.settings import Settings

PAPER_BETAS = (0.5, 0.999)

_ADAMW_BETAS = (0.9, 0.99)
# The rate rises over the first share of a run, and falls over the last.
_WARMING_SHARE = 0.05
_COOLING_SHARE = 0.7
# Muon's steps have a fixed spectral size, and want a larger rate than AdamW's.
_MUON_RATE = 5
# A convolution with fewer channels on either side is taken for a first or last layer, which Muon does not suit.
_LEAST_HIDDEN_CHANNELS = 16


class _ForPretrained(torch.optim.AdamW):
    """Its state is stored under a name of its own."""


class Optimiser:
    """The rate depends on the step alone, so a schedule has no state to resume."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self._settings = settings
        rate = settings.learning_rate
        pretrained, parameters = _pretrained_and_own(module)
        self._device = parameters[0].device
        # Muon takes matrices, so it is given a flat view of each convolution between hidden layers.
        hidden = [p for p in parameters if _is_hidden_convolution(p)] if settings.optimiser == "muon" else []
        self._views = {p: _flat(p.detach()) for p in hidden}
        rest = [p for p in parameters if p not in self._views]
        self._optimisers: list[torch.optim.Optimizer]
        if settings.optimiser == "adam":
            self._optimisers = [torch.optim.Adam(rest, rate, PAPER_BETAS, fused=True)]
        else:
            groups = [
                {"params": [p for p in rest if p.ndim > 1], "weight_decay": settings.weight_decay},
                {"params": [p for p in rest if p.ndim <= 1], "weight_decay": 0},
            ]
            self._optimisers = [torch.optim.AdamW(groups, rate, _ADAMW_BETAS, fused=True)]
        if pretrained:
            # Decay would only wear away what it has learnt.
            self._optimisers.append(_ForPretrained(pretrained, settings.backbone_rate, weight_decay=0, fused=True))
        if hidden:
            self._optimisers.append(
                torch.optim.Muon(list(self._views.values()), _MUON_RATE * rate, settings.weight_decay)
            )

    def step(self, step: int) -> None:
        for parameter, view in self._views.items():
            view.grad = None if parameter.grad is None else _flat(parameter.grad)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * self._share_of_peak(step)
            with native_products(self._device):
                optimiser.step()

    def state_dict(self) -> dict[str, Any]:
        return {type(optimiser).__name__: optimiser.state_dict() for optimiser in self._optimisers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimiser in self._optimisers:
            optimiser.load_state_dict(state[type(optimiser).__name__])

    def _share_of_peak(self, step: int) -> float:
        if self._settings.optimiser == "adam":
            return 1.0
        steps = self._settings.steps
        rising = step / (_WARMING_SHARE * steps)
        falling = (steps + 1 - step) / (_COOLING_SHARE * steps)
        return min(1.0, rising, falling)


def _pretrained_and_own(module: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The parameters that learn: those of the backbone, and the others."""
    pretrained = []
    own = []
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        if "backbone" in name.split("."):
            pretrained.append(parameter)
        else:
            own.append(parameter)
    return pretrained, own


def _is_hidden_convolution(parameter: Tensor) -> bool:
    return parameter.ndim == 4 and min(parameter.shape[:2]) >= _LEAST_HIDDEN_CHANNELS


def _flat(channels_last: Tensor) -> Tensor:
    """A convolution's weights as a matrix with one row for each output channel. It shares their memory."""
    return channels_last.permute(0, 2, 3, 1).view(len(channels_last), -1)
