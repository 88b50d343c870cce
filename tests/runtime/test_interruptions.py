"""Whenever a run is cut off, the next goes on inside the slide and gives the same pixels."""

import signal
import subprocess

import numpy as np
import pytest
from kills import levels_of, survive
from support import command_path, run_command, wait_until

import multivstain
from multivstain.errors import BusyError
from multivstain.locks import claimed
from multivstain.runtime.backends.runner import Runner
from multivstain.slides.output.writer import PyramidWriter


@pytest.fixture
def interrupted(model, slide, tmp_path, monkeypatch):
    """The unbroken stain's levels, and the file as it is just before its rename."""
    finish = PyramidWriter.finish
    out = tmp_path / "a.tif"

    def finish_and_stop(*arguments):
        finish(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PyramidWriter, "finish", finish_and_stop)
        with pytest.raises(KeyboardInterrupt):
            multivstain.stain(slide, model, out, tile=1024)
    assert not out.exists()
    unbroken = multivstain.stain(slide, model, tmp_path / "whole.tif", tile=1024)
    return levels_of(unbroken.output), tmp_path / "a.tif.partial"


def test_a_file_that_is_cut_or_garbled_at_any_byte_resumes_to_the_same_pixels(model, slide, tmp_path, interrupted):
    expected, partial = interrupted
    random = np.random.default_rng(0)
    shares = set()
    whole = partial.read_bytes()
    for trial, place in enumerate([0, 100, len(whole), *random.integers(len(whole), size=47)]):
        # A power cut can also leave zeros in the middle.
        partial.write_bytes(whole[:place] + (bytes(4096) + whole[place + 4096 :] if trial % 2 else b""))
        result = multivstain.stain(slide, model, tmp_path / "a.tif", tile=1024, overwrite=True)
        shares.add(result.resumed)
        assert all(np.array_equal(*pair) for pair in zip(levels_of(result.output), expected, strict=True)), place
    assert len(shares) >= 5


def test_finished_blocks_are_not_run_again(model, slide, tmp_path, interrupted, monkeypatch):
    monkeypatch.delattr(Runner, "run")
    assert multivstain.stain(slide, model, tmp_path / "a.tif", tile=1024).resumed == 1
    assert {path.name for path in tmp_path.iterdir()} == {"a.tif", "whole.tif"}


def test_another_jobs_blocks_are_never_taken(model, slide, tmp_path, interrupted):
    result = multivstain.stain(slide, model, tmp_path / "a.tif", tile=1024, markers=model.markers[::-1])
    assert result.resumed == 0
    expected, _ = interrupted
    np.testing.assert_array_equal(levels_of(result.output)[0], expected[0][::-1])


def test_two_runs_never_write_one_file(model, slide, tmp_path):
    with claimed(tmp_path / "a.tif"), pytest.raises(BusyError):
        multivstain.stain(slide, model, tmp_path / "a.tif")


def test_kill_9_at_random_moments(model, large_slide, tmp_path):
    assert survive([large_slide, "--model", model.path, "--tile", 1024], tmp_path, kills=5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_command_and_keeps_its_work(model, large_slide, tmp_path, number):
    arguments = [large_slide, "--model", model.path, "--tile", "512", "-o", tmp_path / "a.tif"]
    partial = tmp_path / "a.tif.partial"
    with subprocess.Popen([command_path("mvs-run"), *arguments], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: partial.exists() and partial.stat().st_size > 800_000)
        process.send_signal(number)
        assert process.communicate()[1].endswith("Repeat the command to go on.\n")
    assert process.returncode == 130
    assert not (tmp_path / "a.tif").exists()
    assert "Going on from an interrupted run" in run_command("mvs-run", *arguments).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]
