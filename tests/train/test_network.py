"""The networks."""

import pytest
import torch
from support import random_checkpoint

from multivstain.train.distributed import joined_team
from multivstain.train.networks.unet import Translator, mirrored_channels_last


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
    geometry = network.geometry
    image = torch.rand(1, 3, 1024, 1024).requires_grad_()
    kept = slice(448 // geometry.downscale, 512 // geometry.downscale)
    network(image)[..., kept, kept].sum().backward()
    seen = image.grad.abs().sum((0, 1, 2)).nonzero()
    assert 0.75 < (448 - seen.min()) / geometry.context_before <= 1
    assert 0.75 < (seen.max() + 1 - 512) / geometry.context_after <= 1


def test_the_gpus_way_of_mirroring_equals_torchs_and_stays_channels_last():
    x = torch.rand(2, 5, 6, 7).contiguous(memory_format=torch.channels_last)
    mirrored = mirrored_channels_last(x)
    assert torch.equal(mirrored, torch.nn.functional.pad(x, (1, 1, 1, 1), "reflect"))
    assert mirrored.is_contiguous(memory_format=torch.channels_last)


def test_training_leaves_cudnns_flag_as_it_was():
    with joined_team():
        assert torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.benchmark
