"""Checkpoint files: a card, and the translator's shape and weights. Loading one never runs code."""

from dataclasses import dataclass
from pathlib import Path

import torch

from multivstain.card import Card, parse_card
from multivstain.errors import ModelError
from multivstain.files import written_whole
from multivstain.train.translator import Translator


@dataclass(frozen=True)
class Checkpoint:
    card: Card
    translator: Translator


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    network = checkpoint.translator
    contents = {
        "card": checkpoint.card.to_json(),
        "shape": {"width": network.width, "head": network.head},
        "weights": {name: tensor.cpu() for name, tensor in network.state_dict().items()},
    }
    with written_whole(path, overwrite=True) as partial, partial.open("wb") as file:
        torch.save(contents, file)


def load_checkpoint(path: Path) -> Checkpoint:
    """The translator comes back on the CPU, in evaluation mode."""
    fix = "Give the best.pt or last.pt that mvs-train wrote."
    if not path.is_file():
        raise ModelError(f"There is no file {path}.\n{fix}")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        card = parse_card(contents["card"], source=str(path))
        translator = Translator(len(card.markers), **contents["shape"])
        translator.load_state_dict(contents["weights"])
    except ModelError:
        raise
    except Exception as error:  # A foreign or damaged file can fail in torch in any way.
        raise ModelError(f"{path} is damaged, or is not a Multi-V-Stain checkpoint.\n{fix}") from error
    return Checkpoint(card, translator.eval())
