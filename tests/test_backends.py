"""One suite over every back end, and the checks that stop a broken one."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tifffile
import torch
from support import one_pass, openslide_pixels

import multivstain
from multivstain.errors import BackendError
from multivstain.runtime import choice
from multivstain.runtime.graph import Tail
from multivstain.runtime.ort_backend import OrtCpu
from multivstain.runtime.torch_backend import TorchBackend

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")]


@pytest.fixture(params=["cpu", "torch on the CPU", "torch float16 on the CPU", pytest.param("torch", marks=needs_gpu)])
def backend(request, monkeypatch):
    if request.param not in choice.BACKENDS:
        half = "float16" in request.param
        monkeypatch.setitem(
            choice.BACKENDS,
            request.param,
            lambda graph, _, tail: TorchBackend(graph, tail, half=half, device="cpu"),
        )
    return request.param


def with_weight(model, path, change):
    graph = onnx.load(model.path)
    tensor = [tensor for tensor in graph.graph.initializer if len(tensor.dims) == 4][-2]
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(graph, path)
    return multivstain.load_model(path)


def test_it_equals_the_checkpoint(backend, checkpoint, model, slide, tmp_path):
    expected = one_pass(checkpoint.translator, openslide_pixels(slide))[[1, 0]]
    result = multivstain.stain(slide, model, tmp_path, backend=backend, markers="CD8a,DNA", tile=1280)
    assert np.abs(tifffile.imread(result) - (255 * expected).round()).max() <= 1


def test_it_equals_onnx_runtime_on_a_blended_model(backend, contextless_model, section):
    ours, theirs = (contextless_model.predict(section.rgb[:600, :700], 0.25, backend=name) for name in (backend, "cpu"))
    assert np.abs(ours - theirs).max() <= 1 / 255


def test_changed_weights_fail_the_reference(backend, model, section, tmp_path):
    damaged = with_weight(model, tmp_path / "m.onnx", lambda weight: weight * np.float32(1.1))
    with pytest.raises(BackendError, match="does not reproduce"):
        damaged.predict(section.rgb[:64, :64], 0.25, backend=backend)


def test_nan_shows_in_the_checksum_though_uint8_hides_it(backend, model, tmp_path):
    damaged = with_weight(model, tmp_path / "m.onnx", lambda weight: weight * np.float32("nan"))
    lane = choice.BACKENDS[backend](damaged.graph, damaged.card, Tail((0, 1, 2), uint8=True)).lanes[0]
    assert np.isnan(lane.run(np.zeros((1024, 1024, 3), np.uint8), np.zeros((3, 64, 64), np.uint8)))


def test_a_lane_that_is_wrong_only_on_large_windows_is_caught(model, section, monkeypatch):
    run = OrtCpu.run

    def faulty(self, window, out):
        checksum = run(self, window, out)
        out[:, 300:301, 500:] = 0
        return checksum

    monkeypatch.setattr(OrtCpu, "run", faulty)
    fresh = multivstain.load_model(model.path)
    assert fresh.predict(section.rgb[:256, :256], 0.25, backend="cpu").any()
    with pytest.raises(BackendError, match="does not reproduce"):
        fresh.predict(section.rgb, 0.25, backend="cpu")


def test_torch_refuses_an_unknown_operator_by_name(model):
    graph = onnx.load(model.path)
    next(node for node in graph.graph.node if node.op_type == "LeakyRelu").op_type = "Elu"
    with pytest.raises(BackendError, match="Elu"):
        TorchBackend(graph, Tail((0,), uint8=False), half=False, device="cpu")


def test_only_auto_passes_over_a_broken_gpu_and_it_says_so(model, slide, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(choice, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BackendError, match="no CUDA GPU"):
        multivstain.stain(slide, model.path, tmp_path, backend="torch")
    assert multivstain.stain(slide, model.path, tmp_path).backend == "cpu"
    assert "no CUDA GPU" in caplog.text


def test_telemetry_is_off_before_onnx_runtime_loads():
    script = """
import os, sys
def report(event, args):
    if event == "import" and args[0] == "onnxruntime":
        print(os.environ["ORT_DISABLE_TELEMETRY"])
sys.addaudithook(report)
import multivstain.runtime.ort_backend
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()[0] == "1"
