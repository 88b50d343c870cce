"""Networks with small fixed windows: their batches, their blocks and their seams."""

import numpy as np
import onnx
import pytest
import tifffile
from support import write_tiff

import multivstain
from multivstain.export import large
from multivstain.export.exporting import export
from multivstain.runtime import batching
from multivstain.runtime.backends import ort
from multivstain.runtime.backends.cuda import driver
from multivstain.slides.synthetic import generate_section

CARD = "markers = ['R', 'G', 'B']\ninput_mpp = 1\ninput_range = [0, 1]\noutput_range = [0, 1]\n"
# Each pixel is halfway between itself and its window's mean, so it shows which windows it came from.
HALFWAY = """(float[N,3,64,64] x) => (float[N,3,64,64] y) <float half = {0.5}> {
    mean = GlobalAveragePool(x)  total = Add(x, mean)  y = Mul(total, half) }"""
MEAN = "(float[N,3,16,16] x) => (float[N,3] y) { mean = GlobalAveragePool(x)  y = Flatten(mean) }"


def wrapped(folder, graph, card="", **options):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> theirs {graph}'), folder / "f.onnx")
    (folder / "card.toml").write_text(CARD + card)
    return multivstain.load_model(
        export(folder / "f.onnx", folder / "m.onnx", card=folder / "card.toml", **options).model
    )


def blended_by_hand(rgb):
    """Windows of 64 px lie 48 apart, from 16 px before the corner, and fade over their overlap by a smoothstep."""
    height, width = rgb.shape[:2]
    padded = np.pad(rgb / 255, [(16, 64), (16, 64), (0, 0)], "reflect")
    share = (np.arange(16) + 0.5) / 16
    rising = share**2 * (3 - 2 * share)
    along = np.concatenate([rising, np.ones(32), rising[::-1]])
    total = np.zeros_like(padded)
    for y in range(0, height + 16, 48):
        for x in range(0, width + 16, 48):
            window = padded[y : y + 64, x : x + 64]
            total[y : y + 64, x : x + 64] += np.outer(along, along)[..., None] * (window + window.mean((0, 1))) / 2
    return total[16:-64, 16:-64].transpose(2, 0, 1)


@pytest.fixture
def batches(monkeypatch):
    """The number of windows in each call to a CPU's lane."""
    sizes = []
    run = ort._CpuLane.run
    monkeypatch.setattr(
        ort._CpuLane, "run", lambda lane, pixels, out: sizes.append(len(pixels)) or run(lane, pixels, out)
    )
    return sizes


@pytest.mark.parametrize("band", [96, 11])
def test_windows_run_in_batches_and_once_however_many_blocks_they_reach(section, tmp_path, monkeypatch, batches, band):
    monkeypatch.setattr(batching, "_BAND_WINDOWS", band)
    model = wrapped(tmp_path, HALFWAY)
    rgb = section.rgb[:1100, :1300]
    model.predict(rgb[:9, :9], 1, backend="cpu")
    batches.clear()
    assert np.abs(model.predict(rgb, 1, backend="cpu") - blended_by_hand(rgb)).max() < 1e-5
    # With narrow bands, one column of windows lies in both.
    # Only windows that reach into two bands may run twice.
    assert sum(batches) == 24 * 28 if band == 96 else 24 * 28 < sum(batches) <= 24 * 29
    assert sorted(batches)[1] == 32


@pytest.mark.parametrize("backend", ["torch", "cuda", "tensorrt", pytest.param("auto", marks=pytest.mark.real_gpu)])
def test_a_gpu_takes_batches_too(request, section, tmp_path, backend):
    if backend != "auto":
        request.getfixturevalue("tensorrt" if backend == "tensorrt" else "gpu")
    elif not driver.find_gpus():
        pytest.skip("needs an NVIDIA GPU")
    model = wrapped(tmp_path, HALFWAY)
    rgb = section.rgb[:1100, :1300]
    assert np.abs(model.predict(rgb, 1, backend=backend) - blended_by_hand(rgb)).max() < 1 / 255
    assert backend == "auto" or 0 < sum(request.getfixturevalue("gpu").windows_run) < 30


def test_a_graph_that_mixes_the_windows_of_a_batch_gets_them_one_at_a_time(section, tmp_path):
    mixing = HALFWAY.replace("GlobalAveragePool(x)", "ReduceMean(x, axes)").replace(
        "<float", "<int64[3] axes = {0, 2, 3}, float"
    )
    model = wrapped(tmp_path, mixing)
    assert not model.file.takes_batches
    assert np.abs(model.predict(section.rgb[:200, :300], 1) - blended_by_hand(section.rgb[:200, :300])).max() < 1e-5


@pytest.mark.parametrize("step", [4, 16])
def test_a_vector_is_the_pixel_in_the_middle_of_its_window_and_glass_is_skipped(tmp_path, step):
    model = wrapped(tmp_path, MEAN, "vector = true\noutput_mpp = 2", output_mpp=step)
    rgb = np.pad(generate_section(320, 256).rgb, [(0, 0), (0, 960), (0, 0)], constant_values=244)
    stain = multivstain.stain(write_tiff(tmp_path / "a.tif", rgb, 1), model, tmp_path, skip_stain_check=True)
    padded = np.pad(rgb, [((16 - step) // 2,) * 2] * 2 + [(0, 0)], "reflect")
    expected = np.lib.stride_tricks.sliding_window_view(padded, (16, 16), (0, 1))[::step, ::step].mean(axis=(3, 4))
    found = tifffile.imread(stain).transpose(1, 2, 0)
    assert stain.mpp == (step, step)
    assert np.abs(found - expected)[:, : 320 // step].max() <= 0.51
    assert not found[:, 800 // step :].any()


def test_weights_beside_the_graph_serve_every_back_end(gpu, section, tmp_path, monkeypatch):
    monkeypatch.setattr(large, "MOST_INSIDE", 1000)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> theirs (float[N,3,64,64] x) => (float[N,3,64,64] y) { y = Mul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 64), 0.5, np.float32), "w"))
    onnx.save(model, tmp_path / "f.onnx", save_as_external_data=True)
    (tmp_path / "card.toml").write_text(CARD)
    exported = export(tmp_path / "f.onnx", tmp_path / "m.onnx", card=tmp_path / "card.toml")
    assert exported.float16_safe
    assert (tmp_path / "m.onnx.data").stat().st_size == 4 * 64 * 64
    rgb = section.rgb[:100, :100]
    for backend in ("cpu", "torch", "cuda"):
        found = multivstain.load_model(exported.model).predict(rgb, 1, backend=backend)
        assert np.abs(found - rgb.transpose(2, 0, 1) / 510).max() < 1 / 255
