"""Writing every file of one slide's analysis but its summary."""

from collections.abc import Sequence
from pathlib import Path

from multivstain.analysis.pages import encoded
from multivstain.analysis.pictures.composites import Composite
from multivstain.analysis.pictures.tissue import he_in
from multivstain.analysis.pictures.view import View
from multivstain.analysis.slide import folder as names
from multivstain.analysis.slide.areas import TUMOUR
from multivstain.analysis.slide.cell_outputs import cell_table, write_anndata, write_csv, write_geojson
from multivstain.analysis.slide.report import write_report
from multivstain.analysis.slide.results import Results
from multivstain.analysis.slide.trust_map import SQUARE_UM
from multivstain.slides.multiplex import write_multiplex
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Mpp
from multivstain.slides.regions.annotations import as_geojson
from multivstain.slides.slide import Slide
from multivstain.tables import write_table
from multivstain.workers import Workers

_BACKDROP_SIDE = 600


def write_results(
    folder: Path,
    results: Results,
    stain: Stained,
    he: Slide,
    shown: Sequence[Composite],
    geojson_mpp: Mpp,
    workers: Workers,
) -> None:
    def write_pictures() -> None:
        thumbnail = write_report(folder / names.REPORT, results, stain, he.levels, shown, workers.spread("report"))
        (folder / names.THUMBNAIL).write_bytes(encoded(thumbnail, "jpeg"))
        _write_drawing(folder / names.DRAWING, results)

    # Writing the cells holds Python's lock, and drawing the report's pictures mostly does not, so they can overlap.
    pictures = workers.in_background(write_pictures)
    try:
        table = cell_table(results)
        write_csv(folder / names.CSV, results, table)
        write_geojson(folder / names.GEOJSON, results, table, geojson_mpp)
        whole = View.of_box((0, 0, he.bounds.width * he.mpp[0], he.bounds.height * he.mpp[1]), _BACKDROP_SIDE)
        write_anndata(folder / names.ANNDATA, results, table, he_in(whole, he.levels), whole.um)
        write_table(folder / names.REGIONS, results.regions.lines)
        write_table(folder / names.PROFILE, results.regions.edge.profile, ["from_um", "to_um", "mm2", "cells"])
        (folder / names.AGGREGATES).write_bytes(as_geojson(results.regions.aggregates, geojson_mpp))
        if results.trust.exists:
            write_multiplex(folder / names.TRUST_MAP, results.trust.unlikeness[None], ["unlikeness"], SQUARE_UM)
    finally:
        # It must not outlive the files that it reads.
        pictures.exception()
    pictures.result()


def _write_drawing(path: Path, results: Results) -> None:
    cells = results.cells
    regions = results.regions
    names.write_drawing(
        path,
        results.provenance,
        results.grid.side_um,
        annotations=results.annotations,
        aggregates=regions.aggregates,
        texts={"ids": cells.ids.tolist(), "classes": cells.classes.tolist()},
        outlines={"bodies": cells.bodies, "nuclei": cells.nuclei},
        arrays={
            "centres": cells.centres,
            "means": results.measured.means,
            "of_nuclei": results.measured.of_nuclei,
            "in_outline": (regions.compartment == TUMOUR) & (regions.lines[0]["tumour_from"] == "annotation"),
            "squares": regions.squares,
            "unlikeness": results.trust.unlikeness,
        },
    )
