"""Building TensorRT engines, and keeping them for as long as they fit."""

import hashlib
import logging
import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from multivstain.errors import BackendError
from multivstain.files import written_whole
from multivstain.runtime.backends.cuda.driver import find_gpus
from multivstain.runtime.backends.interface import Request
from multivstain.runtime.graph.prepare import prepared

INSTALL = 'pip install ".[tensorrt]"'
# For each lane. Unlimited, one layer may claim all of the card.
_WORKSPACE_BYTES = 2**30

log = logging.getLogger(__name__)


class Key(msgspec.Struct, frozen=True):
    """All that an engine is tied to, but for its size."""

    model_hash: str
    tensorrt: str
    gpu: str
    channels: tuple[int, ...]
    uint8: bool


class Label(msgspec.Struct, frozen=True):
    """Stored beside the engine, which stays a plain plan that TensorRT's own tools read."""

    key: Key
    most_side: int
    sha256: str
    batch: int = 1


def tensorrt() -> Any:
    try:
        return import_module("tensorrt")
    except ImportError as error:
        raise BackendError(f"TensorRT cannot be imported: {error}.\nIn the project's folder, run: {INSTALL}") from error


@cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return tensorrt().Logger(tensorrt().Logger.ERROR)


def beside(model_path: Path) -> Path:
    return model_path.with_suffix(".engine")


def cache_folder() -> Path:
    return Path(os.environ.get("MVS_CACHE") or platformdirs.user_cache_path("multi-v-stain")) / "engines"


def any_exists(request: Request) -> bool:
    """Whether it is worth importing TensorRT to look further."""
    return beside(request.model.path).exists() or any(cache_folder().glob(f"{request.model.hash[:16]}-*.engine"))


def find(request: Request, gpu: int) -> bytes | None:
    """A whole engine that fits the request, from beside the model or from the cache."""
    key = _key(request, gpu)
    for path in (beside(request.model.path), _cached(key)):
        try:
            label = msgspec.json.decode(_label_path(path).read_bytes(), type=Label)
            if label.key == key and label.most_side >= request.most_side and label.batch >= request.batch:
                plan = path.read_bytes()
                if hashlib.sha256(plan).hexdigest() == label.sha256:
                    return plan
        except OSError, msgspec.DecodeError:
            continue
    return None


def build(request: Request, gpu: int, path: Path | None = None) -> bytes:
    """Build for the current GPU, which is number `gpu`, and store the engine at `path` or in the cache."""
    key = _key(request, gpu)
    path = path or _cached(key)
    log.info("Building a TensorRT engine, which can take minutes. It is kept as %s.", path)
    with written_whole(path, overwrite=True) as partial:
        plan = _plan(request)
        partial.write_bytes(plan)
    # Until the label follows, the old one's checksum does not match, so no reader takes a mixed pair.
    with written_whole(_label_path(path), overwrite=True) as partial:
        label = Label(key, request.most_side, hashlib.sha256(plan).hexdigest(), request.batch)
        partial.write_bytes(msgspec.json.encode(label))
    return plan


def _key(request: Request, gpu: int) -> Key:
    name = next((found.name for found in find_gpus() if found.index == gpu), "none")
    return Key(request.model.hash, tensorrt().__version__, name, request.tail.channels, request.tail.uint8)


def _cached(key: Key) -> Path:
    key_hash = hashlib.sha256(msgspec.json.encode(key)).hexdigest()
    return cache_folder() / f"{key.model_hash[:16]}-{key_hash[:16]}.engine"


def _label_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def _plan(request: Request) -> bytes:
    """The network is strongly typed, so its precision is the graph's own, in TensorRT 10 and 11 alike."""
    trt = tensorrt()
    card = request.model.card
    try:
        builder = trt.Builder(logger())
    except (TypeError, RuntimeError) as error:
        raise BackendError(
            "TensorRT cannot start.\nBuild on the machine with the GPU; mvs-doctor checks it."
        ) from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    graph = prepared(request.model.graph, request.tail, half=card.float16_safe)
    # By the path it finds any weights that lie beside the model.
    if not parser.parse(graph.SerializeToString(), str(request.model.path)):
        raise BackendError(f"TensorRT cannot read the model: {parser.get_error(0)}\nChoose another --backend.")
    least_side = card.geometry.least_side + card.geometry.context
    smallest = (1, least_side, least_side, 3)
    largest = (request.batch, request.most_side, request.most_side, 3)
    profile = builder.create_optimization_profile()
    # The middle shape is the one that the engine is tuned for.
    profile.set_shape(network.get_input(0).name, smallest, largest, largest)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    if not card.float16_safe:
        # TensorFloat-32 rounds as coarsely as the float16 that export found unsafe.
        config.clear_flag(trt.BuilderFlag.TF32)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise BackendError("TensorRT could not build an engine.\nPass a smaller --tile, or choose another --backend.")
    return bytes(plan)
