"""The cells as files: a table, AnnData, and GeoJSON for QuPath."""

import io
from collections.abc import Sequence
from pathlib import Path

import anndata
import h5py
import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from multivstain.analysis.cells.means import CELL_DIAMETER_UM
from multivstain.analysis.slide.areas import COMPARTMENTS
from multivstain.analysis.slide.results import Findings
from multivstain.slides.colours import as_rgb, type_colours
from multivstain.slides.raster import Mpp
from multivstain.slides.regions.geojson import PIXEL_SIZE
from multivstain.tables import as_cell

# Lists of more would live long enough to keep Python's garbage collector busy.
_CELLS_AT_A_TIME = 200
_CORNERS = 8


def write_csv(path: Path, found: Findings) -> None:
    labels = _labels(found)
    texts = [
        np.array([_quoted(name) for name in column.cat.categories], object)[column.cat.codes]
        for _, column in labels.items()
    ]
    header = ["x_um", "y_um", *found.markers, *labels.columns, "unlikeness"]
    line = "%.2f,%.2f," + "%.4f," * len(found.markers) + "%s," * len(texts)
    unlikeness = _unlikeness(found)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_quoted, header)) + "\n")
        for part in _parts(found):
            numbers = np.hstack([found.centres[part], found.measured.means[part]]).T.tolist()
            rows = zip(*numbers, *(column[part] for column in texts), strict=True)
            ends = ["\n" if value != value else f"{value:.2f}\n" for value in unlikeness[part].tolist()]
            file.writelines(line % row + end for row, end in zip(rows, ends, strict=True))


def write_anndata(path: Path, found: Findings) -> None:
    # A category without cells would give NaN in squidpy's statistics.
    cells = pd.DataFrame({key: column.cat.remove_unused_categories() for key, column in _labels(found).items()})
    cells["unlikeness"] = _unlikeness(found)
    cells.index = cells.index.astype(str).astype(object)
    thresholds = [found.gates.thresholds.get(name, np.nan) for name in found.markers]
    data = anndata.AnnData(
        X=found.measured.means,
        obs=cells,
        var=pd.DataFrame({"threshold": thresholds}, pd.Index(found.markers, dtype=object)),
        obsm={"spatial": found.centres},
        layers={} if found.measured.counts is None else {"counts": found.measured.counts},
        uns={
            "cell_type_colors": colours_of(cells, found.gates.types),
            "provenance": msgspec.json.encode(found.made).decode(),
        },
    )
    # On a full disk HDF5 fails with pages of tracebacks, so it is kept away from the disk.
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        anndata.io.write_elem(file, "/", data)
    path.write_bytes(buffer.getbuffer())


def colours_of(cells: pd.DataFrame, types: Sequence[str]) -> list[str]:
    """As scanpy takes them: one for each category. A type has the same colour everywhere."""
    colours = dict(zip(types, type_colours(types), strict=True))
    return [colours[name] for name in cells["cell_type"].cat.categories]


def write_geojson(path: Path, found: Findings, mpp: Mpp) -> None:
    """Each cell is a detection in the shape of its disc, in pixels of `mpp`."""
    angles = 2 * np.pi * (np.arange(_CORNERS + 1) % _CORNERS) / _CORNERS
    ring = CELL_DIAMETER_UM / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
    markers = found.markers
    names = found.gates.types
    encode = msgspec.json.Encoder().encode
    classes = [{"name": name, "color": as_rgb(colour)} for name, colour in zip(names, type_colours(names), strict=True)]
    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection",%b:%b,"features":[\n' % (encode(PIXEL_SIZE), encode(mpp)))
        for part in _parts(found):
            rings = ((found.centres[part, None] + ring) / mpp).round(2).tolist()
            means = found.measured.means[part].astype(float).round(4).tolist()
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
                for corners, code, values in zip(rings, found.types[part].tolist(), means, strict=True)
            )
            file.write((b",\n" if part.start else b"") + b",\n".join(map(encode, features)))
        file.write(b"\n]}\n")


def _parts(found: Findings) -> list[slice]:
    return [slice(start, start + _CELLS_AT_A_TIME) for start in range(0, len(found.centres), _CELLS_AT_A_TIME)]


def _labels(found: Findings) -> pd.DataFrame:
    columns: dict[str, tuple[NDArray[np.integer], list[str]]] = {
        "cell_type": (found.types, found.gates.types),
        "compartment": (found.regions.compartment, list(COMPARTMENTS)),
        "region": (found.regions.region, [str(line["region"]) for line in found.regions.lines]),
    }
    return pd.DataFrame(
        {
            key: pd.Categorical.from_codes(c.astype(np.int32), pd.Index(n, dtype=object))
            for key, (c, n) in columns.items()
        }
    )


def _unlikeness(found: Findings) -> NDArray[np.float32]:
    return found.survey.unlikeness_at(*found.centres.T)


def _quoted(text: str) -> str:
    """As the csv module would write it, which takes three times as long over a million lines."""
    cell = as_cell(text)
    return '"' + cell.replace('"', '""') + '"' if set(cell) & set(',"\r\n') else cell
