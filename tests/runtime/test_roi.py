"""QuPath's annotations: reading them, and staining only inside them."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Curve
from support import annotation, box, with_bounds, write_geojson

import multivstain
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.regions import annotations
from multivstain.slides.regions.annotations import read_annotations
from multivstain.slides.regions.outline import Outline


@given(seed=st.integers(0, 10**6), side=st.sampled_from([0.7, 1, 4]))
def test_a_square_is_flagged_where_matplotlib_finds_its_centre_inside(seed, side):
    random = np.random.default_rng(seed)
    grid = Rect(-9, 3, 120, 101)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    ring = side * (50 + random.uniform(10, 70, (12, 1)) * np.column_stack([np.cos(angles), np.sin(angles)]))
    centres = side * (np.array(list(grid.points())) + 0.5)
    outline = Outline(shapely.Polygon(ring))
    np.testing.assert_array_equal(outline.flags(grid, side).ravel(), Curve(ring).contains_points(centres))
    assert (outline.flags(grid, side, touched=True) >= outline.flags(grid, side)).all()


@pytest.mark.parametrize("bounds", [None, {"x": 301, "y": 77, "width": 2000, "height": 1300}])
def test_the_roi_holds_the_whole_stains_pixels_and_its_holes_none(model, slide, tmp_path, monkeypatch, bounds):
    if bounds:
        with_bounds(monkeypatch, **bounds)
    roi = write_geojson(
        tmp_path / "roi.geojson",
        annotation(box(100, 120, 1500, 1004), box(404, 400, 800, 600), kind="Tumor"),
        annotation(box(1800, -50, 1900, 200)),
        annotation(box(1400, 900, 1600, 1100), kind="Ignore*"),
        annotation(box(0, 0, 2000, 1300), object_type="detection"),
    )
    whole = tifffile.imread(multivstain.stain(slide, model, tmp_path / "whole.tif"))
    inside = np.zeros(whole.shape[1:], bool)
    inside[30:251, 25:375] = inside[:50, 450:475] = True
    inside[100:150, 101:200] = inside[225:275, 350:400] = False
    result = multivstain.stain(slide, model, tmp_path / "part.tif", roi=roi, tile=512)
    assert np.abs(tifffile.imread(result) - whole.astype(int) * inside).max() <= 1
    assert result.stained_mm2 == pytest.approx(inside.sum() / 1e6)
    with multivstain.open(result) as stain:
        np.testing.assert_array_equal(stain.mask.pixels(stain.mask.extent), inside)


def test_each_way_of_saving_gives_the_same_annotation(tmp_path):
    feature = annotation(box(0, 0, 30, 20), kind="Tumor", name="é")
    derived = feature | {"properties": {"name": "é", "classification": {"names": ["Tumor", "Positive"]}}}
    measured = feature | {"properties": feature["properties"] | {"measurements": {"a": np.nan, "b": -np.inf}}}
    parts = feature | {"geometry": {"type": "MultiPolygon", "coordinates": [[box(0, 0, 30, 5)], [box(0, 10, 30, 25)]]}}
    line = {"type": "Feature", "geometry": {"type": "LineString", "coordinates": [[0, 0], [9, 9]]}}
    for contents in (feature, [feature, line], {"features": [derived]}, [measured], [parts]):
        for text in (json.dumps(contents), "\ufeff" + json.dumps(contents, indent=2, ensure_ascii=False)):
            (tmp_path / "a.json").write_text(text, encoding="utf-8", newline="\r\n")
            (found,) = read_annotations(tmp_path / "a.json")
            assert (found.name, found.kind, found.shape.area) == ("é", "tumour", 600)


def test_an_outline_that_crosses_itself_keeps_both_loops(tmp_path):
    path = write_geojson(tmp_path / "a.geojson", annotation([[0, 0], [20, 20], [20, 0], [0, 20], [0, 0]]))
    assert read_annotations(path)[0].shape.area == 200


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "not GeoJSON"),
        ('{"type": "FeatureCollection", "features": [{"type": "Feat', "cut short"),
        ('[{"geometry": {"type": "Blob", "coordinates": [1]}}]', "not GeoJSON"),
        (json.dumps([annotation(box(0, np.nan, 99, 99))]), "not GeoJSON"),
        ("[]", "no annotation"),
        (json.dumps([annotation(box(9000, 0, 9900, 100))]), "nothing inside"),
        (json.dumps([annotation(box(0, 0, 9, 9))] * 3), "vertices"),
    ],
)
def test_a_bad_roi_is_named(model, slide, tmp_path, monkeypatch, contents, message):
    monkeypatch.setattr(annotations, "MOST_VERTICES", 12)
    (tmp_path / "a.geojson").write_text(contents)
    with pytest.raises(MvsError, match=message):
        multivstain.stain(slide, model, tmp_path, roi=tmp_path / "a.geojson")
