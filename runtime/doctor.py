"""Finding out what this machine can run, and how fast."""

import importlib.metadata
import platform
from dataclasses import dataclass

import numpy as np

from multivstain import __version__
from multivstain.errors import BackendError, MvsError
from multivstain.files import PathLike
from multivstain.geometry import Rect
from multivstain.pretrained import import_timm
from multivstain.runtime.backends import choice
from multivstain.runtime.backends.cuda import driver
from multivstain.runtime.model import Model, load_model
from multivstain.runtime.setup import Setup
from multivstain.workers import usable_cores

_PACKAGES = (
    *("openslide-bin", "tifffile", "numpy", "onnx", "onnxruntime", "onnxruntime-gpu"),
    *("torch", "torchvision", "timm", "tensorrt", "pycuda", "nvidia-nvjpeg", "nvidia-nvjpeg-cu12"),
)
_TIMED_WINDOWS = 3
_LIGHT_GREY = 200


@dataclass(frozen=True)
class Check:
    """The speed is that of the network alone, on one lane, in kept megapixels a second."""

    backend: str
    mpx_per_s: float | None
    problem: str | None
    fix: str | None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    system: str
    cores: int
    gpus: tuple[driver.Gpu, ...]
    driver_cuda: str | None
    checks: list[Check]
    # Of libraries that are installed, and do not work.
    problems: list[str]


def diagnose(model: PathLike | Model = "demo") -> Diagnosis:
    """Start each back end, check it against the model's reference, and time it. No engine is built."""
    loaded = load_model(model)
    gpus = driver.find_gpus()
    versions = {"multi-v-stain": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    checks = [_check(name, loaded) for name in choice.BACKENDS]
    driver_cuda = driver.cuda_version() if gpus else None
    problems = _problems_of_timm() if "timm" in versions else []
    return Diagnosis(versions, platform.platform(), usable_cores(), gpus, driver_cuda, checks, problems)


def _problems_of_timm() -> list[str]:
    try:
        import_timm()
    except MvsError as error:
        return [str(error)]
    return []


def _check(name: str, model: Model) -> Check:
    if name in choice.GPU_BACKENDS and not driver.find_gpus():
        extra = "tensorrt" if name == "tensorrt" else "gpu"
        return Check(
            name, None, "No NVIDIA GPU was found.", f'With one, install its driver, then: pip install ".[{extra}]"'
        )
    try:
        return Check(name, _measure_mpx_per_s(name, model), None, None)
    except BackendError as error:
        problem, _, fix = str(error).rpartition("\n")
        return Check(name, None, problem, fix)


def _measure_mpx_per_s(name: str, model: Model) -> float:
    """Start and check that back end, and time it on a blank window of the default size."""
    setup = Setup.choose(model.file, backend=name)
    extent = Rect.sized(setup.layout.step, setup.layout.step)
    window = setup.layout.largest_window(extent)
    shape = setup.largest_input(extent)
    runner = choice.start_checked(name, setup.request, shape, named=False)
    tail = setup.request.tail
    host_bytes = runner.backend.host_bytes
    pixels = host_bytes(3 * shape[0] * shape[1]).reshape(*shape, 3)
    pixels.fill(_LIGHT_GREY)
    out = host_bytes(len(tail.channels) * window.area * np.dtype(tail.dtype).itemsize)
    values = out.view(tail.dtype).reshape(-1, *window.shape)
    runs = [runner.run(pixels, values) for _ in range(_TIMED_WINDOWS)]
    fastest_s = min(seconds for _, seconds in runs)
    return extent.area * model.card.geometry.downscale**2 / fastest_s / 1e6
