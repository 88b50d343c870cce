"""What an earlier release stored still opens, and gives the same stain. The files in `stored/` never change."""

from pathlib import Path

import numpy as np
import pytest
from support import MARKERS

import multivstain
from multivstain.export.exporting import export
from multivstain.slides.checks.trust import features_of_region
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.slide import read_rgb
from multivstain.train.checkpoint import load_checkpoint


@pytest.mark.parametrize("stored", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def test_stored_files_give_the_stored_stain(stored, tmp_path):
    with multivstain.open(stored / "stain.ome.tif") as stain:
        expected = np.asarray(stain.levels[0]).astype(int)
        provenance = stain.provenance
        assert stain.markers == [marker.name for marker in MARKERS]
        assert stain.mask.pixel_count == 75 * 50
    assert multivstain.load_model(stored / "model.onnx").hash == provenance["model_hash"]
    for model in (stored / "model.onnx", export(stored / "checkpoint.pt", tmp_path / "m.onnx").model):
        with multivstain.open(multivstain.stain(stored / "slide.tiff", model, tmp_path, overwrite=True)) as again:
            assert np.abs(np.asarray(again.levels[0]) - expected).max() <= 1
            assert again.provenance["source_fingerprint"] == provenance["source_fingerprint"]


def test_stored_counts_formulas_and_prepared_data_keep_their_meaning():
    stored = Path(__file__).parent / "stored"
    with multivstain.open(stored / "format-1/stain.ome.tif") as stain:
        assert stain.formulas["DNA"] == "counts = pixel * 40 / 255"
    with multivstain.open(stored / "format-2/stain.ome.tif") as stain:
        assert stain.formulas["DNA"] == "counts = 1 * sinh(0 + pixel * 3 / 255)"
    prepared = read_multiplex(stored / "format-2/prepared.ome.tif")
    assert prepared.markers == multivstain.load_model(stored / "format-2/model.onnx").card.markers
    np.testing.assert_allclose(prepared.channels.ravel(), np.linspace(0, 1, 48))


def test_format_3_keeps_colour_scanners_appearance_and_the_outline():
    stored = Path(__file__).parent / "stored/format-3"
    card = multivstain.load_model(stored / "model.onnx").card
    assert (card.colour, card.training.scanners, len(card.appearance.mean)) == ("srgb", ("aperio AT2",), 13)
    with multivstain.open(stored / "roi.ome.tif") as stain:
        assert stain.metadata.provenance.appearance == card.appearance
        assert stain.mask.pixel_count == 30 * 20
    assert read_multiplex(stored / "prepared.ome.tif").markers == card.markers
    # These are the features that the statistics were made of.
    features = features_of_region(read_rgb(stored / "slide.tiff"), 0.25)
    np.testing.assert_allclose(features[0, 0], np.load(stored / "features.npy"), atol=0.01)


def test_format_4_keeps_the_teacher_and_the_pixel_size_that_the_network_reads():
    stored = Path(__file__).parent / "stored/format-4"
    card = multivstain.load_model(stored / "model.onnx").card
    assert (card.teacher.name, card.teacher.agreement, card.training.slide_hashes) == ("t.onnx", {"DNA": 0.9}, ("ab",))
    assert card.geometry.input_mpp == load_checkpoint(stored / "checkpoint.pt").shape.input_mpp == 0.5
    assert read_multiplex(stored / "prepared.ome.tif").markers == card.markers


def test_format_5_keeps_the_licence_the_citation_and_probabilities():
    stored = Path(__file__).parent / "stored/format-5"
    card = multivstain.load_model(stored / "model.onnx").card
    assert (card.licence, card.citation) == ("CC0", "A test")
    assert multivstain.load_model(stored / "vector.onnx").predict(read_rgb(stored / "slide.tiff"), 0.25).shape == (
        2,
        25,
        38,
    )
    with multivstain.open(stored / "vector.ome.tif") as stain:
        assert (stain.provenance["licence"], stain.formulas["A"]) == ("CC0", "probability = pixel * 1 / 255")


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_every_stored_stain_can_be_analysed(version, tmp_path):
    stored = Path(__file__).parent / f"stored/format-{version}"
    assert multivstain.analyze(stored / "stain.ome.tif", stored / "slide.tiff", tmp_path).cells > 5
