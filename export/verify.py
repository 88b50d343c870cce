"""Measuring an exported graph against the checkpoint that it came from."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from multivstain.card import Geometry, Reference
from multivstain.geometry import Rect, round_up
from multivstain.runtime.backends.ort import cpu_session
from multivstain.runtime.backends.reference import reference_window
from multivstain.runtime.backends.torch.interpreter import TorchGraph
from multivstain.runtime.graph.prepare import PRODUCER, typed
from multivstain.slides.raster import Rgb
from multivstain.slides.synthetic import generate_section
from multivstain.train.networks.registry import Network
from multivstain.train.validation import translate
from multivstain.workers import usable_cores

_COMPARED_UM = 192


@dataclass(frozen=True)
class Errors:
    """Largest differences in unclipped values, where full scale is 1."""

    float32: float
    # None for a graph that keeps its own types.
    float16: float | None
    # Between two windows, one stride apart, where they overlap.
    shifted: float


def run_float32(model: onnx.ModelProto, windows: list[Rgb], folder: Path | None = None) -> list[NDArray[np.float32]]:
    """`folder` holds the weights that are not in the graph."""
    session = cpu_session(typed(model, half=False), usable_cores(), folder)
    return [
        session.run(None, {session.get_inputs()[0].name: np.ascontiguousarray(window)[None]})[0][0]
        for window in windows
    ]


def measure_errors(model: onnx.ModelProto, network: Network, geometry: Geometry, folder: Path | None) -> Errors:
    """Compare on generated tissue and glass, inside a margin that the checkpoint's own padding cannot reach.

    `geometry` is the checkpoint's, so the graph is given at least that much context, whatever it cuts off.
    """
    stride = geometry.stride
    scale = geometry.downscale
    side = geometry.fixed_side or geometry.context + round_up(_COMPARED_UM * scale, stride)
    image = generate_section(side + stride, side + stride, seed=1, glass=True).rgb
    first, second = image[:side, :side], image[stride:, stride:]
    compared = Rect.sized(side // scale, side // scale).grown(
        -geometry.context_before // scale, -geometry.context_after // scale
    )
    expected = translate(network, first)[:, *compared.slices]
    single, moved = run_float32(model, [first, second], folder)

    def error_of(values: NDArray[np.float32]) -> float:
        # A smaller context is the same on all sides.
        margin = (side // scale - values.shape[1]) // 2
        inside = values if values.shape == expected.shape else values[:, *compared.moved(-margin, -margin).slices]
        return float(np.abs(inside - expected).max())

    step = stride // scale
    shifted = float(np.abs(single[:, step:, step:] - moved[:, :-step, :-step]).max())
    if model.producer_name != PRODUCER:
        return Errors(error_of(single), None, shifted)
    # ONNX Runtime would compute float16 in float32 on a CPU; torch rounds after each operator, as a GPU does.
    half = TorchGraph(typed(model, half=True), torch.device("cpu"))(torch.tensor(first)[None])[0][0].float().numpy()
    return Errors(error_of(single), error_of(half), shifted)


def make_reference(model: onnx.ModelProto, geometry: Geometry, folder: Path | None) -> Reference:
    """A tile with stroma, cells, epithelium and lumen in it, and the graph's answer."""
    side = geometry.least_side
    drawn = max(side, 256)
    tile = generate_section(2 * drawn, 2 * drawn, seed=2).rgb[drawn // 4 :, drawn // 4 :][:side, :side].tobytes()
    kept = side if geometry.exact or geometry.fixed_side else 2 * side
    (output,) = run_float32(model, [reference_window(tile, side, (kept + geometry.context,) * 2)], folder)
    return Reference(tile, kept, output.astype("<f4").tobytes())
