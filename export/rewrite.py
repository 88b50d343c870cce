"""A network as an ONNX graph that gives the same values for much less work.

- Batch norm, and the division by 255, are folded into the convolutions.
- Doubling followed by a 3 × 3 convolution becomes a 2 × 2 convolution and a pixel shuffle: 4/9 of the work.
- The decoder keeps one pixel of margin at each level, so context costs encoder work alone.
- The resized image gets a convolution of its own, so that feature channels stay multiples of 8.
"""

from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper
from torch import Tensor, nn

from multivstain import __version__
from multivstain.card import Geometry
from multivstain.runtime.graph.builder import END, Builder
from multivstain.runtime.graph.prepare import NEAREST, PRODUCER
from multivstain.train.networks.registry import Network, members_of
from multivstain.train.networks.residual import GREY, Ascent, Descent, Normed, Residual
from multivstain.train.networks.unet import IMAGE_FED, LEAK, Down, Output, Translator, Up

Array = NDArray[np.float64]

INPUT = "rgb"
OUTPUT = "markers"

# The newest that both TensorRT 10 and ONNX Runtime take without question.
OPSET = 18
_IR_VERSION = 8

# After doubling, three taps fall on two source pixels: as (a, a, b) for one output, and (a, b, b) for the next.
_PHASES = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]], np.float64)


class _Level(NamedTuple):
    """An encoder's output, whose pixels are `scale` input pixels wide."""

    value: str
    scale: int


def rewritten(network: Network, geometry: Geometry) -> onnx.ModelProto:
    graph = Builder()
    members = members_of(network)
    image = graph.add("Transpose", graph.add("Cast", INPUT, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    outputs = []
    for member in members:
        if isinstance(member, Residual):
            outputs.append(_residual(graph, image, member, geometry))
        else:
            outputs.append(_paper(graph, image, member, geometry))
    if len(outputs) > 1:
        graph.add("Concat", *outputs, axis=1)
    graph.name_last(OUTPUT)
    return _model(graph, sum(member.output.conv.out_channels for member in members))


def _paper(graph: Builder, image: str, network: Translator, geometry: Geometry) -> str:
    x = image
    skips = []
    for index, block in enumerate([*network.encoder, network.centre_down]):
        assert isinstance(block, Down)
        weight, bias = _folded(block.conv, block.norm)
        if index in IMAGE_FED:
            small = graph.add("Resize", image, "", np.array([1, 1, 2.0**-index, 2.0**-index]), mode="linear")
            of_features = _halving(graph, x, weight[:, :-3], bias)
            of_image = _halving(graph, small, weight[:, -3:] / 255)
            x = graph.add("Add", of_features, of_image)
        elif index == 0:
            x = _halving(graph, image, weight / 255, bias)
        else:
            x = _halving(graph, x, weight, bias)
        x = graph.add("LeakyRelu", x, alpha=LEAK)
        skips.append(_Level(x, 2 ** (index + 1)))

    x = _with_margin(graph, skips.pop(), geometry, margin=1)
    for block in [network.centre_up, *network.decoder]:
        assert isinstance(block, Up)
        # The activation comes before the shuffle, where runtimes fuse it into the convolution.
        x = graph.add("LeakyRelu", _doubling(graph, x, *_folded(block.conv, block.norm)), alpha=LEAK)
        x = graph.add("DepthToSpace", x, blocksize=2)
        x = graph.add("Concat", _with_margin(graph, skips.pop(), geometry, margin=1), x, axis=1)

    head: Output = network.output
    x = _doubling(graph, x, *_folded(head.conv))
    if head.rectified:
        x = graph.add("Relu", x)
    x = graph.add("DepthToSpace", x, blocksize=2)
    return _trimmed(graph, x, 1, 1)


def _residual(graph: Builder, image: str, network: Residual, geometry: Geometry) -> str:
    def normed(x: str, layer: Normed, *, pad: int = 0) -> str:
        return graph.add("Conv", x, *_folded(layer.conv, layer.norm), strides=layer.conv.stride, pads=[pad] * 4)

    x = _stem(graph, image, network.stem, geometry)
    skips = [_Level(x, geometry.downscale)]
    for descent in network.encoder:
        assert isinstance(descent, Descent)
        halved = graph.add("Relu", normed(x, descent.halving, pad=1))
        change = graph.add("Relu", normed(halved, descent.first, pad=1))
        change = normed(change, descent.second, pad=1)
        x = graph.add("Relu", graph.add("Add", change, halved))
        skips.append(_Level(x, 2 * skips[-1].scale))

    x = _with_margin(graph, skips.pop(), geometry, margin=1)
    for ascent in network.decoder:
        assert isinstance(ascent, Ascent)
        x = graph.add("Resize", normed(x, ascent.narrowing), "", np.array([1.0, 1, 2, 2]), **NEAREST)
        x = graph.add("Add", x, _with_margin(graph, skips.pop(), geometry, margin=2))
        x = graph.add("Relu", normed(x, ascent.mixing))
    x = graph.add("Conv", x, *_folded(network.output.conv), strides=[1, 1], pads=[0] * 4)
    if network.output.rectified:
        x = graph.add("Relu", x)
    return _trimmed(graph, x, 1, 1)


def _stem(graph: Builder, image: str, stem: Normed, geometry: Geometry) -> str:
    """Subtracting the grey goes into the bias, and a 2 × 2 mean before the stem becomes a kernel twice as wide."""
    weight, bias = _folded(stem.conv, stem.norm)
    zoom = geometry.downscale // 2
    spread = np.kron(weight, np.ones((zoom, zoom))) / (zoom**2 * 255)
    shifted_bias = bias - GREY * weight.sum((1, 2, 3))
    x = graph.add("Conv", image, spread, shifted_bias, strides=[2 * zoom] * 2, pads=[zoom] * 4)
    return graph.add("Relu", x)


def _with_margin(graph: Builder, level: _Level, geometry: Geometry, *, margin: int) -> str:
    """Of the level's context, keep `margin` of its own pixels."""
    before = geometry.context_before // level.scale - margin
    after = geometry.context_after // level.scale - margin
    return _trimmed(graph, level.value, before, after)


def _model(graph: Builder, markers: int) -> onnx.ModelProto:
    inputs = [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, [1, "height", "width", 3])]
    outputs = [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [1, markers, "out_height", "out_width"])]
    return helper.make_model(
        helper.make_graph(graph.nodes, "translator", inputs, outputs, graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name=PRODUCER,
        producer_version=__version__,
    )


def _trimmed(graph: Builder, x: str, before: int, after: int) -> str:
    """Cut pixels from the sides, or for a negative number repeat the edge. The size stays free."""
    if max(before, after) > 0:
        start = max(before, 0)
        end = -after if after > 0 else END
        x = graph.add("Slice", x, np.array([start, start]), np.array([end, end]), np.array([2, 3]))
    if min(before, after) < 0:
        first = max(-before, 0)
        last = max(-after, 0)
        x = graph.add("Pad", x, np.array([0, 0, first, first, 0, 0, last, last]), mode="edge")
    return x


def _array(tensor: Tensor | None) -> Array:
    assert tensor is not None
    return tensor.detach().double().numpy()


def _folded(conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None) -> tuple[Array, Array]:
    """The weight and bias of the one convolution that does what `conv` and then `norm` do."""
    weight = _array(conv.weight)
    bias = np.zeros(conv.out_channels) if conv.bias is None else _array(conv.bias)
    if norm is None:
        return weight, bias
    gain = _array(norm.weight) / np.sqrt(_array(norm.running_var) + norm.eps)
    folded_bias = (bias - _array(norm.running_mean)) * gain + _array(norm.bias)
    return weight * gain[:, None, None, None], folded_bias


def _halving(graph: Builder, x: str, *parameters: Array) -> str:
    """Zero padding is free, and with exact context it never reaches a kept pixel."""
    return graph.add("Conv", x, *parameters, strides=[2, 2], pads=[1, 1, 1, 1])


def _doubling(graph: Builder, x: str, weight: Array, bias: Array) -> str:
    """The four phases of the doubled output. Shuffled, n + 2 pixels have become 2n + 2: the margin stays one."""
    phases = np.einsum("pay,qbx,oiyx->pqoiab", _PHASES, _PHASES, weight, optimize=True)
    return graph.add("Conv", x, phases.reshape(-1, *phases.shape[3:]), np.tile(bias, 4), strides=[1, 1], pads=[0] * 4)
