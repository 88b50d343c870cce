"""Training on a pretrained backbone, from a teacher, and from the demo model."""

import json

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import as_batch

import multivstain
from multivstain.errors import MvsError
from multivstain.export import large
from multivstain.export.exporting import export
from multivstain.slides.synthetic import generate_section, write_slide
from multivstain.train.checkpoint import load_checkpoint
from multivstain.train.loop import train
from multivstain.train.settings import Settings

QUICK = {"steps": 2, "batch": 2, "crop": 256, "precision": "fp32"}


def local_weights(folder, architecture, **options):
    """Random weights, laid out as the hub gives them."""
    torch.manual_seed(0)
    weights = timm.create_model(architecture, **options).state_dict()
    save_file(weights, folder / "model.safetensors")
    colours = {"mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": architecture, "model_args": options, "pretrained_cfg": colours}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "model.safetensors"), weights


@pytest.mark.parametrize("freeze", [True, False])
def test_a_convolutional_backbone_is_frozen_or_tuned(table, tmp_path, freeze):
    path, weights = local_weights(tmp_path, "test_resnet")
    trained = train(table, tmp_path / "run", Settings(backbone=path, freeze=freeze, width=4, **QUICK))
    kept = load_checkpoint(trained.last).translator.backbone.body.state_dict()
    assert all(torch.equal(value, weights[name]) for name, value in kept.items()) == freeze


def test_a_convolutional_backbone_has_exact_context_also_with_its_weights_apart(table, tmp_path, monkeypatch):
    path, _ = local_weights(tmp_path, "test_resnet")
    trained = train(table, tmp_path / "run", Settings(backbone=path, width=4, **QUICK))
    monkeypatch.setattr(large, "MOST_INSIDE", 10_000)
    model = multivstain.load_model(export(trained.last, tmp_path / "m.onnx").model)
    rgb = generate_section(1280, 1024).rgb[::2, ::2]
    margin = model.card.geometry.context_before
    padded = np.pad(rgb, [(margin, margin), (margin, margin), (0, 0)], "reflect")
    with torch.no_grad():
        whole = load_checkpoint(trained.last).translator.eval()(as_batch(padded))
    expected = whole[0, :, margin // 2 : -margin // 2, margin // 2 : -margin // 2].clip(0, 1)
    assert model.card.geometry.exact
    assert len(list(tmp_path.glob("m.onnx*"))) == 2
    np.testing.assert_allclose(model.predict(rgb, 0.5, tile=256), expected, atol=1 / 255)


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch14_dinov2"])
def test_a_vit_backbone_runs_in_blended_windows(table, slide, tmp_path, architecture):
    path, _ = local_weights(tmp_path, architecture, depth=3, embed_dim=48)
    trained = train(table, tmp_path / "run", Settings(backbone=path, freeze=True, width=4, **QUICK))
    model = multivstain.load_model(export(trained.last, tmp_path / "m.onnx").model)
    assert (model.card.geometry.exact, model.card.geometry.fixed_side) == (False, 256)
    with multivstain.open(multivstain.stain(slide, model, tmp_path)) as stain:
        assert stain.provenance["options"]["blend"] == 64
        assert np.asarray(stain.levels[0]).any()


def test_a_pupil_follows_its_teacher_and_says_so(tmp_path):
    write_slide(tmp_path / "a.tiff", generate_section(2560, 2560, seed=1).rgb)
    settings = Settings(teacher="demo", **QUICK | {"steps": 120, "batch": 4, "width": 4, "learning_rate": 0.01})
    trained = train(None, tmp_path / "run", settings, slides=[tmp_path / "a.tiff"])
    pupil = multivstain.load_model(export(trained.best, tmp_path / "m.onnx").model)
    teacher = multivstain.load_model("demo")
    unseen = generate_section(1024, 1024, seed=2).rgb
    r = np.corrcoef(*(model.predict(unseen, 0.25)[0].ravel() for model in (pupil, teacher)))[0, 1]
    assert r > 0.75
    assert pupil.card.teacher.agreement["DAPI"] == pytest.approx(r, abs=0.1)
    assert (pupil.card.teacher.hash, pupil.markers, pupil.card.validation) == (teacher.hash, teacher.markers, {})


def test_a_teacher_needs_slides_and_the_pairs_markers(table, slide, tmp_path):
    with pytest.raises(MvsError, match="needs slides"):
        train(table, tmp_path / "run", Settings(teacher="demo", **QUICK))
    with pytest.raises(MvsError, match="DNA"):
        train(table, tmp_path / "run", Settings(teacher="demo", **QUICK), slides=[slide])


def test_fine_tuning_starts_from_the_demo_and_a_model_file_is_not_called_damaged(data, model, tmp_path):
    header, *lines = (data / "colon/pairs-restored.csv").read_text().splitlines()
    rows = [header]
    for split in (",train", ",valid"):
        for line in [each for each in lines if split in each][:2]:
            rows.append(",".join(f"{data}/colon/{cell}" if "/" in cell else cell for cell in line.split(",")))
    table = tmp_path / "pairs.csv"
    table.write_text("\n".join(rows))
    trained = train(table, tmp_path / "run", Settings(init="demo", learning_rate=1e-9, **QUICK))
    rgb = generate_section(512, 512).rgb
    tuned = multivstain.load_model(export(trained.last, tmp_path / "m.onnx").model)
    demo = multivstain.load_model("demo")
    assert np.corrcoef(tuned.predict(rgb, 0.25).ravel(), demo.predict(rgb, 0.25).ravel())[0, 1] > 0.95
    with pytest.raises(MvsError, match="cannot be fine-tuned") as refusal:
        train(table, tmp_path / "other", Settings(init=str(model.path), **QUICK))
    assert "damaged" not in str(refusal.value)
