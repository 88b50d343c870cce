"""The files of one slide's analysis, and the two of them that are read again: its summary and its drawing."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import msgspec
import numpy as np
import shapely
from numpy.typing import NDArray

from multivstain.analysis.cells.outlines import Outlines
from multivstain.analysis.slide.areas import Line
from multivstain.analysis.slide.gating import Gates
from multivstain.errors import MvsError
from multivstain.slides.output.metadata import Provenance
from multivstain.slides.regions.annotations import Annotation

SUMMARY = "summary.json"
REGIONS = "regions.csv"
ANNDATA = "cells.h5ad"
CSV = "cells.csv"
GEOJSON = "cells.geojson"
AGGREGATES = "aggregates.geojson"
PROFILE = "profile.csv"
TRUST_MAP = "trust.ome.tif"
DRAWING = "drawing.npz"
THUMBNAIL = "thumbnail.jpg"
REPORT = "report.html"
FILES = (SUMMARY, REGIONS, ANNDATA, CSV, GEOJSON, AGGREGATES, PROFILE, TRUST_MAP, DRAWING, THUMBNAIL, REPORT)

_OUTLINE_PARTS = ("anchors", "offsets", "starts")


@dataclass(frozen=True)
class Analysis:
    """`regions` are the lines of regions.csv, the whole slide's first. `digest` stands for all inputs and options."""

    folder: str
    cells: int
    phenotype: str
    regions: list[Line]
    gates: Gates
    notes: list[str]
    markers: list[str]
    model_hash: str
    model_note: str
    digest: str
    scanner: str
    has_given_cells: bool
    seconds: float


def write_summary(path: Path, analysis: Analysis) -> None:
    # A folder's name may be a patient's.
    anonymous = replace(analysis, folder=".")
    path.write_bytes(msgspec.json.format(msgspec.json.encode(anonymous)))


def read_summary(folder: Path) -> Analysis:
    try:
        summary = msgspec.json.decode((folder / SUMMARY).read_bytes(), type=Analysis)
    except (OSError, msgspec.DecodeError) as error:
        raise _no_analysis(folder) from error
    return replace(summary, folder=str(folder))


def finished_in(folder: Path, digest: str) -> Analysis | None:
    """The analysis in `folder`, if it had the same inputs and all its files are there."""
    try:
        earlier = read_summary(folder)
    except MvsError:
        return None
    # Not every model gives a trust map.
    is_whole = all((folder / name).exists() for name in FILES if name != TRUST_MAP)
    return replace(earlier, seconds=0) if is_whole and earlier.digest == digest else None


class _About(msgspec.Struct):
    """What a drawing holds beside its arrays. A shape is a name, a kind, and well-known binary."""

    provenance: Provenance
    side_um: float
    annotations: list[tuple[str, str, bytes]]
    aggregates: list[tuple[str, str, bytes]]


def write_drawing(
    path: Path,
    provenance: Provenance,
    side_um: float,
    *,
    annotations: list[Annotation],
    aggregates: list[Annotation],
    texts: dict[str, list[str]],
    outlines: dict[str, Outlines],
    arrays: dict[str, NDArray[Any]],
) -> None:
    def stored(shapes: list[Annotation]) -> list[tuple[str, str, bytes]]:
        return [(each.name, each.kind, each.shape.wkb) for each in shapes]

    about = _About(provenance, side_um, stored(annotations), stored(aggregates))
    encoded = {
        name: np.frombuffer(msgspec.json.encode(value), np.uint8) for name, value in {"about": about, **texts}.items()
    }
    parts = {f"{name}_{part}": getattr(each, part) for name, each in outlines.items() for part in _OUTLINE_PARTS}
    np.savez(path, allow_pickle=False, **encoded, **parts, **arrays)


class Drawing:
    """All that is needed to draw an analysis, in µm. Users change the other files, but have no reason to change this.

    Its large parts are read when they are first used.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._arrays = np.load(folder / DRAWING)
            about = msgspec.json.decode(self._arrays["about"].tobytes(), type=_About)
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise _no_analysis(folder) from error
        self.provenance = about.provenance
        self.side_um = about.side_um
        self.annotations, self.aggregates = (
            [Annotation(name, kind, shapely.from_wkb(shape)) for name, kind, shape in stored]
            for stored in (about.annotations, about.aggregates)
        )

    def check_is_of(self, stain: Provenance, folder: Path) -> None:
        own = self.provenance
        if any(
            getattr(own, key) != getattr(stain, key) for key in ("source_fingerprint", "model_hash", "options_digest")
        ):
            raise MvsError(f"The analysis in {folder} is of another stain.\nGive the stain that it was made from.")

    def close(self) -> None:
        self._arrays.close()

    def array(self, name: str) -> NDArray[Any]:
        """`centres`, `means`, `of_nuclei` and `in_outline` by cell, or the grids `squares` and `unlikeness`."""
        return np.asarray(self._arrays[name])

    def texts(self, name: str) -> list[str]:
        """`ids` or `classes`, by cell."""
        return msgspec.json.decode(self._arrays[name].data, type=list[str])

    @cached_property
    def bodies(self) -> Outlines:
        return Outlines(*(self._arrays[f"bodies_{part}"] for part in _OUTLINE_PARTS))

    @cached_property
    def nuclei(self) -> Outlines:
        return Outlines(*(self._arrays[f"nuclei_{part}"] for part in _OUTLINE_PARTS))


def _no_analysis(folder: Path) -> MvsError:
    return MvsError(f"{folder} holds no whole analysis of this release.\nMake one with mvs-analyze.")
