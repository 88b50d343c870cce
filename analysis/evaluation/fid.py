"""FID and KID: how far the Inception features of predicted tiles lie from those of true ones."""

import warnings
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from multivstain.pretrained import FID_ENCODER, weights_file

# FID of fewer tiles is mostly its own bias. KID has none, but is noisy.
LEAST_FOR_FID = 500
LEAST_FOR_KID = 50

_TILE = 256
_INPUT_SIDE = 299
_TILES_AT_ONCE = 8
_KID_SUBSET_SIZE = 1000
_KID_SUBSETS = 20

Features = NDArray[np.float32]


class Inception:
    def __init__(self) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        weights = safetensors.torch.load_file(weights_file(FID_ENCODER))
        network = timm.create_model(FID_ENCODER)
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        network.fc = torch.nn.Identity()
        self._network = network.eval().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def features(self, planes: NDArray[np.float32]) -> Features:
        """Markers × tiles × features. A tile is 256 px square, or as large as a smaller image allows."""
        side = min(_TILE, *planes.shape[1:])
        tiles = torch.from_numpy(planes).unfold(1, side, side).unfold(2, side, side).reshape(-1, 1, side, side)
        # Sparse markers and blank predictions repeat one tile many times.
        distinct, order = tiles.unique(dim=0, return_inverse=True)
        of_distinct = torch.cat([self._features_of(batch) for batch in distinct.split(_TILES_AT_ONCE)])
        return np.asarray(of_distinct[order].unflatten(0, (len(planes), -1)))

    def _features_of(self, tiles: torch.Tensor) -> torch.Tensor:
        # The network takes RGB in -1 to 1.
        grey = functional.interpolate(tiles.to(self._device), _INPUT_SIDE, mode="bilinear") * 2 - 1
        rgb = grey.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        features: torch.Tensor = self._network(rgb)
        return features.cpu()


def fid(predicted: Features, true: Features) -> float:
    """Both are tiles × features."""
    metric = FrechetInceptionDistance(_AsGiven(true.shape[1]))
    return float(_filled(metric, predicted, true).compute())


def kid(predicted: Features, true: Features) -> float:
    subsets = 1 if len(true) <= _KID_SUBSET_SIZE else _KID_SUBSETS
    # It warns that it keeps all features, which are in memory already.
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        metric = KernelInceptionDistance(_AsGiven(true.shape[1]), subsets, min(len(true), _KID_SUBSET_SIZE))
        torch.manual_seed(0)
        mean, _ = _filled(metric, predicted, true).compute()
        return float(mean)


class _AsGiven(torch.nn.Identity):
    """Stands in for the network that torchmetrics would run, since the features are already computed."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.num_features = count


def _filled(metric: Any, predicted: Features, true: Features) -> Any:
    metric.update(torch.from_numpy(true).double(), real=True)
    metric.update(torch.from_numpy(predicted).double(), real=False)
    return metric
