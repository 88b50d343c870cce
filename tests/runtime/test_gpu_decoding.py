"""Decoding on the GPU gives the CPU's stain, or is not used; and the calls match NVIDIA's headers."""

import ctypes
import importlib.metadata
import re
import shutil
import threading

import numpy as np
import pytest
import simplejpeg
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import damage_tile, write_tiff

import multivstain
from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.runtime.backends import choice
from multivstain.runtime.backends.cuda import driver, nvjpeg
from multivstain.runtime.backends.torch.sampling import sampled
from multivstain.runtime.model import Model
from multivstain.runtime.model_file import ModelFile
from multivstain.runtime.window_reader import Reader
from multivstain.slides.raster import read, read_mirrored_into
from multivstain.slides.readers import jpeg_tiles
from multivstain.slides.readers.jpeg_check import all_sound
from multivstain.slides.resample import Reduced, as_model_input, resampled
from multivstain.slides.sampling import recipe_of
from multivstain.slides.slide import Slide
from multivstain.slides.synthetic import generate_section


@pytest.fixture(scope="module")
def rgb():
    return generate_section(2600, 3700).rgb


@pytest.fixture(scope="module")
def large_slide(rgb, folder):
    return write_tiff(folder / "large.tif", rgb, compression="jpeg")


@pytest.fixture
def stain(model, tmp_path, monkeypatch):
    """With one feeder, and batches of any size, every window after the proof is the GPU's."""
    monkeypatch.setattr("multivstain.runtime.window_reader.FEWEST_TILES", 1)
    monkeypatch.setattr("multivstain.runtime.pipeline._SPARE_ON_GPU", -3)

    def run(slide, backend="cuda", model=model.path, **options):
        result = multivstain.stain(
            slide, model, tmp_path / "a.tif", backend=backend, tile=768, overwrite=True, **options
        )
        return result.decoder, tifffile.imread(result)

    return run


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("torch", {}),
        ("tensorrt", {"tile": (512, 128)}),
        ("cuda", {"tile": (240, 240), "compressionargs": {"outcolorspace": "rgb"}}),
    ],
)
def test_it_gives_the_same_stain(gpu, tensorrt, stain, rgb, tmp_path, backend, options):
    slide = write_tiff(tmp_path / "s.tif", rgb, compression="jpeg", **options)
    decoder, on_cpu = stain(slide, backend, decode="cpu")
    assert decoder == "cpu"
    assert gpu.jpeg.batches_decoded == 0
    decoder, on_gpu = stain(slide, backend)
    assert decoder == "gpu"
    assert gpu.jpeg.batches_decoded >= 6
    np.testing.assert_array_equal(on_gpu, on_cpu)


@pytest.mark.real_gpu
@pytest.mark.skipif(not driver.find_gpus(), reason="needs an NVIDIA GPU")
def test_a_real_gpu_decodes_and_is_close_to_the_cpu(stain, large_slide):
    decoder, on_gpu = stain(large_slide, "auto")
    _, on_cpu = stain(large_slide, "auto", decode="cpu")
    assert decoder == "gpu"
    assert np.abs(on_gpu.astype(int) - on_cpu).mean() < 1


@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [("error", 4, "off by 4 levels"), ("fails_after", 0, "status 4"), ("fails_after", 2, "status 4")],
)
def test_a_wrong_or_failing_decoder_hands_back_to_the_cpu_and_says_so(
    gpu, stain, large_slide, caplog, fault, value, message
):
    setattr(gpu.jpeg, fault, value)
    decoder, pixels = stain(large_slide)
    assert decoder == "cpu"
    assert message in caplog.text
    np.testing.assert_array_equal(pixels, stain(large_slide, decode="cpu")[1])


def test_damage_that_the_gpu_would_not_notice_is_still_an_error(gpu, stain, large_slide, tmp_path):
    # Only windows that lie wholly inside the slide reach this tile.
    damaged = damage_tile(shutil.copy(large_slide, tmp_path / "s.tif"), 9 * 11 + 5, "zeroed end")
    with pytest.raises(SlideError, match="damaged"):
        stain(damaged, tissue="all", skip_stain_check=True)
    assert gpu.jpeg.batches_decoded


def test_only_torch_resamples_on_the_gpu(gpu, stain, large_slide):
    decoder, _ = stain(large_slide, mpp=0.2)
    assert decoder == "cpu"
    assert gpu.jpeg.batches_decoded == 0


def demo():
    """In float32, since a CPU is slow at float16."""
    file = multivstain.load_model("demo").file
    return Model(ModelFile(file.path, file.graph, replace(file.card, float16_safe=False)))


@pytest.mark.parametrize("mpp", [0.25, 0.5, 0.35])
def test_the_shipped_model_is_decoded_on_the_gpu_at_any_magnification(gpu, stain, rgb, tmp_path, mpp):
    slide = write_tiff(tmp_path / "s.tif", rgb[:1901, :1703], mpp, compression="jpeg")
    decoder, on_gpu = stain(slide, "torch", demo())
    _, on_cpu = stain(slide, "torch", demo(), decode="cpu")
    assert decoder == "gpu"
    assert np.percentile(np.abs(on_gpu.astype(int) - on_cpu), 99) <= 1


def test_ndpi_reaches_the_gpu(gpu, stain, data, monkeypatch):
    monkeypatch.setattr("multivstain.runtime.window_reader._LEAST_DEVIATION", 0)
    options = {"mpp": 0.25, "skip_stain_check": True, "tissue": "all"}
    slide = data / "slides/test3-DAPI-2-387.ndpi"
    decoder, on_gpu = stain(slide, "torch", demo(), **options)
    _, on_cpu = stain(slide, "torch", demo(), decode="cpu", **options)
    assert decoder == "gpu"
    assert np.percentile(np.abs(on_gpu.astype(int) - on_cpu), 99) <= 1


@given(mpp=st.floats(0.17, 1.2), left=st.integers(-300, 300), top=st.integers(-300, 300), side=st.integers(1, 400))
def test_sampling_in_torch_equals_the_cpus_reading(odd_slide, mpp, left, top, side):
    with Slide(odd_slide, mpp=mpp) as slide:
        view = resampled(slide.levels[0], (0.5, 0.5))
        rect = Rect.sized(side, side + 7).moved(left, top)
        expected = np.empty((*rect.shape, 3), np.uint8)
        read_mirrored_into(view, rect, expected)
        recipe = recipe_of(view)
        source = torch.from_numpy(read(recipe.tiles, recipe.source_of(rect)))
        sampling = recipe.sampling_of(rect)
    found = sampled(source, sampling) if sampling else source
    assert np.abs(found.numpy().astype(int) - expected).max() <= 3


@pytest.fixture(scope="module")
def odd_slide(rgb, folder):
    return write_tiff(folder / "odd.tif", rgb[:701, :555], compression="jpeg")


@given(place=st.floats(0, 1), length=st.integers(1, 300), garbage=st.binary(max_size=40), which=st.integers(0, 9))
def test_checking_tiles_together_is_as_strict_as_one_by_one(rgb, place, length, garbage, which):
    jpegs = [simplejpeg.encode_jpeg(rgb[:64, 64 * i : 64 * i + 64].copy(), colorsubsampling="420") for i in range(10)]
    assert all_sound(jpegs, Rect.sized(64, 64))
    start = int(place * len(jpegs[which]))
    jpegs[which] = jpegs[which][:start] + garbage + jpegs[which][start + length :]
    if all_sound(jpegs, Rect.sized(64, 64)):
        assert simplejpeg.decode_jpeg(jpegs[which], strict=True).shape == (64, 64, 3)


def test_tiles_are_checked_while_the_back_end_starts(gpu, stain, large_slide, monkeypatch):
    checked = []
    ahead = threading.Event()
    work_ahead = Reader.work_ahead
    start = choice.start

    def note_whether_late(jpegs, _):
        checked.extend([ahead.is_set()] * len(jpegs))
        return True

    def work_ahead_and_tell(*given, **named):
        work_ahead(*given, **named)
        ahead.set()

    monkeypatch.setattr(jpeg_tiles, "all_sound", note_whether_late)
    monkeypatch.setattr(Reader, "work_ahead", work_ahead_and_tell)
    monkeypatch.setattr(choice, "start", lambda *given: ahead.wait(60) and start(*given))
    assert stain(large_slide)[0] == "gpu"
    assert checked == [False] * 11 * 15


def header(package, name):
    try:
        (file,) = [file for file in importlib.metadata.files(package) if file.name == name]
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {package}")
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", file.read_text("utf-8"), flags=re.DOTALL)


def size_in_c(declaration):
    wide = r"\*|size_t|CUdeviceptr|CUcontext|CUstream|CUevent|CUarray|cudaStream_t|Handle_t|State_t"
    return 8 if re.search(wide, declaration) else 4


@pytest.mark.parametrize(
    ("package", "name", "signatures"),
    [("nvidia-cuda-runtime", "cuda.h", driver.SIGNATURES), ("nvidia-nvjpeg", "nvjpeg.h", nvjpeg.SIGNATURES)],
)
def test_signatures_match_the_header(package, name, signatures):
    text = header(package, name)
    for symbol, types in signatures.items():
        function = symbol.removesuffix("_v2")
        assert bool(re.search(rf"define {function} .*{function}_v2", text)) == (symbol != function), symbol
        parameters = re.search(rf"API {function}\s*\((.*?)\);", text, re.DOTALL)[1].split(",")
        assert list(map(ctypes.sizeof, types)) == list(map(size_in_c, parameters)), symbol


def test_structures_and_constants_match_the_headers():
    copy = re.search(
        r"struct CUDA_MEMCPY2D_st {(.*?)} CUDA_MEMCPY2D_v2", header("nvidia-cuda-runtime", "cuda.h"), re.DOTALL
    )
    fields = [(re.findall(r"\w+", field)[-1], size_in_c(field)) for field in copy[1].split(";")[:-1]]
    assert [(name, ctypes.sizeof(kind)) for name, kind in driver.Copy2D._fields_] == fields
    text = header("nvidia-nvjpeg", "nvjpeg.h")
    for name, value in nvjpeg.CONSTANTS.items():
        assert eval(re.search(rf"{name}[\s=]+([\d<]+)", text)[1]) == value
    assert nvjpeg.library().nvjpegDecodeBatched.argtypes


def test_decoding_at_half_size_equals_halving_up_to_an_odd_edge(odd_slide):
    with Slide(odd_slide) as slide:
        half = as_model_input(slide.levels[0], multivstain.load_model("demo").card.geometry)
        found, expected = (read(view, view.extent).astype(int) for view in (half, Reduced(slide.levels[0], 2)))
    assert isinstance(half, jpeg_tiles.Halved)
    assert np.abs(found - expected).mean() < 1.5
    assert np.abs(found - expected).max() < 30
