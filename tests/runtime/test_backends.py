"""One suite over every back end, real and simulated, and the checks that stop a broken one."""

import gc
import importlib.util
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tifffile
from support import one_pass, openslide_pixels

import multivstain
from multivstain.errors import BackendError
from multivstain.runtime.backends import choice, ort
from multivstain.runtime.backends.cuda import driver
from multivstain.runtime.backends.torch.lanes import TorchBackend
from multivstain.runtime.graph.cpu import reshape_for_cpu
from multivstain.runtime.model_file import ModelFile
from multivstain.runtime.setup import Setup

NEEDS = {"tensorrt": "tensorrt", "torch": "torch", "cuda": "onnxruntime"}
BACKENDS = [
    "cpu",
    "torch on the CPU",
    *(f"simulated {name}" for name in NEEDS),
    *(pytest.param(name, marks=pytest.mark.real_gpu) for name in NEEDS),
]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    name = request.param.removeprefix("simulated ")
    if name == "torch on the CPU":
        monkeypatch.setitem(choice.BACKENDS, name, lambda wanted, _: TorchBackend(wanted, on_gpu=False))
    elif name != request.param:
        request.getfixturevalue("tensorrt" if name == "tensorrt" else "gpu")
    elif name in NEEDS and not (driver.find_gpus() and importlib.util.find_spec(NEEDS[name])):
        pytest.skip(f"needs an NVIDIA GPU and {NEEDS[name]}")
    return name


def with_weight(model, path, change):
    graph = onnx.load(model.path)
    tensor = [tensor for tensor in graph.graph.initializer if len(tensor.dims) == 4][-2]
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(graph, path)
    return multivstain.load_model(path)


def test_it_equals_the_checkpoint(backend, checkpoint, model, slide, tmp_path):
    assert model.card.float16_safe
    expected = one_pass(checkpoint.translator, openslide_pixels(slide))[[1, 0]]
    result = multivstain.stain(
        slide, model.path, tmp_path, backend=backend, markers="CD8a,DNA", tile=1024, decode="cpu"
    )
    assert result.backend.startswith(backend)
    assert np.abs(tifffile.imread(result) - (255 * expected).round()).max() <= 1


def test_it_equals_the_cpu_on_a_blended_model(backend, contextless_model, section):
    model = multivstain.load_model(contextless_model.path)
    ours, theirs = (model.predict(section.rgb[:300, :400], 0.25, backend=name) for name in (backend, "cpu"))
    assert np.abs(ours - theirs).max() <= 1 / 255


def test_changed_weights_fail_the_reference(backend, model, section, tmp_path):
    damaged = with_weight(model, tmp_path / "m.onnx", lambda weight: weight * np.float32(1.1))
    with pytest.raises(BackendError, match="does not reproduce"):
        damaged.predict(section.rgb[:64, :64], 0.25, backend=backend)


def test_nan_shows_in_the_checksum_though_uint8_hides_it(backend, model, tmp_path):
    damaged = with_weight(model, tmp_path / "m.onnx", lambda weight: weight * np.float32("nan"))
    lane = choice.BACKENDS[backend](Setup.choose(damaged.file).request, True).lanes[0]
    assert np.isnan(lane.run(np.zeros((1024, 1024, 3), np.uint8), np.zeros((3, 64, 64), np.uint8)))


def test_a_lane_that_is_wrong_only_on_large_windows_is_caught(model, section, monkeypatch):
    run = ort._CpuLane.run

    def faulty(self, window, out):
        checksum = run(self, window, out)
        out[:, 300:301, 500:] = 0
        return checksum

    monkeypatch.setattr(ort._CpuLane, "run", faulty)
    fresh = multivstain.load_model(model.path)
    assert fresh.predict(section.rgb[:256, :256], 0.25, backend="cpu").any()
    with pytest.raises(BackendError, match="does not reproduce"):
        fresh.predict(section.rgb, 0.25, backend="cpu", tile=4096)


def test_the_reshaped_graph_gives_the_same_values(contextless_model, section):
    plain, packed = (onnx.load(contextless_model.path) for _ in range(2))
    reshape_for_cpu(packed, 256)
    assert "Loop" in [node.op_type for node in packed.graph.node]
    window = {"rgb": section.rgb[None, :512, :768].copy()}
    np.testing.assert_allclose(
        *(ort.cpu_session(graph, 1).run(None, window)[0] for graph in (plain, packed)), atol=1e-5
    )


def test_another_stem_is_left_alone(model):
    graph = onnx.load(model.path)
    graph.graph.node[2].attribute.append(onnx.helper.make_attribute("dilations", [2, 2]))
    before = hash(graph.SerializeToString())
    reshape_for_cpu(graph, 256)
    assert hash(graph.SerializeToString()) == before


def test_torch_refuses_an_unknown_operator_by_name(model):
    graph = onnx.load(model.path)
    next(node for node in graph.graph.node if node.op_type == "LeakyRelu").op_type = "Elu"
    with pytest.raises(BackendError, match="Elu"):
        TorchBackend(Setup.choose(ModelFile(model.path, graph, model.card)).request, on_gpu=False)


def test_a_finished_back_end_returns_its_memory_and_streams(gpu, model, slide, tmp_path):
    multivstain.stain(slide, model.path, tmp_path, backend="cuda", tile=512)
    gc.collect()
    assert sum(gpu.windows_run) > 15
    assert (gpu.memory, gpu.streams) == ({}, {})


def test_telemetry_is_off_before_onnx_runtime_loads():
    script = """
import os, sys
def report(event, args):
    if event == "import" and args[0] == "onnxruntime":
        print(os.environ["ORT_DISABLE_TELEMETRY"])
sys.addaudithook(report)
import multivstain.runtime.backends.ort
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()[0] == "1"
