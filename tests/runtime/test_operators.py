"""The torch back end's operators against ONNX Runtime's, on layers that the published stainers do not have."""

import numpy as np
import onnx
import pytest
import torch

from multivstain.runtime.backends.ort import cpu_session
from multivstain.runtime.backends.torch.interpreter import TorchGraph

CONSTANTS = """<float[4] v = {1, 2, 3, 4}, float two = {2}, int64 one = {1}, int64 zero = {0}, int64 six = {6},
    int64[4] counts = {1, 1, 2, 1}, int64[8] pads = {0, 0, 1, 2, 0, 0, 3, 0}, int64[1] last = {-1},
    int64[2] parts = {1, 3}, int64[4] sizes = {2, 4, 9, 11}, float[4,1,2,2] w = {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7}>"""
BODIES = [
    "y = BatchNormalization(x, v, v, v, v)",
    "y = InstanceNormalization(x, v, v)",
    "y = Conv<group = 4, dilations = [2, 2], pads = [1, 0, 0, 2]>(x, w, v)",
    "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 0], output_padding = [1, 1]>(x, w)",
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [0, 0, 1, 1]>(x)",
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)",
    'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)',
    'y = Resize<mode = "cubic">(x, , , sizes)',
    "y = Pad(x, pads, two)",
    'y = Pad<mode = "reflect">(x, pads)',
    "y = Tile(x, counts)",
    "a, y = Split<axis = 1>(x, parts)",
    "a = ReduceMean(x, last)  b = Sub(x, a)  c = Pow(b, two)  d = Sqrt(c)  e = Neg(d)  y = Exp(e)",
    "a = Tanh(x)  b = HardSwish(x)  c = Softplus(x)  d = Max(a, b)  e = Min(d, c)  f = Abs(e)  y = Identity(f)",
    "a = Range(zero, six, one)  b = Cast<to=1>(a)  s = Shape(x)  c = Expand(b, s)  d = Add(c, two)  y = Reciprocal(d)",
    "s = Shape(x)  a = ConstantOfShape(s)  b = Relu(x)  c = Equal(a, b)  y = Where(c, two, x)",
    "a = Unsqueeze(x, last)  b = Squeeze(a, last)  c = Gather<axis = -1>(b, one)  y = Softmax<axis = 1>(c)",
]


@pytest.mark.parametrize("body", BODIES)
def test_an_operator_gives_what_onnx_runtime_gives(body):
    header = '<ir_version: 9, opset_import: ["": 18]> g (float[2,4,6,6] x) => (float[] y)'
    model = onnx.parser.parse_model(f"{header} {CONSTANTS} {{ {body} }}")
    x = np.random.default_rng(0).standard_normal((2, 4, 6, 6), np.float32)
    (expected,) = cpu_session(model, 1).run(None, {"x": x})
    (found,) = TorchGraph(model, torch.device("cpu"))(torch.tensor(x))
    np.testing.assert_allclose(found, expected, atol=1e-4)
