"""Reshaping a graph for a CPU, where moving values costs about as much as computing them.

- The first layers run in a loop over strips of rows, which stay in the processor's cache.
- ONNX Runtime computes on blocks of 16 channels, so a full-size layer of 8 wastes half its work. Two halving
  convolutions equal a 5 × 5 one of stride 4, which gives each 2 × 2 square of the first layer's pixels as
  channels, followed by a 2 × 2 one.
- Interleaved RGB is one plane three times as wide, which needs no transposing.
- ONNX Runtime's DepthToSpace goes value by value, where its plain transposes are vectorised.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from multivstain.runtime.graph.builder import END, Builder
from multivstain.runtime.graph.prepare import PRODUCER, attributes_of

# The operators down to an eighth of the size, and for each the positions of the nodes whose results it takes.
_STEM: tuple[tuple[str, list[int]], ...] = (
    ("Cast", []),
    ("Transpose", [0]),
    ("Conv", [1]),
    ("LeakyRelu", [2]),
    ("Conv", [3]),
    ("LeakyRelu", [4]),
    ("Resize", [1]),
    ("Conv", [5]),
    ("Conv", [6]),
    ("Add", [7, 8]),
    ("LeakyRelu", [9]),
)
_HALVING = {"strides": [2, 2], "pads": [1, 1, 1, 1]}
_SCALE = 8
_STRIP_ROWS = 128
_CHANNELS_FIRST = [0, 3, 1, 2]
_CHANNELS_LAST = [0, 2, 3, 1]


def reshape_for_cpu(model: onnx.ModelProto, stride: int) -> None:
    """Rewrite a float32 `model` in place, to the same values on windows that are multiples of `stride`.

    A foreign graph is left as it is, and so is one whose convolutions have attributes that would be lost.
    """
    graph = model.graph
    convolutions = (node for node in graph.node if node.op_type == "Conv")
    if model.producer_name != PRODUCER or any(attributes_of(node).keys() != _HALVING.keys() for node in convolutions):
        return
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    image = graph.input[0].name
    planar = graph.node[1].output[0]
    new = Builder("cpu/")
    stem = graph.node[: len(_STEM)]
    rest = graph.node[len(_STEM) :]
    if not stride % _STRIP_ROWS and _is_known(stem, rest):
        _in_strips(new, image, stem, constants)
    else:
        rest = graph.node[2:]
        plane = _as_one_plane(new, image)
    for node in rest:
        if node.input[0] == planar and node.op_type == "Resize":
            _resized(new, image, constants[node.input[2]])
        elif node.input[0] == planar:
            _convolved_as_one_plane(new, plane, node, constants)
        elif node.op_type == "DepthToSpace" and attributes_of(node) == {"blocksize": 2}:
            _shuffled(new, node.input[0])
        else:
            new.nodes.append(node)
            continue
        new.name_last(node.output[0])
    used = {name for node in new.nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    graph.CopyFrom(helper.make_graph(new.nodes, graph.name, graph.input, graph.output, kept + new.constants))


def _as_one_plane(graph: Builder, rgb: str) -> str:
    """1 × height × width × RGB to 1 × 1 × height × (width × RGB), as floats."""
    x = graph.add("Cast", rgb, to=TensorProto.FLOAT)
    x = graph.add("Reshape", x, np.array([1, 0, -1]))
    return graph.add("Unsqueeze", x, np.array([1]))


def _convolved_as_one_plane(
    graph: Builder, plane: str, node: onnx.NodeProto, constants: dict[str, NDArray[Any]]
) -> str:
    """A convolution of the RGB image. Along a row of the plane, its taps, strides and pads are three times as many."""
    weight, bias = (constants[name] for name in node.input[1:])
    taps = weight.transpose(0, 2, 3, 1).reshape(len(weight), 1, weight.shape[2], -1)
    attributes = attributes_of(node)
    down, across = attributes["strides"]
    top, left, bottom, right = attributes["pads"]
    return graph.add("Conv", plane, taps, bias, strides=[down, 3 * across], pads=[top, 3 * left, bottom, 3 * right])


def _in_strips(new: Builder, image: str, stem: Sequence[onnx.NodeProto], constants: dict[str, NDArray[Any]]) -> None:
    """Add a loop that computes the stem strip by strip, and gives its result under the stem's name."""
    height = new.add("Shape", image, start=1, end=2)
    strips = new.add("Div", height, np.array([_STRIP_ROWS]))
    stacked = new.add("Loop", new.add("Squeeze", strips), "", body=_strip_graph(image, stem, constants))
    # Strips × 1 × rows × columns × channels become one image.
    columns_and_channels = new.add("Shape", stacked, start=3)
    shape = new.add("Concat", np.array([1, -1]), columns_and_channels, axis=0)
    joined = new.add("Reshape", stacked, shape)
    new.add("Transpose", joined, perm=_CHANNELS_FIRST)
    new.name_last(stem[-1].output[0])


def _is_known(stem: Sequence[onnx.NodeProto], rest: Sequence[onnx.NodeProto]) -> bool:
    """Whether the graph begins with `_STEM`, and the rest needs none of the values inside it."""
    positions = {node.output[0]: index for index, node in enumerate(stem)}

    def taken_by(node: onnx.NodeProto) -> list[int]:
        return [positions[name] for name in node.input if name in positions]

    def needs_no_inner_value(node: onnx.NodeProto) -> bool:
        # A Resize may take the planar image, since it is rewritten to read the input.
        allowed = 1 if node.op_type == "Resize" else len(stem) - 1
        return taken_by(node) in ([], [allowed])

    return (
        tuple((node.op_type, taken_by(node)) for node in stem) == _STEM
        and all(attributes_of(node) == _HALVING for node in stem if node.op_type == "Conv")
        and all(map(needs_no_inner_value, rest))
    )


def _strip_graph(image: str, stem: Sequence[onnx.NodeProto], constants: dict[str, NDArray[Any]]) -> onnx.GraphProto:
    """The loop's body, which computes the stem on one strip of rows."""
    convolutions = [node for node in stem if node.op_type == "Conv"]
    # Each is a weight and a bias.
    first, second, third, from_image = ([constants[name] for name in node.input[1:]] for node in convolutions)
    leak = attributes_of(stem[3])
    body = Builder("strip/")
    top = body.add("Mul", "strip/index", np.array([_STRIP_ROWS]))
    # All but the first strip begin one output row early, so that padding spoils none of their own.
    start = body.add("Max", body.add("Sub", top, np.array([_SCALE])), np.array([0]))
    end = body.add("Add", top, np.array([_STRIP_ROWS]))
    rows = body.add("Slice", image, start, end, np.array([1]))
    x = _as_one_plane(body, rows)
    x = body.add("Conv", x, _packed_first(first[0]), np.tile(first[1], 4), strides=[4, 12], pads=[1, 3, 0, 0])
    x = body.add("LeakyRelu", x, **leak)
    x = body.add("Conv", x, _packed_second(second[0]), second[1], pads=[1, 1, 0, 0])
    x = body.add("LeakyRelu", x, **leak)
    x = body.add("Conv", x, *third, **_HALVING)
    small = _resized(body, rows, constants[stem[6].input[2]])
    small = body.add("Conv", small, *from_image, **_HALVING)
    x = body.add("Add", x, small)
    x = body.add("LeakyRelu", x, **leak)
    x = body.add("Transpose", x, perm=_CHANNELS_LAST)
    x = body.add("Slice", x, np.array([-_STRIP_ROWS // _SCALE]), np.array([END]), np.array([1]))
    value = helper.make_tensor_value_info
    return helper.make_graph(
        body.nodes,
        "strip",
        [value("strip/index", TensorProto.INT64, []), value("strip/going", TensorProto.BOOL, [])],
        [value("strip/going", TensorProto.BOOL, []), value(x, TensorProto.FLOAT, None)],
        body.constants,
    )


def _resized(graph: Builder, image: str, scales: NDArray[Any]) -> str:
    """A bilinear reduction is the mean of the middle 2 × 2 pixels of each square. It comes channels first."""
    factor = round(1 / scales[-1])
    middle = (factor // 2 - 1, factor // 2)

    def row_of_each_square(row: int) -> str:
        rows = graph.add("Slice", image, np.array([row]), np.array([END]), np.array([1]), np.array([factor]))
        return graph.add("Cast", rows, to=TensorProto.FLOAT)

    both_rows = graph.add("Add", row_of_each_square(middle[0]), row_of_each_square(middle[1]))
    runs = graph.add("Reshape", both_rows, np.array([0, 0, -1, 3 * factor]))
    # From a square's run of RGB values, this matrix takes each colour of the two middle pixels.
    weights = np.kron(np.isin(np.arange(factor), middle)[:, None], np.eye(3)) / 4
    return graph.add("Transpose", graph.add("MatMul", runs, weights), perm=_CHANNELS_FIRST)


def _shuffled(graph: Builder, phases: str) -> str:
    """DepthToSpace by 2: first the two columns of each square are interleaved, then its two rows."""
    size = graph.add("Shape", phases, start=2)
    x = graph.add("Reshape", phases, graph.add("Concat", np.array([2, 2, -1]), size, axis=0))
    x = graph.add("Reshape", graph.add("Transpose", x, perm=[0, 2, 3, 4, 1]), np.array([0, 0, 0, -1]))
    shape = graph.add("Concat", np.array([1, -1]), graph.add("Mul", size, np.array([2])), axis=0)
    return graph.add("Reshape", graph.add("Transpose", x, perm=[1, 2, 0, 3]), shape)


def _packed_first(weight: NDArray[Any]) -> NDArray[Any]:
    """outputs × RGB × 3 × 3 to (2 × 2 × outputs) × 1 × 5 × (5 × RGB)."""
    packed = np.zeros((2, 2, len(weight), 5, 5, 3), weight.dtype)
    for y, x in np.ndindex(2, 2):
        packed[y, x, :, 2 * y : 2 * y + 3, 2 * x : 2 * x + 3] = weight.transpose(0, 2, 3, 1)
    return packed.reshape(-1, 1, 5, 15)


def _packed_second(weight: NDArray[Any]) -> NDArray[Any]:
    """outputs × inputs × 3 × 3 to outputs × (2 × 2 × inputs) × 2 × 2. The first tap of four is unused."""
    taps = np.pad(weight, [(0, 0), (0, 0), (1, 0), (1, 0)]).reshape(*weight.shape[:2], 2, 2, 2, 2)
    return taps.transpose(0, 3, 5, 1, 2, 4).reshape(len(weight), -1, 2, 2)
