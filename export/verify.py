"""Measuring an exported graph against the checkpoint that it came from."""

from dataclasses import dataclass

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from multivstain.card import Geometry, Reference
from multivstain.cores import usable_cores
from multivstain.geometry import Rect
from multivstain.runtime.backends.graph import typed
from multivstain.runtime.backends.ort import cpu_session
from multivstain.runtime.backends.reference import reference_window
from multivstain.runtime.backends.torch_graph import TorchGraph
from multivstain.slides.raster import Rgb
from multivstain.slides.synthetic import generate_section
from multivstain.train.networks import Network
from multivstain.train.validation import translate


@dataclass(frozen=True)
class Errors:
    """Largest differences in unclipped values, where full scale is 1."""

    float32: float
    float16: float
    # Between two windows, one stride apart, where they overlap.
    shifted: float


def run_float32(model: onnx.ModelProto, windows: list[Rgb]) -> list[NDArray[np.float32]]:
    session = cpu_session(typed(model, half=False), usable_cores())
    return [
        session.run(None, {session.get_inputs()[0].name: np.ascontiguousarray(window)[None]})[0][0]
        for window in windows
    ]


def measure_errors(model: onnx.ModelProto, network: Network, geometry: Geometry) -> Errors:
    """Compare on generated tissue and glass, inside a margin that the checkpoint's own padding cannot reach.

    `geometry` is the checkpoint's, so the graph is given at least that much context, whatever it cuts off.
    """
    stride, scale = geometry.stride, geometry.downscale
    side = geometry.context + 3 * stride
    image = generate_section(side + stride, side + stride, seed=1, glass=True).rgb
    first, second = image[:side, :side], image[stride:, stride:]
    compared = Rect.sized(side // scale, side // scale).grown(
        -geometry.context_before // scale, -geometry.context_after // scale
    )
    expected = translate(network, first)[:, *compared.slices]
    single, moved = run_float32(model, [first, second])
    # ONNX Runtime would compute float16 in float32 on a CPU; torch rounds after each operator, as a GPU does.
    half = TorchGraph(typed(model, half=True), torch.device("cpu"))(torch.tensor(first)[None])[0][0].float().numpy()

    def error_of(values: NDArray[np.float32]) -> float:
        # A smaller context is the same on all sides.
        margin = (side // scale - values.shape[1]) // 2
        inside = values if values.shape == expected.shape else values[:, *compared.moved(-margin, -margin).slices]
        return float(np.abs(inside - expected).max())

    step = stride // scale
    shifted = float(np.abs(single[:, step:, step:] - moved[:, :-step, :-step]).max())
    return Errors(error_of(single), error_of(half), shifted)


def make_reference(model: onnx.ModelProto, geometry: Geometry) -> Reference:
    """A tile with stroma, cells, epithelium and lumen in it, and the graph's answer."""
    side = geometry.least_side
    tile = generate_section(2 * side, 2 * side, seed=2).rgb[side // 4 :, side // 4 :][:side, :side].tobytes()
    kept = side if geometry.exact or geometry.fixed_side else 2 * side
    (output,) = run_float32(model, [reference_window(tile, side, (kept + geometry.context,) * 2)])
    return Reference(tile, kept, output.astype("<f4").tobytes())
