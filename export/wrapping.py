"""Another program's ONNX graph, given the input and the output of one of ours."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from multivstain.card import Geometry
from multivstain.errors import ModelError
from multivstain.export.description import Description
from multivstain.export.trial import Trial
from multivstain.runtime.graph.builder import Builder
from multivstain.runtime.model_file import has_card

_INPUT = "wrapper/rgb"
_OUTPUT = "wrapper/markers"
# The first with Round, and with Clip's limits as inputs. Every back end's tail needs both.
_LEAST_OPSET = 11
_LAYOUT_FIX = "Export it with one image input of 1 × 3 × H × W or 1 × H × W × 3."


@dataclass(frozen=True)
class _Input:
    """A foreign graph's own. `side` is None where it is free."""

    value: onnx.ValueInfoProto
    channels_first: bool
    side: int | None
    takes_batches: bool


def load_foreign(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        # Given the model itself, the checker would refuse one of over 2 GB.
        onnx.checker.check_model(path)
        opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        if opset < _LEAST_OPSET:
            model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
    except Exception as error:  # onnx passes on protobuf's, its checker's and the disk's errors.
        raise ModelError(f"Cannot read {path}: {error}.\nExport it again, at opset {_LEAST_OPSET} or later.") from error
    if has_card(model):
        raise ModelError(f"{path} already has a model card.\nGive it to mvs-run as it is.")
    # From version 4 on, weights need not be listed among the inputs.
    model.ir_version = max(model.ir_version, 4)
    return model


def wrap(trial: Trial, description: Description, usual_mpp: float | None) -> Geometry:
    """Change the trial's graph in place. It keeps its own types."""
    graph = trial.model.graph
    own = _own_input(graph, trial.name)
    geometry = description.geometry(own.side, usual_mpp)
    _replace_input(graph, own, description, geometry)
    _replace_outputs(trial, description, geometry)
    if own.takes_batches and geometry.fixed_side:
        batch = graph.input[0].type.tensor_type.shape.dim[0]
        batch.dim_param = "batch"
        if not trial.keeps_windows_apart(geometry):
            batch.dim_value = 1
    return geometry


def _own_input(graph: onnx.GraphProto, name: object) -> _Input:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    # A free dimension is 0, or in some files -1.
    shape = [max(axis.dim_value, 0) for axis in inputs[0].type.tensor_type.shape.dim] if len(inputs) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]) or shape[0] > 1:
        raise ModelError(f"{name} does not take one RGB image.\n{_LAYOUT_FIX}")
    channels_first = shape[1] == 3
    height, width = shape[2:] if channels_first else shape[1:3]
    if height != width:
        raise ModelError(f"{name} takes images of one size that is not square.\nExport it square, or of free size.")
    return _Input(inputs[0], channels_first, height or None, takes_batches=not shape[0])


def _replace_input(graph: onnx.GraphProto, own: _Input, description: Description, geometry: Geometry) -> None:
    """Replace the graph's input by nodes that make it from uint8 RGB."""
    new = Builder("wrapper/in/")
    black, white = description.input_range
    x = new.add("Cast", _INPUT, to=TensorProto.FLOAT)
    if description.channel_order == "bgr":
        x = new.add("Gather", x, np.array([2, 1, 0]), axis=3)
    x = new.add("Mul", x, (white - black) / 255 / np.array(description.std, float))
    x = new.add("Add", x, (black - np.array(description.mean, float)) / description.std)
    x = new.add("Transpose", x, perm=[0, 3, 1, 2])
    if description.enlarged_to and description.size:
        # The new size is rounded down, so the scale must not be.
        scale = np.nextafter(np.float32(description.enlarged_to / description.size), np.float32(np.inf))
        x = new.add("Resize", x, np.zeros(0), np.array([1, 1, scale, scale], float), mode="linear")
    if not own.channels_first:
        x = new.add("Transpose", x, perm=[0, 2, 3, 1])
    new.add("Cast", x, to=own.value.type.tensor_type.elem_type)
    new.name_last(own.value.name)
    for index, node in enumerate(new.nodes):
        graph.node.insert(index, node)
    graph.initializer.extend(new.constants)
    sides = [geometry.fixed_side] * 2 if geometry.fixed_side else ["height", "width"]
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info(_INPUT, TensorProto.UINT8, [1, *sides, 3]))


def _replace_outputs(trial: Trial, description: Description, geometry: Geometry) -> None:
    """Replace the graph's outputs by one of windows × markers × h × w, in 0 to 1."""
    graph = trial.model.graph
    count = len(description.markers)
    kept = description.kept_channels
    new = Builder("wrapper/out/")
    x = new.add("Cast", _first_output(graph, description, trial.name), to=TensorProto.FLOAT)
    shape = _checked_shape(trial, description, geometry)
    if description.vector:
        x = new.add("Reshape", x, np.array([-1, count, 1, 1]))
    elif shape[0] != count:
        x = new.add("Transpose", x, perm=[0, 3, 1, 2])
    if description.output_range:
        none, full = description.output_range
        x = new.add("Add", x, np.array(-float(none)))
        x = new.add("Mul", x, np.array(1 / (full - none)))
    else:
        x = new.add("Sigmoid", x)
    pooled = geometry.downscale // description.own_downscale(geometry.fixed_side)
    if pooled > 1 and not description.vector:
        x = new.add("AveragePool", x, kernel_shape=[pooled] * 2, strides=[pooled] * 2)
    if len(kept) < count:
        new.add("Gather", x, np.array(kept), axis=1)
    new.name_last(_OUTPUT)
    graph.node.extend(new.nodes)
    graph.initializer.extend(new.constants)
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(_OUTPUT, TensorProto.FLOAT, [None, len(kept), None, None]))


def _first_output(graph: onnx.GraphProto, description: Description, model_name: object) -> str:
    """Put the output that the card means first, since only that one is read back."""
    names = [value.name for value in graph.output]
    name = description.output or (names[0] if len(names) == 1 else None)
    if name is None or name not in names:
        raise ModelError(f"{model_name} has the outputs {', '.join(names)}.\nName one in the card, as output = 'NAME'.")
    graph.output.sort(key=lambda value: value.name != name)
    return name


def _checked_shape(trial: Trial, description: Description, geometry: Geometry) -> tuple[int, ...]:
    """Of what the network itself gives for one window."""
    side = geometry.fixed_side or geometry.stride
    count = len(description.markers)
    (output,) = trial.run([trial.tissue(side, side)])
    own_side = side // description.own_downscale(geometry.fixed_side)
    implied: list[tuple[int, ...]] = [(count, own_side, own_side), (own_side, own_side, count)]
    if description.vector:
        implied = [(count,), (count, 1, 1)]
    if output.shape not in implied:
        fix = "Correct markers or output_mpp. A network that cuts a margin off must pad it back."
        if output.ndim == 1 and not description.vector:
            fix = "For a network that gives one value of each marker for a window, add: vector = true"
        raise ModelError(
            f"For {side} px, {trial.name} gives the shape {output.shape}, and its card implies {implied[0]}.\n{fix}"
        )
    return output.shape
