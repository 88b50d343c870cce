"""One step of learning, for every method. The settings' weights decide which losses and networks take part."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from multivstain.geometry import ceil_div
from multivstain.markers import rivals_among
from multivstain.train.data.augment import Batch
from multivstain.train.distributed import Team
from multivstain.train.losses.acp import SCALE, Acp
from multivstain.train.losses.encoders import Encoder
from multivstain.train.losses.pix2pix import least_squares, pyramid_l1, r1_penalty
from multivstain.train.networks.discriminator import Discriminator
from multivstain.train.networks.registry import Trainable
from multivstain.train.optimiser import PAPER_BETAS, Optimiser
from multivstain.train.precision import mixed_precision
from multivstain.train.settings import Settings

# The penalty is taken only this often, and then weighs as many times more.
R1_EVERY = 16
# Its γ is this much for each pixel of an H&E crop, divided by the batch.
_R1_GAMMA = 2e-4
# In the warm-up, of the coarse outputs, which only the discriminator will look at.
_COARSE_WEIGHT = 0.1

Losses = dict[str, Tensor]


class _Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Learner:
    """`average` is the network to validate and keep: a running average of the weights, which no one batch sways."""

    def __init__(
        self, network: Trainable, markers: Sequence[str], settings: Settings, team: Team, encoder: Encoder | None
    ) -> None:
        self._settings = settings
        self._team = team
        self._rivals = rivals_among(markers)
        self._precision = mixed_precision(settings.precision, team.device)
        self.network = self._placed(network).train()
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        # These names are keys in last.pt.
        self._parts: dict[str, _Stateful] = {"network": network, "average": self.average}
        self._learning = nn.ModuleList([network])
        if settings.acp_weight:
            assert encoder is not None
            self._acp = Acp(self._placed(encoder), self._precision)
            self._parts["heads"] = self._placed(self._acp.heads)
            self._learning.append(self._acp.heads)
        self._optimiser = Optimiser(self._learning, settings)
        self._parts["optimiser"] = self._optimiser
        if settings.warm_up_steps:
            warm_up = Settings(method="residual", steps=settings.warm_up_steps, weight_decay=settings.weight_decay)
            self._warm_up_optimiser = Optimiser(network, warm_up)
            self._parts["warm_up"] = self._warm_up_optimiser
        if settings.adversarial_weight:
            self._discriminator = self._placed(Discriminator(len(markers)))
            self._discriminator_optimiser = torch.optim.Adam(
                self._discriminator.parameters(), settings.discriminator_rate, PAPER_BETAS, fused=True
            )
            self._parts["discriminator"] = self._discriminator
            self._parts["its_optimiser"] = self._discriminator_optimiser

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])

    def step(self, batch: Batch, step: int) -> Losses:
        """Steps count from 1. The losses come back unweighted."""
        settings = self._settings
        self._learning.zero_grad()
        with self._precision:
            scales = self.network.pyramid(batch.he) if settings.adversarial_weight else [self.network(batch.he)]
        fake = [scale.float() * _reduced(batch.mask, scale) for scale in scales]
        if step <= settings.warm_up_steps:
            errors = [functional.mse_loss(scale, _reduced(batch.protein, scale)) for scale in fake]
            total = errors[-1] + _COARSE_WEIGHT * sum(errors[:-1])
            losses = {"warm_up": errors[-1]}
            optimiser = self._warm_up_optimiser
        else:
            total, losses = self._objective(batch, fake, step)
            optimiser = self._optimiser
        total.backward()
        self._team.average_gradients(self._learning.parameters())
        optimiser.step(step)
        self._update_average(step)
        return {name: loss.detach() for name, loss in losses.items()}

    def _objective(self, batch: Batch, fake: list[Tensor], step: int) -> tuple[Tensor, Losses]:
        """The translator's part of equations (2) and (15), once the discriminator has learnt from this batch."""
        settings = self._settings
        losses = Losses()
        if settings.adversarial_weight:
            losses |= self._teach_discriminator(batch, [scale.detach() for scale in fake], step)
            self._discriminator.requires_grad_(False)
            with self._precision:
                stem = self._discriminator.stem(batch.he)
                losses["adversarial"] = least_squares(self._discriminator(stem, fake), 1)
        difference = fake[-1] - batch.protein
        # Padding adds nothing to a sum, and must not count in a mean.
        unpadded_share = batch.mask.mean().clamp(min=1e-6)
        if settings.l1_weight:
            losses["l1"] = difference.abs().mean() / unpadded_share
        if settings.pyramid_weight:
            losses["pyramid"] = pyramid_l1(difference) / unpadded_share
        if settings.mse_weight:
            losses["mse"] = _visible_error(fake[-1], batch.protein).square().mean() / unpadded_share
        if settings.parting_weight and self._rivals:
            losses["parting"] = _parting(_visible_error(fake[-1], batch.protein), self._rivals) / unpadded_share
        if settings.acp_weight:
            losses["acp"] = self._acp_loss(fake[-1], batch, step)
        # The discriminator's own losses are detached, and are only reported.
        terms = [getattr(settings, f"{name}_weight") * loss for name, loss in losses.items() if loss.requires_grad]
        return torch.stack(terms).sum(), losses

    def _teach_discriminator(self, batch: Batch, fake: list[Tensor], step: int) -> Losses:
        settings = self._settings
        discriminator = self._discriminator.requires_grad_()
        penalised = bool(settings.r1_weight) and step % R1_EVERY == 1
        real = [_reduced(batch.protein, scale).detach().requires_grad_(penalised) for scale in fake]
        # Caching spares a second round of spectral normalisation.
        with self._precision, nn.utils.parametrize.cached():
            stem = discriminator.stem(batch.he)
            of_real = discriminator(stem, real)
            of_fake = discriminator(stem, fake)
        total = least_squares(of_real, 1) + least_squares(of_fake, 0)
        losses = {"discriminator": total.detach()}
        if penalised:
            penalty = r1_penalty(of_real, real)
            gamma = _R1_GAMMA * batch.he[0, 0].numel() / settings.batch
            total = total + settings.r1_weight * R1_EVERY * gamma / 2 * penalty
            losses["r1"] = penalty.detach()
        discriminator.zero_grad()
        total.backward()
        self._team.average_gradients(discriminator.parameters())
        self._discriminator_optimiser.step()
        return losses

    def _acp_loss(self, fake: Tensor, batch: Batch, step: int) -> Tensor:
        settings = self._settings
        team = self._team
        seeds = np.random.SeedSequence([settings.seed, step], spawn_key=[team.rank])
        seed = int(seeds.generate_state(1)[0])
        loss, gradient = self._acp.gradient(
            fake,
            batch.protein,
            batch.mask,
            ramp=acp_ramp(step, settings),
            images=ceil_div(settings.acp_images, team.size),
            random=torch.Generator(team.device).manual_seed(seed),
        )
        # It has the loss's value, and hands the finished gradient on to the translator.
        return SCALE * (loss + ((fake - fake.detach()) * gradient).sum())

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        # Early on it remembers less, so that the first weights soon leave it.
        remembered_steps = min(self._settings.average * self._settings.steps, step / 4)
        share = 1 / max(1.0, remembered_steps)
        averages = self.average.state_dict().values()
        currents = self.network.state_dict().values()
        for average, current in zip(averages, currents, strict=True):
            if average.is_floating_point():
                average.lerp_(current, share)

    def _placed(self, module: Any) -> Any:
        return module.to(self._team.device, memory_format=torch.channels_last)


def acp_ramp(step: int, settings: Settings) -> float:
    """g(t / T) of equation (9): 0 until the last share of the run, then rising to 1."""
    if not settings.acp_ramp:
        return 0.0
    share_left = 1 - step / settings.steps
    return max(0.0, 1 - share_left / settings.acp_ramp)


def _visible_error(fake: Tensor, true: Tensor) -> Tensor:
    """The error that a stain would show. It clips at zero, so below zero is no error where there is truly nothing."""
    return torch.where(true > 0, fake - true, fake.relu())


def _parting(error: Tensor, rivals: Sequence[tuple[int, int]]) -> Tensor:
    """The squared error of the difference between markers that exclude each other. It weighs as one marker does."""
    differences = torch.stack([error[:, first] - error[:, second] for first, second in rivals])
    return differences.square().mean() / error.shape[1]


def _reduced(images: Tensor, like: Tensor) -> Tensor:
    """`images`, averaged down to the size of `like`."""
    factor = images.shape[-1] // like.shape[-1]
    return functional.avg_pool2d(images, factor) if factor > 1 else images
