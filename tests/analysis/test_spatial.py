"""The hand-over to SpatialData. The manual's recipe for scanpy and squidpy runs with its other examples."""

import gc

import numpy as np
import shapely
import spatialdata
import tifffile
from support import openslide_pixels, rows_in

import multivstain


def test_it_holds_everything_in_one_frame_and_comes_back_from_ome_zarr(slide, tmp_path):
    stain = multivstain.stain(slide, "demo", tmp_path)
    multivstain.analyze(stain, slide, tmp_path)
    made = multivstain.to_spatialdata(stain, slide, tmp_path)
    gc.collect()
    made.write(tmp_path / "slide.zarr")
    data = spatialdata.read_zarr(tmp_path / "slide.zarr")
    np.testing.assert_array_equal(data["stain"]["scale0"].image, tifffile.imread(stain))
    assert (
        np.abs(data["he"]["scale0"].image.to_numpy().transpose(1, 2, 0) - openslide_pixels(slide).astype(int)).mean()
        < 1
    )
    for name in ("he", "stain"):
        np.testing.assert_allclose(spatialdata.get_extent(data[name])["x"], (0, 2302 * 0.25), atol=1)
    ids = [row["cell_id"] for row in rows_in(tmp_path / "cells.csv")]
    assert list(data["table"].obs["cell_id"]) == list(data["cells"].index) == ids
    assert shapely.intersects_xy(data["cells"].geometry.to_numpy(), data["table"].obsm["spatial"]).all()
