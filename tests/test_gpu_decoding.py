"""Decoding on the GPU gives the CPU's stain, or is not used; and the calls match NVIDIA's headers."""

import ctypes
import importlib.metadata
import re
import shutil

import numpy as np
import pytest
import tifffile
from support import damage_tile, write_tiff

import multivstain
from multivstain.errors import SlideError
from multivstain.runtime.backends import driver, nvjpeg
from multivstain.slides.synthetic import generate_section


@pytest.fixture(scope="module")
def rgb():
    return generate_section(2600, 3700).rgb


@pytest.fixture(scope="module")
def large_slide(rgb, folder):
    return write_tiff(folder / "large.tif", rgb, compression="jpeg")


@pytest.fixture
def stain(model, tmp_path, monkeypatch):
    """With one feeder and no reading ahead, every window after the proof is the GPU's."""
    monkeypatch.setattr("multivstain.runtime.pipeline._READ_AHEAD_BYTES", 0)
    monkeypatch.setattr("multivstain.runtime.pipeline._SPARE_ON_GPU", -3)

    def run(slide, backend="cuda", **options):
        result = multivstain.stain(
            slide, model.path, tmp_path / "a.tif", backend=backend, tile=768, overwrite=True, **options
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
    on_cpu = stain(slide, backend, decode="cpu")
    assert (on_cpu[0], gpu.jpeg.batches_decoded) == ("cpu", 0)
    on_gpu = stain(slide, backend)
    assert on_gpu[0] == "gpu"
    assert gpu.jpeg.batches_decoded >= 6
    np.testing.assert_array_equal(on_gpu[1], on_cpu[1])


@pytest.mark.real_gpu
@pytest.mark.skipif(not driver.find_gpus(), reason="needs an NVIDIA GPU")
def test_a_real_gpu_decodes_and_is_close_to_the_cpu(stain, large_slide):
    (decoder, on_gpu), (_, on_cpu) = (stain(large_slide, "auto", decode=decode) for decode in ("auto", "cpu"))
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


def test_a_resampled_slide_is_decoded_on_the_cpu(gpu, stain, large_slide):
    assert (stain(large_slide, mpp=0.2)[0], gpu.jpeg.batches_decoded) == ("cpu", 0)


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
