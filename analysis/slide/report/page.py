"""report.html: one file that opens offline."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from bokeh.resources import Resources

from multivstain import __version__
from multivstain.analysis.cells.means import coexpression
from multivstain.analysis.pages import render
from multivstain.analysis.slide.areas import COMPARTMENTS
from multivstain.analysis.slide.regions import density_in_words
from multivstain.analysis.slide.report.layers import tile_levels
from multivstain.analysis.slide.report.viewer import Composite, panes_of, plots
from multivstain.analysis.slide.results import Results
from multivstain.slides.colours import type_colours
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Raster
from multivstain.workers import Spread

# More cells change no correlation in its second decimal.
_RANKED_CELLS = 200_000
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
) -> None:
    panes = panes_of(results, shown)
    gates = results.gates
    script, elements = plots(results, panes)
    render(
        path,
        "report.html",
        version=__version__,
        provenance=results.provenance,
        markers=results.markers,
        gates=gates,
        criteria=msgspec.structs.asdict(gates.criteria),
        t_types=[gates.types[code] for code in gates.codes_of(gates.criteria.t_cells)],
        types=list(zip(gates.types, type_colours(gates.types), strict=True)),
        lines=results.regions.lines,
        density=density_in_words,
        compartments=COMPARTMENTS,
        notes=results.notes,
        scores=_SCORES,
        correlations=_correlations(results),
        panes=panes,
        script=script,
        elements=elements,
        bokeh=Resources(mode="inline", components=["bokeh"]).js_raw,
        viewer={
            "panes": list(map(asdict, panes)),
            "levels": tile_levels(stain, he, results, spread),
        },
    )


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
