"""The built-in detector of nuclei, and the command that makes one."""

import cv2
import numpy as np
import pytest
from nuclei import counted, pooled
from scipy import spatial
from support import run_command

import multivstain
from multivstain.analysis.cells.detector import Detector
from multivstain.analysis.cells.labelled import read_labelled
from multivstain.analysis.cells.nuclei import outlines_in_he
from multivstain.errors import MvsError
from multivstain.runtime import setup
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.slide import Slide


@pytest.mark.parametrize("scan_mpp", [None, 0.5])
@pytest.mark.parametrize(("masks", "least"), [("spleen/*[037]_mask.tif", 0.80), ("monuseg/*_mask.tif", 0.82)])
def test_its_f1_on_tiles_that_it_never_learnt_from(data, masks, least, scan_mpp):
    assert Detector.load().model.path.stat().st_size < 10e6
    tiles = [read_labelled(mask, 0.25) for mask in (data / "nuclei-more").glob(masks)]
    assert pooled([counted(tile, scan_mpp) for tile in tiles]).f1 >= least


def test_no_cell_is_lost_or_doubled_at_a_blocks_edge(data, monkeypatch):
    found = []
    for step in (256, 1024):
        monkeypatch.setattr(setup, "_LEAST_STEP", step)
        monkeypatch.setattr("multivstain.analysis.cells.detector._MOST_CPU_STEP", 2 * step)
        with Slide(data / "slides/CMU-1-Small-Region.svs") as slide:
            found.append(outlines_in_he(slide.levels[0]).centres)
    assert len(found[0]) == len(found[1]) > 1000
    np.testing.assert_allclose(*found, atol=0.1)


def test_on_a_gpu_it_finds_the_same_nuclei(gpu, section):
    he = ArrayRaster(section.rgb[:800, :800], (0.25, 0.25))
    path = Detector.load().model.path
    on_cpu, on_gpu = (outlines_in_he(he, Detector.load(path, backend)).centres for backend in ("cpu", "auto"))
    assert sum(gpu.windows_run)
    assert (spatial.KDTree(on_gpu).query(on_cpu)[0] < 0.5).mean() > 0.95


def test_the_edge_of_stained_tissue_is_no_row_of_nuclei():
    rgb = np.full((600, 600, 3), 243, np.uint8)
    rgb[:, :300] = np.random.default_rng(0).normal((170, 90, 150), 8, (600, 300, 3))
    rgb[280:320, 100:140] = (90, 50, 130)
    np.testing.assert_allclose(outlines_in_he(ArrayRaster(rgb, (0.25, 0.25))).centres, [(30, 75)], atol=2)


def drawn_nuclei(centres_um, width_um, inside):
    rgb = np.full((400, 400, 3), (225, 160, 200), np.uint8)
    for centre in np.rint(4 * np.array(centres_um)).astype(int).tolist():
        cv2.circle(rgb, centre, 2 * width_um, (100, 60, 140), -1)
        cv2.circle(rgb, centre, 2 * width_um - 3, inside, -1)
    return ArrayRaster(np.random.default_rng(0).normal(rgb, 6).clip(0, 255).astype(np.uint8), (0.25, 0.25))


@pytest.mark.parametrize("inside", [(100, 60, 140), (150, 110, 175)], ids=["dark", "vesicular"])
@pytest.mark.parametrize("width_um", range(5, 15))
def test_a_nucleus_is_one_cell_of_its_own_width(width_um, inside):
    found = outlines_in_he(drawn_nuclei([(50, 40)], width_um, inside))
    np.testing.assert_allclose(found.centres, [(50, 40)], atol=1)
    assert 2 * found.radii.mean() == pytest.approx(width_um, rel=0.15)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_clump_of_lymphocytes_is_not_one_large_nucleus(count):
    angles = 2 * np.pi * np.arange(count) / count
    radius = 4 / np.sin(np.pi / count)
    centres = 50 + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    found = outlines_in_he(drawn_nuclei(centres, 7, (100, 60, 140))).centres
    assert len(found) == count
    assert spatial.KDTree(found).query(centres)[0].max() < 1.5


@pytest.mark.parametrize("colour", [(220, 105, 115), (235, 150, 175), (200, 40, 70)], ids=["dense", "pale", "blood"])
def test_specks_of_collagen_and_red_cells_are_no_nuclei(colour):
    rgb = np.full((400, 400, 3), 243, np.uint8)
    cv2.circle(rgb, (100, 200), 14, colour, -1)
    cv2.circle(rgb, (300, 200), 14, (100, 60, 140), -1)
    np.testing.assert_allclose(outlines_in_he(ArrayRaster(rgb, (0.25, 0.25))).centres, [(75, 50)], atol=1)


def test_the_command_makes_a_detector_that_an_analysis_takes(data, table, slide, model, tmp_path):
    masks = sorted(data.glob("nuclei/*_mask.tif"))[:1]
    budget = ["--backbone", "resnet18.a1_in1k", "--teacher-steps", "2", "--steps", "2", "--batch", "2", "--width", "4"]
    inputs = ["--mpp", 0.25, "--pairs", table, "--slide", slide]
    process = run_command("mvs-train-nuclei", *masks, *inputs, *budget, "-o", tmp_path / "own.onnx")
    assert process.returncode == 0, process.stderr
    stain = multivstain.stain(slide, model, tmp_path)
    # After two steps it still finds next to nothing, where the built-in one finds hundreds.
    assert multivstain.analyze(stain, slide, tmp_path / "out", nuclei=tmp_path / "own.onnx").cells < 50
    with pytest.raises(MvsError, match="finds no nuclei"):
        multivstain.analyze(stain, slide, tmp_path / "other", nuclei=model.path)


def test_a_nucleus_that_the_edge_cuts_is_outlined_inside_the_image():
    he = drawn_nuclei([(1, 40), (50, 1.5)], 8, (100, 60, 140))
    found = outlines_in_he(he)
    assert len(found) == 2
    assert found.corners().min() > -1e-4
