"""All that the analysis of one slide finds, before any of it is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from multivstain.analysis.cells.nuclei import Points
from multivstain.analysis.cells.readers import Origin, moved_inside, needs_frame, read_centres
from multivstain.analysis.slide.areas import Grid, counted_area
from multivstain.analysis.slide.frames import check_is_of_he, points_in
from multivstain.analysis.slide.gating import Gates
from multivstain.analysis.slide.he_pass import Survey, survey
from multivstain.analysis.slide.measuring import Measured, measure
from multivstain.analysis.slide.phenotype import doubts_about_model
from multivstain.analysis.slide.regions import Layout, Regions
from multivstain.errors import MvsError
from multivstain.slides.output.metadata import Metadata, Provenance
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Mpp
from multivstain.slides.regions.annotations import (
    IGNORE,
    LEFT_OUT,
    TUMOUR,
    Annotation,
    left_out_of,
    read_annotations,
    tumour_of,
)
from multivstain.slides.regions.outline import Outline
from multivstain.slides.slide import Slide
from multivstain.slides.tissue.flags import Flags
from multivstain.slides.tissue.places import Place, Places
from multivstain.workers import Workers

_NEAR_UM = 200
_CELL_REACH_UM = 8


@dataclass(frozen=True)
class Findings:
    """`centres` are in µm from the slide's origin, and `types` index those of `gates`."""

    made: Provenance
    gates: Gates
    centres: Points
    measured: Measured
    types: NDArray[np.int16]
    survey: Survey
    grid: Grid
    regions: Regions
    notes: list[str]

    @property
    def markers(self) -> list[str]:
        return [marker.name for marker in self.made.markers]


def find(
    stain: Stained,
    he: Slide,
    made: Provenance,
    gates: Gates,
    workers: Workers,
    *,
    annotations: Path | None,
    nuclei: Path | None,
    geojson_mpp: Mpp | None,
    progress: bool,
) -> Findings:
    """`made` is the stain's provenance, perhaps with newer figures of its model.

    Without `geojson_mpp`, GeoJSON must plainly be in the pixels of the H&E.
    """
    metadata = stain.metadata
    notes = list(gates.notes)
    spread = workers.spread("analyze")
    drawn = _annotations(annotations, he, geojson_mpp or he.mpp, notes) if annotations else []
    origin = Origin.of(he)
    given = read_centres(nuclei, he.bounds, he.mpp, geojson_mpp=geojson_mpp, origin=origin) if nuclei else None
    places = Places(he.levels, stain.mask.extent, metadata.mpp, spread, detailed=True)
    if geojson_mpp is None and annotations:
        check_is_of_he(annotations, points_in(drawn), metadata, places)
    if geojson_mpp is None and nuclei and given is not None and needs_frame(nuclei):
        check_is_of_he(nuclei, given, metadata, places)

    surveyed = survey(he.levels, places, metadata, made.appearance, spread, detect=given is None, progress=progress)
    left_out = left_out_of(drawn)
    outlined = tumour_of(drawn)
    grid = Grid.over(metadata)
    counted = counted_area(grid, metadata, places.tissue_samples(), left_out)
    if given is None:
        centres = _counted_cells(
            moved_inside(surveyed.centres, he.bounds, he.mpp), [Place.TISSUE], metadata, places, left_out
        )
    else:
        # Another program may see tissue that is too pale for us.
        centres = _counted_cells(given, [Place.TISSUE, Place.GLASS], metadata, places, left_out)
        notes += _about_given_cells(len(given), centres, grid, counted)
        counted |= grid.within(grid.holding(centres[places.at(centres) == Place.GLASS]), _CELL_REACH_UM)

    measured = measure(stain, centres, spread)
    types = gates.apply(measured.means, stain.markers)
    types = gates.with_tumour(types, outlined.holds(centres)) if outlined else types
    doubts = doubts_about_model(gates, made, annotated=outlined is not None)
    regions = Layout(grid, counted, centres, types, gates, surveyed).regions(drawn, outlined, doubts)
    if artefact_mm2 := places.mm2_of(Place.ARTEFACT):
        notes.append(f"{artefact_mm2:.2f} mm² of the slide looks like ink or folds, and is not counted.")
    notes += _caveats(made, gates, regions)
    return Findings(made, gates, centres, measured, types, replace(surveyed, centres=centres), grid, regions, notes)


def _counted_cells(
    centres: Points, allowed: Sequence[Place], stain: Metadata, places: Places, left_out: Outline | None
) -> Points:
    kept = stain.mask.holds(centres / stain.mpp) & np.isin(places.at(centres), allowed)
    return centres[kept & ~left_out.holds(centres) if left_out else kept]


def _about_given_cells(count: int, kept: Points, grid: Grid, counted: Flags) -> list[str]:
    notes = []
    if len(kept) < count:
        notes.append(f"{count - len(kept):,} of the given cells are left out: not stained, on an artefact, or ignored.")
    if counted.any() and (empty := 1 - grid.within(grid.holding(kept), _NEAR_UM)[counted].mean()) > 0.05:
        notes.append(
            f"{empty:.0%} of the tissue has no given cell within {_NEAR_UM} µm, which lowers its densities. "
            "If cells were not looked for there, class it Ignore."
        )
    return notes


def _annotations(path: Path, he: Slide, mpp: Mpp, notes: list[str]) -> list[Annotation]:
    """In µm."""
    drawn = [replace(each, shape=Outline(each.shape).scaled(*mpp).shape) for each in read_annotations(path)]
    slide = shapely.box(0, 0, he.bounds.width * he.mpp[0], he.bounds.height * he.mpp[1])
    outside = [each for each in drawn if not slide.intersects(each.shape)]
    # A missing core, which has a name, may lie beyond the edge.
    if len(outside) == len(drawn) or any(
        each.kind == TUMOUR or (each.kind == IGNORE and not each.name) for each in outside
    ):
        raise MvsError(f"Annotations in {path} lie outside the slide.\nGive this slide's own, and check --frame.")
    unused = [each.kind or "none" for each in drawn if not each.name and each.kind not in (TUMOUR, *LEFT_OUT)]
    if len(unused) == len(drawn):
        raise MvsError(
            f"No annotation in {path} says what it is.\nIn QuPath, give each the class Tumor or Ignore, or a name."
        )
    if unused:
        notes.append(
            f"{len(unused)} annotations have no name, and so no line. Classes: {', '.join(sorted(set(unused)))}."
        )
    return drawn


def _caveats(made: Provenance, gates: Gates, regions: Regions) -> Sequence[str]:
    notes = []
    whole = regions.lines[0]
    if made.appearance is None:
        notes.append("There is no trust map: the model does not record how its training data looked.")
    elif isinstance(share := whole["unlike_share"], float) and share > 0.1:
        notes.append(
            f"{share:.0%} of the tissue is unlike the training data, so the validation figures do not apply to it."
        )
    if whole["tumour_from"] == "markers" and (markers := gates.markers_of(gates.criteria.tumour)):
        notes.append(f"No tumour is annotated, so it is taken to be where {' or '.join(markers)} is predicted.")
    for marker in gates.markers_of(list(gates.rules)):
        if marker not in gates.given and abs(bias := made.validation.get("density_bias", {}).get(marker, 0)) > 0.25:
            notes.append(f"In validation, the density of {marker}-positive cells was off by {bias:+.0%}.")
    return notes
