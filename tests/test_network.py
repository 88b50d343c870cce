"""The networks."""

import torch
from support import random_checkpoint

from multivstain.train.residual import Residual
from multivstain.train.translator import Translator


@torch.no_grad()
def test_only_the_linear_head_goes_below_zero():
    lowest = {}
    for head in ("linear", "relu"):
        network = Translator(2, width=4, head=head).eval()
        network.output.conv.bias.fill_(-5)
        lowest[head] = network(torch.zeros(1, 3, 256, 256)).min()
    assert lowest["linear"] < lowest["relu"] == 0


def test_the_residual_network_sees_no_further_than_its_context():
    network, image = random_checkpoint(4, network="residual").translator, torch.rand(1, 3, 1024, 1024).requires_grad_()
    network(image)[..., 112:128, 112:128].sum().backward()
    seen = image.grad.abs().sum((0, 1, 2)).nonzero()
    assert 300 < 448 - seen.min() <= Residual.geometry.context_before
    assert 300 < seen.max() + 1 - 512 <= Residual.geometry.context_after
