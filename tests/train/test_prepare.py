"""`mvs-prepare`, from a table of raw files to a trained model's card."""

import json

import cv2
import numpy as np
import pytest
import tifffile
from support import run_command, write_protein

import multivstain
from multivstain.errors import MvsError
from multivstain.export.exporting import export
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.slide import read_rgb
from multivstain.slides.synthetic import generate_section, write_slide
from multivstain.tables import read_table, write_table
from multivstain.train.loop import train
from multivstain.train.prepare.preparing import prepare
from multivstain.train.settings import Settings

PANEL = "channel,name,keep\nIr191,DNA1,0\nSm152,CK é<,1\nYb172,Dead,1\nPr141,Nuclear,1\n"
# The corner of each 150 × 120 µm region, and how the IMC image is turned against the slide.
PLACES = [(40, 30, np.rot90), (300, 20, np.fliplr), (60, 250, np.transpose), (330, 260, np.asarray)]
QUICK = Settings(method="regression", width=4, batch=2, crop=256, steps=2)


def write_txt(path, planes):
    y, x = np.indices(planes[0].shape).reshape(2, -1)
    header = "Start_push\tEnd_push\tPushes_duration\tX\tY\tZ\ta(Pr141Di)\tb(Sm152Di)\tc(Yb172Di)\t191Ir(Ir191Di)"
    columns = np.column_stack([x, x, x, x, y, x, *map(np.ravel, planes)])
    np.savetxt(path, columns, "%g", "\t", header=header, comments="")


def rows_of(path):
    return read_table(path, required=["region"])


@pytest.fixture(scope="module")
def tissue():
    return generate_section(2100, 1700, seed=5)


@pytest.fixture(scope="module")
def raw(tissue, tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    random = np.random.default_rng(0)
    write_slide(folder / "slide.tiff", tissue.rgb)
    lines = ["he,imc,patient,stratum,Scanner,hint"]
    for index, (x, y, turn) in enumerate(PLACES):
        nuclei = turn(tissue.nuclei[2::4, 2::4][y : y + 120, x : x + 150])
        glands = turn(tissue.epithelium[2::4, 2::4][y : y + 120, x : x + 150])
        write_txt(folder / f"{index}.txt", random.poisson([20 * nuclei, 9 * glands + 0.2, 0 * nuclei, 40 * nuclei + 1]))
        lines.append(f"slide.tiff,{index}.txt,P{index},{['hot', 'cold'][index % 2]},=1+{index},")
    write_txt(folder / "noise.txt", random.poisson(3, (4, 120, 150)))
    write_txt(folder / "empty.txt", np.zeros((4, 120, 150)))
    lines += ["slide.tiff,noise.txt,P0,hot,,", "slide.tiff,empty.txt,P0,hot,,"]
    (folder / "raw.csv").write_text("\n".join(lines))
    (folder / "panel.csv").write_text(PANEL, "utf-8")
    return folder


def with_table(raw, tmp_path, text, **options):
    table = raw / f"{tmp_path.name}.csv"
    table.write_text(text)
    return prepare(table, tmp_path / "data", **{"panel": raw / "panel.csv"} | options)


def test_two_commands_lead_from_raw_files_to_a_stain_in_counts(raw, tissue, tmp_path):
    result = run_command("mvs-prepare", raw / "raw.csv", "-o", tmp_path, "--panel", raw / "panel.csv", "--json")
    assert json.loads(result.stdout)["set_aside"] == {"roi-0005": "no match", "roi-0006": "no nuclear signal"}
    rows = rows_of(tmp_path / "pairs.csv")
    assert sorted(row.text("split") for row in rows) == ["test", "train", "train", "valid"]
    assert [row.text("scanner") for row in rows] == [f"=1+{index}" for index in range(4)]
    assert ",'=1+0" in (tmp_path / "pairs.csv").read_text()
    for row, line, (x, y, turn) in zip(rows, rows_of(tmp_path / "alignment.csv"), PLACES, strict=False):
        expected = turn(tissue.rgb[4 * y : 4 * y + 480, 4 * x : 4 * x + 600, 0])
        assert np.corrcoef(read_rgb(row.file("he"))[..., 0].ravel(), expected.ravel())[0, 1] > 0.9
        assert (line.number("centre_x"), line.number("centre_y")) == pytest.approx((4 * x + 300, 4 * y + 240), abs=2)
        assert line.number("mirrored") == (turn in (np.fliplr, np.transpose))
        assert read_rgb(line.file("overlay")).std() > 20

    model = export(train(tmp_path / "pairs.csv", tmp_path / "run", QUICK).best, tmp_path / "m.onnx").model
    with multivstain.open(multivstain.stain(raw / "slide.tiff", model, tmp_path / "stain.ome.tif")) as stain:
        assert stain.markers == ["CK é<", "Nuclear"]
        formula = stain.formulas["Nuclear"].removeprefix("counts = ")
    values = tifffile.imread(rows[3].file("protein"))[2]
    counts = np.loadtxt(raw / "3.txt", skiprows=1)[:, 6].reshape(120, 150)
    between = (values > 0) & (values < 0.999)
    np.testing.assert_allclose(eval(formula, {"sinh": np.sinh, "pixel": 255 * values})[between], counts[between], 1e-4)


def test_each_fold_has_its_own_statistics_and_they_cannot_be_mixed(raw, tmp_path):
    first, second = (rows_of(t) for t in prepare(raw / "raw.csv", tmp_path, panel=raw / "panel.csv", folds=2).tables)
    assert [row.text("split") == "test" for row in first] == [row.text("split") != "test" for row in second]
    assert read_multiplex(first[0].file("protein")).markers != read_multiplex(second[0].file("protein")).markers
    mixed = [
        {"he": r.file("he"), "protein": r.file("protein"), "patient": r.text("patient")} for r in first[:2] + second[2:]
    ]
    write_table(tmp_path / "mixed.csv", mixed)
    with pytest.raises(MvsError, match="each fold has its own statistics"):
        train(tmp_path / "mixed.csv", tmp_path / "run", QUICK)


@pytest.mark.parametrize(
    ("file", "hint", "centre"),
    [
        ("3.txt", "1500,5 1200,5", (1620, 1280)),
        ("3.txt", "(1500,1200)", (1620, 1280)),
        ("3.txt", "4 0 1335 0 4 1030", (1620, 1280)),
        ("3.txt", "4 0 1335 0 4 1030 Accept", (1635, 1270)),
        ("noise.txt", "marks.csv", (340, 320)),
        ("3.txt", "reject", None),
        ("3.txt", "100 100", None),
    ],
)
def test_a_hint_places_accepts_or_rejects(raw, tmp_path, file, hint, centre):
    (raw / "marks.csv").write_text("imc_x,imc_y,he_x,he_y\n0,0,40,80\n100,0,440,80\n0,100,40,480\n")
    result = with_table(raw, tmp_path, f'he,imc,patient,hint\nslide.tiff,{file},a,"{hint}"')
    (line,) = rows_of(result.alignment)
    assert result.accepted == len(result.tables) == bool(centre)
    assert not centre or (line.number("centre_x"), line.number("centre_y")) == pytest.approx(centre, abs=2)


def test_only_the_part_that_lies_on_the_he_is_kept(raw, tissue, tmp_path):
    cv2.imwrite(str(raw / "part.png"), tissue.rgb[1040:, 1440:, ::-1])
    (row,) = rows_of(with_table(raw, tmp_path, "he,imc,patient,he_mpp\npart.png,3.txt,a,0.25").tables[0])
    assert tifffile.imread(row.file("protein")).shape == (3, 120, 120)
    assert np.abs(read_rgb(row.file("he")) - tissue.rgb[1040:1520, 1440:1920].astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("split\nslide.tiff,0.txt,a,train\nslide.tiff,1.txt,A,test", {}, "line 3: patient A is in split test"),
        ("split\nslide.tiff,0.txt,a,train", {"folds": 2}, "gives a split"),
        ("x\nslide.tiff,0.txt,a", {"folds": 2}, "--folds is 2, for 1 patients"),
        ("x\nslide.tiff,0.txt,a\nslide.tiff,0.txt,b", {}, "also on line 2"),
        ("x\nslide.tiff,0.txt,a", {"markers": ["CD3"]}, "no channel CD3"),
        ("x\nslide.tiff,0.txt,a", {"nuclear": ["DAPI"]}, "no channel DAPI"),
        ("hint\nslide.tiff,0.txt,a,upper left", {}, "the hint is 'upper left'"),
        ("hint\nslide.tiff,0.txt,a,1 0 0 0 1 0", {}, "would be 0.25 to 0.25 µm"),
        ("x\n0.txt,0.txt,a", {}, "not a slide in a known format"),
    ],
)
def test_a_bad_table_names_the_cause_and_writes_nothing(raw, tmp_path, text, options, message):
    with pytest.raises(MvsError, match=message):
        with_table(raw, tmp_path, f"he,imc,patient,{text}", **options)
    assert not list(tmp_path.glob("data/*"))


def test_overwrite_replaces_earlier_output_and_never_an_input_or_another_file(tissue, tmp_path):
    (tmp_path / "he").mkdir()
    cv2.imwrite(str(tmp_path / "he/mine.png"), tissue.rgb[:400, :400, ::-1])
    write_protein(tmp_path / "p.ome.tif", 200 * tissue.nuclei[None, 2:400:4, 2:400:4].astype(np.uint8), ["DAPI"])
    for name in ("pairs.csv", "raw.csv"):
        (tmp_path / name).write_text("he,protein,patient,he_mpp\nhe/mine.png,p.ome.tif,a,0.25")
    with pytest.raises(MvsError, match="--overwrite"):
        prepare(tmp_path / "raw.csv", tmp_path)
    with pytest.raises(MvsError, match="is an input"):
        prepare(tmp_path / "pairs.csv", tmp_path, overwrite=True)
    (tmp_path / "he/roi-0009.png").touch()
    (row,) = rows_of(prepare(tmp_path / "raw.csv", tmp_path, overwrite=True).tables[0])
    assert sorted(path.name for path in (tmp_path / "he").iterdir()) == ["mine.png", "roi-0001.png", "roi-0009.png"]
    np.testing.assert_array_equal(tifffile.imread(row.file("protein")), tifffile.imread(tmp_path / "p.ome.tif"))


def test_histoplexers_folders_and_split_file_come_through_unchanged(tissue, tmp_path):
    values = np.random.default_rng(0).random((64, 80, 2), np.float32)
    for folder, array in (("he", tissue.rgb[:256, :320] / 255), ("imc", values)):
        (tmp_path / folder).mkdir()
        for name in ("A_C1", "A_C2", "B_F1", "C_F1"):
            np.save(tmp_path / folder / name, array)
    (tmp_path / "split.csv").write_text(",train,valid,test\n0,A_C1,B_F1,C_F1\n1,A_C2,,\n")
    folders = tmp_path / "he", tmp_path / "imc"
    result = prepare(tmp_path / "split.csv", tmp_path / "data", histoplexer=folders, channels=["X", "Y"], markers=["y"])
    rows = rows_of(result.tables[0])
    assert [row.text("patient") + row.text("split") for row in rows] == ["Atrain", "Bvalid", "Ctest", "Atrain"]
    np.testing.assert_array_equal(read_rgb(rows[0].file("he")), tissue.rgb[:256, :320])
    np.testing.assert_array_equal(read_multiplex(rows[0].file("protein")).channels[0], values[..., 1])


def test_masks_nuclei_and_the_nuclear_channel_are_carried_into_the_regions_frame(raw, tmp_path):
    labels = np.arange(150 * 120, dtype=np.uint16).reshape(120, 150)
    tifffile.imwrite(raw / "mask.tif", labels)
    (raw / "cells.csv").write_text("x_um,y_um\n310,50\n20,20\n")
    result = with_table(raw, tmp_path, "he,imc,patient,mask,nuclei\nslide.tiff,1.txt,a,mask.tif,cells.csv")
    (row,) = rows_of(result.tables[0])
    np.testing.assert_array_equal(tifffile.imread(row.file("mask")), labels)
    np.testing.assert_allclose(np.loadtxt(row.file("nuclei"), delimiter=",", skiprows=1), [140, 30], atol=0.5)
    counts = np.loadtxt(raw / "1.txt", skiprows=1)[:, -1].reshape(120, 150)
    assert np.mean(read_multiplex(row.file("nuclear")).channels[0] == counts) > 0.999
