"""Training a detector of nuclei, and writing it as a model that the runtime runs like any other."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from multivstain.analysis.cells import maps
from multivstain.export.exporting import export_checkpoint
from multivstain.files import PathLike, check_replaceable
from multivstain.train.checkpoint import Checkpoint
from multivstain.train.detector.recipe import Recipe, trained_detector
from multivstain.train.networks.imported import imported_card
from multivstain.train.networks.registry import Shape
from multivstain.train.networks.residual import MPP, Residual

_NOTE = "A detector of nuclei, for mvs-analyze --nuclei. It is no stainer."


@dataclass(frozen=True)
class Trained:
    model: Path
    seconds: float


def train_detector(recipe: Recipe, out: PathLike, *, overwrite: bool = False, progress: bool = False) -> Trained:
    started = time.perf_counter()
    check_replaceable(Path(out), overwrite=overwrite, inputs=[*recipe.masks, recipe.pairs, *recipe.slides])
    write_detector(trained_detector(recipe, progress=progress), recipe.width, Path(out), overwrite=overwrite)
    return Trained(Path(out), time.perf_counter() - started)


def write_detector(network: Residual, width: int, path: Path, *, overwrite: bool) -> None:
    """The network's last layer is changed to give the maps alone, from 0 to 1."""
    count = len(maps.NAMES)
    old = network.output.conv
    new = nn.Conv2d(old.in_channels, count, 1)
    assert old.bias is not None
    new.weight.data = old.weight.data[:count] / maps.SPAN
    new.bias = nn.Parameter((old.bias.data[:count] - torch.from_numpy(maps.LEAST)) / maps.SPAN)
    network.output.conv = new
    card = imported_card(maps.NAMES, network.geometry, origin="mvs-train-nuclei", note=_NOTE)
    shape = Shape(network="residual", width=width, head="linear", input_mpp=MPP)
    export_checkpoint(Checkpoint(card, shape, network), path, "the detector", overwrite=overwrite)
