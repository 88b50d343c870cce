"""Reading raw IMC, and matching its channels."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from readimc import MCDFile
from scipy import ndimage
from skimage.filters import threshold_otsu

from multivstain.errors import MvsError
from multivstain.tables import Row, read_table
from multivstain.train.prepare.imc import NeverAcquiredError, acquisitions_in, without_hot_pixels
from multivstain.train.prepare.listing import list_acquisitions
from multivstain.train.prepare.panel import Channel, Panel, positions, read_panel
from multivstain.train.prepare.sources import chosen_acquisitions

NAME = "20210305_NE_mockData5"


@pytest.fixture
def mcd(data, tmp_path):
    folder = shutil.copytree(data / "imc/raw" / NAME, tmp_path / "raw", copy_function=shutil.copyfile)
    return Path(folder, f"{NAME}.mcd")


def offsets(mcd, index):
    with MCDFile(mcd) as file:
        return [int(file.slides[0].acquisitions[index].metadata[f"Data{end}Offset"]) for end in ("Start", "End")]


def end_data_at(mcd, index, length):
    start, end = offsets(mcd, index)
    old, new = (f"<DataEndOffset>{value:0{len(str(end))}}<".encode("utf-16-le") for value in (end, start + length))
    assert mcd.read_bytes().count(old)
    mcd.write_bytes(mcd.read_bytes().replace(old, new))


def test_mcd_txt_and_tiff_all_give_steinbocks_own_images(data):
    panel = read_panel(data / "imc/steinbock/panel.csv")
    count = 0
    for mcd in sorted(data.glob("imc/raw/*/*.mcd")):
        for acquisition in acquisitions_in(mcd):
            tiff = data / f"imc/steinbock/img/{mcd.stem}_00{acquisition.number}.tiff"
            (txt,) = mcd.parent.glob(f"*_{acquisition.number}.txt")
            for each in (acquisition, *acquisitions_in(txt), *acquisitions_in(tiff)):
                pixels = each.read()
                count += 1
                planes = pixels.values[positions(panel.choose(None)[::-1], pixels.channels, "it")]
                filtered = [without_hot_pixels(plane) for plane in planes] if pixels.raw else planes
                np.testing.assert_allclose(filtered, tifffile.imread(tiff)[::-1], atol=1e-3)
    assert count == 45


def test_a_hot_pixel_takes_its_highest_neighbour():
    plane = np.random.default_rng(0).exponential(25, (40, 30)).astype(np.float32)
    highest = ndimage.maximum_filter(plane, footprint=[[1, 1, 1], [1, 0, 1], [1, 1, 1]], mode="mirror")
    assert (plane - highest > 50).sum() > 5
    np.testing.assert_array_equal(without_hot_pixels(plane), np.where(plane - highest > 50, highest, plane))


@pytest.mark.parametrize("damage", ["cut file", "zeroed", "odd length", "no data"])
def test_a_damaged_acquisition_is_recovered_from_its_txt_or_else_named(mcd, damage):
    expected = acquisitions_in(mcd)[1].read().values
    contents = mcd.read_bytes()
    start, _ = offsets(mcd, 1)
    if damage == "cut file":
        mcd.write_bytes(contents[: start + 5000])
    elif damage == "zeroed":
        mcd.write_bytes(contents[: start + 5000] + bytes(4096) + contents[start + 9096 :])
    else:
        end_data_at(mcd, 1, 5001 if damage == "odd length" else 0)
    np.testing.assert_allclose(acquisitions_in(mcd)[1].read().values, expected, atol=1e-3)
    for txt in mcd.parent.glob("*.txt"):
        txt.unlink()
    with pytest.raises(MvsError, match="never acquired" if damage == "no data" else "is damaged"):
        acquisitions_in(mcd)[1].read()


def test_a_stopped_acquisition_keeps_its_whole_rows(mcd):
    expected = acquisitions_in(mcd)[1].read().values
    end_data_at(mcd, 1, 4 * 8 * (93 * 20 + 7))
    (txt,) = mcd.parent.glob("*_2.txt")
    lines = txt.read_bytes().splitlines(keepends=True)
    txt.write_bytes(b"".join(lines[: 1 + 93 * 20 + 92]))
    for acquisition in (acquisitions_in(mcd)[1], *acquisitions_in(txt)):
        np.testing.assert_allclose(acquisition.read().values, expected[:, :20], atol=1e-3)
    txt.write_bytes(lines[0])
    with pytest.raises(NeverAcquiredError):
        acquisitions_in(txt)[0].read()


def test_a_file_without_names_is_never_matched_by_position(tmp_path):
    values = np.random.default_rng(0).random((20, 30, 2))
    np.save(tmp_path / "a.npy", values)
    (tmp_path / "tags.csv").write_text("metal,target\nPr141,CD3\nSm147,CD20\n")
    with pytest.raises(MvsError, match="never matched by position"):
        acquisitions_in(tmp_path / "a.npy", panel=read_panel(tmp_path / "tags.csv"))[0].read()
    with pytest.raises(MvsError, match="does not hold the 3 channels"):
        acquisitions_in(tmp_path / "a.npy", order=["A", "B", "C"])[0].read()
    np.testing.assert_array_equal(
        acquisitions_in(tmp_path / "a.npy", order=["A", "B"])[0].read().values[1], values[..., 1]
    )


@pytest.mark.parametrize("name", ["Pr141", "pr141di", "141Pr", "Pr(141)", "CK5(Pr141Di)", "ck5"])
def test_a_named_channel_is_found_by_any_spelling_of_its_tag_or_by_its_name(name):
    assert positions([Channel("Pr141", "CK5")], [Channel("Nd142", "Nd142"), Channel(name, name)], "it") == [1]


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ([("Nd142", "CK5")], "has no channel CK5 (Pr141); it has CK5 (Nd142)"),
        ([("Pr141", "Pr141"), ("CK5", "CK5")], "more than one channel CK5"),
    ],
)
def test_a_missing_or_ambiguous_channel_is_named(held, message):
    with pytest.raises(MvsError, match=re.escape(message)):
        positions([Channel("Pr141", "CK5")], [Channel(*channel) for channel in held], "it")


def test_two_tags_with_one_name_are_ambiguous_only_as_markers(tmp_path):
    (tmp_path / "p.csv").write_text("Metal Tag;Target\nIr191;DNA\nIr193;DNA\nPr141;CD3\n")
    panel = read_panel(tmp_path / "p.csv")
    assert [channel.tag for channel in panel.nuclear(None) + panel.choose(["cd3"])] == ["Ir191", "Ir193", "Pr141"]
    for names in (None, ["DNA"]):
        with pytest.raises(MvsError, match="DNA names more than one channel: Ir191, Ir193"):
            panel.choose(names)


@pytest.mark.parametrize("spelling", ["pan-CK", "PAN CK", "panck"])
def test_a_name_is_found_by_the_rule_for_markers_in_a_panel_and_in_a_file(spelling):
    keratin = Channel("Pr141", "panCK")
    assert Panel((Channel("Nd142", "CD3"), keratin)).choose([spelling]) == [keratin]
    assert positions([keratin], [Channel("CD3", "CD3"), Channel(spelling, spelling)], "it") == [1]


def test_of_two_names_that_are_spelt_alike_only_its_own_will_do():
    panel = Panel((Channel("Pr141", "panCK"), Channel("Nd142", "pan-CK")))
    assert panel.choose(["PAN-ck", "panck"]) == panel.choose(None)[::-1]
    with pytest.raises(MvsError, match="pan_CK names more than one channel: Pr141, Nd142"):
        panel.choose(["pan_CK"])
    untagged = [Channel(channel.name, channel.name) for channel in panel.channels]
    assert positions(panel.channels, untagged, "it") == [0, 1]
    with pytest.raises(MvsError, match="more than one channel pan_CK"):
        positions([Channel("Sm147", "pan_CK")], untagged, "it")
    with pytest.raises(MvsError, match="no channel pan-CK"):
        positions(panel.channels, untagged[:1], "it")


def test_the_list_skips_what_was_never_acquired_and_gives_signal_to_noise(mcd, data, tmp_path):
    end_data_at(mcd, 0, 0)
    next(mcd.parent.glob("*_1.txt")).unlink()
    listed = list_acquisitions(mcd.parent, tmp_path / "list", panel=data / "imc/steinbock/panel.csv")
    rows = read_table(listed.acquisitions, required=["imc"], present=["he", "patient"])
    assert [(row.file("imc").resolve(), row.text("acquisition")) for row in rows] == [(mcd, "2"), (mcd, "3")]
    planes = [tifffile.imread(data / f"imc/steinbock/img/{NAME}_00{number}.tiff")[4] for number in (2, 3)]
    signal = np.hstack([(np.arcsinh(plane) > threshold_otsu(np.arcsinh(plane))).ravel() for plane in planes])
    counts = np.hstack([plane.ravel() for plane in planes])
    last = read_table(listed.channels, required=["name"])[-1]
    assert last.text("name") == read_panel(listed.channels).choose(["Yb172"])[0].name == "H3K27Ac"
    assert last.number("signal_to_noise") == pytest.approx(counts[signal].mean() / counts[~signal].mean(), rel=1e-3)


@pytest.mark.parametrize("text", ["2", "002", "2.0", "roi_002"])
def test_an_acquisition_is_chosen_by_its_number_or_description(mcd, text):
    row = Row(mcd.with_name("raw.csv"), 2, {"imc": mcd.name, "acquisition": text})
    (acquisition,) = chosen_acquisitions(row, acquisitions_in)
    assert acquisition.read().values.shape == (5, 69, 93)
