"""A slide, its stain and its analysis as one SpatialData object. Its images are read only when they are used."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from multivstain.analysis.slide.folder import ANNDATA, Drawing
from multivstain.analysis.slide.inputs import open_he_of
from multivstain.errors import MvsError
from multivstain.files import PathLike
from multivstain.geometry import Rect
from multivstain.slides.output.reader import lazy_planes, open_stained
from multivstain.slides.raster import Mpp, Raster, read
from multivstain.slides.resample import Reduced
from multivstain.slides.slide import Slide

_CELLS = "cells"
_MOST_COARSEST_SIDE = 2048


def to_spatialdata(stain: PathLike, he: PathLike, analysis: PathLike) -> Any:
    """It has the images `he` and `stain`, the shapes `cells` and `nuclei`, and `table`. Its coordinates are µm.

    The slide and the stain stay open for as long as it lives.
    """
    try:
        import geopandas
        from spatialdata import SpatialData
        from spatialdata.models import ShapesModel, TableModel
    except ModuleNotFoundError as error:
        raise MvsError('This needs spatialdata.\nIn the project\'s folder, run: pip install ".[spatial]"') from error

    folder = Path(analysis)
    stained = open_stained(stain)
    metadata = stained.metadata
    slide = open_he_of(metadata.provenance, stain, he)
    with closing(Drawing(folder)) as drawing:
        drawing.check_is_of(metadata.provenance, folder)
        ids = pd.Index(drawing.texts("ids"), dtype=object)
        outlines = {_CELLS: drawing.bodies, "nuclei": drawing.nuclei}
    if ids.empty:
        raise MvsError(f"The analysis in {folder} has no cells, which SpatialData cannot hold.\nUse multivstain.open.")
    shapes = {name: geopandas.GeoDataFrame(geometry=each.polygons(), index=ids) for name, each in outlines.items()}

    table = anndata.read_h5ad(folder / ANNDATA)
    table.uns.pop("spatial", None)
    assert isinstance(table.obs, pd.DataFrame)
    table.obs["element"] = pd.Categorical([_CELLS] * table.n_obs)
    table.obs["cell_id"] = table.obs["cell_id"].astype(object)

    of_he = [(_lazy(slide, level), level.mpp) for level in _with_coarse(slide.levels)]
    x_um, y_um = metadata.mpp
    of_stain = [(level, (x_um * 2**index, y_um * 2**index)) for index, level in enumerate(stained.levels)]
    return SpatialData(
        images={"he": _pyramid(of_he, ["r", "g", "b"]), "stain": _pyramid(of_stain, stained.markers)},
        shapes={name: ShapesModel.parse(each) for name, each in shapes.items()},
        tables={"table": TableModel.parse(table, region=_CELLS, region_key="element", instance_key="cell_id")},
    )


def _with_coarse(levels: Sequence[Raster]) -> list[Raster]:
    """Down to a level that can be drawn whole."""
    levels = list(levels)
    while max(levels[-1].extent.shape) > _MOST_COARSEST_SIDE:
        levels.append(Reduced(levels[-1], 4))
    return levels


def _lazy(slide: Slide, level: Raster) -> Any:
    def planes(rect: Rect, _: int, _kept_open: Slide = slide) -> NDArray[np.uint8]:
        return np.moveaxis(read(level, rect), 2, 0)

    return lazy_planes(planes, (3, *level.extent.shape), np.dtype(np.uint8), together=3)


def _pyramid(levels: Sequence[tuple[Any, Mpp]], channels: Sequence[str]) -> Any:
    """The files' own levels are used. SpatialData would make each from the finest, which reads the whole slide."""
    import xarray
    from spatialdata.models import Image2DModel
    from spatialdata.transformations import Scale, set_transformation

    _, full_height, full_width = levels[0][0].shape
    scales = {}
    for index, (pixels, _) in enumerate(levels):
        _, height, width = pixels.shape
        y = (np.arange(height) + 0.5) * full_height / height
        x = (np.arange(width) + 0.5) * full_width / width
        image = xarray.DataArray(pixels, {"c": list(channels), "y": y, "x": x}, ("c", "y", "x"))
        scales[f"scale{index}"] = xarray.Dataset({"image": image})
    tree = xarray.DataTree.from_dict(scales)
    set_transformation(tree, {"global": Scale(list(levels[0][1]), ("x", "y"))}, set_all=True)
    Image2DModel().validate(tree)
    return tree
