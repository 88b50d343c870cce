"""Many slides at once: finding them, naming them, and what a rerun, a second run or a cluster does."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tifffile
from distributed import Client
from msgspec.structs import replace
from PIL import Image
from support import annotation, box, command_path, rows_in, run_command, wait_until, write_geojson, write_tiff

import multivstain
from multivstain.errors import MvsError
from multivstain.runtime.cohort.listing import list_slides


@pytest.fixture
def make(section, tmp_path):
    """Each slide has its own pixels."""
    count = iter(range(100))

    def make(name, **options):
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return write_tiff(path, section.rgb[10 * next(count) :][:300, :400], **options)

    return make


def states(*arguments, **options):
    return [result.state for result in multivstain.stain_cohort(*arguments, **options)]


def test_a_scan_finds_each_slide_once_and_nothing_else(make, model, data, tmp_path):
    folder = make("a.svs").parent
    slides = {make(name) for name in ("a.svs", "deep/er/B.TIFF", "region.png")}
    for name in (
        "a.png",
        "a.svs.jpg",
        "a_label.tif",
        "deep/thumbnail.jpg",
        "._a.svs",
        ".hidden/c.svs",
        "m/Data0000.dat",
    ):
        make(name)
    for name in (
        "a.xml",
        "a.geojson",
        "notes.txt",
        "Thumbs.db",
        "m.mrxs",
        "m/preview.tif",
        "x.ome.tif.partial",
        "o.vsi",
    ):
        (folder / name).touch()
    series = shutil.copytree(data / "slides/dicom-cmu", folder / "series")
    (folder / "loop").symlink_to(folder)
    multivstain.stain(folder / "a.svs", model, folder / "stain.ome.tif")
    found = list_slides([folder, folder / "a.svs", *series.iterdir()], mpp=None, roi=None).values()
    assert sorted(entry.called for entry in found) == sorted({*slides, series, folder / "m.mrxs", folder / "o.vsi"})


def test_namesakes_never_collide_and_keep_their_names(make, model, tmp_path):
    slides = [make(name) for name in ("a/x.svs", "b/X.svs", "b/y.tif", "b/y.svs", "c/x.svs", "c/c/x.svs")]
    first = multivstain.stain_cohort(slides[:4], model, tmp_path / "out")
    assert [r.output.name for r in first] == ["a_x.ome.tif", "b_X.ome.tif", "y_tif.ome.tif", "y_svs.ome.tif"]
    # As the tasks of a job array would, each knowing only its own.
    alone = [multivstain.stain_cohort(slide, model, tmp_path / "out", overwrite=True)[0] for slide in slides]
    assert [r.state for r in alone] == ["skipped"] * 4 + ["stained"] * 2
    assert len(rows_in(tmp_path / "out/mvs-summary.csv")) == 6
    for slide, result in zip(slides, alone, strict=True):
        assert np.abs(tifffile.imread(result.output) - 255 * model.predict(tifffile.imread(slide), 0.25)).max() < 0.51


def test_a_new_slide_never_takes_the_stain_of_an_archived_namesake(make, model, tmp_path):
    old = make("monday/x.svs")
    (first,) = multivstain.stain_cohort(old, model, tmp_path / "out")
    before = first.output.read_bytes()
    old.unlink()
    (second,) = multivstain.stain_cohort(make("tuesday/x.svs"), model, tmp_path / "out", overwrite=True)
    assert second.output.name == "tuesday_x.ome.tif"
    assert first.output.read_bytes() == before


def test_a_slide_in_the_output_folder_is_never_replaced(make, model):
    slide = make("x.ome.tif")
    before = slide.read_bytes()
    assert states(slide.parent, model, slide.parent, overwrite=True) == ["stained"]
    assert states(slide.parent, model, slide.parent, overwrite=True) == ["skipped"]
    assert states(slide, model, slide, overwrite=True) == ["failed"]
    assert slide.read_bytes() == before


def test_one_bad_slide_stops_no_other_and_the_summary_and_exit_code_tell(make, model, tmp_path):
    odd = make('=é "1" <b>.svs', description="Aperio Image Library\n400x300|MPP = 0.25|ScannerType = GT450")
    make("cut.tif").write_bytes(odd.read_bytes()[:5000])
    make("no size.tif", mpp=None)
    process = run_command("mvs-run", odd.parent, "absent.svs", "--model", model.path, "-o", tmp_path / "out", "--json")
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert [each["state"] for each in json.loads(process.stdout)["slides"]] == ["stained", *["failed"] * 3]
    good, cut, sizeless, absent = rows_in(tmp_path / "out/mvs-summary.csv")
    assert (good["slide"], good["output"], good["scanner"]) == (str(odd), '\'=é "1" <b>.ome.tif', "aperio GT450")
    assert float(good["seconds"]) >= 0
    assert "cut short" in cut["reason"]
    assert "--mpp" in sizeless["reason"]
    assert "no file" in absent["reason"]
    assert [path.name for path in (tmp_path / "out").glob("*.tif*")] == ['=é "1" <b>.ome.tif']


def test_a_scanner_that_training_never_saw_is_flagged(make, model, tmp_path):
    model = multivstain.load_model(model.path)
    model.card = replace(model.card, training=replace(model.card.training, scanners=("Known",)))
    slides = [make(f"{name}.tif", extratags=[(271, "s", 0, name, True)]) for name in ("known", "new")]
    multivstain.stain_cohort([*slides, make("nameless.tif")], model, tmp_path)
    assert [row["scanner_in_training"] for row in rows_in(tmp_path / "mvs-summary.csv")] == ["yes", "NO", "unknown"]


def test_a_rerun_skips_only_what_is_unchanged(make, model, contextless_model, section, tmp_path):
    slide = write_tiff(make("a.tif"), section.rgb, compression=None)
    out = tmp_path / "out"
    roi = write_geojson(tmp_path / "roi.geojson", annotation(box(0, 0, 90, 90)))
    assert states(slide, model, out) == ["stained"]
    written = (out / "a.ome.tif").read_bytes()
    os.utime(slide, (1, 1))
    moved = slide.parent.rename(tmp_path / "moved") / slide.name
    assert states(moved, model, out, backend="cpu", markers=model.markers) == ["skipped"]
    for change in (
        {"mpp": 0.26},
        {"markers": "DNA"},
        {"dtype": "uint16"},
        {"tissue": "all"},
        {"roi": roi},
        {"tile": 512},
    ):
        assert states(moved, model, out, **change) == ["stale"], change
    assert "another model" in multivstain.stain_cohort(moved, contextless_model, out)[0].reason
    with moved.open("rb+") as file:
        file.seek(100_000)
        file.write(b"\0")
    assert "slide has changed" in multivstain.stain_cohort(moved, model, out)[0].reason
    assert (out / "a.ome.tif").read_bytes() == written
    assert states(moved, model, out, overwrite=True) == ["stained"]
    assert states(moved, model, out, overwrite=True) == ["skipped"]
    for kept in (len(written) - 3, len(written) // 2, 0):
        (out / "a.ome.tif").write_bytes((out / "a.ome.tif").read_bytes()[:kept])
        assert states(moved, model, out) == ["stale"], kept


@pytest.mark.parametrize(
    "table",
    [
        "slide,mpp,roi\nin/a.png,0.5,\nin/b.tif,,r.geojson\nin/b.tif,,\nin/c.tif,much,\n",
        "\ufeffMy slides;;\r\n\r\nROI;Slide;MPP\r\n;in\\a.png;0,5\r\n;;\r\n"
        "r.geojson;in\\b.tif;\r\n;in\\b.tif;\r\n;in\\c.tif;much",
    ],
)
def test_a_table_gives_each_slide_its_pixel_size_and_roi(make, model, tmp_path, table):
    make("c.tif")
    Image.fromarray(tifffile.imread(make("b.tif"))).save(tmp_path / "in/a.png")
    write_geojson(tmp_path / "r.geojson", annotation(box(0, 0, 200, 100)))
    (tmp_path / "slides.CSV").write_bytes(table.encode())
    *good, bad = multivstain.stain_cohort(tmp_path / "slides.CSV", model, tmp_path / "out")
    areas = {each.output.name: round(each.summary.stained_mm2 * 1e6) for each in good}
    assert areas == {"a.ome.tif": 200 * 150, "b_r.ome.tif": 50 * 25, "b.ome.tif": 100 * 75}
    assert "mpp is 'much'" in bad.reason


def test_runs_that_share_a_folder_stain_each_slide_once(model, slide, tmp_path):
    slides = [shutil.copy(slide, tmp_path / f"{index}.tif") for index in range(12)]
    command = [command_path("mvs-run"), *slides, "--model", model.path, "-o", tmp_path / "out", "--json", "--overwrite"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(3)]
    results = [json.loads(run.communicate()[0])["slides"] for run in runs]
    expected = tifffile.imread(multivstain.stain(slide, model, tmp_path / "alone.tiff"))
    for own in zip(*results, strict=True):
        assert sorted(each["state"] for each in own) == ["skipped", "skipped", "stained"]
        np.testing.assert_array_equal(tifffile.imread(own[0]["output"]), expected)
    assert len(rows_in(tmp_path / "out/mvs-summary.csv")) == 12


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler's file, and its two workers."""
    file = tmp_path / "scheduler.json"
    shared = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    roles = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    processes = [
        subprocess.Popen([command_path("dask"), *role, *shared], cwd="/", stderr=subprocess.DEVNULL) for role in roles
    ]
    try:
        with Client(scheduler_file=str(file), timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield file, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_finishes_although_a_worker_is_killed_mid_slide(cluster, model, large_slide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, workers = cluster
    slides = [shutil.copy(large_slide, name) for name in ("a.tif", "b.tif")]
    options = ["--model", model.path, "-o", "out", "--tile", "512", "--scheduler", file, "--json"]
    with subprocess.Popen([command_path("mvs-run"), *slides, "absent.tif", *options], stdout=subprocess.PIPE) as run:
        partials = [Path(f"out/{name}.ome.tif.partial") for name in "ab"]
        wait_until(lambda: all(each.exists() and each.stat().st_size > 800_000 for each in partials))
        workers[0].kill()
        results = json.loads(run.communicate()[0])["slides"]
    assert [each["state"] for each in results] == ["stained", "stained", "failed"]
    assert sorted(each["resumed"] > 0 for each in results[:2]) == [False, True]
    expected = tifffile.imread(multivstain.stain(large_slide, model, "alone.tiff", tile=512))
    assert all(np.array_equal(tifffile.imread(each["output"]), expected) for each in results[:2])


def test_a_missing_scheduler_file_is_named(model, slide, tmp_path):
    with pytest.raises(MvsError, match="dask scheduler"):
        multivstain.stain_cohort(slide, model, tmp_path, scheduler=str(tmp_path / "absent.json"))


def test_a_name_that_is_not_utf_8_is_stained_and_reported(make, model, tmp_path):
    good = make(os.fsdecode(b"caf\xe9.tif"))
    bad = make(os.fsdecode(b"th\xe9.tif"), mpp=None)
    process = run_command("mvs-run", good, bad, "--model", model.path, "-o", tmp_path / "out", "--json")
    assert [each["state"] for each in json.loads(process.stdout)["slides"]] == ["stained", "failed"], process.stderr
