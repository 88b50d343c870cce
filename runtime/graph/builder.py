"""Assembling ONNX nodes from numpy arrays, one operator at a time."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

# As a slice's end: all the way.
END = int(np.iinfo(np.int32).max)


class Builder:
    """Values are known by their names. Those made here begin with `prefix`."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Append a node, storing each array as a float32 or int64 constant, and return the name of its result."""
        name = f"{self._prefix}{operator.lower()}{len(self.nodes)}"
        input_names = [
            value if isinstance(value, str) else self._constant(f"{name}.{index}", value)
            for index, value in enumerate(inputs)
        ]
        self.nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def _constant(self, name: str, value: NDArray[Any]) -> str:
        stored = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(stored, name))
        return name

    def name_last(self, name: str) -> None:
        """Give the last node's result the name by which others expect it."""
        self.nodes[-1].output[0] = name
