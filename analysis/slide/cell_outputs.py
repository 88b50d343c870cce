"""The cells as files: a table, AnnData, and GeoJSON for QuPath."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anndata
import h5py
import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from multivstain.analysis.cells.means import CELL_DIAMETER_UM
from multivstain.analysis.slide.areas import COMPARTMENTS
from multivstain.analysis.slide.results import Results
from multivstain.slides.colours import as_rgb, type_colours
from multivstain.slides.raster import Mpp
from multivstain.slides.regions.geojson import PIXEL_SIZE
from multivstain.tables import as_cell

# Lists of more would live long enough to keep Python's garbage collector busy.
_CELLS_AT_A_TIME = 200
_CORNERS = 8


def write_csv(path: Path, results: Results) -> None:
    labels = _labels(results)
    texts = [_quoted_labels(column) for _, column in labels.items()]
    header = ["x_um", "y_um", *results.markers, *labels.columns, "unlikeness"]
    row_format = "%.2f,%.2f," + "%.4f," * len(results.markers) + "%s," * len(texts)
    unlikeness = _unlikeness(results)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_quoted, header)) + "\n")
        for part in _parts(results):
            number_columns = np.hstack([results.centres[part], results.measured.means[part]]).T.tolist()
            text_columns = [column[part] for column in texts]
            rows = zip(*number_columns, *text_columns, strict=True)
            ends = ["\n" if math.isnan(value) else f"{value:.2f}\n" for value in unlikeness[part].tolist()]
            file.writelines(row_format % row + end for row, end in zip(rows, ends, strict=True))


def write_anndata(path: Path, results: Results) -> None:
    # A category without cells would give NaN in squidpy's statistics.
    cells = pd.DataFrame({key: column.cat.remove_unused_categories() for key, column in _labels(results).items()})
    cells["unlikeness"] = _unlikeness(results)
    cells.index = cells.index.astype(str).astype(object)
    thresholds = [results.gates.thresholds.get(name, np.nan) for name in results.markers]
    data = anndata.AnnData(
        X=results.measured.means,
        obs=cells,
        var=pd.DataFrame({"threshold": thresholds}, pd.Index(results.markers, dtype=object)),
        obsm={"spatial": results.centres},
        layers={} if results.measured.counts is None else {"counts": results.measured.counts},
        uns={
            "cell_type_colors": colours_of(cells, results.gates.types),
            "provenance": msgspec.json.encode(results.provenance).decode(),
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


def write_geojson(path: Path, results: Results, mpp: Mpp) -> None:
    """Each cell is a detection in the shape of its disc, in pixels of `mpp`."""
    angles = 2 * np.pi * (np.arange(_CORNERS + 1) % _CORNERS) / _CORNERS
    ring = CELL_DIAMETER_UM / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
    markers = results.markers
    names = results.gates.types
    encode = msgspec.json.Encoder().encode
    classes = [{"name": name, "color": as_rgb(colour)} for name, colour in zip(names, type_colours(names), strict=True)]
    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection",%b:%b,"features":[\n' % (encode(PIXEL_SIZE), encode(mpp)))
        for part in _parts(results):
            rings = ((results.centres[part, None] + ring) / mpp).round(2).tolist()
            means = results.measured.means[part].astype(float).round(4).tolist()
            features = (
                {
                    "type": "Feature",
                    "geometry": {"type": "Polygon", "coordinates": [corners]},
                    "properties": {
                        "objectType": "detection",
                        "classification": classes[code],
                        "measurements": dict(zip(markers, values, strict=True)),
                    },
                }
                for corners, code, values in zip(rings, results.types[part].tolist(), means, strict=True)
            )
            if part.start:
                file.write(b",\n")
            file.write(b",\n".join(map(encode, features)))
        file.write(b"\n]}\n")


def _parts(results: Results) -> list[slice]:
    return [slice(start, start + _CELLS_AT_A_TIME) for start in range(0, len(results.centres), _CELLS_AT_A_TIME)]


def _labels(results: Results) -> pd.DataFrame:
    """Each cell's type, compartment and region."""
    region_names = [str(line["region"]) for line in results.regions.lines]
    return pd.DataFrame(
        {
            "cell_type": _categorical(results.types, results.gates.types),
            "compartment": _categorical(results.regions.compartment, COMPARTMENTS),
            "region": _categorical(results.regions.region, region_names),
        }
    )


def _categorical(codes: NDArray[np.integer], names: Sequence[str]) -> Any:
    return pd.Categorical.from_codes(codes.astype(np.int32), pd.Index(list(names), dtype=object))


def _unlikeness(results: Results) -> NDArray[np.float32]:
    return results.he_pass.unlikeness_at(*results.centres.T)


def _quoted_labels(column: "pd.Series[Any]") -> NDArray[np.object_]:
    """Each category is quoted once, and not once for each cell."""
    quoted = np.array([_quoted(name) for name in column.cat.categories], object)
    return np.asarray(quoted[column.cat.codes])


def _quoted(text: str) -> str:
    """As the csv module would write it, which takes three times as long over a million lines."""
    field = as_cell(text)
    needs_quotes = any(character in field for character in ',"\r\n')
    return '"' + field.replace('"', '""') + '"' if needs_quotes else field
