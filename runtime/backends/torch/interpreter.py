"""Running an ONNX graph in torch, operator by operator. It knows no architecture."""

from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor
from torch.nn import functional

from multivstain.errors import BackendError
from multivstain.runtime.graph.prepare import NEAREST, attributes_of

_TYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.UINT8: torch.uint8,
}
_LINEAR = {"mode": b"linear"}


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, strides: list[int], pads: list[int]) -> Tensor:
    top, left, bottom, right = pads
    if (top, left) != (bottom, right):
        x = functional.pad(x, (left, right, top, bottom))
        top = 0
        left = 0
    # conv2d would follow global flags, which training sets for itself. TensorFloat-32 rounds as coarsely as float16.
    flags = {"benchmark": False, "deterministic": False, "cudnn_enabled": True, "allow_tf32": x.dtype == torch.float16}
    return torch._convolution(x, weight, bias, strides, (top, left), (1, 1), False, (0, 0), 1, **flags)


def _slice(x: Tensor, starts: list[int], ends: list[int], axes: list[int]) -> Tensor:
    index = [slice(None)] * x.ndim
    for start, end, axis in zip(starts, ends, axes, strict=True):
        index[axis] = slice(start, end)
    return x[tuple(index)]


def _pad(x: Tensor, pads: list[int], *, mode: bytes) -> Tensor:
    _, _, top, left, _, _, bottom, right = pads
    torch_mode = "replicate" if mode == b"edge" else mode.decode()
    return functional.pad(x, (left, right, top, bottom), torch_mode)


def _depth_to_space(x: Tensor, *, blocksize: int) -> Tensor:
    """In ONNX's default order, on channels-last memory, this copies whole runs of channels."""
    batch, _, height, width = x.shape
    phases = x.permute(0, 2, 3, 1).reshape(batch, height, width, blocksize, -1).transpose(2, 3)
    return phases.reshape(batch, height * blocksize, width * blocksize, -1).permute(0, 3, 1, 2)


def _resize(x: Tensor, _roi: None, scales: list[float], **attributes: bytes) -> Tensor:
    if attributes not in (_LINEAR, NEAREST):
        raise BackendError("The torch back end does not know this kind of Resize.\nUse --backend cpu.")
    return functional.interpolate(x, scale_factor=scales[2:], mode="bilinear" if attributes == _LINEAR else "nearest")


# Inputs are positional and attributes are keywords, so an attribute that is not handled cannot be ignored.
OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Cast": lambda x, *, to: x.to(_TYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Conv": _conv,
    "DepthToSpace": _depth_to_space,
    "Gather": lambda x, indices, *, axis: x.index_select(axis, indices),
    "LeakyRelu": lambda x, *, alpha: functional.leaky_relu(x, alpha),
    "Mul": torch.mul,
    "Pad": _pad,
    "ReduceSum": lambda x, *, keepdims: x.sum(list(range(x.ndim)), keepdim=bool(keepdims)),
    "Relu": torch.relu,
    "Resize": _resize,
    "Round": torch.round,
    "Slice": _slice,
    "Transpose": lambda x, *, perm: x.permute(perm),
}
# Their constants are sizes, which stay on the host: reading a device tensor would break a CUDA graph.
_HOST_CONSTANTS = ("Clip", "Pad", "Resize", "Slice")


class _Step(NamedTuple):
    """One node of the graph. No later step needs the values that are `spent`."""

    operator: Callable[..., Tensor]
    inputs: list[str]
    attributes: dict[str, Any]
    output: str
    spent: set[str]


class TorchGraph:
    """Calling it maps the graph's one input to its outputs. Threads may share it."""

    def __init__(self, model: onnx.ModelProto, device: torch.device) -> None:
        graph = model.graph
        if unknown := sorted({node.op_type for node in graph.node} - OPERATORS.keys()):
            raise BackendError(
                f"The torch back end does not know the operator {', '.join(unknown)}.\nUse --backend cpu."
            )
        self._input = graph.input[0].name
        self._outputs = [output.name for output in graph.output]
        on_host = {name for node in graph.node if node.op_type in _HOST_CONSTANTS for name in node.input[1:]}
        self._constants: dict[str, Any] = {"": None}
        for tensor in graph.initializer:
            array = numpy_helper.to_array(tensor)
            self._constants[tensor.name] = array.tolist() if tensor.name in on_host else _on_device(array, device)
        last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
        self._steps: list[_Step] = []
        for index, node in enumerate(graph.node):
            spent = {name for name in node.input if last_use[name] == index and name not in self._outputs}
            step = _Step(OPERATORS[node.op_type], list(node.input), attributes_of(node), node.output[0], spent)
            self._steps.append(step)

    @torch.no_grad()
    def __call__(self, image: Tensor) -> list[Tensor]:
        values = {**self._constants, self._input: image}
        for operator, inputs, attributes, output, spent in self._steps:
            values[output] = operator(*(values[name] for name in inputs), **attributes)
            for name in spent:
                del values[name]
        return [values[name] for name in self._outputs]


def _on_device(array: Any, device: torch.device) -> Tensor:
    tensor = torch.tensor(array, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
