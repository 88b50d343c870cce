"""An H&E image of any kind, whole slide or region, as rasters: one for each level."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from isal import isal_zlib
from openslide import lowlevel

from multivstain.card import Colour
from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.checks.pixel_size import checked_mpp, is_plausible
from multivstain.slides.multiplex import read_array
from multivstain.slides.raster import ArrayRaster, Mpp, Raster, Rgb, read
from multivstain.slides.readers import signatures
from multivstain.slides.readers.bit_depth import Samples
from multivstain.slides.readers.opened import Scan, check_decodable, decoding, not_colour, not_supported
from multivstain.slides.readers.openslide import open_vendor
from multivstain.slides.readers.tiff import check_headers, open_tiff, suits_openslide

_FINGERPRINT_SAMPLES = 64
_SAMPLE_BYTES = 16384
_CHECKSUM_BYTES = 2**22

# What tifffile finds wrong with a file reaches the user as our own error.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Slide:
    """Use it as a context manager. Opening reads only headers.

    `mpp` replaces the pixel size that the file states, and comes from `option`. A region that states none has one if
    it is known to show `field_um`. With the `colour` "srgb", an embedded profile is applied.
    """

    def __init__(
        self,
        path: Path,
        *,
        mpp: float | None = None,
        colour: Colour = "raw",
        field_um: tuple[float, float] | None = None,
        option: str = "--mpp",
    ) -> None:
        self.path = path
        self._colour = colour
        self._given_mpp = mpp
        self._field_um = field_um
        self._option = option
        with ExitStack() as stack, decoding(path):
            self._scan = _open(path, stack)
            self._states = _states_of(self._scan.files)
            self._stack = stack.pop_all()
        self.bounds = self._scan.bounds
        self.scanner = self._scan.scanner
        self.files = self._scan.files
        self.whole = self._scan.whole or self.bounds
        self.objective = self._scan.objective

    def __enter__(self) -> Slide:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @property
    def states_sound_size(self) -> bool:
        return self._scan.claimed_mpp is not None and is_plausible(self._scan.claimed_mpp)

    @cached_property
    def mpp(self) -> Mpp:
        claimed = self._scan.claimed_mpp
        field = self._field_um
        if field and not self.states_sound_size:
            claimed = field[0] / self.bounds.width, field[1] / self.bounds.height
        return checked_mpp(claimed, self._given_mpp, name=str(self.path), option=self._option)

    @cached_property
    def levels(self) -> list[Raster]:
        """Finest first."""
        with decoding(self.path):
            levels = self._scan.levels(self.mpp)
            profile = None if self._colour == "raw" else self._scan.profile()
        if not profile:
            return levels
        from multivstain.slides.readers.icc import in_srgb

        return in_srgb(levels, profile, self.path)

    def fingerprint(self, file: Path | None = None) -> str:
        """Tells slides apart at once: a hash of a file's size, OpenSlide's quick hash, and 1 MB from all over it."""
        file = file or self.files[0]
        size = file.stat().st_size
        digest = hashlib.sha256(f"{size} {self._scan.quickhash}".encode())
        with decoding(file), file.open("rb") as stream:
            for index in range(_FINGERPRINT_SAMPLES):
                stream.seek(max(0, size - _SAMPLE_BYTES) * index // (_FINGERPRINT_SAMPLES - 1))
                digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def checksum(self) -> str:
        """The CRC-32 of every byte, which shows any change to the slide."""
        crc = 0
        buffer = memoryview(bytearray(_CHECKSUM_BYTES))
        for file in self.files:
            with decoding(file), file.open("rb", buffering=0) as stream:
                while count := stream.readinto(buffer):
                    crc = isal_zlib.crc32(buffer[:count], crc)
        return f"{crc:08x}"

    def stamp(self) -> str:
        """A hash of the files' sizes and times. While it stays the same, the checksum need not be read again."""
        states = _sizes_and_times(self._states)
        return hashlib.sha256(f"{self.fingerprint()} {states}".encode()).hexdigest()[:16]

    def check_unchanged(self, checksum: str | None = None) -> None:
        """Since it was opened. An earlier `checksum` also shows a copy over it that kept its size and time."""
        with decoding(self.path):
            states = _states_of(self.files)
        is_rewritten = _sizes_and_times(states) != _sizes_and_times(self._states)
        is_touched = states != self._states
        if is_rewritten or (is_touched and checksum and checksum != self.checksum()):
            raise SlideError(f"{self.path} changed while it was being read.\nWait until it is whole, and try again.")


class _State(NamedTuple):
    size: int
    written_ns: int
    touched_ns: int


def _states_of(files: Sequence[Path]) -> list[_State]:
    return [_State(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(Path.stat, files)]


def _sizes_and_times(states: Sequence[_State]) -> list[tuple[int, int]]:
    return [(state.size, state.written_ns) for state in states]


def read_rgb(path: Path, colour: Colour = "raw") -> Rgb:
    """All of a region, whatever its pixel size."""
    with Slide(path, mpp=1, colour=colour) as slide:
        check_decodable(path, slide.bounds.area)
        finest = slide.levels[0]
        return finest.pixels if isinstance(finest, ArrayRaster) else read(finest, finest.extent)


def _open(path: Path, stack: ExitStack) -> Scan:
    """The other readers' libraries are imported only for a file that needs them."""
    if not path.exists():
        raise SlideError(f"There is no file {path}.\nGive the path of a slide, such as an .svs or .ndpi file.")
    try:
        start = b"" if path.is_dir() else signatures.start_of(path)
    except OSError as error:
        raise SlideError(f"Cannot read {path}: {error.strerror}.\nCheck its permissions, and the drive.") from error
    if signatures.is_zarr(path):
        from multivstain.slides.readers.ome_zarr import open_zarr

        return open_zarr(path)
    if path.suffix.lower() == ".vsi":
        # It is a TIFF, which holds only the overview.
        raise not_supported(path, signatures.FOREIGN[".vsi"])
    if path.is_dir() or signatures.is_dicom(path):
        from multivstain.slides.readers.dicom import open_dicom

        return open_dicom(path, stack)
    vendor = lowlevel.detect_vendor(path)
    if start.startswith(signatures.TIFF) and vendor in (None, "generic-tiff", "aperio"):
        tiff = stack.enter_context(tifffile.TiffFile(path))
        check_headers(path, tiff)
        if not vendor or not suits_openslide(tiff):
            return open_tiff(path, tiff, stack)
        tiff.close()
    if vendor:
        return open_vendor(path, stack)
    if path.suffix.lower() == ".npy":
        return _open_array(path)
    from multivstain.slides.readers.pictures import open_picture

    return open_picture(path, start, stack)


def _open_array(path: Path) -> Scan:
    values = read_array(path)
    if values.ndim == 3 and len(values) == 3:
        values = np.moveaxis(values, 0, -1)
    if values.ndim != 3 or values.shape[2] != 3:
        raise not_colour(path)
    rgb = np.ascontiguousarray(Samples.judged_by(values, path, alpha=False).as_rgb(values))
    height, width, _ = rgb.shape
    return Scan(
        files=[path],
        bounds=Rect.sized(width, height),
        claimed_mpp=None,
        levels=lambda mpp: [ArrayRaster(rgb, mpp)],
        profile=lambda: None,
    )
