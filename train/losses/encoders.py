"""The frozen, pretrained encoder through which ACP compares images."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from multivstain.errors import MvsError
from multivstain.pretrained import import_timm, weights_file
from multivstain.train.networks.weights import fill, read_weights
from multivstain.train.settings import is_weights_file

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
# Convolutions between the poolings.
_VGG_STAGES = {"vgg11": (1, 1, 2, 2, 2), "vgg13": (2,) * 5, "vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}
_VGG_WIDTHS = (64, 128, 256, 512, 512)


class Encoder(nn.Module):
    """Grey images, batch × 1 × height × width in 0 to 1, to feature maps with `channels` channels."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        body: Callable[[Tensor], list[Tensor]],
        channels: tuple[int, ...],
        mean: tuple[float, ...] = _IMAGENET_MEAN,
        std: tuple[float, ...] = _IMAGENET_STD,
    ) -> None:
        super().__init__()
        self.body = body
        self.channels = channels
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, grey: Tensor) -> list[Tensor]:
        return self.body(((grey - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


class Vgg(nn.Module):
    """Gives relu1_1 to relu5_1. timm's feature maps are those before each pooling, which the paper does not use."""

    def __init__(self, name: str) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        # The index of each layer whose output is a feature map.
        self._taps = []
        inputs = 3
        for count, width in zip(_VGG_STAGES[name], _VGG_WIDTHS, strict=True):
            self._taps.append(len(layers) + 1)
            for _ in range(count):
                layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)]
                inputs = width
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers[: self._taps[-1] + 1])

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self._taps:
                maps.append(x)
        return maps


def load_encoder(name: str, weights: str = "") -> Encoder:
    """The timm model `name`, with its pretrained weights or those in the file `weights`. Never random ones."""
    architecture = name.partition(".")[0]
    if is_weights_file(name) or re.search(r"[/\\]", name):
        raise MvsError(
            f"--encoder is the file {name}.\nGive the architecture's name, and the file as --encoder-weights."
        )
    path = Path(weights) if weights else weights_file(name)
    if architecture in _VGG_STAGES:
        return Encoder(_filled(Vgg(architecture), path, name), _VGG_WIDTHS)
    timm = import_timm()
    try:
        body = timm.create_model(name, features_only=True)
    except (RuntimeError, AssertionError) as error:
        raise MvsError(f"timm gives no feature maps for {name}: {error}.\nChoose another --encoder.") from error
    config = body.pretrained_cfg
    channels = tuple(body.feature_info.channels())
    encoder = Encoder(_filled(body, path, name), channels, config["mean"], config["std"])
    if not _takes_any_size(encoder):
        raise MvsError(f"{name} does not take images of any size.\nChoose a convolutional --encoder, such as resnet50.")
    return encoder


def _takes_any_size(encoder: Encoder) -> bool:
    try:
        maps = encoder(torch.zeros(1, 1, 64, 64))
    except RuntimeError, AssertionError:
        return False
    return tuple(each.shape[1] for each in maps) == encoder.channels


def _filled(body: nn.Module, path: Path, name: str) -> nn.Module:
    fill(body, read_weights(path, name), path, name)
    return body
