"""report.html: one file that opens offline, and prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
import shapely

from multivstain import __version__
from multivstain.analysis.cells.means import coexpression
from multivstain.analysis.pages import Picture, plotted, render
from multivstain.analysis.pictures import marks
from multivstain.analysis.pictures.composites import Composite, key_of, lights_of
from multivstain.analysis.pictures.tissue import he_in, stain_in
from multivstain.analysis.pictures.view import Box, View
from multivstain.analysis.slide.areas import COMPARTMENTS
from multivstain.analysis.slide.edge import BAND_UM
from multivstain.analysis.slide.fields import SIDE_UM, Field, telling_fields
from multivstain.analysis.slide.gating import model_thresholds
from multivstain.analysis.slide.regions import AGGREGATE, density_in_words
from multivstain.analysis.slide.results import Results
from multivstain.analysis.standing import standing_of
from multivstain.slides.colours import type_colours
from multivstain.slides.output.mask import MASK_SQUARE
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Raster, Rgb
from multivstain.slides.regions.annotations import Annotation
from multivstain.workers import Spread

# More cells change no correlation in its second decimal.
_RANKED_CELLS = 200_000
_OVERVIEW_SIDE = 1000
_MARKER_SIDE = 480
_THUMBNAIL_SIDE = 360
_FINEST_UM = 0.25
_SCORES = {
    "pearson": "Pearson r",
    "pearson_median": "median r of a region",
    "colour_pearson": "r of colour alone",
    "cell_auc": "per-cell AUC",
    "density_r": "density r",
    "colour_density_r": "density r of colour alone",
    "density_bias": "density bias",
    "lab_shift": "shift under other labs' colours",
}


def write_report(
    path: Path, results: Results, stain: Stained, he: Sequence[Raster], shown: Sequence[Composite], spread: Spread
) -> Rgb:
    """Returns a thumbnail: the H&E beside the first composite."""
    gates = results.gates
    painter = _Painter(results, stain, he, spread)
    fields = telling_fields(results)
    box = _stained_box(stain)
    overview = View.of_box(box, _OVERVIEW_SIDE)
    tissue = he_in(overview, he, spread)
    lines = results.regions.lines
    render(
        path,
        "report.html",
        version=__version__,
        provenance=results.provenance,
        markers=results.markers,
        gates=gates,
        criteria=msgspec.structs.asdict(gates.criteria),
        t_types=[gates.types[code] for code in gates.codes_of(gates.criteria.t_cells)],
        lines=[line for line in lines if line["kind"] != AGGREGATE],
        aggregates=[line for line in lines if line["kind"] == AGGREGATE],
        density=density_in_words,
        compartments=COMPARTMENTS,
        notes=results.notes,
        scores=_SCORES,
        standings={name: standing_of(name, results.provenance.validation) for name in results.markers},
        correlations=_correlations(results),
        overview=painter.overview(overview, tissue, shown, fields),
        alone=[painter.markers(View.of_box(box, _MARKER_SIDE), {name: "#FFFFFF"}, name) for name in results.markers],
        fields=[(field, painter.field(field, shown)) for field in fields],
        field_um=SIDE_UM,
        profile=_profile_plot(results),
    )
    small = View.of_box(box, _THUMBNAIL_SIDE)
    small_he = np.asarray(cv2.resize(tissue, (small.width, small.height), interpolation=cv2.INTER_AREA), np.uint8)
    marks.draw_scale_bar(small_he, small)
    return np.hstack([small_he, stain_in(small, stain, painter.lights(shown[0]), spread)])


@dataclass(frozen=True)
class _Painter:
    results: Results
    stain: Stained
    he: Sequence[Raster]
    spread: Spread

    def lights(self, composite: Composite) -> Any:
        return lights_of(composite, self.results.markers, model_thresholds(self.results.provenance))

    def markers(self, view: View, composite: Composite, title: str = "Predicted") -> Picture:
        lights = self.lights(composite)
        key = key_of(lights, self.results.markers) if title == "Predicted" else [(f"0 to {lights[0].top:.2g}", "")]
        return Picture.of(title, stain_in(view, self.stain, lights, self.spread), view, key)

    def cells(self, view: View, beneath: Rgb) -> Picture:
        """The key counts the cells in the view."""
        results = self.results
        cells = results.cells
        which = marks.cells_in(view, cells.centres)
        colours = type_colours(results.gates.types)
        codes = results.types[which]
        marks.draw_cells(beneath, view, cells.centres[which], lambda: cells.bodies[which], codes, colours)
        is_inside = ((cells.centres[which] >= view.box[:2]) & (cells.centres[which] < view.box[2:])).all(axis=1)
        counts = np.bincount(codes[is_inside], minlength=len(colours)).tolist()
        entries = zip(results.gates.types, counts, colours, strict=True)
        return Picture.of("Cells", beneath, view, [(f"{name} {n:,}", colour) for name, n, colour in entries if n])

    def field(self, field: Field, shown: Sequence[Composite]) -> list[Picture]:
        view = View.of_box(field.box, max(1, round(SIDE_UM / max(_FINEST_UM, min(0.5, self.he[0].mpp[0])))))
        he = he_in(view, self.he, self.spread)
        return [Picture.of("H&E", he, view), self.cells(view, he), *(self.markers(view, each) for each in shown)]

    def overview(self, view: View, he: Rgb, shown: Sequence[Composite], fields: Sequence[Field]) -> list[Picture]:
        with_fields = he.copy()
        boxes = [Annotation(str(number), "", shapely.box(*field.box)) for number, field in enumerate(fields, 1)]
        marks.draw_regions(with_fields, view, boxes, "#000000")
        return [
            Picture.of(
                "H&E", with_fields, view, [("The numbered squares are the fields below.", "")] if fields else []
            ),
            *(self.markers(view, composite) for composite in shown),
            self._compartments(view, he.copy()),
            self.cells(view, np.zeros_like(he)),
            self._trust(view, he.copy()),
        ]

    def _compartments(self, view: View, picture: Rgb) -> Picture:
        results = self.results
        whole = results.regions.lines[0]
        marks.draw_compartments(picture, view, results.regions.squares, results.grid.side_um)
        marks.draw_regions(picture, view, results.annotations)
        aggregates = results.regions.aggregates
        marks.draw_aggregates(picture, view, aggregates)
        key = [(f"{name} {whole[f'{name}_mm2']:.2f} mm²", colour) for name, colour in marks.COMPARTMENT_COLOURS.items()]
        if aggregates:
            key.append(("lymphoid aggregates", marks.AGGREGATE_COLOUR))
        return Picture.of("Compartments", picture, view, key)

    def _trust(self, view: View, picture: Rgb) -> Picture:
        results = self.results
        squares = results.regions.squares
        marks.draw_trust(picture, view, results.trust.unlikeness, squares, results.grid.side_um)
        codes = marks.trust_codes(results.trust.at(*results.grid.middles())[squares > 0])
        shares = np.bincount(codes, minlength=len(marks.TRUST_COLOURS) + 1)[1:] / max(1, len(codes))
        entries = zip(marks.TRUST_COLOURS.items(), shares.tolist(), strict=True)
        return Picture.of("Trust map", picture, view, [(f"{name} {n:.1%}", colour) for (name, colour), n in entries])


def _stained_box(stain: Stained) -> Box:
    """Around all that was stained, with a little room."""
    mask = stain.mask
    mpp = stain.metadata.mpp
    whole = np.multiply(mask.extent.shape[::-1], mpp)
    x, y, width, height = cv2.boundingRect(mask.squares.view(np.uint8))
    if not width:
        return 0, 0, whole[0], whole[1]
    room = 0.02 * max(width, height)
    corners = np.array([[x - room, y - room], [x + width + room, y + height + room]]) * MASK_SQUARE * mpp
    left, top, right, bottom = corners.clip(0, whole).ravel().tolist()
    return left, top, right, bottom


def _profile_plot(results: Results) -> str | None:
    profile: list[Any] = results.regions.edge.profile
    if not profile:
        return None
    types = results.gates.types

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        middles = [line["from_um"] + BAND_UM / 2 for line in profile]
        lines = []
        for name, colour in zip(types, type_colours(types), strict=True):
            densities = [line[f"per_mm2_{name}"] for line in profile]
            lines += axes.plot(middles, densities, ".-", color=colour)
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set(xlabel="µm from the tumour's edge (negative inside)", ylabel="cells per mm²")
        axes.set_yscale("symlog", linthresh=100)
        axes.set_ylim(bottom=0)
        figure.legend(lines, types, loc="outside right upper", frameon=False)

    return plotted(draw, 8, 3.2)


def _correlations(results: Results) -> list[list[Any]]:
    """Markers × markers, with None where there is none."""
    means = results.measured.means
    count = len(results.markers)
    chosen = np.random.default_rng(0).permutation(len(means))[:_RANKED_CELLS]
    matrix = np.full((count, count), np.nan)
    upper = np.triu_indices(count, 1)
    correlations = coexpression(means[chosen].astype(np.float64))
    matrix[upper] = correlations
    matrix.T[upper] = correlations
    return [[None if np.isnan(value) else value for value in row] for row in matrix.tolist()]
