"""Pretrained image encoders from timm, as the backbone of a network: finding, building and measuring one."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from multivstain.errors import MvsError
from multivstain.pretrained import HUB_PREFIX, hub_file, import_timm, weights_file
from multivstain.train.networks.weights import Weights, fill, read_weights
from multivstain.train.settings import is_weights_file

# Coarser feature maps cost most of the context and the weights, and add little about single cells.
COARSEST = 16

_PROBE_HEIGHT = 64
_PROBE_WIDTH = 4096
_FIX = "Choose another --backbone, such as convnext_tiny.fb_in22k_ft_in1k."


class Backbone(Struct, frozen=True, kw_only=True):
    """All that is needed to build the encoder again, without the hub. Lengths are in pixels of 0.5 µm.

    A local encoder sees `reach` pixels to each side. Any other takes squares of `side` alone.
    """

    architecture: str
    options: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Patches of 14 pixels are made to cover 16, so that they line up with the network's levels.
    zoom: float = 1
    reach: int | None = None
    side: int | None = None


class FeatureMaps(nn.Module):
    """From RGB in 0 to 1 to maps with `channels` channels, whose pixels are `reductions` input pixels wide."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self._zoom = backbone.zoom
        self.body = _create(backbone.architecture, backbone.options)
        self._channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        self.channels: list[int] = self.body.feature_info.channels()
        self.reductions = [round(reduction / self._zoom) for reduction in self.body.feature_info.reduction()]
        self.register_buffer("mean", torch.tensor(backbone.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(backbone.std).view(3, 1, 1), persistent=False)

    def train(self, mode: bool = True) -> FeatureMaps:
        """Its batch norms keep their pretrained statistics, which a few crops would only spoil."""
        return super().train(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        if self._zoom != 1:
            size = [round(side * self._zoom) for side in image.shape[2:]]
            image = functional.interpolate(image, size, mode="bilinear")
        maps: list[Tensor] = self.body((image - self.mean) / self.std)
        return [each.permute(0, 3, 1, 2) for each in maps] if self._channels_last else maps


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    maps: FeatureMaps


def load_backbone(name: str, weights: str, side: int) -> Pretrained:
    """A timm name, a hub repository or a file, with its pretrained weights or those in the file `weights`.

    An encoder that is not local is built for squares of `side`.
    """
    if is_weights_file(name):
        backbone = _from_config(Path(name).with_name("config.json"))
        weights = weights or name
    elif name.startswith(HUB_PREFIX):
        backbone = _from_config(hub_file(name, "config.json"))
    else:
        backbone = _from_name(name)
    path = Path(weights) if weights else weights_file(name)
    stored = read_weights(path, name)
    try:
        backbone = _measured(_with_options(backbone, stored, side), side)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise MvsError(f"timm gives no usable feature maps for {name}: {error}.\n{_FIX}") from error
    maps = FeatureMaps(backbone)
    fill(maps.body, stored, path, name)
    return Pretrained(backbone, maps)


def _create(architecture: str, options: dict[str, Any]) -> Any:
    timm = import_timm()
    # A checkpoint names the architecture, and must not make timm fetch or read anything.
    if not timm.is_model(architecture) or any(key.startswith(("pretrained", "checkpoint")) for key in options):
        raise MvsError(f"timm {timm.__version__} has no model {architecture!r}.\nCheck the name, or upgrade timm.")
    return timm.create_model(architecture, features_only=True, **options)


def _from_name(name: str) -> Backbone:
    models = import_timm().models
    architecture = name.partition(".")[0]
    if models.get_pretrained_cfg(architecture) is None:
        raise MvsError(
            f"timm has no model {name!r}.\nGive a timm name, {HUB_PREFIX}OWNER/NAME, or a file of weights with its "
            "config.json beside it."
        )
    try:
        config = models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise MvsError(f"timm has no weights {name!r}.\nCheck what follows the dot, or leave it out.") from error
    return Backbone(architecture=config.architecture, options={}, mean=config.mean, std=config.std)


def _from_config(path: Path) -> Backbone:
    try:
        config = json.loads(path.read_bytes())
        colours = config.get("pretrained_cfg", config)
        return Backbone(
            architecture=config["architecture"],
            options=config.get("model_args", {}),
            mean=tuple(colours["mean"]),
            std=tuple(colours["std"]),
        )
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise MvsError(
            f"{path} is missing, or is not timm's, so the backbone's architecture and colour scale are unknown.\n"
            "Give the architecture's timm name as --backbone, and the file as --backbone-weights."
        ) from error


def _with_options(backbone: Backbone, stored: Weights, side: int) -> Backbone:
    """Which maps to take, and what an encoder with patches or a fixed size must be told."""
    options = dict(backbone.options)
    # UNI and H-optimus have layer scales, which their configurations do not tell timm about.
    if "blocks.0.ls1.gamma" in stored:
        options.setdefault("init_values", 1e-5)
    with torch.device("meta"):
        body = _create(backbone.architecture, options)
    reductions = body.feature_info.reduction()
    next_power_of_two = 2 ** math.ceil(math.log2(reductions[0]))
    zoom = reductions[0] / next_power_of_two
    indices = zip(body.feature_info.out_indices, reductions, strict=True)
    options["out_indices"] = [index for index, reduction in indices if 2 <= reduction / zoom <= COARSEST]
    if not options["out_indices"]:
        raise ValueError(f"the finest is 1/{reductions[0]} of the image")
    if import_timm().models.get_pretrained_cfg(backbone.architecture).fixed_input_size:
        return replace(backbone, options=options | {"img_size": round(side * zoom)}, zoom=zoom, side=side)
    return replace(backbone, options=options, zoom=zoom)


@torch.no_grad()
def _measured(backbone: Backbone, side: int) -> Backbone:
    """NaN in some columns of a wide image spreads exactly as far as the encoder sees, whatever its weights."""
    if backbone.side:
        return backbone
    maps = FeatureMaps(backbone).eval()
    middle = _PROBE_WIDTH // 2
    image = torch.zeros(1, 3, _PROBE_HEIGHT, _PROBE_WIDTH)
    image[..., middle : middle + COARSEST] = math.nan
    reach = 0
    for each, reduction in zip(maps(image), maps.reductions, strict=True):
        if each.shape[2:] != (_PROBE_HEIGHT // reduction, _PROBE_WIDTH // reduction):
            raise ValueError("they do not line up with the image")
        (reached,) = each.isnan().any(dim=(0, 1, 2)).nonzero(as_tuple=True)
        first = int(reached[0]) * reduction
        last = (int(reached[-1]) + 1) * reduction
        if first == 0 or last == _PROBE_WIDTH:
            return replace(backbone, side=side)
        reach = max(reach, middle - first, last - middle - COARSEST)
    return replace(backbone, reach=reach)
