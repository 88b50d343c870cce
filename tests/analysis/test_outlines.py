"""Outlines, and the means inside them, against shapely."""

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.means import outline_means
from multivstain.analysis.cells.outlines import Outlines
from multivstain.analysis.cells.readers import read_cells
from multivstain.analysis.cells.stars import DIRECTIONS, RAYS, Stars
from multivstain.geometry import Rect

seeds = st.integers(0, 10_000).map(np.random.default_rng)


def jagged(random, count):
    """Polygons with any number of corners, that run either way round. Some leave the image of 40 × 30."""
    rings = []
    for _ in range(count):
        corners = random.integers(5, 25)
        angles = (np.arange(corners) + random.random(corners)) * 2 * np.pi / corners * random.choice([-1, 1])
        spokes = random.uniform(2, 8, (corners, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
        rings.append(random.uniform(1, (39, 29)) + spokes)
    return Outlines.of_corners(np.concatenate(rings), list(map(len, rings))), list(map(shapely.Polygon, rings))


@given(seeds)
def test_areas_centroids_and_means_are_those_of_the_polygons(random):
    outlines, polygons = jagged(random, 6)
    np.testing.assert_allclose(outlines.areas(), shapely.area(polygons), 1e-5)
    np.testing.assert_allclose(outlines.anchors, shapely.get_coordinates(shapely.centroid(polygons)), atol=1e-5)
    assert shapely.equals_exact(outlines[[4, 1]].polygons(), [polygons[4], polygons[1]], 1e-5).all()
    planes = random.random((2, 60, 80), np.float32)
    y, x = (np.indices((60, 80)) + 0.5) / 2
    expected = [planes[:, shapely.contains_xy(polygon, x, y)].mean(axis=1) for polygon in polygons]
    np.testing.assert_allclose(outline_means(planes, outlines, 0.5), expected, 1e-5)


def test_a_cell_between_the_middles_of_coarse_pixels_takes_the_pixel_under_it():
    planes = np.arange(12, dtype=np.float32).reshape(1, 3, 4)
    assert outline_means(planes, Outlines.of_stars(Stars.discs(np.array([[105.0, 55]]), 4)), 50).tolist() == [[6]]


@given(seeds)
def test_no_two_cells_overlap_and_each_holds_its_nucleus(random):
    centres = np.indices((7, 7)).reshape(2, -1).T * random.uniform(3, 12) + random.uniform(-1.2, 1.2, (49, 2))
    radii = random.uniform(1.5, 5, (49, 1)) * random.uniform(0.7, 1.3, (49, RAYS))
    cells = Cells.around(Stars(centres, radii.astype(np.float32)))
    bodies = cells.bodies.polygons()
    assert shapely.is_valid(bodies).all()
    assert shapely.STRtree(bodies).query(bodies, "intersects").shape[1] == 49
    assert shapely.contains(shapely.buffer(bodies, 1e-4), cells.nuclei.polygons()).all()


def test_a_lone_cell_reaches_two_and_a_half_microns_beyond_its_nucleus():
    cells = Cells.around(Stars.discs(np.array([[20.0, 20]]), 3))
    np.testing.assert_allclose(cells.bodies.offsets, 5.5 * DIRECTIONS, atol=1e-5)


@pytest.mark.parametrize("layout", [{"tile": (16, 16)}, {"rowsperstrip": 1}])
def test_a_label_images_outlines_hold_exactly_its_pixels(tmp_path, layout):
    blobs = ndimage.binary_fill_holes(
        ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(90, 120)), 3) > 0.06
    )
    labels, count = ndimage.label(blobs, np.ones((3, 3)))
    tifffile.imwrite(tmp_path / "labels.tif", 7 * labels, **layout)
    cells = read_cells(tmp_path / "labels.tif", Rect.sized(120, 90), (0.5, 0.5))
    assert list(cells.ids) == [str(7 * label) for label in range(1, count + 1)]
    y, x = (np.indices(labels.shape) + 0.5) / 2
    for label, polygon in enumerate(cells.nuclei.polygons(), 1):
        np.testing.assert_array_equal(shapely.contains_xy(polygon, x, y), labels == label)
    np.testing.assert_allclose(cells.nuclei.areas(), np.bincount(labels.ravel())[1:] / 4, 1e-5)
