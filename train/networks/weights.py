"""Putting a file of pretrained weights into one of timm's encoders. None is ever left random."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from multivstain.errors import MvsError
from multivstain.pretrained import import_timm

Weights = Mapping[str, Tensor]

# A training program often stores its loss beside the weights, as a number of numpy 1 or 2.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMBERS: list[Any] = [
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(c)) for c in "fdl"),
]


def read_weights(path: Path, name: str) -> Weights:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_NUMBERS):
            return dict(torch.load(path, map_location="cpu", weights_only=True).items())
    except Exception as error:  # A foreign or damaged file can fail in torch in any way.
        raise MvsError(f"{path} is missing or damaged, or holds more than plain weights.\n{_fix(name)}") from error


@torch.no_grad()
def fill(body: nn.Module, stored: Weights, path: Path, name: str) -> None:
    """The file may hold more than `body` needs, such as a classifier and deeper stages."""
    # To give feature maps, timm wraps some models, and in others turns the first dot of a name into an underscore.
    model = getattr(body, "model", body)
    found = {str(key).replace(".", "_"): tensor for key, tensor in stored.items()}
    for key, tensor in model.state_dict().items():
        if key.endswith("num_batches_tracked"):
            continue
        source = found.get(key.replace(".", "_"))
        if key == "pos_embed" and source is not None:
            source = _for_own_grid(source, model)
        if source is None or getattr(source, "shape", None) != tensor.shape:
            raise MvsError(
                f"{path} does not hold the weights of {name}: {key} is missing or of another shape.\n{_fix(name)}"
            )
        tensor.copy_(source)


def _for_own_grid(positions: Tensor, model: nn.Module) -> Tensor:
    """A transformer's positions were learnt for one size of image."""
    prefixes = 0 if getattr(model, "no_embed_class", True) else model.num_prefix_tokens
    grid = model.get_submodule("patch_embed").grid_size
    resampled: Tensor = import_timm().layers.resample_abs_pos_embed(positions, grid, num_prefix_tokens=prefixes)
    return resampled


def _fix(name: str) -> str:
    return f"Give the state dictionary of {name}, as its publisher saved it."
