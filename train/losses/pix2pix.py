"""The Pix2pix losses. Numbers in brackets are the equations of the paper's Appendix B.2."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# From fine to coarse. The coarsest counts most, because consecutive sections agree there.
OCTAVE_WEIGHTS = (1 / 16, 1 / 8, 1 / 4, 1)
# Four within an octave, and one more as it is halved.
_BLURS = 5


def least_squares(realness: Sequence[Tensor], target: float) -> Tensor:
    """(11): the mean over scales of E (D − target)²."""
    return torch.stack([(scale.float() - target).square().mean() for scale in realness]).mean()


def r1_penalty(realness: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """Below (15): the mean over scales of E ‖∇ D(y | x)‖², where D is the average of the realness maps."""
    score = torch.stack([scale.float().mean((1, 2, 3)) for scale in realness]).mean(0)
    gradients = torch.autograd.grad(score.sum(), list(real), create_graph=True)
    return torch.stack([gradient.square().sum((1, 2, 3)).mean() for gradient in gradients]).mean()


def pyramid_l1(difference: Tensor) -> Tensor:
    """(12) to (14), averaged over octaves. Blurring is linear, so one pyramid of y − ŷ serves for two."""
    octaves = [difference]
    for _ in OCTAVE_WEIGHTS[1:]:
        octaves.append(_blurred_and_halved(octaves[-1]))
    terms = [weight * octave.abs().mean() for weight, octave in zip(OCTAVE_WEIGHTS, octaves, strict=True)]
    return torch.stack(terms).mean()


def _blurred_and_halved(images: Tensor) -> Tensor:
    """All the 3 × 3 blurs of σ 1 and the halving are one matrix for the rows, and one for the columns."""

    def along(size: int) -> Tensor:
        taps = (-0.5 * torch.arange(-1, 2, device=images.device) ** 2).softmax(0)
        mirrored = functional.pad(torch.eye(size, device=images.device), (1, 1), mode="reflect")
        one_blur = mirrored.unfold(1, 3, 1) @ taps
        return one_blur.matrix_power(_BLURS)[:, ::2]

    return along(images.shape[2]).T @ images @ along(images.shape[3])
