"""Measuring an exported graph against the checkpoint that it came from."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from multivstain.card import Geometry, Reference
from multivstain.geometry import Rect, round_up
from multivstain.runtime.backends.interface import as_batch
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
# The reference tile is taken from generated tissue of at least this side.
_LEAST_DRAWN_SIDE = 512


@dataclass(frozen=True)
class Errors:
    """Largest differences in unclipped values, where full scale is 1."""

    float32: float
    # None for a graph that keeps its own types.
    float16: float | None
    # Between two windows, one stride apart, where they overlap.
    shifted: float


def run_float32(model: onnx.ModelProto, windows: list[Rgb], folder: Path | None = None) -> list[NDArray[np.float32]]:
    """Each of `windows` may be a batch. `folder` holds the weights that are not in the graph."""
    session = cpu_session(typed(model, half=False), usable_cores(), folder)
    input_name = session.get_inputs()[0].name
    results = []
    for window in windows:
        values, *_ = session.run(None, {input_name: np.ascontiguousarray(window).reshape(as_batch(window.shape))})
        results.append(values if window.ndim == 4 else values[0])
    return results


def measure_errors(model: onnx.ModelProto, network: Network, geometry: Geometry, folder: Path | None) -> Errors:
    """Compare on generated tissue and glass, inside a margin that the checkpoint's own padding cannot reach.

    `geometry` is the checkpoint's, so the graph is given at least that much context, whatever it cuts off.
    """
    stride = geometry.stride
    scale = geometry.downscale
    side = geometry.fixed_side or geometry.context + round_up(_COMPARED_UM * scale, stride)
    image = generate_section(side + stride, side + stride, seed=1, glass=True).rgb
    window = image[:side, :side]
    shifted_window = image[stride:, stride:]
    output_side = side // scale
    whole = Rect.sized(output_side, output_side)
    compared = whole.grown(-geometry.context_before // scale, -geometry.context_after // scale)
    expected = translate(network, window)[:, *compared.slices]
    output, shifted_output = run_float32(model, [window, shifted_window], folder)

    def error_of(values: NDArray[np.float32]) -> float:
        if values.shape != expected.shape:
            # A smaller context is the same on all sides.
            margin = (output_side - values.shape[1]) // 2
            values = values[:, *compared.moved(-margin, -margin).slices]
        return float(np.abs(values - expected).max())

    step = stride // scale
    shifted = float(np.abs(output[:, step:, step:] - shifted_output[:, :-step, :-step]).max())
    float16_error = error_of(run_float16(model, window)) if model.producer_name == PRODUCER else None
    return Errors(error_of(output), float16_error, shifted)


def run_float16(model: onnx.ModelProto, window: Rgb, folder: Path | None = None) -> NDArray[np.float32]:
    """ONNX Runtime would compute float16 in float32 on a CPU; torch rounds after each operator, as a GPU does."""
    graph = TorchGraph(typed(model, half=True), torch.device("cpu"), folder)
    outputs = graph(torch.tensor(window)[None])
    return outputs[0][0].float().numpy()


def make_reference(model: onnx.ModelProto, geometry: Geometry, folder: Path | None) -> Reference:
    """A tile with stroma, cells, epithelium and lumen in it, and the graph's answer."""
    side = geometry.reference_side
    drawn_side = max(2 * side, _LEAST_DRAWN_SIDE)
    section = generate_section(drawn_side, drawn_side, seed=2).rgb
    start = drawn_side // 8
    tile = section[start : start + side, start : start + side].tobytes()
    kept = geometry.least_side if geometry.exact or geometry.fixed_side else 2 * side
    window_side = kept + geometry.context
    window = reference_window(tile, side, (window_side, window_side))
    (output,) = run_float32(model, [window], folder)
    return Reference(tile, kept, output.astype("<f4").tobytes())
