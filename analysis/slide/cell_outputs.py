"""The cells as files: a table, AnnData, and GeoJSON for QuPath."""

import io
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import anndata
import h5py
import msgspec
import numpy as np
import orjson
import pandas as pd
from numpy.typing import NDArray

from multivstain.analysis.cells.outlines import Outlines
from multivstain.analysis.slide.areas import COMPARTMENTS
from multivstain.analysis.slide.results import Results
from multivstain.card import are_probabilities
from multivstain.slides.colours import as_rgb, type_colours
from multivstain.slides.raster import Mpp, Rgb
from multivstain.slides.regions.geojson import PIXEL_SIZE
from multivstain.tables import as_cell

# squidpy's name for the picture of a slide that is analysed alone.
LIBRARY = "slide"

# Lists of more would live long enough to keep Python's garbage collector busy.
_CELLS_AT_A_TIME = 500
_SPOT_UM = 10


def cell_table(results: Results) -> pd.DataFrame:
    """All that is known of each cell, but for its place, outlines and markers."""
    cells = results.cells
    regions = results.regions
    region_names = [str(line["region"]) for line in regions.lines]
    columns = {
        "cell_type": _categorical(results.types, results.gates.types),
        "compartment": _categorical(regions.compartment, COMPARTMENTS),
        "region": _categorical(regions.region, region_names),
        "unlikeness": results.trust.at(*cells.centres.T),
        "cell_id": pd.Series(cells.ids, dtype=object),
        "cell_area_um2": cells.bodies.areas(),
        "nucleus_area_um2": cells.nuclei.areas(),
        "tumour_distance_um": regions.edge.distances_um,
        "aggregate": _categorical(regions.aggregate - 1, region_names[1:]),
    }
    if any(cells.classes):
        codes, classes = pd.factorize(np.where(cells.classes == "", None, cells.classes))  # type: ignore[call-overload]
        columns["given_class"] = _categorical(codes, classes)
    if are_probabilities(results.provenance.markers):
        columns["marker_unit"] = _categorical(np.zeros(len(cells), int), ["probability"])
    return pd.DataFrame(columns)


def write_csv(path: Path, results: Results, table: pd.DataFrame) -> None:
    markers = results.markers
    measured = results.measured
    header = ["x_um", "y_um", *markers, *table.columns, *(f"{name}_nucleus" for name in markers)]
    row_format = ",".join(["%.2f"] * 2 + ["%.4f"] * len(markers) + ["%s"] * table.shape[1] + ["%.4f"] * len(markers))
    columns = [_quoted_labels(column) for _, column in table.items()]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_quoted, header)) + "\n")
        for part in _parts(results):
            before = np.hstack([results.cells.centres[part], measured.means[part]]).T.tolist()
            texts = [_as_texts(column[part]) for column in columns]
            rows = zip(*before, *texts, *measured.of_nuclei[part].T.tolist(), strict=True)
            file.write("\n".join([row_format % row for row in rows]) + "\n")


def write_anndata(path: Path, results: Results, table: pd.DataFrame, backdrop: Rgb, backdrop_um: float) -> None:
    """squidpy draws the cells on `backdrop`, a picture of the whole slide whose pixels are `backdrop_um` wide."""
    # A category without cells would give NaN in squidpy's statistics.
    labels = {
        str(key): column.cat.remove_unused_categories() for key, column in table.select_dtypes("category").items()
    }
    cells = table.assign(**labels).set_axis(pd.Index(results.cells.ids, dtype=object))
    measured = results.measured
    about_markers = {
        "threshold": [results.gates.thresholds.get(name, np.nan) for name in results.markers],
        "unit": pd.Categorical([marker.unit for marker in results.provenance.markers]),
    }
    scales = {"tissue_hires_scalef": 1 / backdrop_um, "spot_diameter_fullres": _SPOT_UM}
    data = anndata.AnnData(
        X=measured.means,
        obs=cells,
        var=pd.DataFrame(about_markers, pd.Index(results.markers, dtype=object)),
        obsm={"spatial": results.cells.centres},
        layers={"nucleus": measured.of_nuclei} | ({} if measured.counts is None else {"counts": measured.counts}),
        uns={
            "cell_type_colors": colours_of(cells, results.gates.types),
            "provenance": msgspec.json.encode(results.provenance).decode(),
            "spatial": {LIBRARY: {"images": {"hires": backdrop}, "scalefactors": scales}},
        },
    )
    # On a full disk HDF5 fails with pages of tracebacks, so it is kept away from the disk.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        anndata.io.write_elem(file, "/", data)
    path.write_bytes(buffer.getbuffer())


def colours_of(cells: pd.DataFrame, types: Sequence[str]) -> list[str]:
    """As scanpy takes them: one for each category. A type has the same colour everywhere."""
    colours = dict(zip(types, type_colours(types), strict=True))
    return [colours[name] for name in cells["cell_type"].cat.categories]


def write_geojson(path: Path, results: Results, table: pd.DataFrame, mpp: Mpp) -> None:
    """As QuPath's cell objects, in pixels of `mpp`. A cell that came with a class keeps it."""
    cells = results.cells
    names = results.gates.types
    classes = [{"name": name, "color": as_rgb(colour)} for name, colour in zip(names, type_colours(names), strict=True)]
    about = {"marker_unit": "probability"} if "marker_unit" in table else {}
    areas = table[["cell_area_um2", "nucleus_area_um2"]].to_numpy()
    titles = [*results.markers, *(f"{name}_nucleus" for name in results.markers), "cell_area_um2", "nucleus_area_um2"]

    def features(part: slice) -> Iterator[dict[str, Any]]:
        numbers = np.hstack([results.measured.means[part], results.measured.of_nuclei[part], areas[part]])
        for name, given, code, values, body, nucleus in zip(
            cells.ids[part].tolist(),
            cells.classes[part].tolist(),
            results.types[part].tolist(),
            numbers.astype(float).round(4).tolist(),
            _polygons(cells.bodies[part], mpp),
            _polygons(cells.nuclei[part], mpp),
            strict=True,
        ):
            metadata = {"cell_id": name, "cell_type": names[code], **about}
            properties = {
                "objectType": "cell",
                "classification": {"name": given} if given else classes[code],
                "measurements": dict(zip(titles, values, strict=True)),
                "metadata": metadata | {"given_class": given} if given else metadata,
            }
            yield {
                "type": "Feature",
                "id": name,
                "geometry": body,
                "nucleusGeometry": nucleus,
                "properties": properties,
            }

    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection","%b":%b,"features":[\n' % (PIXEL_SIZE.encode(), _json(mpp)))
        for part in _parts(results):
            if part.start:
                file.write(b",\n")
            file.write(b",\n".join(map(_json, features(part))))
        file.write(b"\n]}\n")


def _polygons(outlines: Outlines, mpp: Mpp) -> Iterator[dict[str, Any]]:
    corners, starts = outlines.rings(np.reciprocal(mpp))
    rounded = corners.round(2)[None]
    return ({"type": "Polygon", "coordinates": rounded[:, start:end]} for start, end in pairwise(starts.tolist()))


def _json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _parts(results: Results) -> list[slice]:
    return [slice(start, start + _CELLS_AT_A_TIME) for start in range(0, len(results.cells), _CELLS_AT_A_TIME)]


def _categorical(codes: NDArray[np.integer], names: Any) -> Any:
    """A code of -1 is for none."""
    return pd.Categorical.from_codes(codes.astype(np.int32), pd.Index(list(names), dtype=object))


def _quoted_labels(column: pd.Series[Any]) -> NDArray[Any]:
    """Each category is quoted once, and not once for each cell. Numbers stay as they are."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return np.asarray(np.array([*map(_quoted, column.cat.categories), ""], object)[column.cat.codes])
    return np.array(list(map(_quoted, column)), object) if column.dtype == object else column.to_numpy()


def _as_texts(values: NDArray[Any]) -> list[str]:
    if values.dtype == object:
        return list(values)
    return ["" if math.isnan(value) else f"{value:.2f}" for value in values.tolist()]


def _quoted(text: str) -> str:
    """As the csv module would write it, which takes three times as long over a million lines."""
    if text.isalnum():
        return text
    field = as_cell(text)
    needs_quotes = any(character in field for character in ',"\r\n')
    return '"' + field.replace('"', '""') + '"' if needs_quotes else field
