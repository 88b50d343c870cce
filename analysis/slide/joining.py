"""Joining slides' AnnData files into one. Only one slide's values are in memory at a time."""

import errno
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anndata
import h5py
import pandas as pd

from multivstain.analysis.slide.analyzing import ANNDATA, Analysis
from multivstain.analysis.slide.cell_outputs import colours_of

# The joint file has two more columns of labels than its parts.
_ROOM_FACTOR = 1.2


def join_anndata(path: Path, slides: Mapping[str, Analysis], patients: Mapping[str, str]) -> None:
    """Both mappings are by the slide's name. All slides have the same markers."""
    first = next(iter(slides.values()))
    total = sum(each.cells for each in slides.values())
    start = 0
    labels: list[pd.DataFrame] = []
    _check_has_room(path.parent, slides)
    with h5py.File(path, "w") as joined:
        for name, each in slides.items():
            data = anndata.read_h5ad(Path(each.folder, ANNDATA))
            arrays = {"X": data.X, "obsm/spatial": data.obsm["spatial"]}
            if "counts" in data.layers:
                arrays["layers/counts"] = data.layers["counts"]
            if each is first:
                anndata.io.write_elem(joined, "/", data[:0].copy())
                for key in arrays:
                    _lengthen(joined, key, total)
            for key, values in arrays.items():
                joined[key][start : start + data.n_obs] = values
            named = data.obs.reset_index(drop=True).assign(slide=name, patient=patients[name])
            labels.append(named.astype({"slide": "category", "patient": "category"}))
            start += data.n_obs
        cells = pd.DataFrame({key: _concatenated([each[key] for each in labels]) for key in labels[0]})
        cells.index = cells.index.astype(str).astype(object)
        anndata.io.write_elem(joined, "obs", cells)
        types = list(dict.fromkeys(name for each in slides.values() for name in each.gates.types))
        unstructured = {"model_hash": first.model_hash, "cell_type_colors": colours_of(cells, types)}
        anndata.io.write_elem(joined, "uns", unstructured)


def _check_has_room(folder: Path, slides: Mapping[str, Analysis]) -> None:
    """On a full disk HDF5 fails with pages of tracebacks."""
    size = sum(Path(each.folder, ANNDATA).stat().st_size for each in slides.values())
    if shutil.disk_usage(folder).free < _ROOM_FACTOR * size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _lengthen(file: h5py.File, key: str, rows: int) -> None:
    """Replace an array without rows by one that has room for `rows`."""
    empty = file.pop(key)
    file.create_dataset(key, (rows, empty.shape[1]), empty.dtype).attrs.update(empty.attrs)


def _concatenated(columns: "list[pd.Series[Any]]") -> Any:
    if not isinstance(columns[0].dtype, pd.CategoricalDtype):
        return pd.concat(columns, ignore_index=True)
    return pd.api.types.union_categoricals(
        [each.cat.set_categories(each.cat.categories.astype(object)) for each in columns]
    )
