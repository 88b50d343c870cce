"""Any torch network, or saved program, as an ONNX graph. torch's own exporter traces it, whatever its layers."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxscript  # noqa: F401  torch would blame the network for its absence.
import torch
from torch import Tensor, nn

from multivstain.card import Geometry
from multivstain.errors import ModelError
from multivstain.export.rewrite import INPUT, OPSET, OUTPUT
from multivstain.train.networks.registry import Network


class _Deployed(nn.Module):
    """From uint8 RGB, channels last, to the markers without their context."""

    def __init__(self, network: Network, geometry: Geometry) -> None:
        super().__init__()
        self.network = network
        self._before = geometry.context_before // geometry.downscale
        self._after = geometry.context_after // geometry.downscale

    def forward(self, rgb: Tensor) -> Tensor:
        markers: Tensor = self.network(rgb.float().permute(0, 3, 1, 2) / 255)
        kept = slice(self._before, -self._after or None)
        return markers[:, :, kept, kept]


def traced(network: Network, geometry: Geometry) -> onnx.ModelProto:
    """One of our networks on a pretrained backbone."""
    deployed = _Deployed(network, geometry).eval()
    if side := geometry.fixed_side:
        return graph_of(deployed, torch.zeros(2, side, side, 3, dtype=torch.uint8), free_axes=[0])
    # Were the example square, the exporter might take its two sides for one.
    height = geometry.context + 4 * geometry.stride
    example = torch.zeros(1, height, height + geometry.stride, 3, dtype=torch.uint8)
    return graph_of(deployed, example, free_axes=[1, 2])


def graph_of(network: nn.Module, example: Tensor, *, free_axes: Sequence[int]) -> onnx.ModelProto:
    shapes = [dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC)]
    return _exported(network, (example,), input_names=[INPUT], output_names=[OUTPUT], dynamic_shapes=shapes)


def graph_in_program(path: Path) -> onnx.ModelProto:
    """From a file that `torch.export.save` wrote."""
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # A foreign or damaged file can fail in torch in any way.
        raise ModelError(
            f"{path} is missing or damaged, or is no program that torch {torch.__version__} can load.\n"
            "Save it on the CPU with torch.export.save, in this version of torch."
        ) from error
    if _is_training(program):
        raise ModelError(f"{path} was saved while it was training.\nCall eval() on the network, and export it again.")
    return _exported(program)


def _is_training(program: torch.export.ExportedProgram) -> bool:
    calls = (node for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    named = (node.normalized_arguments(program.graph_module, normalize_to_only_use_kwargs=True) for node in calls)
    return any(each.kwargs.get("training") or each.kwargs.get("train") for each in named if each)


def _exported(*arguments: Any, **options: Any) -> onnx.ModelProto:
    # The exporter reports on its own workings at length.
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(*arguments, **options, opset_version=OPSET, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise ModelError(
            f"torch cannot export this network: {reason}\nUpgrade torch and onnxscript, or choose another."
        ) from error
    assert program is not None
    return _without_traces(program.model_proto)


def _without_traces(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter notes where each node came from, with file paths that a shared model must not carry."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    return model
