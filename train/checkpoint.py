"""Checkpoint files: a card, and a network's shape and weights. Loading one never runs code."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from multivstain.card import Card, parse_card
from multivstain.errors import ModelError
from multivstain.files import written_whole
from multivstain.train.histoplexer import WEIGHTS_KEY, import_histoplexer
from multivstain.train.networks import Network, Shape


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


def load_checkpoint(path: Path) -> Checkpoint:
    """Ours, or HistoPlexer's with its config.json. The translator comes back on the CPU, in evaluation mode."""
    fix = "Give the best.pt or last.pt that mvs-train wrote, or a HistoPlexer checkpoint."
    if not path.is_file():
        raise ModelError(f"There is no file {path}.\n{fix}")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        if WEIGHTS_KEY in contents:
            card, shape, translator = import_histoplexer(contents[WEIGHTS_KEY], path)
            return Checkpoint(card, shape, translator.eval())
        card, shape = parse_card(contents["card"], source=str(path)), msgspec.convert(contents["shape"], Shape)
        network = shape.build(len(card.markers))
        network.load_state_dict(contents["weights"])
    except ModelError:
        raise
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds Python objects beside its weights. Those could run code, and are never "
            f"loaded.\n{fix}"
        ) from error
    except Exception as error:  # A foreign or damaged file can fail in torch in any way.
        raise ModelError(f"{path} is damaged, or is not a Multi-V-Stain checkpoint.\n{fix}") from error
    return Checkpoint(card, shape, network.eval(), contents.get("run"))
