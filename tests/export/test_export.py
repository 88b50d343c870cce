"""Export: the rewritten graph, its checks, and the model file."""

import json

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from support import one_pass, random_checkpoint

import multivstain
from multivstain.errors import ModelError
from multivstain.export import rewrite
from multivstain.export.exporting import export
from multivstain.train.checkpoint import Checkpoint, save_checkpoint


def exported(checkpoint, folder, **options):
    save_checkpoint(checkpoint, folder / "c.pt")
    return export(folder / "c.pt", folder / "m.onnx", **options)


def with_card(model, path, change):
    graph = onnx.load(model.path)
    graph.metadata_props[0].value = json.dumps(json.loads(graph.metadata_props[0].value) | change)
    onnx.save(graph, path)
    return path


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ({"width": 4, "head": "relu"}, "fp32"),
        ({"width": 12}, "fp16"),
        ({"width": 4, "network": "residual"}, "fp32"),
        ({"width": 4, "network": "residual", "head": "relu", "singleplex": True}, "fp32"),
    ],
)
def test_the_file_is_valid_onnx_and_equals_the_checkpoint(section, tmp_path, kind, precision):
    checkpoint = random_checkpoint(**kind)
    result = exported(checkpoint, tmp_path, precision=precision)
    onnx.checker.check_model(result.model, full_check=True)
    rgb = section.rgb[:600, :800]
    error = np.abs(multivstain.load_model(result.model).predict(rgb, 0.25) - one_pass(checkpoint.translator, rgb))
    assert error.max() < 1 / 255
    assert result.float32_error < result.float16_error


def test_fp16_halves_the_weights(checkpoint_path, model, tmp_path):
    half = multivstain.load_model(export(checkpoint_path, tmp_path / "m.onnx", precision="fp16").model)
    assert half.file.graph.graph.ByteSize() == pytest.approx(model.file.graph.graph.ByteSize() / 2, rel=0.02)


def test_a_wrong_rewrite_fails_and_leaves_no_file(checkpoint_path, tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite, "LEAK", 0.19)
    with pytest.raises(ModelError, match="off by"):
        export(checkpoint_path, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_card_that_claims_too_little_context_fails(checkpoint, tmp_path):
    card = replace(checkpoint.card, geometry=replace(checkpoint.card.geometry, context_before=256))
    with pytest.raises(ModelError, match=r"off by|not exact"):
        exported(Checkpoint(card, checkpoint.shape, checkpoint.translator), tmp_path)


@torch.no_grad()
def test_a_model_that_overflows_float16_is_kept_in_float32(tmp_path):
    checkpoint = random_checkpoint()
    first, second = checkpoint.translator.encoder[:2]
    first.norm.weight *= 1e5
    first.norm.bias *= 1e5
    second.conv.weight /= 1e5
    with pytest.raises(ModelError, match="--precision fp32"):
        exported(checkpoint, tmp_path, precision="fp16")
    assert not multivstain.load_model(exported(checkpoint, tmp_path).model).card.float16_safe


@torch.no_grad()
def test_nan_weights_fail(tmp_path):
    checkpoint = random_checkpoint()
    checkpoint.translator.centre_up.conv.bias[0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        exported(checkpoint, tmp_path)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"card": Trap()}, tmp_path / "c.pt")
    with pytest.raises(ModelError, match="could run code"):
        export(tmp_path / "c.pt", tmp_path / "m.onnx")
    assert not (tmp_path / "sprung").exists()


def test_the_hash_leaves_out_validation_and_nothing_else(model, contextless_model, tmp_path):
    def hash_with(**change):
        return multivstain.load_model(with_card(model, tmp_path / "m.onnx", change)).hash

    assert hash_with(validation={"pearson": {"DNA": 0.5}}) == model.hash
    assert len({hash_with(note="Another note."), contextless_model.hash, model.hash}) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "newer release"), ({"markers": []}, "damaged"), ({"reference": None}, "damaged")],
)
def test_a_bad_card_is_named(model, tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        multivstain.load_model(with_card(model, tmp_path / "m.onnx", change))


def test_other_files_are_not_models(model, checkpoint_path, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(model.path.read_bytes()[:100_000])
    (tmp_path / "empty.onnx").touch()
    not_models = [tmp_path / name for name in ("cut.onnx", "empty.onnx", "absent.onnx")]
    for path in (checkpoint_path, *not_models, tmp_path):
        with pytest.raises(ModelError, match="mvs-export"):
            multivstain.load_model(path)
