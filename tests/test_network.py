"""The networks."""

import pytest
import torch
from support import random_checkpoint

from multivstain.train.translator import Translator


@torch.no_grad()
def test_only_the_linear_head_goes_below_zero():
    lowest = {}
    for head in ("linear", "relu"):
        network = Translator(2, width=4, head=head).eval()
        network.output.conv.bias.fill_(-5)
        lowest[head] = network(torch.zeros(1, 3, 256, 256)).min()
    assert lowest["linear"] < lowest["relu"] == 0


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_the_residual_network_sees_nearly_all_of_its_context_and_no_further(mpp):
    network = random_checkpoint(4, network="residual", input_mpp=mpp).translator
    geometry, image = network.geometry, torch.rand(1, 3, 1024, 1024).requires_grad_()
    kept = slice(448 // geometry.downscale, 512 // geometry.downscale)
    network(image)[..., kept, kept].sum().backward()
    seen = image.grad.abs().sum((0, 1, 2)).nonzero()
    assert 0.75 < (448 - seen.min()) / geometry.context_before <= 1
    assert 0.75 < (seen.max() + 1 - 512) / geometry.context_after <= 1
