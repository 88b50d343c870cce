"""Whatever goes wrong, the error is clear, and no file passes for a result."""

import errno
import shutil
import threading

import numpy as np
import pytest
import tifffile
from support import damage_tile, write_tiff

import multivstain
from multivstain.errors import ModelError, MvsError, SlideError
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.staining import Staining
from multivstain.slides.output.writer import PyramidWriter


@pytest.fixture
def out(tmp_path):
    """A folder that the test must leave empty, with no thread still running."""
    (tmp_path / "out").mkdir()
    yield tmp_path / "out"
    assert not list((tmp_path / "out").iterdir())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mvs-")]


def test_a_damaged_tile_stops_the_run(model, slide, tmp_path, out):
    with pytest.raises(SlideError, match="damaged"):
        multivstain.stain(damage_tile(shutil.copy(slide, tmp_path / "s.tif"), 40, "cut"), model, out, tile=512)


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.97])
def test_a_truncated_slide_stops_the_run(model, slide, tmp_path, out, kept):
    contents = slide.read_bytes()
    (tmp_path / "s.tif").write_bytes(contents[: int(kept * len(contents))])
    with pytest.raises(SlideError):
        multivstain.stain(tmp_path / "s.tif", model, out)


def test_nan_from_the_network_stops_the_run(model, slide, out, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_: (np.nan, 0))
    with pytest.raises(ModelError, match="NaN"):
        multivstain.stain(slide, model, out)


def test_a_full_disk_keeps_the_earlier_result(model, slide, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.tif").write_text("earlier")
    monkeypatch.setattr(PyramidWriter, "_write_plane", full)
    with pytest.raises(MvsError, match="No space left"):
        multivstain.stain(slide, model, tmp_path / "a.tif", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_final_name_appears_only_at_the_end(model, slide, tmp_path, monkeypatch):
    seen = []
    finish = PyramidWriter.finish

    def finish_and_look(*arguments):
        finish(*arguments)
        seen.extend(tmp_path.iterdir())

    monkeypatch.setattr(PyramidWriter, "finish", finish_and_look)
    multivstain.stain(slide, model, tmp_path / "a.tif")
    assert {path.suffix for path in seen} == {".partial", ".lock"}
    assert list(tmp_path.iterdir()) == [tmp_path / "a.tif"]


def test_nothing_is_replaced_unasked_and_the_input_never(model, slide, tmp_path):
    copy = shutil.copy(slide, tmp_path / "s.tif")
    with pytest.raises(MvsError, match="--overwrite"):
        multivstain.stain(slide, model, copy)
    with pytest.raises(MvsError, match="is an input"):
        multivstain.stain(copy, model, copy, overwrite=True)
    assert copy.read_bytes() == slide.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"markers": "CD8a,CD4"}, "no marker CD4"),
        ({"markers": ","}, "--markers"),
        ({"dtype": "int8"}, "--dtype"),
        ({"tissue": "some"}, "--tissue"),
        ({"backend": "abacus"}, "no back end"),
        ({"tile": 0}, "--tile"),
        ({"tile": 10**6}, "--tile"),
        ({"blend": -1}, "--blend"),
        ({"mpp": 4}, "too coarse"),
    ],
)
def test_a_bad_option_is_named(model, slide, out, options, message):
    with pytest.raises(MvsError, match=message):
        multivstain.stain(slide, model, out, **options)


def test_the_output_is_one_tiff_for_one_slide(model, slide, tmp_path, out):
    for target, message in [(out / "a.ome.tif", "a folder"), (out / "a.png", "OME-TIFF")]:
        with pytest.raises(MvsError, match=message):
            multivstain.stain_cohort([slide, shutil.copy(slide, tmp_path / "b.svs")], model, target)


@pytest.mark.parametrize(
    "stage",
    ["window_reader.Reader.read", "stitch.Canvas.add", "staining.Places", "staining.PyramidWriter._write_plane"],
)
def test_an_error_in_any_thread_ends_in_one_message(model, slide, out, monkeypatch, stage):
    monkeypatch.setattr(f"multivstain.runtime.{stage}", lambda *_, **__: 1 / 0)
    (result,) = multivstain.stain_cohort(slide, model, out / "a.ome.tif", tile=512)
    assert result.state == "failed"
    assert result.reason.startswith("Unexpected ZeroDivisionError on ")


def test_an_unwritable_folder_is_found_before_any_work(model, slide, tmp_path, monkeypatch):
    monkeypatch.delattr(Staining, "write")
    (tmp_path / "file").touch()
    for call in (multivstain.stain, multivstain.stain_cohort):
        with pytest.raises(MvsError, match="writable folder"):
            call(slide, model, tmp_path / "file" / "stains")


@pytest.mark.parametrize("shape", [(9, 9), (9, 9, 4), (3, 9, 9), (0, 9, 3)])
def test_predict_refuses_what_is_not_rgb(model, shape):
    for image in (np.zeros(shape, np.uint8), np.zeros((9, 9, 3), np.float32)):
        with pytest.raises(SlideError, match="uint8 RGB"):
            model.predict(image, 0.25)


def test_a_blank_slide_gives_an_empty_stain_and_says_so(model, tmp_path, caplog):
    result = multivstain.stain(write_tiff(tmp_path / "s.tif", np.full((900, 1300, 3), 240, np.uint8)), model, tmp_path)
    assert result.stained_mm2 == 0
    np.testing.assert_array_equal(tifffile.imread(result), np.zeros((3, 225, 325)))
    assert "--tissue all" in caplog.text
