"""Naming the output of each slide."""

import os
from collections.abc import Sequence
from pathlib import Path

from multivstain.errors import MvsError
from multivstain.files import PathLike

_TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")


def output_paths(slides: Sequence[PathLike], out: PathLike) -> list[Path]:
    """`out` is one TIFF file, or a folder in which each stain takes its slide's name."""
    target = Path(out)
    if not (os.fspath(out).endswith(("/", os.sep)) or target.is_dir() or not target.suffix):
        if target.suffix.lower() not in _TIFF_SUFFIXES:
            raise MvsError(
                f"The output is an OME-TIFF, not {target.suffix}.\nEnd -o with .ome.tif, or with / for a folder."
            )
        if len(slides) > 1:
            raise MvsError(f"{len(slides)} slides cannot share the file {target}.\nGive -o a folder.")
        return [target]
    paths = [target / f"{Path(slide).stem.removesuffix('.ome')}.ome.tif" for slide in slides]
    # Windows and macOS ignore letter case in file names.
    owners: dict[str, int] = {}
    for index, path in enumerate(paths):
        if (first := owners.setdefault(path.name.casefold(), index)) != index:
            raise MvsError(
                f"{slides[first]} and {slides[index]} would both be written to {path}.\n"
                "Stain them into separate folders."
            )
    return paths
