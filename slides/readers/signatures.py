"""Telling a file's format by its first bytes, because names mislead."""

import os
from pathlib import Path

TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# No library here reads these, so they are known by name alone.
FOREIGN = {
    ".vsi": "Olympus",
    ".isyntax": "Philips",
    ".i2syntax": "Philips",
    ".kfb": "KFBIO",
    ".sdpc": "Sqray",
    ".nd2": "Nikon",
    ".lif": "Leica",
    ".czi": "Zeiss",
    ".jp2": "JPEG 2000",
}


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)


def is_dicom(path: Path) -> bool:
    try:
        return path.is_file() and start_of(path)[128:] == b"DICM"
    except OSError:
        return False


def is_zarr(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in (".zgroup", "zarr.json"))  # noqa: PTH113  # It never raises.
