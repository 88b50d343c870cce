"""Another program's network, however it comes, as an ONNX graph and a description."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from multivstain.errors import ModelError, MvsError
from multivstain.export.description import EXAMPLE, USUAL_MPP, Description, described
from multivstain.export.wrapping import load_foreign
from multivstain.toml import read_toml

FOREIGN_SUFFIXES = (".onnx", ".pt2")

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
# How far outside its range a value may lie, in full scales. A published card is known to fit, and gets more.
_LEEWAY = 0.5
_PUBLISHED_LEEWAY = 4


@dataclass(frozen=True)
class Foreign:
    """`name` is for messages, and `origin` for the card. `usual_mpp` is the stain's, unless another is asked for."""

    model: onnx.ModelProto
    description: Description
    name: object
    origin: str
    usual_mpp: float | None = USUAL_MPP
    leeway: float = _LEEWAY


def read_foreign(source: Path | None, card: Path | None, published: str | None, output_mpp: float | None) -> Foreign:
    """Beside the name of a `published` stainer, a `card` holds only what is to differ from that one's own."""
    values = read_toml(card) if card else {}
    if output_mpp is not None:
        if not 0 < output_mpp <= 1000:
            raise MvsError(f"--output-mpp is {output_mpp}.\nGive a size in µm, such as 1.")
        values["stain_mpp"] = output_mpp
    if published:
        from multivstain.export.published import Published

        stainer = Published.named(published.lower())
        description = described(stainer.card | values, card or published)
        graph = stainer.graph(source or stainer.downloaded())
        return Foreign(graph, description, stainer.name, stainer.name, leeway=_PUBLISHED_LEEWAY)
    if source is None:
        raise MvsError("There is nothing to export.\nName a checkpoint, or a published stainer with --from.")
    if source.suffix.lower() in _WEIGHTS_SUFFIXES:
        raise ModelError(
            f"{source} holds weights, and a card cannot say what network they belong to.\n"
            "Save the network with torch.export.save as a .pt2 file, or name a published stainer with --from."
        )
    is_program = source.suffix.lower() == ".pt2"
    model = None if is_program else load_foreign(source)
    if card is None:
        raise ModelError(f"{source} does not say what it stains.\nPass --card with a TOML file such as:\n{EXAMPLE}")
    description = described(values, card)
    if model is not None:
        return Foreign(model, description, source, "ONNX", usual_mpp=None)
    from multivstain.export.tracing import graph_in_program

    return Foreign(graph_in_program(source), description, source, "torch.export")
