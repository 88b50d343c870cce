"""The commands, as a user runs them."""

import json
import subprocess
import sys

import cv2
import pytest
import tifffile
from support import run_command


def summary(name, *arguments):
    process = run_command(name, *arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_train_export_run_on_real_data(data, tmp_path):
    options = ["--method", "regression", "--steps", 3, "--width", 4, "--batch", 2, "--head", "relu"]
    trained = summary("mvs-train", data / "colon" / "pairs-restored.csv", "-o", tmp_path, *options)
    exported = summary("mvs-export", trained["best"], "-o", tmp_path / "m.onnx")
    slide = data / "slides" / "CMU-1-Small-Region.svs"
    (stained,) = summary("mvs-run", slide, "--model", exported["model"], "-o", f"{tmp_path}/out/")["slides"]
    assert stained["model_hash"] == exported["model_hash"]
    assert stained["markers"] == ["DAPI", "CD3", "CD20", "panCK"]
    assert tifffile.imread(tmp_path / "out" / "CMU-1-Small-Region.ome.tif").shape == (4, 1481, 1108)


def test_the_demo_leaves_a_stain_and_a_preview(tmp_path):
    demo = summary("mvs-demo", "-o", tmp_path)
    assert tifffile.imread(demo["stain"]["output"]).shape == (4, 900, 1200)
    picture = cv2.imread(demo["preview"])
    assert picture[:, :1200].mean() > 150 > picture[:, 1200:].mean() > 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mvs-run", "absent.svs", "-o", "a.ome.tif"], "--model"),
        (["mvs-run", "absent.svs", "--model", "demo", "-o", "a.ome.tif"], "no file absent.svs"),
        (["mvs-run", __file__, "--model", "demo", "-o", "a.ome.tif"], "not a slide"),
        (["mvs-analyze", __file__], "--he"),
        (["mvs-analyze", __file__, "--he", __file__], "that mvs-run wrote"),
        (["mvs-export", __file__, "-o", "a.onnx"], "checkpoint"),
        (["mvs-export", "-o", "a.onnx"], "--from"),
        (["mvs-view", __file__], "--he"),
        (["mvs-view", "."], "no cohort's folder"),
        (["mvs-view", __file__, "--he", __file__], "that mvs-run wrote"),
        (["mvs-prepare", "absent.csv"], "absent.csv"),
        (["mvs-train", "absent.csv"], "absent.csv"),
        (["mvs-train", "absent.csv", "--width", "6"], "multiple of 4"),
    ],
)
def test_an_error_is_a_message_and_leaves_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    process = run_command(*arguments)
    assert process.returncode != 0
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())


def test_the_doctor_shows_a_working_cpu():
    found = summary("mvs-doctor")
    assert found["versions"]["tifffile"] == tifffile.__version__
    assert found["checks"][-1]["backend"] == "cpu"
    assert found["checks"][-1]["mpx_per_s"] > 0


def test_help_imports_nothing_heavy():
    commands = "analyze, export, prepare, run, train, train_nuclei, view"
    script = f"import sys; from multivstain.cli import {commands}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "torch", "onnx", "cv2"} & set(loaded)
