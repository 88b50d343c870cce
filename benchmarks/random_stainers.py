"""Random weights for the published stainers, saved as their publishers save the real ones."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from lazyslide_models.style_transfer import gigatime

from multivstain.slides.synthetic import generate_section

_NETWORKS = {"gigatime": gigatime.GigaTIMEModel, "gigatime-flash": gigatime.GigaTIMEFlashModel}


@torch.no_grad()
def save_random(name: str, path: Path) -> Any:
    """Returns the network. Its outputs are made to spread over their range on tissue, so that any error shows."""
    torch.manual_seed(0)
    is_rosie = name == "rosie"
    network = torchvision.models.convnext_small(num_classes=50) if is_rosie else _NETWORKS[name](23)
    for key, weights in network.named_parameters():
        # These start at next to nothing, which would leave whole branches out of the result.
        if key.endswith(("layer_scale", "gamma")):
            weights.fill_(0.3)
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
    network.train(bool(norms))
    side = 224 if is_rosie else 256
    tissue = torch.tensor(generate_section(2 * side, side).rgb).permute(2, 0, 1) / 255
    output = network((torch.stack(tissue.split(side, 2)) - 0.45) / 0.225).transpose(0, 1).flatten(1)
    last = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)][-1]
    gain = 0.15 / output.std() if is_rosie else 1 / output.std(dim=1).mean()
    assert last.bias is not None
    last.weight.mul_(gain)
    last.bias.copy_(gain * last.bias + (0.5 if is_rosie else -gain * output.mean(dim=1)))
    stored = network.state_dict()
    if is_rosie:
        parallel = {f"module.{key}": value for key, value in stored.items()}
        stored = {"epoch": 3, "model_state_dict": parallel, "val_loss": np.float64(0.1)}
    torch.save(stored, path)
    return network.eval()
