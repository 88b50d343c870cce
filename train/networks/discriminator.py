"""The discriminator: how real protein images look at three scales, given their H&E."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from multivstain.train.networks.unet import LEAK


def _halving(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(spectral_norm(nn.Conv2d(inputs, outputs, 3, 2, padding=1)), nn.LeakyReLU(LEAK, inplace=True))


class Discriminator(nn.Module):
    def __init__(self, markers: int) -> None:
        super().__init__()
        # Real and generated images share their H&E, so callers run the stem once for both.
        self.stem = nn.Sequential(_halving(3, 8), _halving(8, 16))
        self.stages = nn.ModuleList(
            [
                nn.Sequential(_halving(16 + markers, 32), _halving(32, 64)),
                nn.Sequential(_halving(64 + markers, 128), _halving(128, 256)),
                nn.Sequential(MinibatchDeviation(), _halving(256 + markers + 1, 256)),
            ]
        )
        self.heads = nn.ModuleList(spectral_norm(nn.Conv2d(width, 1, 3, padding=1)) for width in (64, 256, 256))

    def forward(self, stem: Tensor, proteins: Sequence[Tensor]) -> list[Tensor]:
        """One realness map for each of `proteins`, which run from 1/64 to 1/4 scale. The maps run the other way."""
        x = stem
        maps = []
        for stage, head, protein in zip(self.stages, self.heads, reversed(proteins), strict=True):
            x = stage(torch.cat([x, protein.to(x.dtype)], 1))
            maps.append(head(x))
        return maps


class MinibatchDeviation(nn.Module):
    """Appends the batch's mean standard deviation as a channel, which gives away a translator that lacks variety."""

    def forward(self, x: Tensor) -> Tensor:
        deviation = (x.float().var(0, correction=0) + 1e-8).sqrt().mean()
        return torch.cat([x, deviation.to(x.dtype).expand_as(x[:, :1])], 1)
