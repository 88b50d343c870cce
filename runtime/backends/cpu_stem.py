"""Reshaping a graph's first layers for a CPU, where they cost more in memory traffic than in arithmetic.

ONNX Runtime computes on blocks of 16 channels, so a full-size layer of 8 wastes half its work and is
reordered twice. Two halving convolutions equal a 5 × 5 one of stride 4, which puts each 2 × 2 square of the
first layer's pixels side by side as channels, followed by a 2 × 2 one. And interleaved RGB is one plane three
times as wide, which needs no transposing.
"""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

_STEM = ["Cast", "Transpose", "Conv", "LeakyRelu", "Conv"]


def pack_stem(model: onnx.ModelProto) -> None:
    """Rewrite `model` in place, to the same values. A graph that starts in another way is left as it is."""
    graph = model.graph
    if not _has_plain_stem(graph):
        return
    cast, transpose, first, _, second = graph.node[: len(_STEM)]
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def change(name: str, function: Any) -> None:
        constants[name].CopyFrom(numpy_helper.from_array(function(numpy_helper.to_array(constants[name])), name))

    change(first.input[1], _packed_first)
    change(first.input[2], lambda bias: np.tile(bias, 4))
    change(second.input[1], _packed_second)
    for node, strides, pads in ((first, [4, 12], [1, 3, 0, 0]), (second, [1, 1], [1, 1, 0, 0])):
        del node.attribute[:]
        node.attribute.extend([helper.make_attribute("strides", strides), helper.make_attribute("pads", pads)])

    graph.initializer.append(numpy_helper.from_array(np.array([1, 0, -1]), "stem/rows"))
    graph.initializer.append(numpy_helper.from_array(np.array([1]), "stem/axis"))
    first.input[0] = "stem/plane"
    nodes = [
        cast,
        helper.make_node("Reshape", [cast.output[0], "stem/rows"], ["stem/flat"]),
        helper.make_node("Unsqueeze", ["stem/flat", "stem/axis"], ["stem/plane"]),
    ]
    for node in graph.node[2:]:
        nodes.append(node)
        if node.input[0] == transpose.output[0]:
            # A resized copy of the image is transposed once it is small.
            change(node.input[2], lambda scales: scales[[0, 2, 3, 1]])
            result, node.input[0], node.output[0] = node.output[0], cast.output[0], f"stem/{node.output[0]}"
            nodes.append(helper.make_node("Transpose", node.output, [result], perm=[0, 3, 1, 2]))
    del graph.node[:]
    graph.node.extend(nodes)


def _has_plain_stem(graph: onnx.GraphProto) -> bool:
    stem = graph.node[: len(_STEM)]
    if [node.op_type for node in stem] != _STEM:
        return False
    users, shapes = defaultdict(list), {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        for name in node.input:
            users[name].append(node)
    chained = all(
        [user for user in users[node.output[0]] if node is not stem[1] or user.op_type != "Resize"] == [following]
        for node, following in itertools.pairwise(stem)
    )
    halving = all(
        {attribute.name: list(attribute.ints) for attribute in conv.attribute} == {"strides": [2, 2], "pads": [1] * 4}
        and len(conv.input) == 3
        and shapes.get(conv.input[1], [])[2:] == [3, 3]
        for conv in stem[2::2]
    )
    return chained and halving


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
