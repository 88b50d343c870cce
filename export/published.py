"""The published stainers. Each is a card in `cards`, a network from a library, and the user's copy of its weights."""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import onnx
import torch
from torch import Tensor, nn

from multivstain.errors import ModelError, check_choice
from multivstain.export.tracing import graph_of
from multivstain.pretrained import HUB_PREFIX, hub_file
from multivstain.toml import read_toml
from multivstain.train.networks.weights import read_weights

_CARDS = Path(__file__).parent / "cards"
# Training programs put the weights under one of these keys.
_HOLDERS = ("state_dict", "model_state_dict")
# DataParallel puts this before every name.
_PARALLEL = "module."


class _Network(msgspec.Struct, forbid_unknown_fields=True):
    """`made_by` takes `num_classes`. `respellings` are patterns and replacements, for names that it does not know."""

    made_by: str
    repository: str
    file: str
    respellings: list[tuple[str, str]] = []


@dataclass(frozen=True)
class Published:
    name: str
    card: dict[str, Any]
    network: _Network

    @classmethod
    def named(cls, name: str) -> Published:
        check_choice("from", name, sorted(path.stem for path in _CARDS.glob("*.toml")))
        card = read_toml(_CARDS / f"{name}.toml")
        return cls(name, card, msgspec.convert(card.pop("network"), _Network))

    def downloaded(self) -> Path:
        repository = self.network.repository
        otherwise = (
            f"Ask for access at https://huggingface.co/{repository}, and sign in here with: hf auth login. "
            f"Or download {self.network.file} there, and give that file to mvs-export."
        )
        return hub_file(HUB_PREFIX + repository, self.network.file, otherwise=otherwise)

    def graph(self, weights: Path) -> onnx.ModelProto:
        stored: Any = read_weights(weights, self.name)
        stored = next((stored[key] for key in _HOLDERS if isinstance(stored.get(key), Mapping)), stored)
        network: nn.Module = pkgutil.resolve_name(self.network.made_by)(num_classes=len(self.card["markers"]))
        network.load_state_dict(self._checked(stored, network.state_dict(), weights))
        side = self.card.get("enlarged_to", self.card["size"])
        return graph_of(network.eval(), torch.zeros(2, 3, side, side), free_axes=[0])

    def _checked(self, stored: Mapping[Any, Any], wanted: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
        """The weights under the network's own names. One that was left random or unused would not show in a stain."""
        named = {self._respelt(str(key), wanted): value for key, value in stored.items()}
        problems = {
            "missing": [key for key in wanted if key not in named],
            "unexpected": [key for key in named if key not in wanted],
            "of another shape": [
                key for key in wanted if key in named and getattr(named[key], "shape", None) != wanted[key].shape
            ],
        }
        found = [f"{len(keys)} {problem}, such as {keys[0]}" for problem, keys in problems.items() if keys]
        if len(named) < len(stored):
            found.append(f"{len(stored) - len(named)} given twice")
        if found:
            raise ModelError(
                f"The weights in {path} are not those of {self.name}: {'; '.join(found)}.\n"
                f"Give {self.network.file} from {self.network.repository}, or correct --from."
            )
        return named

    def _respelt(self, key: str, wanted: Mapping[str, Tensor]) -> str:
        spellings = [key.removeprefix(_PARALLEL)]
        for pattern, replacement in self.network.respellings:
            spellings += [re.sub(pattern, replacement, spelling) for spelling in spellings]
        return next((spelling for spelling in spellings if spelling in wanted), key)
