"""Checkpoint files: a card, and a network's shape and weights. Loading one never runs code."""

import pickle
import zipfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
import onnx
import torch
from google.protobuf.message import DecodeError

from multivstain.card import Card, parse_card
from multivstain.errors import ModelError, MvsError
from multivstain.files import written_whole
from multivstain.train.networks.histoplexer import WEIGHTS_KEY, import_histoplexer
from multivstain.train.networks.registry import Network, Shape
from multivstain.train.settings import DEMO


@dataclass(frozen=True)
class Checkpoint:
    """Only a last.pt has `run`: what is needed to go on from it."""

    card: Card
    shape: Shape
    translator: Network
    run: dict[str, Any] | None = None


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    contents = {
        "card": checkpoint.card.to_json(),
        "shape": msgspec.to_builtins(checkpoint.shape),
        "weights": {name: tensor.cpu() for name, tensor in checkpoint.translator.state_dict().items()},
        "run": checkpoint.run,
    }
    with written_whole(path, overwrite=True) as partial, partial.open("wb") as file:
        torch.save(contents, file)


def load_parent(init: str) -> Checkpoint:
    """The checkpoint to fine-tune: a file, or that of the demo model."""
    path = str(resources.files("multivstain.models") / "demo.pt") if init == DEMO else init
    return load_checkpoint(Path(path))


def load_checkpoint(path: Path) -> Checkpoint:
    """Ours, or HistoPlexer's with its config.json. The translator comes back on the CPU, in evaluation mode."""
    fix = (
        "Give the best.pt or last.pt that mvs-train wrote, or a HistoPlexer checkpoint. "
        "For the weights of a published stainer, name it with mvs-export --from."
    )
    if not path.is_file():
        raise ModelError(f"There is no file {path}.\n{fix}")
    if _is_onnx(path):
        raise ModelError(
            f"{path} is an exported model. It is sound, but has lost what training needs, and cannot be fine-tuned.\n"
            "Give the best.pt that it was exported from, or have it teach a new network with mvs-train --teacher."
        )
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        if WEIGHTS_KEY in contents:
            card, shape, translator = import_histoplexer(contents[WEIGHTS_KEY], path)
            return Checkpoint(card, shape, translator.eval())
        card = parse_card(contents["card"], source=str(path))
        shape = msgspec.convert(contents["shape"], Shape)
        network = shape.build(len(card.markers))
        network.load_state_dict(contents["weights"])
    except MvsError:
        raise
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds Python objects beside its weights. Those could run code, and are never "
            f"loaded.\n{fix}"
        ) from error
    except Exception as error:  # A foreign or damaged file can fail in torch in any way.
        raise ModelError(f"{path} is damaged, or is not a Multi-V-Stain checkpoint.\n{fix}") from error
    return Checkpoint(card, shape, network.eval(), contents.get("run"))


def _is_onnx(path: Path) -> bool:
    try:
        return not zipfile.is_zipfile(path) and bool(onnx.load_model_from_string(path.read_bytes()).graph.node)
    except DecodeError, OSError:
        return False
