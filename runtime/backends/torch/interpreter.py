"""Running an ONNX graph in torch, operator by operator. It knows no architecture.

Shapes, and all that is computed from them alone, stay on the host: reading a device's tensor would break a CUDA graph.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from multivstain.errors import BackendError
from multivstain.runtime.backends.torch.operators import FIRST_SIZE, IDLE_ATTRIBUTES, OPERATORS
from multivstain.runtime.graph.prepare import attributes_of

# A constant with more values than this is no shape.
_MOST_OF_A_SHAPE = 8


class _Step(NamedTuple):
    """One node of the graph. No later step needs the values that are `spent`."""

    operator: Callable[..., Any]
    tensors: list[str]
    sizes: list[str]
    attributes: dict[str, Any]
    outputs: list[str]
    spent: set[str]


class TorchGraph:
    """Calling it maps the graph's one input to its outputs. Threads may share it.

    `folder` holds the weights that are not in the graph.
    """

    def __init__(self, model: onnx.ModelProto, device: torch.device, folder: Path | None = None) -> None:
        graph = model.graph
        if unknown := sorted({node.op_type for node in graph.node} - OPERATORS.keys()):
            raise BackendError(
                f"The torch back end does not know the operator {', '.join(unknown)}.\nUse --backend cuda, or cpu."
            )
        self._device = device
        self._input = graph.input[0].name
        self._outputs = [output.name for output in graph.output]
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._constants: dict[str, Any] = {"": None}
        for tensor in graph.initializer:
            self._constants[tensor.name] = self._placed(torch.tensor(numpy_helper.to_array(tensor, str(folder or ""))))
        last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
        self._steps: list[_Step] = []
        for index, node in enumerate(graph.node):
            spent = {name for name in node.input if name and last_use[name] == index and name not in self._outputs}
            step = _step_of(node, spent)
            if all(name in self._constants for name in node.input):
                self._constants |= {name: self._placed(value) for name, value in self._results(step, self._constants)}
            else:
                self._steps.append(step)
        needed = {name for step in self._steps for name in (*step.tensors, *step.sizes)}
        self._constants = {name: value for name, value in self._constants.items() if name in needed}

    @torch.no_grad()
    def __call__(self, image: Tensor) -> list[Tensor]:
        values = {**self._constants, self._input: image}
        for step in self._steps:
            values.update(self._results(step, values))
            for name in step.spent:
                del values[name]
        return [values[name] for name in self._outputs]

    def _results(self, step: _Step, values: dict[str, Any]) -> list[tuple[str, Tensor]]:
        tensors = [values[name] for name in step.tensors]
        if any(tensor is not None and not tensor.is_cpu for tensor in tensors):
            tensors = list(map(self._on_device, tensors))
        sizes = [values[name].tolist() if name else None for name in step.sizes]
        result = step.operator(*tensors, *sizes, **step.attributes)
        return list(zip(step.outputs, result if isinstance(result, tuple) else [result], strict=True))

    def _on_device(self, tensor: Tensor | None) -> Tensor | None:
        """A host's tensor is copied on its first use, which always comes before a capture. A scalar needs no copy."""
        if tensor is None or not tensor.is_cpu or not tensor.ndim:
            return tensor
        key = tensor.dtype, tensor.shape, tensor.numpy().tobytes()
        if key not in self._copies:
            # Of two threads that get here at once, both must use the copy that is kept.
            self._copies.setdefault(key, tensor.to(self._device))
        return self._copies[key]

    def _placed(self, constant: Tensor) -> Tensor:
        if constant.numel() <= _MOST_OF_A_SHAPE:
            return constant.cpu()
        constant = constant.to(self._device)
        return constant.contiguous(memory_format=torch.channels_last) if constant.ndim == 4 else constant


def _step_of(node: onnx.NodeProto, spent: set[str]) -> _Step:
    inputs = list(node.input)
    first_size = FIRST_SIZE.get(node.op_type, len(inputs))
    attributes = {name: value for name, value in attributes_of(node).items() if IDLE_ATTRIBUTES.get(name) != value}
    if node.op_type == "Split" and len(inputs) == 1 and "split" not in attributes:
        attributes["num_outputs"] = len(node.output)
    return _Step(
        OPERATORS[node.op_type], inputs[:first_size], inputs[first_size:], attributes, list(node.output), spent
    )
