"""The model file: one ONNX graph, with its card in the metadata."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import onnx
from google.protobuf.message import DecodeError

from multivstain.card import Appearance, Card, parse_card
from multivstain.errors import ModelError
from multivstain.files import written_whole

_CARD_KEY = "multivstain.card"
_ADDED_LATER = ("validation", "appearance")


@dataclass(frozen=True, eq=False)
class ModelFile:
    path: Path
    graph: onnx.ModelProto
    card: Card

    @cached_property
    def hash(self) -> str:
        """SHA-256 of the graph and the card as stored. What `mvs-eval` may add later is left out."""
        card = {key: value for key, value in json.loads(_card_text(self.graph)).items() if key not in _ADDED_LATER}
        digest = hashlib.sha256(self.graph.graph.SerializeToString(deterministic=True))
        digest.update(json.dumps(card, sort_keys=True).encode())
        return digest.hexdigest()

    @property
    def takes_batches(self) -> bool:
        """Whether its graph leaves the number of windows free."""
        return not self.graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value

    @cached_property
    def weights_folder(self) -> Path | None:
        """Where a very large model keeps its weights, in a file of their own."""
        return self.path.resolve().parent if _files_beside(self.graph) else None


def attach_card(graph: onnx.ModelProto, card: Card) -> None:
    onnx.helper.set_model_props(graph, {_CARD_KEY: card.to_json()})


def store_validation(file: ModelFile, validation: dict[str, dict[str, float]], appearance: Appearance | None) -> None:
    """Replace the figures in the file. The rest of its card stays as stored, and so does its hash."""
    card = json.loads(_card_text(file.graph)) | {
        "validation": validation,
        "appearance": msgspec.to_builtins(appearance),
    }
    onnx.helper.set_model_props(file.graph, {_CARD_KEY: json.dumps(card, allow_nan=False)})
    with written_whole(file.path.resolve(), overwrite=True) as partial:
        partial.write_bytes(file.graph.SerializeToString())


def has_card(graph: onnx.ModelProto) -> bool:
    return bool(_card_text(graph))


def read_model_file(path: Path) -> ModelFile:
    fix = "Give an .onnx file that mvs-export wrote, or 'demo'."
    try:
        graph = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}.\n{fix}") from error
    except DecodeError as error:
        if path.suffix.lower() == ".pt":
            raise ModelError(f"{path} is a checkpoint.\nExport it first: mvs-export {path} -o model.onnx") from error
        raise ModelError(f"{path} is damaged, or is not an ONNX file.\n{fix}") from error
    if not (text := _card_text(graph)):
        raise ModelError(
            f"{path} has no model card, so its markers and pixel size are unknown.\nGive it one with mvs-export --card."
        )
    card = parse_card(text, source=str(path))
    if not _has_whole_reference(card):
        raise ModelError(f"{path} has a damaged model card: its reference does not fit.\nExport it again.")
    for name in _files_beside(graph):
        if not (path.resolve().parent / name).is_file():
            raise ModelError(f"The weights of {path} are in {name}, which is not beside it.\nCopy both files together.")
    return ModelFile(path, graph, card)


def _files_beside(graph: onnx.ModelProto) -> set[str]:
    """The names of the files that hold weights outside the graph."""
    entries = (entry for tensor in graph.graph.initializer for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _card_text(graph: onnx.ModelProto) -> str:
    return next((entry.value for entry in graph.metadata_props if entry.key == _CARD_KEY), "")


def _has_whole_reference(card: Card) -> bool:
    reference = card.reference
    if reference is None:
        return False
    rgb_bytes = 3 * card.geometry.reference_side**2
    output_side = reference.kept // card.geometry.downscale
    float32_bytes = 4 * len(card.markers) * output_side**2
    return len(reference.tile) == rgb_bytes and len(reference.output) == float32_bytes
