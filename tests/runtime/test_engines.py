"""TensorRT engines: the real builder, through TensorRT-RTX, and the cache."""

import dataclasses
import gc
import sys

import onnx
import pytest
from msgspec.structs import replace
from support import write_tiff

import multivstain
from multivstain.errors import BackendError, MvsError
from multivstain.export.exporting import export
from multivstain.runtime.backends.cuda import driver
from multivstain.runtime.backends.cuda.pycuda_device import PycudaDevice
from multivstain.runtime.backends.tensorrt import engines, lanes
from multivstain.runtime.model_file import ModelFile
from multivstain.runtime.setup import Setup


@pytest.fixture
def exported(tensorrt, checkpoint_path, tmp_path):
    return export(checkpoint_path, tmp_path / "model.onnx", tensorrt=True)


def request_for(path, **options):
    return Setup.choose(multivstain.load_model(path).file, **options).request


def first_built(tensorrt):
    """The graph that TensorRT was first given to parse."""
    return onnx.load_model_from_string(tensorrt.built[0]).graph


def test_export_builds_a_float16_engine_beside_the_model(exported, tensorrt, tmp_path):
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.engine", "model.engine.json", "model.onnx"]
    weights = [tensor for tensor in first_built(tensorrt).initializer if len(tensor.dims) == 4]
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT16}
    assert engines.find(request_for(exported.model), 0) == exported.engine.read_bytes()
    assert exported.engine.stat().st_size > sum(len(tensor.raw_data) for tensor in weights) / 2


def test_a_model_that_is_unsafe_in_float16_is_built_in_float32(tensorrt, model):
    file = ModelFile(model.path, model.file.graph, replace(model.card, float16_safe=False))
    assert engines.build(Setup.choose(file, dtype="uint16", markers="CD8a").request, 0)
    assert onnx.TensorProto.FLOAT16 not in {tensor.data_type for tensor in first_built(tensorrt).initializer}


def test_the_residual_network_builds_too(tensorrt):
    assert engines.build(request_for("demo"), 0)
    assert "Relu" in {node.op_type for node in first_built(tensorrt).node}


def test_an_engine_serves_only_what_it_was_built_for(exported, tensorrt, checkpoint_path, monkeypatch):
    assert engines.find(request_for(exported.model, tile=1024), 0)
    for options in ({"tile": 8192}, {"dtype": "uint16"}, {"markers": "CD8a"}):
        assert not engines.find(request_for(exported.model, **options), 0)
    with monkeypatch.context() as patch:
        patch.setattr(tensorrt, "__version__", "99.0")
        assert not engines.find(request_for(exported.model), 0)
    with monkeypatch.context() as patch:
        patch.setattr(engines, "find_gpus", lambda: [driver.Gpu(0, "Another", 1)])
        assert not engines.find(request_for(exported.model), 0)
    export(checkpoint_path, exported.model, precision="fp16", overwrite=True)
    assert not engines.find(request_for(exported.model), 0)


@pytest.mark.parametrize("name", ["model.engine", "model.engine.json"])
def test_a_damaged_engine_is_rebuilt_once(exported, tensorrt, section, tmp_path, name):
    slide = write_tiff(tmp_path / "s.tif", section.rgb[:200, :200])

    def builds_after_a_run():
        multivstain.stain(slide, exported.model, tmp_path / "a.tif", backend="tensorrt", overwrite=True)
        return len(tensorrt.built)

    assert builds_after_a_run() == 1
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    assert [builds_after_a_run(), builds_after_a_run()] == [2, 2]
    assert sorted(path.suffix for path in engines.cache_folder().iterdir()) == [".engine", ".json"]


def test_a_failed_build_keeps_the_earlier_engine(exported, tensorrt, monkeypatch):
    monkeypatch.setattr(tensorrt.Builder, "build_serialized_network", lambda *_: None)
    with pytest.raises(BackendError, match="could not build"):
        engines.build(request_for(exported.model), 0, exported.engine)
    assert engines.find(request_for(exported.model), 0)
    assert not list(exported.engine.parent.glob("*.partial"))


def test_an_engine_is_not_replaced_unasked(exported, checkpoint_path):
    exported.model.unlink()
    with pytest.raises(MvsError, match="--overwrite"):
        export(checkpoint_path, exported.model, tensorrt=True)


def test_without_tensorrt_export_stops_first_and_names_the_install(checkpoint_path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(BackendError, match="pip install"):
        export(checkpoint_path, tmp_path / "m.onnx", tensorrt=True)
    assert not list(tmp_path.iterdir())


def test_a_lane_that_calls_tensorrt_with_a_wrong_type_is_caught(exported, monkeypatch, section, tmp_path):
    """The other tests of this back end prove something only if its calls are held to TensorRT's signatures."""
    launch = lanes._launch

    def launch_wrongly(held, scratch, input_name, stream, at):
        launch(held, scratch, input_name, stream, dataclasses.replace(at, window=float(at.window)))

    monkeypatch.setattr(lanes, "_launch", launch_wrongly)
    slide = write_tiff(tmp_path / "s.tif", section.rgb[:200, :200])
    with pytest.raises(AssertionError, match="set_tensor_address does not take"):
        multivstain.stain(slide, exported.model, tmp_path / "a.tif", backend="tensorrt")


def test_pycuda_gets_its_memory_and_streams_back(exported, gpu, section, tmp_path):
    slide = write_tiff(tmp_path / "s.tif", section.rgb[:200, :200])
    multivstain.stain(slide, exported.model, tmp_path / "a.tif", backend="tensorrt")
    gc.collect()
    assert sum(gpu.windows_run)
    assert (gpu.memory, gpu.streams) == ({}, {})


def test_a_full_gpu_under_pycuda_gets_the_advice_that_fits(gpu, monkeypatch):
    def full(*_, **__):
        raise sys.modules["pycuda.driver"].MemoryError

    monkeypatch.setattr(gpu, "allocate", full)
    with pytest.raises(BackendError, match="smaller --tile"):
        PycudaDevice(0).host_bytes(1)
