"""Colour handling is the card's, and the same in preparing, training, scoring and staining."""

import struct

import numpy as np
import pytest
import tifffile
from msgspec.structs import replace
from PIL import Image
from support import rows_in, truth_of, write_protein, write_tiff

import multivstain
from multivstain.analysis.evaluation.run import evaluate
from multivstain.errors import MvsError
from multivstain.export.exporting import export
from multivstain.runtime.model_file import attach_card
from multivstain.slides.slide import read_rgb
from multivstain.train.loop import train
from multivstain.train.prepare.preparing import prepare
from multivstain.train.settings import Settings

# The primaries of Adobe RGB and of sRGB as columns of XYZ, under D50.
WIDE = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
GAMMA = 1.5


def wide_profile():
    def xyz(values):
        return b"XYZ " + struct.pack(">4x3i", *(round(65536 * value) for value in values))

    white = xyz([0.9642, 1, 0.8249])
    curve = b"curv" + struct.pack(">4xIH2x", 1, round(256 * GAMMA))
    tags = {"wtpt": white}
    tags |= {f"{letter}TRC": curve for letter in "rgb"}
    tags |= {f"{letter}XYZ": xyz(primary) for letter, primary in zip("rgb", WIDE.T, strict=True)}
    start = 132 + 12 * len(tags)
    table = b""
    body = b""
    for name, data in tags.items():
        table += name.encode() + struct.pack(">II", start + len(body), len(data))
        body += data
    header = struct.pack(
        ">I4x4s12s12x4s28x12s48x", start + len(body), b"\2\x10\0\0", b"scnrRGB XYZ ", b"acsp", white[8:]
    )
    return header + struct.pack(">I", len(tags)) + table + body


def in_srgb(rgb):
    linear = ((rgb / 255) ** GAMMA @ (np.linalg.inv(SRGB) @ WIDE).T).clip(0, 1)
    return np.rint(255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055))


@pytest.mark.parametrize("kind", ["tiled", "strips", "png"])
def test_the_profile_is_applied_only_when_asked(section, tmp_path, kind):
    rgb = section.rgb[:400, :500]
    path = tmp_path / "a"
    if kind == "png":
        Image.fromarray(rgb).save(path, "png", icc_profile=wide_profile())
    else:
        write_tiff(path, rgb, iccprofile=wide_profile(), tile=(256, 256) if kind == "tiled" else None)
    np.testing.assert_array_equal(read_rgb(path), rgb)
    assert np.abs(read_rgb(path, "srgb") - in_srgb(rgb)).max() <= 2
    assert np.abs(rgb - in_srgb(rgb)).mean() > 10


def test_the_card_decides_in_run_and_in_eval(model, section, tmp_path):
    graph = type(model.file.graph)()
    rgb = section.rgb[:400, :600]
    graph.CopyFrom(model.file.graph)
    attach_card(graph, replace(model.card, colour="srgb"))
    managed = tmp_path / "managed.onnx"
    managed.write_bytes(graph.SerializeToString())
    slide = write_tiff(tmp_path / "he.tif", rgb, iccprofile=wide_profile())
    expected = {"managed": model.predict(in_srgb(rgb).astype(np.uint8), 0.25), "random": model.predict(rgb, 0.25)}
    for path in (managed, model.path):
        stain = tifffile.imread(multivstain.stain(slide, path, tmp_path / f"{path.stem}.tif", tissue="all"))
        assert np.abs(stain - 255 * expected[path.stem]).mean() < 1
    write_protein(tmp_path / "p.ome.tif", expected["managed"], model.markers)
    (tmp_path / "pairs.csv").write_text("he,protein,patient,split\nhe.tif,p.ome.tif,a,test\n")
    scores = evaluate(tmp_path / "pairs.csv", [managed, model.path], tmp_path / "eval", fid=False).scores
    assert scores["managed"]["mean"]["rmse"] < 0.005
    assert scores["random"]["mean"]["rmse"] > 0.015


def test_prepare_hands_colour_and_scanner_to_the_card(model, section, tmp_path):
    lines = ["he,imc,patient,split,hint"]
    for index, split in enumerate(["train", "valid", "test"]):
        rows = slice(0, 1024 if split == "train" else 256 * index)
        maker = [(271, "s", 0, "Maker", True)]
        write_tiff(tmp_path / f"{index}.tif", section.rgb[rows, :2300], iccprofile=wide_profile(), extratags=maker)
        truth = truth_of(cropped(section, rows))
        write_protein(tmp_path / f"{index}.ome.tif", truth, ["DNA", "CK"])
        lines.append(f"{index}.tif,{index}.ome.tif,{index},{split},aligned")
    (tmp_path / "raw.csv").write_text("\n".join(lines))
    (pairs,) = prepare(tmp_path / "raw.csv", tmp_path / "data", colour="srgb").tables
    assert np.abs(read_rgb(pairs.parent / rows_in(pairs)[0]["he"]) - in_srgb(section.rgb[:1024, :2300])).mean() < 1
    trained = train(pairs, tmp_path / "run", Settings(method="regression", steps=2, width=4, batch=2, crop=256))
    card = multivstain.load_model(export(trained.last, tmp_path / "m.onnx").model).card
    assert card.colour == "srgb"
    assert card.training.scanners == ("Maker",)
    assert card.appearance is not None
    with pytest.raises(MvsError, match="--colour raw"):
        evaluate(pairs, [model.path], tmp_path / "eval", fid=False)


def cropped(section, rows):
    return type(section)(*(image[rows, :2300] for image in vars(section).values()))
