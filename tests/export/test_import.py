"""HistoPlexer's checkpoints, and other programs' ONNX models."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from scipy import ndimage
from support import as_batch

import multivstain
from multivstain.errors import MvsError
from multivstain.export.exporting import export
from multivstain.train.checkpoint import load_checkpoint
from multivstain.train.validation import translate

CARD = """markers = ["A", "B"]
input_mpp = 0.25
input_range = [-1, 1]
output_range = [-2, 2]
"""
MIXING = np.array([[1, 0, 0.5], [0, -1, 0.2]], np.float32)


@pytest.fixture
def theirs(data, tmp_path):
    return Path(shutil.copytree(data / "histoplexer-layout", tmp_path / "theirs", copy_function=shutil.copyfile))


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@torch.no_grad()
def test_the_imported_network_equals_the_authors_at_all_three_scales(theirs):
    network = load_checkpoint(theirs / "checkpoint.pt").translator
    expected = np.load(theirs / "expected.npz")
    image = as_batch(cv2.imread(str(theirs / "input.png"), cv2.IMREAD_COLOR_RGB))
    for output in [*network.pyramid(image), network(image)]:
        assert expected[f"side_{output.shape[-1]}"].std() > 1e-3
        np.testing.assert_allclose(output[0], expected[f"side_{output.shape[-1]}"], atol=1e-4)


def test_the_exported_file_equals_that_network_inside_the_border(theirs, section):
    configure(theirs, markers=["MelanA", "S100", "CD3", "CD20"], channels=[2, 3, 0])
    model = multivstain.load_model(export(theirs / "checkpoint.pt", theirs / "m.onnx").model)
    rgb = section.rgb[:1280, :1536]
    expected = translate(load_checkpoint(theirs / "checkpoint.pt").translator, rgb).clip(0, 1)
    assert model.markers == ["CD3", "CD20", "MelanA"]
    assert np.abs(model.predict(rgb, 0.25) - expected)[:, 128:-128, 128:-128].max() < 1 / 255


@torch.no_grad()
def test_a_baseline_whose_deeper_blocks_lack_the_image_is_imported(theirs):
    expected = load_checkpoint(theirs / "checkpoint.pt").translator
    stored = torch.load(theirs / "checkpoint.pt")
    weights = {name: each for name, each in stored["trans_ema_state_dict"].items() if "to_imc" not in name}
    for index in (2, 4, 6):
        (name,) = (name for name in weights if name.endswith(f"encoder.{index}.conv1.weight"))
        weights[name] = weights[name][:, :-3]
        expected.encoder[index].conv.weight[:, -3:] = 0
    torch.save({"trans_ema_state_dict": weights}, theirs / "checkpoint.pt")
    configure(theirs, use_multiscale=False)
    image = as_batch(cv2.imread(str(theirs / "input.png"), cv2.IMREAD_COLOR_RGB))
    torch.testing.assert_close(load_checkpoint(theirs / "checkpoint.pt").translator(image), expected(image))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ngf": 32}, "do not fit"),
        ({"channels": [0]}, "do not fit"),
        ({"channels": [0, 1, 7]}, "not a HistoPlexer configuration"),
        ({"use_fm_features": True}, "use_fm_features"),
        (None, "there is no .*config.json"),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(theirs, changes, message):
    if changes:
        configure(theirs, **changes)
    else:
        (theirs / "config.json").unlink()
    with pytest.raises(MvsError, match=message):
        export(theirs / "checkpoint.pt", theirs / "m.onnx")


def test_no_pickle_runs_code(theirs):
    class Touches:
        def __reduce__(self):
            return Path.touch, (theirs / "ran",)

    torch.save(torch.load(theirs / "checkpoint.pt") | {"extra": Touches()}, theirs / "checkpoint.pt")
    with pytest.raises(MvsError, match="could run code"):
        export(theirs / "checkpoint.pt", theirs / "m.onnx")
    assert not (theirs / "ran").exists()


def foreign(folder, card=CARD, *, size="free", channels_last=False, dtype=np.float32, opset=13, then=()):
    """A 3 × 3 mean with zero padding, which shows at a window's edge, of two mixtures of the colours."""
    weights = numpy_helper.from_array((MIXING[..., None, None] * np.full((3, 3), 1 / 9)).astype(dtype), "w")
    steps = [("Conv", {"pads": [1] * 4}), *then]
    if channels_last:
        steps = [("Transpose", {"perm": [0, 3, 1, 2]}), *steps, ("Transpose", {"perm": [0, 2, 3, 1]})]
    nodes = []
    for index, (operator, attributes) in enumerate(steps):
        inputs = [f"v{index}", "w"] if operator == "Conv" else [f"v{index}"]
        nodes.append(helper.make_node(operator, inputs, [f"v{index + 1}"], **attributes))
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    image = helper.make_tensor_value_info("v0", kind, ["n", size, size, 3] if channels_last else ["n", 3, size, size])
    output = helper.make_tensor_value_info(f"v{len(nodes)}", kind, list("abcd"))
    graph = helper.make_graph(nodes, "g", [image], [output], [weights])
    onnx.save(helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", opset)]), folder / "f.onnx")
    (folder / "card.toml").write_text(card)
    return multivstain.load_model(export(folder / "f.onnx", folder / "m.onnx", card=folder / "card.toml").model)


def as_the_formula_says(inputs):
    return (ndimage.uniform_filter(np.einsum("mc,hwc->mhw", MIXING, inputs), (1, 3, 3), mode="mirror") + 2) / 4


@pytest.mark.parametrize(
    "options", [{}, {"size": 224, "opset": 9}, {"size": 300, "channels_last": True, "dtype": np.float16}]
)
def test_a_wrapped_model_is_blended_to_its_own_formula(section, slide, tmp_path, options):
    model = foreign(tmp_path, **options)
    expected = as_the_formula_says(section.rgb / 127.5 - 1)
    assert np.abs(model.predict(section.rgb, 0.25) - expected).max() < 0.5 / 255
    assert np.abs(model.predict(section.rgb[:9, :30], 0.25) - expected[:, :9, :30])[:, :-1, :-1].max() < 0.5 / 255
    with multivstain.open(multivstain.stain(slide, model, tmp_path / "out.ome.tif")) as stain:
        assert np.abs(np.asarray(stain.levels[0]) / 255 - expected).mean() < 1 / 255
    assert np.abs(model.predict(section.rgb, 0.25, blend=0) - expected).max() > 10 / 255


def test_tensorrt_builds_a_wrapped_model_of_fixed_size(tensorrt, tmp_path):
    foreign(tmp_path, size=224)
    result = export(tmp_path / "f.onnx", tmp_path / "e.onnx", card=tmp_path / "card.toml", tensorrt=True)
    assert result.engine.stat().st_size


def test_the_card_sets_normalisation_colour_order_size_and_output_scale(section, tmp_path):
    card = CARD.replace("[-1, 1]", "[0, 1]") + 'mean = [0.4, 0.5, 0.6]\nstd = [0.5, 0.6, 0.7]\nchannel_order = "BGR"\n'
    halving = [("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2]})]
    model = foreign(tmp_path, card + "output_mpp = 0.5\nsize = 256", then=halving)
    rgb = section.rgb[:400, :600]
    expected = as_the_formula_says((rgb[..., ::-1] / 255 - [0.4, 0.5, 0.6]) / [0.5, 0.6, 0.7])
    assert np.abs(model.predict(rgb, 0.25) - expected.reshape(2, 200, 2, 300, 2).mean((2, 4))).max() < 0.5 / 255
    with pytest.raises(MvsError, match="Leave out --tile"):
        model.predict(rgb, 0.25, tile=512)


@pytest.mark.parametrize(
    ("card", "options", "message"),
    [
        (CARD.replace("input_range", "#"), {}, "input_range"),
        (CARD.replace('"B"', '"B", "C"'), {}, "Correct markers or output_mpp"),
        (CARD.replace('"B"', '"a"'), {}, "one name"),
        (CARD + "output_mpp = 1", {}, "Correct markers or output_mpp"),
        (CARD + "output_mpp = 0.1", {}, "no whole number"),
        (CARD + "stain_mpp = 0.1", {}, "own pixels are 0.25"),
        (CARD + "activation = 'sigmoid'", {}, "either output_range or"),
        (CARD + "background = ['C']", {}, "background must name"),
        (CARD + "vector = true", {}, "windows of one size"),
        (CARD, {"size": 64, "then": [("GlobalAveragePool", {}), ("Flatten", {})]}, "vector = true"),
        (CARD + "size = 256", {"size": 224}, "size 256"),
        (CARD.replace("[-1, 1]", "[0, 255]"), {}, "Correct input_range"),
        (CARD, {"then": [("RandomUniformLike", {})]}, "different stain each time"),
    ],
)
def test_a_card_that_does_not_fit_the_graph_is_refused(tmp_path, card, options, message):
    with pytest.raises(MvsError, match=message):
        foreign(tmp_path, card, **options)
    assert not (tmp_path / "m.onnx").exists()
