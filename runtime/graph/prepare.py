"""Preparing a model's graph for any back end: its float type, and one tail."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from multivstain.runtime.graph.builder import Builder

PRODUCER = "multi-v-stain"
STAIN = "tail/stain"
CHECKSUM = "tail/checksum"

# A Resize that repeats each pixel.
NEAREST = {"mode": b"nearest", "coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


@dataclass(frozen=True)
class Tail:
    """Which of the model's channels to give, and whether as uint8 or as float32 in 0 to 1."""

    channels: tuple[int, ...]
    uint8: bool

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(np.uint8 if self.uint8 else np.float32)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def typed(model: onnx.ModelProto, *, half: bool) -> onnx.ModelProto:
    """A copy whose weights and arithmetic are all float16, or all float32.

    Without `half`, a foreign graph keeps its own types.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    if model.producer_name != PRODUCER and not half:
        return result
    graph = result.graph
    wanted = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    # A Resize's scales are float32 by definition.
    scales = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i in _FLOATS:
                attribute.i = wanted
            elif attribute.t.data_type in _FLOATS and node.output[0] not in scales:
                _convert(attribute.t, wanted)
    for tensor in graph.initializer:
        if tensor.data_type not in _FLOATS or tensor.name in scales:
            continue
        if tensor.external_data:
            # It stays in its file, and each back end converts it as it starts.
            name = tensor.name
            tensor.name = f"{name}/stored"
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=wanted))
        else:
            _convert(tensor, wanted)
    del graph.value_info[:]
    graph.output[0].type.tensor_type.elem_type = wanted
    return result


def _convert(tensor: TensorProto, wanted: int) -> None:
    if tensor.data_type != wanted:
        values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(wanted))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def prepared(model: onnx.ModelProto, tail: Tail, *, half: bool) -> onnx.ModelProto:
    """The typed graph, giving `STAIN` and `CHECKSUM`.

    The checksum adds up the unclipped values, because clipping and casting would turn a NaN into a quiet 0.
    """
    result = typed(model, half=half)
    graph = result.graph
    output = graph.output.pop()
    value = output.name
    new = Builder("tail/")
    channel_count = output.type.tensor_type.shape.dim[1].dim_value
    if tail.channels != tuple(range(channel_count)):
        value = new.add("Gather", value, np.array(tail.channels), axis=1)
    if half:
        value = new.add("Cast", value, to=TensorProto.FLOAT)
    new.add("ReduceSum", value, keepdims=0)
    new.name_last(CHECKSUM)
    value = new.add("Clip", value, np.array(0.0), np.array(1.0))
    if tail.uint8:
        value = new.add("Mul", value, np.array(255.0))
        value = new.add("Round", value)
        new.add("Cast", value, to=TensorProto.UINT8)
    new.name_last(STAIN)
    graph.node.extend(new.nodes)
    graph.initializer.extend(new.constants)
    stain_type = helper.np_dtype_to_tensor_dtype(tail.dtype)
    graph.output.append(helper.make_tensor_value_info(STAIN, stain_type, [None, len(tail.channels), None, None]))
    graph.output.append(helper.make_tensor_value_info(CHECKSUM, TensorProto.FLOAT, []))
    return result
