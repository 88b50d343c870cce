"""Many slides: their joint files, their patients, and the comparison of groups."""

import shutil

import anndata
import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import CompareMeans
from support import annotation, box, rows_in, run_command, write_geojson
from tumours import Tumour

import multivstain
from multivstain.analysis.cohort.comparing import Member, compared, warnings_about
from multivstain.errors import MvsError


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


def test_a_known_effect_is_found_by_patient_and_a_meaningless_grouping_shows_none(t_cell_cohort):
    table, out, true = t_cell_cohort
    cohort = multivstain.analyze_cohort(table, out, by="Arm")
    assert [line["slides"] for line in cohort.patients] == [2, *[1] * 7]
    assert [line["per_mm2_CD8 T_tumour"] for line in cohort.patients] == pytest.approx(true, rel=0.05)
    (found,) = [line for line in cohort.comparisons if (line["cell_type"], line["compartment"]) == ("CD8 T", "tumour")]
    assert (found["group"], found["patients"], found["reference_patients"]) == ("treated <b>", 4, 4)
    assert 1 < found["ratio_low"] < stats.gmean(true[4:]) / stats.gmean(true[:4]) < found["ratio_high"]
    assert found["q"] < 0.05
    assert not cohort.warnings
    assert len(rows_in(out / "comparisons.csv")) == len(cohort.comparisons)
    cells = anndata.read_h5ad(out / "cells.h5ad")
    assert cells.obs.groupby("arm", observed=True)["patient"].nunique().to_dict() == {"control": 5, "treated <b>": 4}
    assert cells.obs_names.is_unique

    unrelated = multivstain.analyze_cohort(table, out, by="coin")
    assert min(line["q"] for line in unrelated.comparisons) > 0.05
    assert "differ in scanner" in unrelated.warnings[0]
    assert "differ in scanner" in (out / "report.html").read_text()
    multivstain.analyze_cohort(table, out)
    assert not (out / "comparisons.csv").exists()


@pytest.mark.parametrize(("by", "message"), [("colour", "no column colour"), ("block", "give each patient one group")])
def test_groups_that_cannot_be_compared_are_refused_before_any_work(t_cell_cohort, tmp_path, by, message):
    with pytest.raises(MvsError, match=message):
        multivstain.analyze_cohort(t_cell_cohort[0], tmp_path, by=by)
    assert not list(tmp_path.iterdir())


def members(densities, unlikeness=0.5):
    """Each row of `densities` is a patient with 1 mm² of stroma, and each column a type."""
    empty = {
        "tumour_mm2": 0,
        "margin_mm2": 0,
        "tumour_cells": 0,
        "margin_cells": 0,
        "stroma_mm2": 1,
        "stroma_cells": 99,
    }
    trust = {"unlike_share": float(unlikeness > 1), "mean_unlikeness": unlikeness}

    def line(row):
        parts = {"tumour": 0, "margin": 0, "stroma": 1}
        return {
            f"{part}_cells_{kind}": share * value for part, share in parts.items() for kind, value in enumerate(row)
        }

    return [Member(empty | trust | line(row), frozenset("a")) for row in densities]


def test_the_figures_are_those_of_statsmodels():
    first, second = (np.random.default_rng(count).lognormal(5, count / 6, (count, 4)) for count in (5, 9))
    lines = compared({"a": members(first), "b": members(second)}, list("0123"))
    tests = [CompareMeans.from_data(np.log1p(b), np.log1p(a)) for a, b in zip(first.T, second.T, strict=True)]
    p = [test.ttest_ind(usevar="unequal")[1] for test in tests]
    intervals = np.exp([test.tconfint_diff(usevar="unequal") for test in tests])
    np.testing.assert_allclose([[line["ratio_low"], line["ratio_high"]] for line in lines], intervals)
    np.testing.assert_allclose([line["q"] for line in lines], multipletests(p, method="fdr_bh")[1])


def test_cohorts_without_any_effect_seldom_show_one():
    random = np.random.default_rng(0)
    cohorts = ({name: members(random.lognormal(5, 1, (6, 8))) for name in "ab"} for _ in range(60))
    assert sum(any(line["q"] < 0.05 for line in compared(groups, list("01234567"))) for groups in cohorts) <= 6


def test_groups_that_differ_in_unlikeness_get_a_warning():
    densities = np.ones((4, 1))
    assert not warnings_about({"a": members(densities), "b": members(densities)})
    (warning,) = warnings_about({"a": members(densities), "b": members(densities, 1.6)})
    assert "the stain's, and not the tissue's" in warning
