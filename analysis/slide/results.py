"""All that the analysis of one slide finds, before any of it is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.detector import Detector
from multivstain.analysis.cells.readers import Origin, needs_frame, read_cells
from multivstain.analysis.cells.stars import Points, moved_inside
from multivstain.analysis.slide.areas import Grid, on_grid, stained_area
from multivstain.analysis.slide.frames import check_is_of_he, points_in
from multivstain.analysis.slide.gating import Gates, fitted_on_discs
from multivstain.analysis.slide.measuring import CellMeans, measure
from multivstain.analysis.slide.phenotype import doubts_about_model
from multivstain.analysis.slide.regions import CellMap, Regions
from multivstain.analysis.slide.trust_map import TrustMap, map_trust
from multivstain.card import THRESHOLD, are_probabilities
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.output.mask import MASK_SQUARE, Mask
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
from multivstain.slides.regions.geojson import stated_pixel_size
from multivstain.slides.regions.outline import Outline
from multivstain.slides.slide import Slide
from multivstain.slides.tissue.flags import Flags, grown
from multivstain.slides.tissue.places import Place, Places
from multivstain.workers import Workers

# Tissue counts as empty where no given cell is this near.
_NEAR_UM = 200
# A given cell on what we take for glass makes this much around it count as tissue.
_CELL_REACH_UM = 8
# Above these, the analysis gets a note.
_NOTABLE_UNLIKE_SHARE = 0.1
_NOTABLE_BIAS = 0.25


@dataclass(frozen=True)
class Results:
    """Lengths are µm from the slide's origin, and `types` index those of `gates`."""

    provenance: Provenance
    gates: Gates
    cells: Cells
    measured: CellMeans
    types: NDArray[np.int16]
    trust: TrustMap
    annotations: list[Annotation]
    grid: Grid
    regions: Regions
    notes: list[str]

    @property
    def markers(self) -> list[str]:
        return [marker.name for marker in self.provenance.markers]


def find_results(
    stain: Stained,
    he: Slide,
    provenance: Provenance,
    gates: Gates,
    workers: Workers,
    *,
    annotations: Path | None,
    nuclei: Path | Detector,
    geojson_mpp: Mpp | None,
    progress: bool,
) -> Results:
    """`provenance` is the stain's, perhaps with newer figures of its model.

    Without `geojson_mpp`, GeoJSON must plainly be in the pixels of the H&E.
    """
    metadata = stain.metadata
    notes = list(gates.notes)
    spread = workers.spread("analyze")
    stated_mpp = stated_pixel_size(annotations, "GeoJSON") if annotations else None
    drawn = annotations_in(annotations, he, stated_mpp or geojson_mpp or he.mpp, notes) if annotations else []
    places = Places(he.levels, stain.mask.extent, metadata.mpp, spread, detailed=True)
    if annotations and not (geojson_mpp or stated_mpp):
        check_is_of_he(annotations, points_in(drawn), metadata, places)
    if isinstance(nuclei, Detector):
        found = _detected(nuclei, he, metadata, places, workers, progress=progress)
    else:
        found = read_cells(nuclei, he.bounds, he.mpp, geojson_mpp=geojson_mpp, origin=Origin.of(he))
        if geojson_mpp is None and needs_frame(nuclei):
            check_is_of_he(nuclei, found.centres, metadata, places)
        found = found.completed()

    trust = map_trust(he.levels, places, metadata, provenance.appearance, spread, progress=progress)
    left_out = left_out_of(drawn)
    outlined = tumour_of(drawn)
    grid = Grid.over(metadata)
    stained = stained_area(grid, metadata, left_out)
    counted = stained & on_grid(grid, metadata, places.tissue_samples(), places.sample_px)
    if isinstance(nuclei, Detector):
        cells = _counted_cells(found, [Place.TISSUE], metadata, places, left_out)
    else:
        # Another program may see tissue that is too pale for us.
        cells = _counted_cells(found, [Place.TISSUE, Place.GLASS], metadata, places, left_out)
        dense = stained & on_grid(grid, metadata, places.dense_samples(), places.sample_px)
        unsearched = counted & _far_from(cells.centres, grid, dense)
        notes += _about_given_cells(len(found) - len(cells), np.count_nonzero(unsearched) * grid.side_um**2 / 1e6)
        counted &= ~unsearched
        on_glass = cells.centres[places.at(cells.centres) == Place.GLASS]
        counted |= grid.within(grid.holding(on_glass), _CELL_REACH_UM)
    del found

    measured = measure(stain, cells, fitted_on_discs(provenance, gates), spread)
    gates = replace(gates, thresholds=gates.thresholds | measured.like_discs(gates.thresholds, stain.markers))
    types = gates.apply(measured.means, stain.markers)
    if outlined:
        types = gates.with_tumour(types, outlined.holds(cells.centres))
    doubts = doubts_about_model(gates, provenance, annotated=outlined is not None)
    regions = CellMap(grid, counted, cells.centres, types, gates, trust).regions(drawn, outlined, doubts)
    if are_probabilities(provenance.markers):
        for line in regions.lines:
            line["marker_unit"] = "probability"
    if artefact_mm2 := places.mm2_of(Place.ARTEFACT):
        notes.append(f"{artefact_mm2:.2f} mm² of the slide looks like ink or folds, and is not counted.")
    notes += _caveats(provenance, gates, regions)
    return Results(provenance, gates, cells, measured, types, trust, drawn, grid, regions, notes)


def _detected(
    detector: Detector, he: Slide, stain: Metadata, places: Places, workers: Workers, *, progress: bool
) -> Cells:
    def stained_tissue(extent: Rect, mpp: Mpp) -> Mask:
        """With a margin, so that the cells at its edge have their neighbours."""
        grid = extent.on_grid(MASK_SQUARE)
        middles = (np.indices(grid.shape).reshape(2, -1)[::-1].T + 0.5) * MASK_SQUARE * mpp
        middles = moved_inside(middles, he.bounds, he.mpp)
        is_stained = replace(stain.mask, outline=None).holds(middles / stain.mpp)
        return Mask(extent, grown((is_stained & (places.at(middles) == Place.TISSUE)).reshape(grid.shape), 1))

    nuclei = detector.nuclei_in(
        he.levels[0], workers, wanted=stained_tissue, retouch=places.without_fill, progress=progress
    )
    detector.model.release()
    return Cells.around(nuclei)


def _counted_cells(
    cells: Cells, allowed: Sequence[Place], stain: Metadata, places: Places, left_out: Outline | None
) -> Cells:
    centres = cells.centres
    kept = stain.mask.holds(centres / stain.mpp) & np.isin(places.at(centres), allowed)
    if left_out:
        kept &= ~left_out.holds(centres)
    return cells.where(kept)


def _far_from(centres: Points, grid: Grid, dense: Flags) -> Flags:
    """Wide stretches without a cell that hold `dense` tissue. Nobody looked for cells there."""
    return grid.within(dense & ~grid.within(grid.holding(centres), _NEAR_UM), _NEAR_UM)


def _about_given_cells(left_out: int, unsearched_mm2: float) -> list[str]:
    notes = []
    if left_out:
        notes.append(f"{left_out:,} of the given cells are left out: not stained, on an artefact, or ignored.")
    if unsearched_mm2:
        notes.append(f"{unsearched_mm2:.2f} mm² of tissue has no given cell within {_NEAR_UM} µm, and is not counted.")
    return notes


def annotations_in(path: Path, he: Slide, mpp: Mpp, notes: list[str]) -> list[Annotation]:
    """The file's annotations in µm. What the user should know about them is added to `notes`."""
    drawn = [replace(each, shape=Outline(each.shape).scaled(*mpp).shape) for each in read_annotations(path)]
    slide = shapely.box(0, 0, he.bounds.width * he.mpp[0], he.bounds.height * he.mpp[1])
    outside = [each for each in drawn if not slide.intersects(each.shape)]
    # A missing core, which has a name, may lie beyond the edge.
    misplaced = [each for each in outside if each.kind == TUMOUR or (each.kind == IGNORE and not each.name)]
    if misplaced or len(outside) == len(drawn):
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


def _caveats(provenance: Provenance, gates: Gates, regions: Regions) -> Sequence[str]:
    notes = []
    whole = regions.lines[0]
    share = whole["unlike_share"]
    if provenance.appearance is None:
        notes.append("There is no trust map: the model does not record how its training data looked.")
    elif isinstance(share, float) and share > _NOTABLE_UNLIKE_SHARE:
        notes.append(
            f"{share:.0%} of the tissue is unlike the training data, so the validation figures do not apply to it."
        )
    if whole["tumour_from"] == "markers" and (markers := gates.markers_of(gates.criteria.tumour)):
        notes.append(f"No tumour is annotated, so it is taken to be where {' or '.join(markers)} is predicted.")
    if provenance.options.get("roi"):
        notes.append(f"Only part of the slide was stained. The line '{whole['region']}' is of that part alone.")
    typing = gates.markers_of(list(gates.rules))
    unfitted = [name for name in typing if name not in (*provenance.validation.get(THRESHOLD, {}), *gates.given)]
    if are_probabilities(provenance.markers) and unfitted:
        notes.append(
            f"{', '.join(unfitted)}: a cell is positive where its mean probability is above 0.5. "
            "That threshold has not been validated."
        )
    for marker in typing:
        bias = provenance.validation.get("density_bias", {}).get(marker, 0)
        if marker not in gates.given and abs(bias) > _NOTABLE_BIAS:
            notes.append(f"In validation, the density of {marker}-positive cells was off by {bias:+.0%}.")
    return notes
