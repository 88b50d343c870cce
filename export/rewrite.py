"""The translator as an ONNX graph that gives the same values for much less work.

- Batch norm, and the division by 255, are folded into the convolutions.
- Doubling followed by a 3 × 3 convolution becomes a 2 × 2 convolution and a pixel shuffle: 4/9 of the work.
- The decoder keeps one pixel of margin at each level, so context costs encoder work alone.
- The resized image gets a convolution of its own, so that feature channels stay multiples of 8.
"""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper
from torch import Tensor, nn

from multivstain import __version__
from multivstain.card import Geometry
from multivstain.runtime.backends.builder import END, Builder
from multivstain.train.translator import IMAGE_FED, LEAK, STRIDE, Down, Output, Translator, Up

Array = NDArray[np.float64]

INPUT, OUTPUT = "rgb", "markers"

# The newest that both TensorRT 10 and ONNX Runtime take without question.
_OPSET, _IR_VERSION = 18, 8

# After doubling, three taps fall on two source pixels: as (a, a, b) for one output, and (a, b, b) for the next.
_PHASES = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]], np.float64)


def rewritten(network: Translator, geometry: Geometry) -> onnx.ModelProto:
    graph = Builder()
    image = graph.add("Transpose", graph.add("Cast", INPUT, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])

    def with_one_pixel_of_margin(value: str, scale: int) -> str:
        return _trimmed(graph, value, geometry.context_before // scale - 1, geometry.context_after // scale - 1)

    x, skips = image, []
    for index, block in enumerate([*network.encoder, network.centre_down]):
        assert isinstance(block, Down)
        weight, bias = _folded(block.conv, block.norm)
        if index in IMAGE_FED:
            small = graph.add("Resize", image, "", np.array([1, 1, 2.0**-index, 2.0**-index]), mode="linear")
            x = graph.add("Add", _halving(graph, x, weight[:, :-3], bias), _halving(graph, small, weight[:, -3:] / 255))
        else:
            x = _halving(graph, x, weight if index else weight / 255, bias)
        x = graph.add("LeakyRelu", x, alpha=LEAK)
        skips.append((x, 2 ** (index + 1)))

    x = with_one_pixel_of_margin(skips.pop()[0], STRIDE)
    for block in [network.centre_up, *network.decoder]:
        assert isinstance(block, Up)
        # The activation comes before the shuffle, where runtimes fuse it into the convolution.
        x = graph.add("LeakyRelu", _doubling(graph, x, *_folded(block.conv, block.norm)), alpha=LEAK)
        x = graph.add("DepthToSpace", x, blocksize=2)
        x = graph.add("Concat", with_one_pixel_of_margin(*skips.pop()), x, axis=1)

    head: Output = network.output
    x = _doubling(graph, x, *_folded(head.conv))
    x = graph.add("DepthToSpace", graph.add("Relu", x) if head.rectified else x, blocksize=2)
    _trimmed(graph, x, 1, 1)
    graph.name_last(OUTPUT)
    return _model(graph, head.conv.out_channels)


def _model(graph: Builder, markers: int) -> onnx.ModelProto:
    inputs = [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, [1, "height", "width", 3])]
    outputs = [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [1, markers, "out_height", "out_width"])]
    return helper.make_model(
        helper.make_graph(graph.nodes, "translator", inputs, outputs, graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="multi-v-stain",
        producer_version=__version__,
    )


def _trimmed(graph: Builder, x: str, before: int, after: int) -> str:
    """Cut pixels from the sides, or for a negative number repeat the edge. The size stays free."""
    if max(before, after) > 0:
        end = -after if after > 0 else END
        x = graph.add("Slice", x, np.array([max(before, 0)] * 2), np.array([end] * 2), np.array([2, 3]))
    if min(before, after) < 0:
        first, last = max(-before, 0), max(-after, 0)
        x = graph.add("Pad", x, np.array([0, 0, first, first, 0, 0, last, last]), mode="edge")
    return x


def _array(tensor: Tensor | None) -> Array:
    assert tensor is not None
    return tensor.detach().double().numpy()


def _folded(conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None) -> tuple[Array, Array]:
    weight, bias = _array(conv.weight), _array(conv.bias)
    if norm is None:
        return weight, bias
    gain = _array(norm.weight) / np.sqrt(_array(norm.running_var) + norm.eps)
    return weight * gain[:, None, None, None], (bias - _array(norm.running_mean)) * gain + _array(norm.bias)


def _halving(graph: Builder, x: str, *parameters: Array) -> str:
    """Zero padding is free, and with exact context it never reaches a kept pixel."""
    return graph.add("Conv", x, *parameters, strides=[2, 2], pads=[1, 1, 1, 1])


def _doubling(graph: Builder, x: str, weight: Array, bias: Array) -> str:
    """The four phases of the doubled output. Shuffled, n + 2 pixels have become 2n + 2: the margin stays one."""
    phases = np.einsum("pay,qbx,oiyx->pqoiab", _PHASES, _PHASES, weight, optimize=True)
    return graph.add("Conv", x, phases.reshape(-1, *phases.shape[3:]), np.tile(bias, 4), strides=[1, 1], pads=[0] * 4)
