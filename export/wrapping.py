"""Another program's image-to-image ONNX model, given the input, output and card of one of ours."""

import math
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
import onnx
from msgspec import Meta
from numpy.typing import NDArray
from onnx import TensorProto, helper

from multivstain.card import Card, Geometry, Positive
from multivstain.errors import ModelError
from multivstain.export.verify import run_float32
from multivstain.geometry import round_up
from multivstain.runtime.backends.reference import TOLERANCE
from multivstain.runtime.graph.builder import Builder
from multivstain.runtime.model_file import has_card
from multivstain.slides.synthetic import generate_section
from multivstain.toml import as_struct, read_toml
from multivstain.train.networks.imported import imported_card

EXAMPLE = """\
markers = ["CD3", "CD20"]
input_mpp = 0.5
input_range = [-1, 1]   # what the network takes for black and for white
output_range = [-1, 1]  # what it gives for none and for full scale"""

_INPUT = "wrapper/rgb"
_OUTPUT = "wrapper/markers"
# The first with Round, and with Clip's limits as inputs. Every back end's tail needs both.
_LEAST_OPSET = 11
# Enough for eight halvings.
_STRIDE = 256
_MOST_FIXED_SIDE = 4096
_NATIVE_TOLERANCE = 0.02
# A description fits if more than this share of the outputs lies within half a full scale of its range.
_LEAST_PLAUSIBLE_SHARE = 0.8
_LAYOUT_FIX = "Export it with one image input of 1 × 3 × H × W or 1 × H × W × 3."


class Description(msgspec.Struct, forbid_unknown_fields=True):
    """The two ranges have no default: a wrong one gives a plausible, wrong stain."""

    markers: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
    input_mpp: Positive
    input_range: tuple[float, float]
    output_range: tuple[float, float]
    output_mpp: Positive | None = None
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[Positive, Positive, Positive] = (1, 1, 1)
    channel_order: Literal["rgb", "bgr", "RGB", "BGR"] = "rgb"
    size: Annotated[int, Meta(gt=0)] | None = None
    size_step: Annotated[int, Meta(gt=0, le=1024)] = _STRIDE
    output: str | None = None
    note: str = "Another program's model, which Multi-V-Stain has not validated."

    def __post_init__(self) -> None:
        if len({name.casefold() for name in self.markers}) < len(self.markers):
            raise ValueError("two markers have one name")
        if self.input_range[0] == self.input_range[1] or self.output_range[0] == self.output_range[1]:
            raise ValueError("a range has no width")


def wrapped(source: Path, card_file: Path | None) -> tuple[onnx.ModelProto, Card]:
    """The graph keeps its own types. It is run on generated tissue, and refused if the description does not fit."""
    model = _load(source)
    if card_file is None:
        raise ModelError(f"{source} does not say what it stains.\nPass --card with a TOML file such as:\n{EXAMPLE}")
    description = as_struct(read_toml(card_file), Description, source=str(card_file))
    own_side = _replace_input(model, description, source)
    geometry = _geometry(description, own_side, card_file)
    side = geometry.fixed_side or geometry.stride
    dimensions = [side, side] if geometry.fixed_side else ["height", "width"]
    model.graph.input.append(helper.make_tensor_value_info(_INPUT, TensorProto.UINT8, [1, *dimensions, 3]))
    _replace_outputs(model, description, side, geometry, source)
    _try_out(model, geometry, source)
    return model, imported_card(description.markers, geometry, origin="ONNX", note=description.note)


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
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


def _replace_input(model: onnx.ModelProto, description: Description, source: Path) -> int | None:
    """Replace the graph's input by nodes that make it from uint8 RGB. Returns the side that it insists on, if any."""
    graph = model.graph
    image, channels_first, own_side = _image_input(graph, source)
    new = Builder("wrapper/in/")
    black, white = description.input_range
    x = new.add("Cast", _INPUT, to=TensorProto.FLOAT)
    if description.channel_order.lower() == "bgr":
        x = new.add("Gather", x, np.array([2, 1, 0]), axis=3)
    x = new.add("Mul", x, (white - black) / 255 / np.array(description.std, float))
    x = new.add("Add", x, (black - np.array(description.mean, float)) / description.std)
    if channels_first:
        x = new.add("Transpose", x, perm=[0, 3, 1, 2])
    new.add("Cast", x, to=image.type.tensor_type.elem_type)
    new.name_last(image.name)
    for index, node in enumerate(new.nodes):
        graph.node.insert(index, node)
    graph.initializer.extend(new.constants)
    del graph.input[:]
    return own_side


def _image_input(graph: onnx.GraphProto, source: Path) -> tuple[onnx.ValueInfoProto, bool, int | None]:
    """The graph's one input, whether its channels come first, and its side if that is fixed."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    # A free dimension is None, or in some files -1.
    shape = [axis.dim_value or None for axis in inputs[0].type.tensor_type.shape.dim] if len(inputs) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]) or shape[0] not in (1, None, -1):
        raise ModelError(f"{source} does not take one RGB image.\n{_LAYOUT_FIX}")
    channels_first = shape[1] == 3
    height_and_width = shape[2:] if channels_first else shape[1:3]
    sides = {side if side and side > 0 else None for side in height_and_width}
    if len(sides) > 1:
        raise ModelError(f"{source} takes images of one size that is not square.\nExport it square, or of free size.")
    return inputs[0], channels_first, sides.pop()


def _geometry(description: Description, own_side: int | None, card_file: Path) -> Geometry:
    output_mpp = description.output_mpp or description.input_mpp
    side = description.size or own_side
    downscale = round(output_mpp / description.input_mpp)
    if not math.isclose(downscale * description.input_mpp, output_mpp, rel_tol=1e-3) or (side or 0) % downscale:
        raise ModelError(f"In {card_file}, an output pixel is no whole number of input pixels.\nCorrect output_mpp.")
    if own_side not in (None, side) or (side or 0) > _MOST_FIXED_SIDE:
        raise ModelError(
            f"{card_file} gives the size {side}, which the graph or the limit of {_MOST_FIXED_SIDE} rules out.\n"
            "Leave size out, or export the model again."
        )
    step = math.lcm(description.size_step, downscale)
    return Geometry(
        input_mpp=description.input_mpp,
        output_mpp=output_mpp,
        native_mpp=(description.input_mpp * (1 - _NATIVE_TOLERANCE), description.input_mpp * (1 + _NATIVE_TOLERANCE)),
        stride=downscale if side else round_up(_STRIDE, step),
        context_before=0,
        context_after=0,
        exact=False,
        fixed_side=side,
    )


def _replace_outputs(
    model: onnx.ModelProto, description: Description, side: int, geometry: Geometry, source: Path
) -> None:
    """Replace the graph's outputs by one of 1 × markers × h × w, in 0 to 1."""
    graph = model.graph
    names = [value.name for value in graph.output]
    only_name = names[0] if len(names) == 1 else None
    name = description.output or only_name
    if name is None or name not in names:
        raise ModelError(f"{source} has the outputs {', '.join(names)}.\nName one in the card, as output = 'NAME'.")
    # Only the first output is read back.
    graph.output.sort(key=lambda value: value.name != name)
    shape = _run(model, (side, side), source)[0].shape
    count = len(description.markers)
    output_side = side // geometry.downscale
    if shape not in ((count, output_side, output_side), (output_side, output_side, count)):
        raise ModelError(
            f"For {side} px, {source} gives the shape {shape}, "
            f"and its card implies {(count, output_side, output_side)}.\n"
            "Correct markers or output_mpp. A network that cuts a margin off must pad it back."
        )
    new = Builder("wrapper/out/")
    none, full = description.output_range
    x = new.add("Cast", name, to=TensorProto.FLOAT)
    if shape[0] != count:
        x = new.add("Transpose", x, perm=[0, 3, 1, 2])
    x = new.add("Add", x, np.array(-float(none)))
    new.add("Mul", x, np.array(1 / (full - none)))
    new.name_last(_OUTPUT)
    graph.node.extend(new.nodes)
    graph.initializer.extend(new.constants)
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(_OUTPUT, TensorProto.FLOAT, [1, count, None, None]))


def _try_out(model: onnx.ModelProto, geometry: Geometry, source: Path) -> None:
    shape = (geometry.fixed_side,) * 2 if geometry.fixed_side else (geometry.stride, 3 * geometry.stride)
    first, second = _run(model, shape, source, times=2)
    if first.shape[1:] != tuple(side // geometry.downscale for side in shape):
        raise ModelError(f"The output of {source} does not grow with its input.\nGive its size in the card.")
    plausible_share = (np.abs(first - 0.5) <= 1).mean()
    if plausible_share <= _LEAST_PLAUSIBLE_SHARE or not np.isfinite(first).all():
        raise ModelError(
            f"On generated tissue {source} gives {first.min():.3g} to {first.max():.3g} of its full scale.\n"
            "Correct input_range, mean, std and output_range in the card."
        )
    if np.abs(first - second).max() > TOLERANCE:
        raise ModelError(f"{source} gives a different stain each time.\nExport it without dropout or noise.")


def _run(model: onnx.ModelProto, shape: tuple[int, ...], source: Path, times: int = 1) -> list[NDArray[np.float32]]:
    try:
        height, width = shape
        return run_float32(model, [generate_section(width, height, seed=1).rgb] * times)
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise ModelError(
            f"{source} fails on {shape[0]} × {shape[1]} px: {error}\nGive the size or size_step it needs in the card."
        ) from error
