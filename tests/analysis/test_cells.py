"""The cells of a whole slide: finding them, measuring them, and the files that hold them."""

import json

import anndata
import numpy as np
import pytest
import shapely
import tifffile
from scipy import spatial
from support import MARKERS, annotation, box, rows_in, with_bounds, write_geojson, write_tiff
from tumours import VALIDATED, Tumour

import multivstain
from multivstain.analysis.cells.readers import read_centres
from multivstain.analysis.slide import measuring
from multivstain.card import Arcsinh, Marker
from multivstain.errors import MvsError
from multivstain.geometry import Rect

NAMES = [marker.name for marker in MARKERS]


def table_of(folder, columns):
    return np.array([[float(row[name]) for name in columns] for row in rows_in(folder / "cells.csv")])


def shapes_in(folder, key):
    return [
        shapely.geometry.shape(each[key]) for each in json.loads((folder / "cells.geojson").read_bytes())["features"]
    ]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_means_are_over_the_stained_part_of_each_outline(model, section, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(measuring, "_BLOCK_UM", 64)
    slide = write_tiff(tmp_path / "a.tif", section.rgb[:700, :900], (0.24, 0.26))
    roi = write_geojson(tmp_path / "r.geojson", annotation(box(0, 0, 588, 700)))
    stain = multivstain.stain(slide, model, tmp_path, dtype=dtype, roi=roi)
    multivstain.analyze(stain, slide, tmp_path)
    planes = model.predict(section.rgb[:700, :900], 0.25)
    rows, columns = np.indices((175, 225))
    assert 135 < table_of(tmp_path, ["x_um"]).max() < 588 * 0.24
    for key, ending, area in (("geometry", "", "cell_area_um2"), ("nucleusGeometry", "_nucleus", "nucleus_area_um2")):
        shapes = shapes_in(tmp_path, key)
        inside = [shapely.contains_xy(shape, 4 * columns + 2, 4 * rows + 2) & (columns < 147) for shape in shapes]
        expected = [planes[:, flags].mean(axis=1) for flags in inside]
        errors = np.abs(table_of(tmp_path, [name + ending for name in NAMES]) - expected).max(axis=1)
        # The file's corners are rounded, which moves a few across the middle of a pixel.
        assert (errors < 0.002).mean() > 0.9
        np.testing.assert_allclose(table_of(tmp_path, [area])[:, 0], shapely.area(shapes) * 0.24 * 0.26, atol=0.05)


def test_a_cell_keeps_its_id_and_outline_whatever_else_is_counted(model, slide, tmp_path):
    stain = multivstain.stain(slide, model, tmp_path)
    ignored = write_geojson(tmp_path / "i.geojson", annotation(box(0, 0, 1000, 1409), kind="Ignore"))
    found = []
    for name, annotations in (("all", None), ("some", ignored)):
        multivstain.analyze(stain, slide, tmp_path / name, annotations=annotations)
        ids = [row["cell_id"] for row in rows_in(tmp_path / name / "cells.csv")]
        assert len(set(ids)) == len(ids) > 100
        found.append(set(zip(ids, shapes_in(tmp_path / name, "geometry"), strict=True)))
    assert found[1] < found[0]


def test_given_cells_keep_their_outlines_ids_and_classes_through_two_analyses(model, slide, tmp_path):
    def feature(name, ring, kind, **more):
        return annotation(ring, kind=kind, object_type="cell" if more else "detection") | {"id": name, **more}

    crescent = [[900, 500], [940, 500], [940, 510], [912, 512], [940, 530], [900, 540], [900, 500]]
    nucleus = {"type": "Polygon", "coordinates": [box(1210, 810, 1230, 830)]}
    given = write_geojson(
        tmp_path / "given.geojson",
        feature("=a,1", crescent, "Tumor: é"),
        feature("b", box(1200, 800, 1250, 840), None, nucleusGeometry=nucleus),
        feature("b", box(1510, 910, 1530, 930), "Nuclei"),
        feature("d", box(1500, 900, 1560, 950), "Cells"),
    )
    stain = multivstain.stain(slide, model, tmp_path)
    for out in (tmp_path / "first", tmp_path / "second"):
        multivstain.analyze(stain, slide, out, nuclei=given)
        rows = rows_in(out / "cells.csv")
        assert [(row["cell_id"], row["given_class"]) for row in rows] == [("'=a,1", "Tumor: é"), ("b", ""), ("b-2", "")]
        nuclei = [crescent, box(1210, 810, 1230, 830), box(1510, 910, 1530, 930)]
        assert shapes_in(out, "nucleusGeometry") == list(map(shapely.Polygon, nuclei))
        assert shapes_in(out, "geometry")[1:] == [
            shapely.Polygon(box(1200, 800, 1250, 840)),
            shapely.Polygon(box(1500, 900, 1560, 950)),
        ]
        given = out / "cells.geojson"
        assert json.loads(given.read_bytes())["features"][0]["properties"]["classification"]["name"] == "Tumor: é"


def test_thresholds_that_were_fitted_on_discs_leave_as_many_cells_positive(tmp_path):
    """Each stained square is 11 µm wide. A cell of 24 µm has a mean of 0.17, and its disc one of 0.8."""
    tumour = Tumour.generate(640, 200, (400, 300, 0), spacing_um=32)
    he = tumour.write_he(tmp_path / "he.tif")
    bodies = [annotation(box(*(2 * xy - 24), *(2 * xy + 24)), object_type="cell") for xy in tumour.centres]
    given = write_geojson(tmp_path / "cells.json", *bodies)
    counts = []
    for figures in (VALIDATED, VALIDATED | {"thresholds_on_outlines": 1}):
        stain = tumour.write_stain(tmp_path / "s.tif", he, figures=figures)
        result = multivstain.analyze(stain, he, tmp_path / "out", nuclei=given, overwrite=True)
        counts.append(result.regions[0]["cells_CD8 T"])
    assert counts == [(tumour.types == "CD8 T").sum(), 0]


@pytest.mark.parametrize(("frame", "pixel_um"), [("he", 0.25), ("stain", 1)])
def test_geojson_lands_on_the_nuclei_where_the_bounds_do_not_start_at_zero(
    model, slide, section, tmp_path, monkeypatch, frame, pixel_um
):
    with_bounds(monkeypatch, x=301, y=77, width=1500, height=900)
    stain = multivstain.stain(slide, model, tmp_path)
    multivstain.analyze(stain, slide, tmp_path, frame=frame)
    features = json.loads((tmp_path / "cells.geojson").read_bytes())["features"]
    shapes = [shapely.geometry.shape(each["nucleusGeometry"]) for each in features]
    assert all(shape.is_valid for shape in shapes)
    x, y = (shapely.get_coordinates(shapely.centroid(shapes)) * pixel_um / 0.25).astype(int).T
    assert len(x) > 200
    assert section.nuclei[y + 77, x + 301].mean() > 0.95
    measured = [[each["properties"]["measurements"][name] for name in NAMES] for each in features]
    np.testing.assert_allclose(measured, table_of(tmp_path, NAMES), atol=1e-4)
    multivstain.analyze(stain, slide, tmp_path / "again", frame=frame, nuclei=tmp_path / "cells.geojson")
    read_back = table_of(tmp_path / "again", ["x_um", "y_um"])
    np.testing.assert_allclose(table_of(tmp_path, ["x_um", "y_um"]), read_back, atol=1.5)


def test_anndata_has_the_tables_cells_and_counts_only_where_the_card_allows(tmp_path):
    tumour = Tumour.generate(256, 60, (500, 500, 0))
    he = tumour.write_he(tmp_path / "he.tif")
    scaling = Arcsinh(5, 99, 1, 1, 0.5, 3)
    for unit in ("intensity", "counts"):
        markers = (Marker("CD3", "#00FF00", 99, "counts", scaling), Marker("MelanA", "#FF0000", 20, unit))
        multivstain.analyze(tumour.write_stain(tmp_path / "s.tif", he, markers=markers), he, tmp_path, overwrite=True)
        cells = anndata.read_h5ad(tmp_path / "cells.h5ad")
        assert ("counts" in cells.layers) == (unit == "counts")
    assert list(cells.var_names) == ["CD3", "MelanA"]
    np.testing.assert_allclose(cells.obsm["spatial"], table_of(tmp_path, ["x_um", "y_um"]), atol=0.01)
    np.testing.assert_allclose(cells.X, table_of(tmp_path, ["CD3", "MelanA"]), atol=1e-4)
    assert list(cells.obs["cell_type"]) == [row["cell_type"] for row in rows_in(tmp_path / "cells.csv")]
    assert len(cells.uns["cell_type_colors"]) == len(cells.obs["cell_type"].cat.categories)
    assert cells.layers["counts"].max(axis=0) == pytest.approx([5 * np.sinh(0.5 + 0.8 * 2.5), 16], rel=1e-4)


def test_a_whole_slides_label_image_and_hover_nets_magnification(tmp_path):
    labels = np.zeros((600, 900), np.uint32)
    corners = [(250, 250), (10, 580), (760, 505)]
    for index, (x, y) in enumerate(corners, 1):
        labels[y : y + 12, x : x + 20] = 70_000 * index
    expected = np.add(corners, (10, 6)) * 0.5
    bounds = Rect(40, 30, 940, 630)
    tifffile.imwrite(tmp_path / "tiled.tif", labels, tile=(256, 256), compression="zlib")
    tifffile.imwrite(tmp_path / "binary.tif", (labels > 0).astype(np.uint8))
    nuclei = {str(index): {"centroid": (4 * um + (80, 60)).tolist()} for index, um in enumerate(expected)}
    (tmp_path / "hover.json").write_text(json.dumps({"mag": 40, "nuc": nuclei}))
    for name in ("tiled.tif", "binary.tif", "hover.json"):
        found = read_centres(tmp_path / name, bounds, (0.5, 0.5))
        assert len(found) == 3
        assert spatial.KDTree(found).query(expected)[0].max() < 1e-6


def test_a_slide_without_cells_gets_every_file_and_no_call(model, tmp_path):
    slide = write_tiff(tmp_path / "a.tif", np.full((300, 500, 3), 243, np.uint8))
    result = multivstain.analyze(multivstain.stain(slide, "demo", tmp_path), slide, tmp_path / "out")
    assert result.cells == 0
    assert result.phenotype == "no call"
    assert anndata.read_h5ad(tmp_path / "out/cells.h5ad").shape == (0, 4)
    assert json.loads((tmp_path / "out/cells.geojson").read_bytes())["features"] == []


def test_another_slide_or_model_is_refused_and_nothing_names_the_patient(model, section, tmp_path):
    slides = [
        write_tiff(tmp_path / f"Surname{i}.tif", section.rgb[i : i + 400, :400], description="Surname") for i in (0, 1)
    ]
    stain = multivstain.stain(slides[0], model, tmp_path)
    for options in ({"he": slides[1]}, {"he": slides[0], "model": "demo"}):
        with pytest.raises(MvsError, match="was not made"):
            multivstain.analyze(stain, out=tmp_path / "Surname", **options)
    multivstain.analyze(stain, slides[0], tmp_path / "Surname")
    assert not [path for path in (tmp_path / "Surname").iterdir() if b"Surname" in path.read_bytes()]
    with pytest.raises(MvsError, match="--overwrite"):
        multivstain.analyze(stain, slides[0], tmp_path / "Surname")
