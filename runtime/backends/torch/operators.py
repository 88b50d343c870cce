"""ONNX's operators, in torch.

Inputs are positional and attributes are keywords, so an attribute that is not handled cannot be ignored.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any

import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor
from torch.nn import functional

Ints = Sequence[int]

_TYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
}
_NO_PADS = (0, 0, 0, 0)
_ONES = (1, 1)
# What torch calls each kind of Resize, by ONNX's mode and its rule for coordinates.
_RESIZES: dict[tuple[bytes, bytes], dict[str, Any]] = {
    (b"nearest", b"asymmetric"): {"mode": "nearest"},
    (b"linear", b"half_pixel"): {"mode": "bilinear"},
    (b"linear", b"pytorch_half_pixel"): {"mode": "bilinear"},
    (b"linear", b"align_corners"): {"mode": "bilinear", "align_corners": True},
    (b"cubic", b"half_pixel"): {"mode": "bicubic"},
    (b"cubic", b"pytorch_half_pixel"): {"mode": "bicubic"},
    (b"cubic", b"align_corners"): {"mode": "bicubic", "align_corners": True},
}
# Attributes that say nothing while they have these values.
IDLE_ATTRIBUTES = {
    "allowzero": 0,
    "antialias": 0,
    "auto_pad": b"NOTSET",
    "ceil_mode": 0,
    "cubic_coeff_a": -0.75,
    "dilations": [1, 1],
    "exclude_outside": 0,
    "extrapolation_value": 0,
    "keep_aspect_ratio_policy": b"stretch",
    "noop_with_empty_axes": 0,
    "saturate": 1,
    "stash_type": 1,
    "storage_order": 0,
    "training_mode": 0,
}
# For each operator, the first input that is a size. Sizes are given as lists, and so never lie on a GPU.
FIRST_SIZE = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    [
        *("Clip", "Expand", "Pad", "ReduceMean", "ReduceSum", "Reshape", "Resize"),
        *("Slice", "Split", "Squeeze", "Tile", "Unsqueeze"),
    ],
    1,
)


def _summed_in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A GPU sums float16 in float32, and rounds once. A CPU is far quicker if it is told to do the same."""

    @wraps(function)
    def summed(x: Tensor, *others: Tensor | None, **attributes: Any) -> Tensor:
        if x.dtype != torch.float16 or x.is_cuda:
            return function(x, *others, **attributes)
        return function(x.float(), *(each if each is None else each.float() for each in others), **attributes).half()

    return summed


def _evenly_padded(x: Tensor, pads: Ints, value: float = 0) -> tuple[Tensor, tuple[int, int]]:
    """torch's layers pad both sides of an axis alike. Returns the image, and what is left for them to pad."""
    top, left, bottom, right = pads
    if (top, left) == (bottom, right):
        return x, (top, left)
    return functional.pad(x, (left, right, top, bottom), value=value), (0, 0)


@_summed_in_float32
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = _ONES,
    pads: Ints = _NO_PADS,
    dilations: Ints = _ONES,
    group: int = 1,
    kernel_shape: Ints = (),
) -> Tensor:
    x, padding = _evenly_padded(x, pads)
    return torch._convolution(x, weight, bias, strides, padding, dilations, False, (0, 0), group, **_flags(x))


@_summed_in_float32
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = _ONES,
    pads: Ints = _NO_PADS,
    output_padding: Ints = (0, 0),
    group: int = 1,
    kernel_shape: Ints = (),
) -> Tensor:
    y = torch._convolution(x, weight, bias, strides, (0, 0), _ONES, True, output_padding, group, **_flags(x))
    top, left, bottom, right = pads
    return y[..., top : -bottom or None, left : -right or None]


def _flags(x: Tensor) -> dict[str, bool]:
    """conv2d would follow global flags, which training sets for itself. TensorFloat-32 rounds as float16 does."""
    return {"benchmark": False, "deterministic": False, "cudnn_enabled": True, "allow_tf32": x.dtype == torch.float16}


@_summed_in_float32
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.T if transA else a
    b = b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _max_pool(x: Tensor, *, kernel_shape: Ints, strides: Ints = _ONES, pads: Ints = _NO_PADS) -> Tensor:
    x, padding = _evenly_padded(x, pads, -math.inf)
    return functional.max_pool2d(x, tuple(kernel_shape), tuple(strides), padding)


def _average_pool(
    x: Tensor, *, kernel_shape: Ints, strides: Ints = _ONES, pads: Ints = _NO_PADS, count_include_pad: int = 0
) -> Tensor:
    if pads[:2] != pads[2:]:
        raise TypeError("an AveragePool with uneven padding is unknown")
    return functional.avg_pool2d(
        x, tuple(kernel_shape), tuple(strides), tuple(pads[:2]), False, bool(count_include_pad)
    )


def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    index = [slice(None)] * x.ndim
    axes = axes or range(len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(axes), strict=True):
        index[axis] = slice(*slice(start, end, step).indices(x.shape[axis]))
    return x[tuple(index)]


def _pad(x: Tensor, pads: Ints, value: float | None = None, *, mode: bytes = b"constant") -> Tensor:
    last_axis_first = [amount for axis in reversed(range(x.ndim)) for amount in pads[axis :: x.ndim]]
    if mode == b"constant":
        return functional.pad(x, last_axis_first, value=value)
    return functional.pad(x, last_axis_first[:4], "replicate" if mode == b"edge" else mode.decode())


def _depth_to_space(x: Tensor, *, blocksize: int, mode: bytes = b"DCR") -> Tensor:
    """In ONNX's default order, on channels-last memory, this copies whole runs of channels."""
    if mode == b"CRD":
        return functional.pixel_shuffle(x, blocksize)
    batch, _, height, width = x.shape
    phases = x.permute(0, 2, 3, 1).reshape(batch, height, width, blocksize, -1).transpose(2, 3)
    return phases.reshape(batch, height * blocksize, width * blocksize, -1).permute(0, 3, 1, 2)


def _resize(
    x: Tensor,
    _roi: object,
    scales: Sequence[float] | None,
    sizes: Ints | None = None,
    *,
    mode: bytes = b"nearest",
    coordinate_transformation_mode: bytes = b"half_pixel",
    nearest_mode: bytes = b"round_prefer_floor",
) -> Tensor:
    options = _RESIZES.get((mode, coordinate_transformation_mode))
    if options is None or (mode == b"nearest" and nearest_mode != b"floor"):
        raise TypeError("this kind of Resize is unknown")
    size = {"size": list(sizes[2:])} if sizes else {"scale_factor": list(scales or ())[2:]}
    result: Tensor = functional.interpolate(x, **size, **options)
    return result


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    index: list[Any] = [slice(None)] * x.ndim
    index[axis] = indices
    return x[tuple(index)]


def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in enumerate(shape)])


def _unsqueeze(x: Tensor, given: Ints = (), *, axes: Ints = ()) -> Tensor:
    """Before opset 13, the axes were an attribute."""
    axes = given or axes
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _squeeze(x: Tensor, given: Ints = (), *, axes: Ints = ()) -> Tensor:
    return x.squeeze(list(given or axes)) if given or axes else x.squeeze()


def _split(x: Tensor, sizes: Ints = (), *, axis: int = 0, num_outputs: int = 0, split: Ints = ()) -> Any:
    return x.chunk(num_outputs, axis) if num_outputs else x.split(list(sizes or split), axis)


def _reduced(how: Callable[..., Tensor], x: Tensor, given: Ints = (), *, axes: Ints = (), keepdims: int = 1) -> Tensor:
    return how(x, list(given or axes or range(x.ndim)), keepdim=bool(keepdims))


def _divided(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _constant(*, value: TensorProto | None = None, **numbers: Any) -> Tensor:
    return torch.tensor(*numbers.values()) if value is None else torch.tensor(numpy_helper.to_array(value))


def _constant_of_shape(shape: Ints, *, value: TensorProto | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else _constant(value=value).squeeze()).expand(list(shape))


# Each gives a tensor, or a tuple of them.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, *, to: x.to(_TYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Div": _divided,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gelu": lambda x, *, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "MatMul": _summed_in_float32(operator.matmul),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "MaxPool": _max_pool,
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pad": _pad,
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "Range": torch.arange,
    "Reciprocal": torch.reciprocal,
    "ReduceMean": partial(_reduced, torch.mean),
    "ReduceSum": partial(_reduced, torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Round": torch.round,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": _squeeze,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
