"""Naming the output of each slide."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from multivstain.errors import MvsError
from multivstain.files import PathLike, bare_name

ENDING = ".ome.tif"
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".tf2")

# File systems take 255, and endings such as .ome.tif.partial need the rest.
_MOST_BYTES = 230


def is_folder(out: PathLike) -> bool:
    """Whether `out` means a folder, and not one TIFF file."""
    target = Path(out)
    if os.fspath(out).endswith(("/", os.sep)) or target.is_dir() or not target.suffix:
        return True
    if target.suffix.lower() not in TIFF_SUFFIXES:
        raise MvsError(
            f"The output is an OME-TIFF, not {target.suffix}.\nEnd -o with .ome.tif, or with / for a folder."
        )
    return False


def output_path(slide: Path, out: PathLike) -> Path:
    if is_folder(out):
        return Path(out, _fitting(_name_of(slide)) + ENDING)
    return Path(out)


def distinct_names(paths: Mapping[str, Path], taken: Iterable[str] = ()) -> dict[str, str]:
    """By key: each path's own name, or where that is shared, one with its folder, its ending or a hash of its key."""

    def choices(key: str, path: Path) -> list[str]:
        name = _name_of(path)
        digest = hashlib.sha256(os.fsencode(key)).hexdigest()[:10]
        names = [name, f"{path.absolute().parent.name}_{name}", f"{name}_{path.suffix[1:]}", f"{name}_{digest}"]
        return list(map(_fitting, names))

    offered = {key: choices(key, path) for key, path in paths.items()}
    # Windows and macOS ignore letter case in file names.
    uses = Counter(name.casefold() for name in chain(taken, *offered.values()))
    chosen = {}
    for key, names in offered.items():
        unshared = [name for name in names if uses[name.casefold()] == 1]
        chosen[key] = unshared[0] if unshared else names[-1]
    return chosen


def _name_of(path: Path) -> str:
    is_named_as_file = path.suffix.lower() == ".zarr" or not os.path.isdir(path)  # noqa: PTH112  # It never raises.
    return bare_name(path) if is_named_as_file else path.resolve().name


def _fitting(name: str) -> str:
    """A long name is cut, and ends in a hash of all of it."""
    encoded = os.fsencode(name)
    if len(encoded) <= _MOST_BYTES:
        return name
    digest = hashlib.sha256(encoded).hexdigest()[:10]
    start = encoded[: _MOST_BYTES - len(digest) - 1].decode(errors="ignore")
    return f"{start}_{digest}"
