"""Decoding a window's JPEG tiles on a GPU, in one batch, to a plain address on any back end's stream."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from multivstain.errors import BackendError
from multivstain.geometry import Rect
from multivstain.runtime.backends.cuda.driver import DriverDevice, copy_rows
from multivstain.runtime.backends.cuda.streams import Buffer
from multivstain.slides.sampling import Sampling

# A smaller batch is decoded by one thread of the CPU, while its lane waits.
FEWEST_TILES = 51

CONSTANTS = {
    "NVJPEG_BACKEND_GPU_HYBRID": 2,
    "NVJPEG_OUTPUT_RGBI": 5,
    "NVJPEG_OUTPUT_UNCHANGEDI": 10,
    "NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION": 32,
}
SIGNATURES: dict[str, list[Any]] = {
    "nvjpegCreateEx": [c_int, c_void_p, c_void_p, c_uint, POINTER(c_void_p)],
    "nvjpegDestroy": [c_void_p],
    "nvjpegJpegStateCreate": [c_void_p, POINTER(c_void_p)],
    "nvjpegJpegStateDestroy": [c_void_p],
    "nvjpegDecodeBatchedInitialize": [c_void_p, c_void_p, c_int, c_int, c_int],
    "nvjpegDecodeBatched": [c_void_p] * 6,
}
# nvjpegImage_t: an address and a pitch for each of four planes, of which interleaved output uses the first.
IMAGE = np.dtype([("channel", np.uintp, 4), ("pitch", np.uintp, 4)])


class DecoderError(BackendError):
    """The GPU cannot decode these tiles. The CPU still can."""


@dataclass(frozen=True)
class Mosaic:
    """JPEG tiles of one size that fill `columns` columns row by row, and the part of them that is wanted."""

    jpegs: Sequence[bytes]
    tile: Rect
    columns: int
    ycbcr: bool
    wanted: Rect
    interpolates_chroma: bool = True


@cache
def library() -> Any:
    try:
        found = import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvjpeg")
        loaded = ctypes.CDLL(found.abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise DecoderError('nvJPEG is not installed (pip install ".[gpu]")') from error
    for name, arguments in SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    return loaded


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise DecoderError(f"{name} returned status {status}")


def _destroy(handle: c_void_p, state: c_void_p) -> None:
    _call("nvjpegJpegStateDestroy", state)
    _call("nvjpegDestroy", handle)


class Decoder:
    """Serves one stream, which must be idle when `decode` is called, and keep the mosaic alive until it is again."""

    def __init__(self, gpu: int, *, interpolates_chroma: bool) -> None:
        self.device = DriverDevice(gpu)
        self._tiles = Buffer(self.device)
        # The number of tiles and the output format that nvJPEG is initialised for.
        self._batch = (0, 0)
        self._handle = c_void_p()
        self._state = c_void_p()
        backend = CONSTANTS["NVJPEG_BACKEND_GPU_HYBRID"]
        flags = CONSTANTS["NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION"] if interpolates_chroma else 0
        with self.device.current():
            _call("nvjpegCreateEx", backend, None, None, flags, byref(self._handle))
            _call("nvjpegJpegStateCreate", self._handle, byref(self._state))
        self.device.release_with(self, partial(_destroy, self._handle, self._state))

    def decode(self, mosaic: Mosaic, address: int, stream: int) -> None:
        """Tiles are decoded side by side, and the wanted part is then copied once."""
        count = len(mosaic.jpegs)
        tile = mosaic.tile
        wanted = mosaic.wanted
        pitch = 3 * tile.width * mosaic.columns
        # Asked for RGB, nvJPEG would convert samples that already are.
        output = CONSTANTS["NVJPEG_OUTPUT_RGBI" if mosaic.ycbcr else "NVJPEG_OUTPUT_UNCHANGEDI"]
        with self.device.current():
            start = self._tiles.holding(3 * tile.area * count)
            rows, columns = np.divmod(np.arange(count), mosaic.columns)
            images = np.zeros(count, IMAGE)
            images["channel"][:, 0] = start + rows * tile.height * pitch + columns * tile.width * 3
            images["pitch"][:, 0] = pitch
            data = (c_char_p * count)(*mosaic.jpegs)
            sizes = (c_size_t * count)(*map(len, mosaic.jpegs))
            # A failed batch, like one of another size, needs initialising again.
            previous = self._batch
            self._batch = (0, 0)
            if previous != (count, output):
                _call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, output)
            _call("nvjpegDecodeBatched", self._handle, self._state, data, sizes, images.ctypes.data, stream)
            self._batch = count, output
            corner = start + wanted.top * pitch + wanted.left * 3
            copy_rows(
                address, corner, source_pitch=pitch, row_bytes=3 * wanted.width, rows=wanted.height, stream=stream
            )


class Decoders:
    """One for each stream and kind of work. They are slow to make, so they outlive a slide."""

    def __init__(self) -> None:
        self._decoders: dict[tuple[int, int, bool], Decoder] = {}

    def decode(self, mosaic: Mosaic, address: int, gpu: int, stream: int) -> None:
        key = gpu, stream, mosaic.interpolates_chroma
        if key not in self._decoders:
            self._decoders[key] = Decoder(gpu, interpolates_chroma=mosaic.interpolates_chroma)
        self._decoders[key].decode(mosaic, address, stream)


@dataclass(frozen=True)
class Compressed:
    """A window that a lane is to decode."""

    mosaic: Mosaic
    sampling: Sampling | None
    decoders: Decoders

    @property
    def shape(self) -> tuple[int, int, int]:
        return (len(self.sampling.rows), len(self.sampling.columns), 3) if self.sampling else self.decoded_shape

    @property
    def decoded_shape(self) -> tuple[int, int, int]:
        return *self.mosaic.wanted.shape, 3

    def decode_to(self, address: int, gpu: int, stream: int) -> None:
        self.decoders.decode(self.mosaic, address, gpu, stream)
