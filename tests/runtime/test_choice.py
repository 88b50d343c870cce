"""Which back end runs, on which devices, with what window, and what the user is told."""

import logging
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from support import random_checkpoint

import multivstain
from multivstain.errors import BackendError, MvsError
from multivstain.export.exporting import export
from multivstain.geometry import Rect
from multivstain.runtime import window_reader
from multivstain.runtime.backends import choice, ort
from multivstain.runtime.backends.cuda import driver
from multivstain.runtime.backends.torch import lanes as torch_lanes
from multivstain.runtime.doctor import diagnose
from multivstain.runtime.setup import Setup
from multivstain.slides.synthetic import write_slide
from multivstain.train.checkpoint import save_checkpoint


@pytest.fixture
def small_slide(section, tmp_path):
    write_slide(tmp_path / "small.tif", section.rgb[:200, :250])
    return tmp_path / "small.tif"


def test_auto_takes_the_first_that_works_and_says_why(
    tensorrt, checkpoint_path, small_slide, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)

    def chosen(model, **options):
        caplog.clear()
        return multivstain.stain(small_slide, model, tmp_path / "a.tif", overwrite=True, **options).backend.split()[0]

    model = export(checkpoint_path, tmp_path / "m.onnx").model
    assert chosen(model) == "torch"
    assert "Passed over tensorrt: No engine is built" in caplog.text
    export(checkpoint_path, model, tensorrt=True, overwrite=True)
    assert chosen(model) == "tensorrt"
    monkeypatch.setattr(torch_lanes._CudaLane, "run", lambda *_: 0.0)
    assert chosen(model, markers="DNA") == "cuda"
    assert "Passed over tensorrt: No engine fits" in caplog.text
    assert "does not reproduce" in caplog.text
    monkeypatch.setattr(ort.onnxruntime, "get_available_providers", list)
    assert chosen(model, markers="DNA") == "cpu"
    assert "cpu, although there is a GPU" in caplog.text
    assert len(tensorrt.built) == 1
    with pytest.raises(BackendError, match="does not reproduce"):
        chosen(model, backend="torch")


@pytest.mark.parametrize("name", choice.GPU_BACKENDS)
def test_a_named_gpu_back_end_without_a_gpu_is_an_error(no_gpu, model, slide, tmp_path, name):
    with pytest.raises(BackendError, match="needs an NVIDIA GPU"):
        multivstain.stain(slide, model, tmp_path, backend=name)


def test_onnx_runtime_cannot_fall_back_to_the_cpu_in_silence(gpu, model, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(
        ort, "_session", lambda *_, **__: SimpleNamespace(get_providers=lambda: ["CPUExecutionProvider"])
    )
    with pytest.raises(BackendError, match="cannot load CUDA"):
        multivstain.stain(slide, model.path, tmp_path, backend="cuda")


def test_a_library_that_fails_to_load_is_passed_over(gpu, model, small_slide, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setitem(sys.modules, torch_lanes.__name__, None)
    assert multivstain.stain(small_slide, model.path, tmp_path / "a.tif").backend.startswith("cuda")
    assert "torch cannot start" in caplog.text


def test_without_a_gpu_nothing_heavy_is_imported(small_slide, tmp_path):
    script = "import sys, multivstain; multivstain.stain(sys.argv[1], 'demo', sys.argv[2]); print(*sys.modules)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    loaded = subprocess.check_output([sys.executable, "-c", script, small_slide, tmp_path], env=environment, text=True)
    assert not {"torch", "tensorrt", "pycuda", "dask"} & set(loaded.split())


def test_cpu_lanes_share_a_slide_and_give_the_same_pixels(model, slide, tmp_path, monkeypatch):
    one = multivstain.stain(slide, model, tmp_path / "one.tif", backend="cpu", tile=512)
    run = ort._CpuLane.run
    lanes = []

    def noted_run(lane, window, out):
        lanes.append(id(lane))
        return run(lane, window, out)

    monkeypatch.setattr(ort._CpuLane, "run", noted_run)
    many = multivstain.stain(slide, model, tmp_path / "many.tif", backend="cpu", tile=512, devices="0, 1,2,3,4")
    # The first five runs check the lanes against the reference.
    assert len(set(lanes[5:])) == many.lanes == 5
    np.testing.assert_array_equal(tifffile.imread(many), tifffile.imread(one))


@pytest.mark.parametrize("name", choice.GPU_BACKENDS)
def test_two_gpus_share_a_slide(gpu, tensorrt, model, slide, tmp_path, name):
    cpu = multivstain.stain(slide, model, tmp_path / "cpu.tif", backend="cpu")
    both = multivstain.stain(slide, model.path, tmp_path / "gpu.tif", backend=name, devices=[0, 1], tile=512)
    assert min(gpu.windows_run) > (12 if name == "torch" else 4)
    assert np.abs(tifffile.imread(both).astype(int) - tifffile.imread(cpu)).max() <= 1


@pytest.mark.parametrize(
    ("devices", "message"), [("0,2", "no GPU 2"), ("-1", "--devices"), ("a", "--devices"), ([], "--devices")]
)
def test_bad_devices_are_named(gpu, model, devices, message):
    with pytest.raises(MvsError, match=message):
        Setup.choose(model.file, devices=devices)


def test_windows_shrink_to_fit_the_card(gpu, tmp_path):
    save_checkpoint(random_checkpoint(32), tmp_path / "c.pt")
    model = multivstain.load_model(export(tmp_path / "c.pt", tmp_path / "m.onnx").model)
    sides = {}
    for gigabytes in (80, 8, 2):
        gpu.memory_bytes = gigabytes * 2**30
        driver.find_gpus.cache_clear()
        sides[gigabytes] = Setup.choose(model.file).request.most_side
    assert sides[80] == 4096 + 768 == sides[8] > sides[2]
    # The image in float16 and its transpose are alive together, which is 6 values a pixel. A lane may hold that twice.
    assert 4 * sides[2] ** 2 * 2 * 6 * 2 < 2 * 2**30
    assert Setup.choose(model.file, tile=4096).request.most_side == sides[80]


def test_small_images_get_smaller_windows_unless_the_user_chose(no_gpu, model, contextless_model):
    def tile(side, model=model, **options):
        return 4 * Setup.choose(model.file, **options).fitted_to(Rect.sized(side // 4, side // 4)).layout.step

    assert [tile(side) for side in (300, 2048, 5000, 8192, 100_000)] == [1024, 1024, 2048, 4096, 4096]
    assert tile(300, tile=4096) == 4096
    assert tile(300, contextless_model) == tile(100_000, contextless_model)


def test_many_slides_start_one_back_end(model, small_slide, tmp_path, monkeypatch):
    start = Mock(wraps=choice.start)
    monkeypatch.setattr(choice, "start", start)
    slides = [shutil.copy(small_slide, tmp_path / f"{index}.tif") for index in range(20)]
    results = multivstain.stain_cohort(slides, model.path, tmp_path / "out")
    assert start.call_count == 1
    assert len({result.output for result in results if result.output.exists()}) == 20


def test_windows_are_decoded_while_the_back_end_starts(gpu, model, slide, tmp_path, monkeypatch):
    ahead = threading.Event()
    read_into = window_reader.read_mirrored_into
    start = choice.start

    def read_and_tell(*arguments):
        read_into(*arguments)
        ahead.set()

    monkeypatch.setattr(window_reader, "read_mirrored_into", read_and_tell)
    monkeypatch.setattr(choice, "start", lambda *arguments: ahead.wait(60) and start(*arguments))
    result = multivstain.stain(slide, model.path, tmp_path, backend="cuda", decode="cpu")
    assert ahead.is_set()
    assert tifffile.imread(result).any()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity call")
def test_only_allowed_cores_count():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from multivstain.workers import usable_cores
print(usable_cores())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_the_doctor_times_what_works_and_gives_a_fix_for_the_rest(gpu, model):
    gpu.memory_bytes = 2**30
    found = diagnose(model.path)
    assert ([each.name for each in found.gpus], found.driver_cuda) == (["Simulated"] * 2, "13.2")
    checks = {check.backend: check for check in found.checks}
    assert "mvs-export --tensorrt" in checks.pop("tensorrt").fix
    assert [(check.problem, check.mpx_per_s > 0) for check in checks.values()] == [(None, True)] * 3


def test_a_torch_lane_keeps_its_thread_and_captures_each_shape_once(gpu, model, slide, tmp_path):
    loaded = multivstain.load_model(model.path)
    for name in "abc":
        multivstain.stain(slide, loaded, tmp_path / f"{name}.tif", backend="torch", tile=1024, decode="cpu")
    assert 4 < len(gpu.captures) <= 4 * 4
    assert all(name.startswith("mvs-lane") for name in gpu.captures)


@pytest.mark.parametrize(
    ("failure", "advice"),
    [("cuDNN is unavailable: libcudnn.so.9: No such file", "pip install"), ("Failed to allocate memory", "--tile")],
)
def test_a_failed_run_of_onnx_runtime_gets_the_advice_that_fits(failure, advice):
    with pytest.raises(BackendError, match=advice), ort._explained("Pass a smaller --tile."):
        raise RuntimeError(failure)
