"""What is unknown is never read as fine, and a command touches only what it wrote."""

import shutil

import numpy as np
import pytest
from support import TABLE, rows_in, run_command, write_tiff

import multivstain
from multivstain.analysis.evaluation.storing import merged
from multivstain.errors import MvsError
from multivstain.pairs import read_pairs
from multivstain.runtime import staining
from multivstain.slides.multiplex import write_png
from multivstain.staging import staged
from multivstain.train.loop import train
from multivstain.train.settings import Settings


@pytest.fixture
def stains(model, section, tmp_path):
    (tmp_path / "in").mkdir()
    for index, name in enumerate("ab"):
        write_tiff(tmp_path / f"in/{name}.tif", section.rgb[400 * index :, :500][:400])
    multivstain.stain_cohort(tmp_path / "in", model, tmp_path / "stains")
    return tmp_path / "stains/mvs-summary.csv"


def test_storing_keeps_what_still_holds_and_names_what_does_not():
    old = {"threshold": {"CD3": 0.2}, "density_bias": {"CD3": 1.5}, "pearson": {"CD3": 0.5}}
    assert merged(old, {"pearson": {"CD3": 0.6}}) == (old | {"pearson": {"CD3": 0.6}}, [])
    kept, dropped = merged(old, {"threshold": {"CD3": 0.3}})
    assert (list(kept), dropped) == (["threshold", "pearson"], ["density_bias"])


def test_a_stale_line_is_not_analysed_under_any_name_of_its_table(stains, tmp_path):
    copy = stains.with_name("mine.csv")
    copy.write_text(stains.read_text().replace(",stained,", ",stale,", 1))
    cohort = multivstain.analyze_cohort(copy, tmp_path / "out")
    assert list(cohort.slides) == ["b"]
    assert "is stale" in cohort.failed["a"]


def test_a_pixel_size_for_many_slides_serves_only_those_without_one(model, section, tmp_path):
    (tmp_path / "in").mkdir()
    write_tiff(tmp_path / "in/a.tif", section.rgb[:400, :400], mpp=0.5)
    write_png(tmp_path / "in/b.png", section.rgb[:400, :400])
    results = multivstain.stain_cohort(tmp_path / "in", model, tmp_path / "out", mpp=0.25)
    assert [result.summary.width for result in results] == [200, 100]
    (alone,) = multivstain.stain_cohort(tmp_path / "in/a.tif", model, tmp_path / "alone", mpp=0.25)
    assert alone.summary.width == 100


def test_a_slide_that_is_rewritten_during_the_run_gives_no_stain(model, section, tmp_path, monkeypatch):
    slide = write_tiff(tmp_path / "a.tif", section.rgb[:512, :512], compression=None)
    run_job = staining.run_job

    def rewriting(*arguments):
        write_tiff(slide, section.rgb[512:1024, :512], compression=None)
        run_job(*arguments)

    monkeypatch.setattr(staining, "run_job", rewriting)
    with pytest.raises(MvsError, match="changed while"):
        multivstain.stain(slide, model, tmp_path / "out/")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("twin", ["P\u00a01-é", "p  1-é", "P 1\u2013é", "P 1-e\u0301", "P 1-é\u200b"])
def test_a_patient_is_the_same_however_the_name_was_typed(table, twin):
    table.write_text(TABLE.replace(",a,", ",P 1-é,").replace(",c,", f",{twin},"), "utf-8")
    with pytest.raises(MvsError, match="one split"):
        read_pairs(table)


@pytest.mark.parametrize("idle", [{"encoder": "resnet18"}, {"freeze": True}, {"taught_share": 0.2}, {"r1_weight": 2}])
def test_an_option_without_effect_is_refused(table, tmp_path, idle):
    with pytest.raises(MvsError, match=f"--{next(iter(idle)).replace('_', '-')}"):
        train(table, tmp_path / "run", Settings(steps=1, **idle))


def test_only_recorded_and_unchanged_files_are_removed(tmp_path):
    def write(*names):
        with staged(tmp_path, ["all.csv", "part-*"], overwrite=True, inputs=[]) as scratch:
            for name in ("all.csv", *names):
                (scratch / name).write_text("ours")

    write("part-1", "part-2", "part-3")
    for name in ("part-2", "part-mine"):
        (tmp_path / name).write_text("theirs")
    write("part-3")
    found = {path.name: path.read_text() for path in tmp_path.glob("part-*")}
    assert found == {"part-2": "theirs", "part-3": "ours", "part-mine": "theirs"}


def test_a_failed_rerun_leaves_the_cohorts_result(stains, tmp_path):
    first = multivstain.analyze_cohort(stains, tmp_path / "out")
    before = first.table.read_bytes(), first.anndata.read_bytes()
    (tmp_path / "gates.toml").write_text("[thresholds]\nDNA = 0.5")
    assert multivstain.analyze_cohort(stains, tmp_path / "out", gates=tmp_path / "gates.toml").kept
    shutil.move(tmp_path / "in/a.tif", tmp_path)
    assert multivstain.analyze_cohort(stains, tmp_path / "out", overwrite=True).kept
    assert (first.table.read_bytes(), first.anndata.read_bytes()) == before
    assert str(tmp_path) not in multivstain.analyze_cohort(stains, tmp_path / "new").table.read_text()


def test_columns_added_to_the_summary_survive_and_reach_the_regions(model, stains, tmp_path):
    added = ["Patient ID;Phenotype", "=P1;MSI", "P2;MSS"]
    lines = stains.read_text().replace(",", ";").splitlines()
    stains.write_text("\n".join(f"{line};{more}" for line, more in zip(lines, added, strict=True)), "utf-8-sig")
    multivstain.stain_cohort(tmp_path / "in", model, stains.parent)
    assert [(line["state"], line["Patient ID"]) for line in rows_in(stains)] == [("skipped", "'=P1"), ("skipped", "P2")]
    joint = rows_in(multivstain.analyze_cohort(stains, tmp_path / "out").table)
    assert [(line["phenotype"], line["table_phenotype"]) for line in joint] == [("no call", "MSI"), ("no call", "MSS")]


def test_a_file_of_settings_in_the_runs_folder_is_never_replaced(table, tmp_path):
    text = "# Mine.\nsteps = 2\nwidth = 4\nbatch = 2\n"
    (tmp_path / "run").mkdir()
    config = tmp_path / "run/settings.toml"
    config.write_text(text)
    assert "is an input" in run_command("mvs-train", table, "--config", config, "-o", config.parent, "--seed", 1).stderr
    with pytest.raises(MvsError, match="already exists"):
        train(table, config.parent, Settings(steps=3))
    train(table, config.parent, Settings(steps=2, width=4, batch=2))
    assert config.read_text() == text


def test_long_names_do_not_stop_a_cohort(model, section, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("病" * 80 + "a", "病" * 80 + "b", "c"):
        write_tiff(tmp_path / f"in/{name}.tif", np.ascontiguousarray(section.rgb[:300, :300]))
    results = multivstain.stain_cohort(tmp_path / "in", model, tmp_path / "out")
    assert [result.state for result in results] == ["stained"] * 3
    assert len({result.output for result in results}) == 3
