"""Other programs' cells, annotations, stacks and slides are read as they are meant, or refused with the cause."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial
from support import annotation, box, damage_tile, rows_in, write_geojson, write_tiff

import multivstain
from multivstain.analysis.cells.readers import Origin, read_centres
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.regions.annotations import class_name, left_out_of, read_annotations, read_roi, tumour_of
from multivstain.slides.regions.geojson import json_stream
from multivstain.slides.slide import Slide, read_rgb
from multivstain.tables import read_table
from multivstain.train.prepare.preparing import prepare

FIELD = Rect.sized(1000, 1000), (0.5, 0.5)


def centres_of(path, slide):
    with Slide(slide) as opened:
        return read_centres(path, opened.bounds, opened.mpp, origin=Origin.of(opened))


@pytest.mark.parametrize(
    "name",
    [
        "qupath-table-of-two-images/measurements.tsv",
        "nuclei-and-cells-counted-twice/cells.geojson",
        "one-cell-past-the-edge/cells.geojson",
        "cellvit-cells/cell_detection.geojson",
        "cellvit-cells/cells.geojson",
    ],
)
def test_every_layout_gives_the_same_1025_cells(data, name):
    path = data / "faults" / name
    listed = data / "faults/cellvit-cells/cell_detection.json"
    true = 0.499 * np.array([cell["centroid"] for cell in json.loads(listed.read_bytes())["cells"]])
    for file in (path, listed):
        found = centres_of(file, file.with_name("he.ome.tif"))
        assert len(found) == 1025
        assert spatial.KDTree(found).query(true)[0].max() < 0.02


def test_a_label_image_of_the_whole_file_is_placed_by_the_bounds(data):
    folder = data / "faults/labels-of-whole-file"
    x = centres_of(folder / "labels.tif", folder / "he.scn")[:, 0]
    assert (x.min(), x.max()) == pytest.approx((18, 501), abs=1)


def test_a_table_of_several_images_must_name_this_one(tmp_path):
    lines = ["Image;Object type;Centroid X µm;Centroid Y µm", "a.svs - 20x;Cell;1;2", "a.svs - 20x;Annotation;3;4"]
    table = tmp_path / "t.csv"
    table.write_text("\n".join([*lines, "ba.svs;Detection;5;6"]), "utf-8")
    assert read_centres(table, *FIELD, origin=Origin(["A.svs"])).tolist() == [[1, 2]]
    with pytest.raises(MvsError, match="2 images"):
        read_centres(table, *FIELD, origin=Origin(["c.svs"]))


def test_an_unknown_kind_of_object_is_not_dropped_in_silence(tmp_path):
    (tmp_path / "t.csv").write_text("Object type,x_um,y_um\nCell,1,2\nCell.,3,4")
    with pytest.raises(MvsError, match="line 3: the object type"):
        read_centres(tmp_path / "t.csv", *FIELD)


def test_large_annotations_are_not_taken_for_cells(tmp_path):
    with pytest.raises(MvsError, match="no cells"):
        read_centres(write_geojson(tmp_path / "a.geojson", annotation(box(0, 0, 500, 500))), *FIELD)


def test_hover_net_follows_the_objective_and_not_the_pixel_size(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"mag": 40, "nuc": {"1": {"centroid": [800, 400]}}}))
    found = read_centres(tmp_path / "a.json", FIELD[0], (0.24, 0.24), origin=Origin(objective=20))
    np.testing.assert_allclose(found, [[96, 48]])


@pytest.mark.parametrize("frame", ["he", "stain"])
def test_our_own_cells_are_read_back(data, tmp_path, frame):
    slide = data / "slides/CMU-1-Small-Region.svs"
    multivstain.analyze(multivstain.stain(slide, "demo", tmp_path), slide, tmp_path, frame=frame)
    written = [(float(row["x_um"]), float(row["y_um"])) for row in rows_in(tmp_path / "cells.csv")]
    for name in ("cells.csv", "cells.geojson"):
        np.testing.assert_allclose(centres_of(tmp_path / name, slide), written, atol=0.03)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Tumor", "tumour"),
        ("Tumor: Positive", "tumour"),
        ("Tumor: Stroma", "stroma"),
        ("Stroma: Tumor", "tumour"),
        ("Tumor: Ignore*", "ignore"),
        ("Artefact*", "ignore"),
        ("Region*", "region"),
    ],
)
def test_classes_mean_what_they_mean_in_qupath(written, meant):
    assert class_name(written) == meant


def test_the_innermost_class_holds_and_a_missing_core_is_left_out(tmp_path):
    missing = annotation(box(900, 0, 950, 50), name="A-2", object_type="tmaCore")
    missing["properties"]["isMissing"] = True
    kinds = ["Stroma", "Tumor", "Stroma", "Tumor"]
    nested = [annotation(box(100 * i, 100 * i, 800 - 100 * i, 800 - 100 * i), kind=k) for i, k in enumerate(kinds)]
    path = write_geojson(tmp_path / "a.json", *nested, annotation(box(110, 110, 130, 130), kind="Necrosis"), missing)
    drawn = read_annotations(path)
    assert tumour_of(drawn).shape.area == 600**2 - 400**2 + 200**2 - 20**2
    assert left_out_of(drawn).shape.area == 20**2 + 50**2
    assert read_roi(path, (1000, 1000)).shape.area == 800**2


def test_geojson_that_fits_both_frames_needs_one_named(model, slide, tmp_path):
    stain = multivstain.stain(slide, model, tmp_path)
    drawn = write_geojson(tmp_path / "a.geojson", annotation(box(100, 50, 500, 300), kind="Tumor"))
    with pytest.raises(MvsError, match="--frame he or --frame stain"):
        multivstain.analyze(stain, slide, tmp_path / "a", annotations=drawn)
    result = multivstain.analyze(stain, slide, tmp_path / "a", annotations=drawn, frame="stain")
    assert result.regions[0]["tumour_mm2"] == pytest.approx(0.1, rel=0.03)


def test_a_plain_tiff_without_its_edge_tiles_keeps_its_frame(section, tmp_path):
    path = write_tiff(tmp_path / "a.tif", section.rgb[:512, :768])
    for index in (0, 3):
        damage_tile(path, index, "missing")
    expected = np.hstack([np.full((512, 256, 3), 255), section.rgb[:512, 256:768]])
    np.testing.assert_array_equal(read_rgb(path), expected)


@pytest.mark.parametrize(("version", "axes"), [(2, "tczyx"), (3, "cyx"), (3, "yxc")])
def test_ome_zarr_gives_the_stain_of_the_same_tiff(model, section, tmp_path, version, axes):
    rgb = section.rgb[:700, :900]
    group = zarr.create_group(tmp_path / "in/a.ome.zarr", zarr_format=version)
    planes = rgb if axes == "yxc" else rgb.transpose(2, 0, 1)
    group.create_array("0", data=planes[None, :, None] if axes == "tczyx" else planes)
    steps = [{"type": "scale", "scale": [250 if axis in "xy" else 1 for axis in axes]}]
    about = {
        "axes": [{"name": axis} | ({"unit": "nanometer"} if axis in "xy" else {}) for axis in axes],
        "datasets": [{"path": "0", "coordinateTransformations": steps}],
    }
    group.attrs.update({"multiscales": [about]} if version == 2 else {"ome": {"multiscales": [about]}})
    (result,) = multivstain.stain_cohort(tmp_path / "in", model, tmp_path / "out")
    assert result.output.name == "a.ome.tif"
    expected = multivstain.stain(write_tiff(tmp_path / "b.tif", rgb), model, tmp_path)
    np.testing.assert_array_equal(tifffile.imread(result.output), tifffile.imread(expected))


def test_sound_slides_are_read_or_named_with_a_way_to_convert_them(data):
    folder = data / "faults/sound-slides-wrong-advice"
    composite = tifffile.imread(folder / "imagej-composite.tif").transpose(1, 2, 0)
    np.testing.assert_array_equal(read_rgb(folder / "imagej-composite.tif"), composite)
    np.testing.assert_array_equal(
        read_rgb(folder / "he.ome.zarr"), np.dstack(zarr.open(folder / "he.ome.zarr/0", mode="r")[:])
    )
    for name, maker in {"left.bif": "Ventana", "two.scn": "Leica", "he.czi": "Zeiss"}.items():
        with pytest.raises(MvsError, match=f"(?s)is a {maker} file.*bioformats2raw") as refusal:
            read_rgb(folder / name)
        assert "damaged" not in str(refusal.value)


def planes_from(table, out, **options):
    image = read_multiplex(prepare(table, out, **options).tables[0].parent / "protein/roi-0001.ome.tif")
    return dict(zip(image.names, image.channels.tolist(), strict=True))


@pytest.mark.parametrize("name", ["imc-full-stack-order", "imc-ome-fluor"])
def test_stacks_get_the_names_that_the_raw_file_gives(data, tmp_path, name):
    folder = shutil.copytree(data / "faults" / name, tmp_path / "in")
    options = {"panel": folder / "pipeline-panel.csv", "nuclear": ["H3K27Ac"], "scaled": True}
    if "full" in name:
        with pytest.raises(MvsError, match="--channels Ag107,Pr141,Sm147,Eu153,Yb172"):
            prepare(folder / "pairs.csv", tmp_path / "a", **options)
        (folder / "full.csv").write_text("Ag107\nPr141\nSm147\nEu153\nYb172\n")
    found = planes_from(folder / "pairs.csv", tmp_path / "pairs", **options)
    true = planes_from(folder / "truth.csv", tmp_path / "truth", **options)
    assert list(found) == list(true)
    for marker in true:
        assert np.corrcoef(np.ravel(found[marker]), np.ravel(true[marker]))[0, 1] > 0.9


def test_steinbocks_panel_needs_no_column_keep(data, tmp_path):
    table = data / "faults/steinbock-panel-without-keep/pairs.csv"
    assert prepare(table, tmp_path).markers == ["DAPI", "CD3", "CD20", "CK"]


@pytest.mark.parametrize("later", ["c,d", 'c,"d"', 'c,d\ne,f"', "c,d\n" * 50_000])
def test_an_unclosed_quote_is_named_with_its_line(tmp_path, later):
    (tmp_path / "t.csv").write_text(f'slide,note\na,"two\nlines"\nb,"5 mm\n{later}\n')
    with pytest.raises(MvsError, match="line 4: a quotation mark"):
        read_table(tmp_path / "t.csv", required=["slide"])


@pytest.mark.parametrize("text", ["[" * 40_000, '{"a":' * 2000, '[{"geometry":{"coordinates":' + "[0," * 2000])
def test_deep_nesting_is_refused(tmp_path, text):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(MvsError, match="nests its brackets"):
        read_annotations(tmp_path / "a.geojson")


@given(
    values=st.lists(st.floats() | st.text('[{"\\}]', max_size=90), max_size=30),
    size=st.integers(64, 200),
)
def test_json_is_the_same_in_pieces_of_any_size(folder, values, size):
    path = folder / "pieces.json"
    path.write_text(json.dumps(values), "utf-8-sig")
    with json_stream(path, "JSON") as stream:
        found = json.loads(b"".join(iter(lambda: stream.read(size), b"")))
    assert found == [None if isinstance(each, float) and not np.isfinite(each) else each for each in values]
