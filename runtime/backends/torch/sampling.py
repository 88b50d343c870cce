"""Halving, resizing and mirroring a decoded window on its own device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multivstain.slides.sampling import Sampling


def sampled(pixels: Tensor, sampling: Sampling) -> Tensor:
    """From and to uint8 height × width × 3."""
    if sampling.factor > 1:
        pixels = _reduced(pixels, sampling.factor)
    values = _along(pixels, sampling.rows, 0)
    values = _along(values, sampling.columns, 1)
    return values if values.dtype == torch.uint8 else values.round_().to(torch.uint8)


def _reduced(pixels: Tensor, factor: int) -> Tensor:
    """The rounded mean of each square of `factor` pixels a side. One that the edge cuts repeats its last pixels."""
    for axis in (0, 1):
        if missing := -pixels.shape[axis] % factor:
            edge = pixels.narrow(axis, -1, 1)
            pixels = torch.cat([pixels] + [edge] * missing, axis)
    total = pixels[::factor, ::factor].to(torch.int16)
    for row, column in list(np.ndindex(factor, factor))[1:]:
        total += pixels[row::factor, column::factor]
    return total.add_(factor**2 // 2).div_(factor**2, rounding_mode="floor").to(torch.uint8)


def _along(values: Tensor, positions: NDArray[np.float32], axis: int) -> Tensor:
    """The values at `positions` along one axis, interpolated linearly between whole ones."""
    if np.array_equal(positions, np.arange(values.shape[axis])):
        return values
    on_device = torch.from_numpy(positions).to(values.device)
    before = on_device.floor()
    lower = values.index_select(axis, before.long())
    if not (positions % 1).any():
        return lower
    upper = values.index_select(axis, on_device.ceil().long())
    later_axes = [1] * (2 - axis)
    return torch.lerp(lower.float(), upper.float(), (on_device - before).view(-1, *later_axes))
