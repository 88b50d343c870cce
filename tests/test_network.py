"""The translator is the published one."""

import cv2
import numpy as np
import torch
from support import as_batch

from multivstain.train.translator import Translator

PUBLISHED_NAMES = {
    "center_block.0": "centre_down",
    "center_block.1": "centre_up",
    "decoder.4": "output",
    "to_imc": "coarse_outputs",
    "conv1": "conv",
    "bn1.bn": "norm",
}


@torch.no_grad()
def test_it_equals_the_authors_network_at_all_three_scales(data):
    folder, weights = data / "histoplexer-layout", {}
    for name, tensor in torch.load(folder / "checkpoint.pt", weights_only=True)["trans_ema_state_dict"].items():
        for theirs, ours in PUBLISHED_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = tensor
    network = Translator(3, width=8, head="relu").eval()
    network.load_state_dict(weights)
    image = as_batch(cv2.imread(str(folder / "input.png"), cv2.IMREAD_COLOR_RGB))
    expected = np.load(folder / "expected.npz")
    for output in [*network.pyramid(image), network(image)]:
        assert expected[f"side_{output.shape[-1]}"].std() > 1e-3
        np.testing.assert_allclose(output[0], expected[f"side_{output.shape[-1]}"], atol=1e-4)


@torch.no_grad()
def test_only_the_linear_head_goes_below_zero():
    lowest = {}
    for head in ("linear", "relu"):
        network = Translator(2, width=4, head=head).eval()
        network.output.conv.bias.fill_(-5)
        lowest[head] = network(torch.zeros(1, 3, 256, 256)).min()
    assert lowest["linear"] < lowest["relu"] == 0
