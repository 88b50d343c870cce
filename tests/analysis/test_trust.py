"""The trust map marks what is unlike the training data, and follows the model's error."""

import numpy as np
import pytest
import tifffile
from scipy import stats
from spoiling import SPOILERS, pen
from support import rows_in, truth_of, write_protein, write_tiff
from trust import measure

import multivstain
from multivstain.analysis.evaluation.run import evaluate
from multivstain.export.exporting import export
from multivstain.pairs import read_pairs
from multivstain.runtime.model_file import store_validation
from multivstain.slides.checks.trust import features_of_region, fit_appearance, unlikeness
from multivstain.slides.slide import read_rgb
from multivstain.slides.synthetic import generate_section
from multivstain.train.loop import train
from multivstain.train.settings import Settings


def test_spoiled_colon_tiles_are_flagged_and_the_map_follows_the_error(data):
    demo = multivstain.load_model("demo")
    pairs = read_pairs(data / "colon/pairs-restored.csv")["test"][::7]
    clean = measure(demo, pairs)
    spoiled = {kind: measure(demo, pairs, kind, 1) for kind in SPOILERS}
    assert clean.flagged < 0.1
    assert min(case.flagged for case in spoiled.values()) > 0.3
    cases = [clean, *spoiled.values()]
    scores = np.hstack([case.unlikeness for case in cases])
    errors = np.hstack([case.error for case in cases])
    assert stats.spearmanr(scores, errors).statistic > 0.3


def test_unlikeness_is_the_mahalanobis_distance_scaled_to_the_training_squares():
    rows = np.random.default_rng(0).normal(size=(5000, 13)) @ np.random.default_rng(1).normal(0, 50, (13, 13))
    scores = unlikeness(rows, fit_appearance([rows]))
    centred = rows - rows.mean(axis=0)
    distances = np.sqrt((centred @ np.linalg.inv(np.cov(rows.T)) * centred).sum(axis=1))
    np.testing.assert_allclose(scores, distances / np.percentile(distances, 98), rtol=0.01)


def test_the_map_marks_the_pen_where_it_is_and_leaves_glass_alone(data, tmp_path):
    tiles = [read_rgb(pair.he) for pair in read_pairs(data / "colon/pairs-restored.csv")["test"][:12]]
    rgb = np.vstack([np.hstack(tiles[:6]), np.hstack(tiles[6:]), np.full((512, 3072, 3), 244, np.uint8)])
    rgb[:512, 2048:2560] = pen(rgb[:512, 2048:2560], 0.5)
    slide = write_tiff(tmp_path / "a.tif", rgb)
    multivstain.analyze(multivstain.stain(slide, "demo", tmp_path), slide, tmp_path)
    found = tifffile.imread(tmp_path / "trust.ome.tif").reshape(6, 12)
    assert found[:2, 8:10].min() > 2 > np.nanmax(found[:4, :8])
    assert np.isnan(found[4:]).all()
    cells = rows_in(tmp_path / "cells.csv")
    under = [row for row in cells if 512 < float(row["x_um"]) < 640 and float(row["y_um"]) < 128]
    assert min(float(row["unlikeness"]) for row in under) > 2


def test_eval_gives_an_older_model_its_statistics_and_analyze_takes_them(table, slide, tmp_path):
    section = generate_section(2048, 1536)
    write_tiff(tmp_path / "0.png", section.rgb)
    write_protein(tmp_path / "0.ome.tif", (truth_of(section) * 255).astype(np.uint8), ["DNA", "CK"])
    trained = train(table, tmp_path / "run", Settings(method="regression", steps=2, width=4, batch=2, crop=256))
    path = export(trained.last, tmp_path / "m.onnx").model
    fresh = multivstain.load_model(path)
    assert np.nanmax(unlikeness(features_of_region(section.rgb, 0.25), fresh.card.appearance)) < 1.5
    store_validation(fresh.file, {}, None)
    stain = multivstain.stain(slide, path, tmp_path)
    assert any("no trust map" in note for note in multivstain.analyze(stain, slide, tmp_path / "a").notes)
    evaluate(table, [path], tmp_path / "eval", split="valid", store=True, fid=False)
    assert multivstain.load_model(path).card.appearance.mean == pytest.approx(fresh.card.appearance.mean)
    assert multivstain.analyze(stain, slide, tmp_path / "b", model=path).regions[0]["unlike_share"] < 0.2
