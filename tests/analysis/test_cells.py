"""The cells of a whole slide: finding them, measuring them, and the files that hold them."""

import json
import shutil

import anndata
import cv2
import numpy as np
import pytest
import shapely
import tifffile
from nuclei import counts
from scipy import spatial
from support import MARKERS, annotation, box, rows_in, run_command, with_bounds, write_geojson, write_tiff
from tumours import Tumour

import multivstain
from multivstain.analysis.cells.nuclei import nuclei_in_he
from multivstain.analysis.cells.readers import read_centres
from multivstain.analysis.slide import he_pass, measuring
from multivstain.card import Arcsinh, Marker
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.slide import Slide

NAMES = [marker.name for marker in MARKERS]


def table_of(folder, columns):
    return np.array([[float(row[name]) for name in columns] for row in rows_in(folder / "cells.csv")])


def test_the_detectors_f1_on_annotated_tiles(data):
    matched, detected, true = np.sum(list(counts(data / "nuclei", 0.25).values()), axis=0)
    assert 2 * matched / (detected + true) >= 0.65


@pytest.mark.parametrize("block", [128, 384])
def test_no_cell_is_lost_or_doubled_at_a_border(data, model, tmp_path, monkeypatch, block):
    monkeypatch.setattr(he_pass, "_BLOCK", block)
    he = data / "slides/OS-1-detail.ome.tif"
    multivstain.analyze(multivstain.stain(he, model, tmp_path, tissue="all"), he, tmp_path)
    with Slide(he) as slide:
        expected = np.minimum(nuclei_in_he(slide.levels[0]), np.multiply(slide.bounds.shape[::-1], slide.mpp) - 0.02)
    assert len(expected) > 100
    assert sorted(table_of(tmp_path, ["x_um", "y_um"]).tolist()) == sorted(expected.round(2).tolist())


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_means_are_over_the_stained_part_of_each_disc(model, section, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(measuring, "_BLOCK", 64)
    slide = write_tiff(tmp_path / "a.tif", section.rgb[:700, :900], (0.24, 0.26))
    roi = write_geojson(tmp_path / "r.geojson", annotation(box(0, 0, 588, 700)))
    stain = multivstain.stain(slide, model, tmp_path, dtype=dtype, roi=roi)
    multivstain.analyze(stain, slide, tmp_path)
    planes = model.predict(section.rgb[:700, :900], 0.25)
    rows, columns = np.indices((175, 225))
    cells = table_of(tmp_path, ["x_um", "y_um", *NAMES])
    assert 137 < cells[:, 0].max() < 588 * 0.24
    for x, y, *means in cells:
        disc = np.hypot((columns - x // 0.96) * 0.96, (rows - y // 1.04) * 1.04) <= 5
        assert means == pytest.approx(planes[:, disc & (columns < 147)].mean(axis=1), abs=0.002)


@pytest.mark.parametrize(("frame", "pixel_um"), [("he", 0.25), ("stain", 1)])
def test_geojson_lands_on_the_nuclei_where_the_bounds_do_not_start_at_zero(
    model, slide, section, tmp_path, monkeypatch, frame, pixel_um
):
    with_bounds(monkeypatch, x=301, y=77, width=1500, height=900)
    stain = multivstain.stain(slide, model, tmp_path)
    multivstain.analyze(stain, slide, tmp_path, frame=frame)
    features = json.loads((tmp_path / "cells.geojson").read_bytes())["features"]
    shapes = [shapely.geometry.shape(each["geometry"]) for each in features]
    assert all(shape.is_valid for shape in shapes)
    x, y = (shapely.get_coordinates(shapely.centroid(shapes)) * pixel_um / 0.25).astype(int).T
    assert len(x) > 200
    assert section.nuclei[y + 77, x + 301].mean() > 0.95
    measured = [[each["properties"]["measurements"][name] for name in NAMES] for each in features]
    np.testing.assert_allclose(measured, table_of(tmp_path, NAMES), atol=1e-4)
    multivstain.analyze(stain, slide, tmp_path / "again", frame=frame, nuclei=tmp_path / "cells.geojson")
    read_back = table_of(tmp_path / "again", ["x_um", "y_um"])
    np.testing.assert_allclose(table_of(tmp_path, ["x_um", "y_um"]), read_back, atol=0.011)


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
    np.testing.assert_allclose(
        np.hstack([cells.obsm["spatial"], cells.X]), table_of(tmp_path, ["x_um", "y_um", "CD3", "MelanA"]), atol=1e-4
    )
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


def test_a_cohort_is_one_table_and_one_anndata_and_skips_what_is_finished(tmp_path):
    hot = Tumour.generate(640, 200, (900, 0, 0))
    cold = Tumour.generate(640, 200, (0, 0, 0))
    he = hot.write_he(tmp_path / "he.tif")
    for name, tumour in (("a", hot), ("b", cold)):
        (tmp_path / name).mkdir()
        tumour.write_stain(tmp_path / name / "x.ome.tif", he)
    write_geojson(tmp_path / "cores.geojson", annotation(box(0, 0, 640, 1280), name="A-1"))
    table = tmp_path / "cohort.csv"
    table.write_text(
        "Stain;Slide;Patient;Annotations;Arm\na/x.ome.tif;he.tif;=é 1;cores.geojson;1\n"
        "b/x.ome.tif;he.tif;;;2\nc.ome.tif;he.tif;3;;\n"
    )
    out = tmp_path / "out"
    process = run_command("mvs-analyze", table, "-o", out)
    assert process.returncode == 1
    assert "line 4" in process.stderr
    columns = ("slide", "patient", "region", "phenotype", "arm")
    assert [[row[key] for key in columns] for row in rows_in(out / "regions.csv")] == [
        ["a_x", "'=é 1", "whole slide", "hot", "1"],
        ["a_x", "'=é 1", "A-1", "hot", "1"],
        ["b_x", "", "whole slide", "cold", "2"],
        ["c", "3", "", "failed", ""],
    ]
    cells = anndata.read_h5ad(out / "cells.h5ad")
    own = anndata.read_h5ad(out / "slides/b_x/cells.h5ad")
    assert cells.obs.groupby(["slide", "patient", "region"], observed=True).size().to_dict() == {
        ("a_x", "=é 1", "A-1"): 800,
        ("a_x", "=é 1", "whole slide"): 800,
        ("b_x", "", "whole slide"): 1600,
    }
    for joined, alone in [
        (cells.X, own.X),
        (cells.layers["counts"], own.layers["counts"]),
        (cells.obsm["spatial"], own.obsm["spatial"]),
    ]:
        np.testing.assert_array_equal(joined[1600:], alone)
    shutil.copy(tmp_path / "b/x.ome.tif", tmp_path / "c.ome.tif")
    write_geojson(tmp_path / "cores.geojson", annotation(box(0, 0, 900, 500), name="A-1"))
    again = multivstain.analyze_cohort(table, out)
    assert "stale" in again.failed["a_x"]
    assert again.slides["b_x"].seconds == 0
    assert again.slides["c"].seconds > 0
    # The user's own work, saved in place.
    cells.write_h5ad(out / "cells.h5ad")
    with pytest.raises(MvsError, match="--overwrite"):
        multivstain.analyze_cohort(table, out)
    assert multivstain.analyze_cohort(table, out, overwrite=True).slides.keys() == {"a_x", "b_x", "c"}


def test_the_edge_of_stained_tissue_is_no_row_of_nuclei():
    rgb = np.full((600, 600, 3), 243, np.uint8)
    rgb[:, :300] = np.random.default_rng(0).normal((170, 90, 150), 8, (600, 300, 3))
    rgb[280:320, 100:140] = (90, 50, 130)
    np.testing.assert_allclose(nuclei_in_he(ArrayRaster(rgb, (0.25, 0.25))), [(30, 75)], atol=2)


def drawn_nuclei(centres_um, width_um, inside):
    rgb = np.full((400, 400, 3), (225, 160, 200), np.uint8)
    for centre in np.rint(4 * np.array(centres_um)).astype(int).tolist():
        cv2.circle(rgb, centre, 2 * width_um, (100, 60, 140), -1)
        cv2.circle(rgb, centre, 2 * width_um - 3, inside, -1)
    return ArrayRaster(np.random.default_rng(0).normal(rgb, 6).clip(0, 255).astype(np.uint8), (0.25, 0.25))


@pytest.mark.parametrize("inside", [(100, 60, 140), (150, 110, 175)], ids=["dark", "vesicular"])
@pytest.mark.parametrize("width_um", range(5, 15))
def test_a_nucleus_is_one_cell_whatever_its_size(width_um, inside):
    np.testing.assert_allclose(nuclei_in_he(drawn_nuclei([(50, 40)], width_um, inside)), [(50, 40)], atol=2)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_clump_of_lymphocytes_is_not_one_large_nucleus(count):
    angles = 2 * np.pi * np.arange(count) / count
    radius = 4 / np.sin(np.pi / count)
    centres = 50 + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    found = nuclei_in_he(drawn_nuclei(centres, 7, (100, 60, 140)))
    assert len(found) == count
    assert spatial.KDTree(found).query(centres)[0].max() < 1.5


@pytest.mark.parametrize("colour", [(220, 105, 115), (235, 150, 175), (200, 40, 70)], ids=["dense", "pale", "blood"])
def test_specks_of_collagen_and_red_cells_are_no_nuclei(colour):
    rgb = np.full((400, 400, 3), 243, np.uint8)
    cv2.circle(rgb, (100, 200), 14, colour, -1)
    cv2.circle(rgb, (300, 200), 14, (100, 60, 140), -1)
    np.testing.assert_allclose(nuclei_in_he(ArrayRaster(rgb, (0.25, 0.25))), [(75, 50)], atol=1)
