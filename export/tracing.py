"""A network on a pretrained backbone as an ONNX graph. torch's own exporter traces it, whatever its layers."""

import logging
import warnings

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
    if geometry.fixed_side:
        height = width = geometry.fixed_side
        dynamic_shapes = None
    else:
        # Were the example square, the exporter might take its two sides for one.
        height = geometry.context + 4 * geometry.stride
        width = height + geometry.stride
        dynamic_shapes = [{1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}]
    example = torch.zeros(1, height, width, 3, dtype=torch.uint8)
    # The exporter reports on its own workings at length.
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Deployed(network, geometry).eval(),
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=dynamic_shapes,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise ModelError(
            f"torch cannot export this backbone: {reason}\nUpgrade torch and timm, or train on another --backbone."
        ) from error
    assert program is not None
    return _without_traces(program.model_proto)


def _without_traces(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter notes where each node came from, with file paths that a shared model must not carry."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    return model
