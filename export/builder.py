"""Assembling an ONNX graph from numpy arrays, one operator at a time."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from multivstain import __version__

INPUT, OUTPUT = "rgb", "markers"

# The newest that both TensorRT 10 and ONNX Runtime take without question.
_OPSET, _IR_VERSION = 18, 8


class Builder:
    """Values are known by their names. The input is `INPUT`: uint8, 1 × height × width × 3."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Append a node, storing each array as a constant, and return the name of its result."""
        name = f"{operator.lower()}{len(self._nodes)}"
        names = [value if isinstance(value, str) else f"{name}.{index}" for index, value in enumerate(inputs)]
        for value, value_name in zip(inputs, names, strict=True):
            if not isinstance(value, str):
                stored = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
                self._constants.append(numpy_helper.from_array(stored, value_name))
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def trim(self, value: str, before: int, after: int) -> str:
        """Cut pixels from the sides, or for a negative number repeat the edge. The size stays free."""
        if max(before, after) > 0:
            end = -after if after > 0 else np.iinfo(np.int32).max
            value = self.add("Slice", value, np.array([max(before, 0)] * 2), np.array([end] * 2), np.array([2, 3]))
        if min(before, after) < 0:
            first, last = max(-before, 0), max(-after, 0)
            value = self.add("Pad", value, np.array([0, 0, first, first, 0, 0, last, last]), mode="edge")
        return value

    def finish(self, markers: int) -> onnx.ModelProto:
        """The model whose output is the last node's result."""
        self._nodes[-1].output[0] = OUTPUT
        graph = helper.make_graph(
            self._nodes,
            "translator",
            [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, [1, "height", "width", 3])],
            [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [1, markers, "out_height", "out_width"])],
            self._constants,
        )
        return helper.make_model(
            graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            producer_name="multi-v-stain",
            producer_version=__version__,
        )
