"""Joining slides' AnnData files into one. Only one slide's values are in memory at a time."""

import errno
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd

from multivstain.analysis.slide.cell_outputs import LIBRARY, colours_of
from multivstain.analysis.slide.folder import ANNDATA, Analysis

# The joint file has longer names, and more columns of labels, than its parts.
_ROOM_FACTOR = 1.5
_RESERVED = ("_index", ".")


def join_anndata(path: Path, slides: Mapping[str, Analysis], columns: Mapping[str, Mapping[str, str]]) -> None:
    """Both mappings are by the slide's name. `columns` are added to each of its cells. All have the same markers."""
    first = next(iter(slides.values()))
    total = sum(each.cells for each in slides.values())
    start = 0
    labels: list[pd.DataFrame] = []
    backdrops = {}
    _check_has_room(path.parent, slides)
    with h5py.File(path, "w") as joined:
        for name, each in slides.items():
            data = anndata.read_h5ad(Path(each.folder, ANNDATA))
            arrays = {"X": data.X, "obsm/spatial": data.obsm["spatial"]}
            # The layer without a name is X.
            arrays |= {f"layers/{key}": values for key, values in data.layers.items() if key}
            backdrops[name] = data.uns["spatial"][LIBRARY]
            if each is first:
                anndata.io.write_elem(joined, "/", data[:0].copy())
                for key in arrays:
                    _lengthen(joined, key, total)
            for key, values in arrays.items():
                joined[key][start : start + data.n_obs] = values
            assert isinstance(data.obs, pd.DataFrame)
            labels.append(data.obs.reset_index(drop=True))
            start += data.n_obs
        cells = _joined(labels, {name: {"slide": name, **columns[name]} for name in slides})
        anndata.io.write_elem(joined, "obs", cells)
        types = list(dict.fromkeys(name for each in slides.values() for name in each.gates.types))
        unstructured: dict[str, Any] = {"model_hash": first.model_hash, "cell_type_colors": colours_of(cells, types)}
        unstructured |= {"model_note": first.model_note, "spatial": backdrops}
        anndata.io.write_elem(joined, "uns", unstructured)


def _joined(tables: Sequence[pd.DataFrame], of_slides: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Each cell is named by its slide and its id."""
    keys = dict.fromkeys(key for table in tables for key in table)
    # Only a column of labels can be absent from a slide.
    absent = [
        pd.Series(pd.Categorical.from_codes(np.full(len(table), -1), pd.Index([], dtype=object))) for table in tables
    ]
    cells = pd.DataFrame(
        {key: _concatenated([t.get(key, none) for t, none in zip(tables, absent, strict=True)]) for key in keys}
    )
    slide_of_cell = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    for key, texts in pd.DataFrame(list(of_slides.values()), dtype=object).fillna("").items():
        # A slash would part the name into folders of the file.
        name = str(key).replace("/", "_")
        codes, values = pd.factorize(texts)
        labels = pd.Categorical.from_codes(codes[slide_of_cell], pd.Index(values, dtype=object))
        cells[f"table_{name}" if name in keys or name in _RESERVED else name] = labels
    return cells.set_axis(pd.Index(cells["slide"].astype(object) + ":" + cells["cell_id"].astype(object), dtype=object))


def _check_has_room(folder: Path, slides: Mapping[str, Analysis]) -> None:
    """On a full disk HDF5 fails with pages of tracebacks."""
    size = sum(Path(each.folder, ANNDATA).stat().st_size for each in slides.values())
    if shutil.disk_usage(folder).free < _ROOM_FACTOR * size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _lengthen(file: h5py.File, key: str, rows: int) -> None:
    """Replace an array without rows by one that has room for `rows`."""
    empty = file.pop(key)
    file.create_dataset(key, (rows, empty.shape[1]), empty.dtype).attrs.update(empty.attrs)


def _concatenated(columns: list[pd.Series[Any]]) -> Any:
    if not isinstance(columns[0].dtype, pd.CategoricalDtype):
        return pd.concat(columns, ignore_index=True)
    return pd.api.types.union_categoricals(
        [each.cat.set_categories(each.cat.categories.astype(object)) for each in columns]
    )
