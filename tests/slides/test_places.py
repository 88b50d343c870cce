"""Areas and cells count tissue alone: not glass, fill, ink or dust. Immunostains are not stained."""

import cv2
import numpy as np
import pytest
import tifffile
from support import annotation, box, rows_in, run_command, write_geojson, write_tiff
from test_tissue import GLASSES, fat, mucin, scanned

import multivstain
from multivstain.errors import ImmunostainError
from multivstain.slides.checks.not_he import check_is_no_immunostain
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.resample import resampled
from multivstain.slides.slide import Slide, read_rgb
from multivstain.slides.synthetic import generate_section, write_slide
from multivstain.slides.tissue.places import Place, Places

INKS = {"blue": (0.15, 0.25, 0.7), "green": (0.15, 0.55, 0.35), "black": (0.12, 0.12, 0.13)}


@pytest.fixture(scope="module")
def tissue():
    """The light that 1 mm² lets through, at 1 µm a pixel."""
    quarter = cv2.resize(generate_section(2000, 2000).rgb, (500, 500), interpolation=cv2.INTER_AREA) / 245
    return np.tile(quarter, (2, 2, 1))


def places_of(rgb):
    raster = ArrayRaster(rgb, (1.0, 1.0))
    return Places([raster], raster.extent, raster.mpp, detailed=True)


def tissue_mm2(places):
    return places.tissue_samples().sum() * 4**2 / 1e6


def with_discs(tissue, side, discs):
    light = np.ones((side, side, 3), np.float32)
    inside = np.zeros((side, side), np.uint8)
    for x, y, radius in discs:
        cv2.circle(inside, (x, y), radius, 1, -1)
    light[inside > 0] = np.tile(tissue, (3, 3, 1))[:side, :side][inside > 0]
    return light, inside.sum() / 1e6


@pytest.mark.parametrize("glass", GLASSES)
def test_the_area_of_scattered_pieces_is_theirs_despite_dust(tissue, glass):
    light, mm2 = with_discs(tissue, 2400, [(400, 400, 250), (1000, 450, 150), (1700, 1500, 400), (500, 1900, 100)])
    for x, y in np.random.default_rng(0).integers((1300, 0), (2400, 900), (60, 2)).tolist():
        cv2.circle(light, (x, y), 5, (0.5, 0.5, 0.5), -1)
    assert tissue_mm2(places_of(scanned(light, glass))) == pytest.approx(mm2, rel=0.05)


@pytest.mark.parametrize("pale", [fat, mucin])
def test_fat_and_mucin_count(tissue, pale):
    light = np.ones((1500, 2400, 3), np.float32)
    light[200:1041, 200:1041] = pale(841)
    light[200:1041, 1041:1441] = tissue[:841, :400]
    assert tissue_mm2(places_of(scanned(light, GLASSES[1]))) == pytest.approx(0.841 * 1.241, rel=0.05)


@pytest.mark.parametrize("noise", [4, 6])
def test_noisy_glass_whose_levels_differ_in_cast_is_glass(tissue, tmp_path, noise):
    light, mm2 = with_discs(tissue, 2400, [(1200, 1200, 252)])
    fine = scanned(light, GLASSES[1], noise)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step, cast in ((1, 0), (4, (3, 0, 3))):
            level = (fine[::step, ::step].astype(int) + cast).clip(0, 255).astype(np.uint8)
            tiff.write(level, tile=(256, 256), subfiletype=int(step > 1), metadata=None)
    with Slide(tmp_path / "a.tif", mpp=1) as slide:
        places = Places(slide.levels, slide.bounds, slide.mpp, detailed=True)
    assert tissue_mm2(places) == pytest.approx(mm2, rel=0.05)
    assert places.to_stain.pixel_count / 1e6 < 2 * mm2


@pytest.mark.parametrize("ink", INKS)
def test_ink_on_tissue_and_on_glass_is_neither_stained_nor_counted(tissue, ink):
    light = np.ones((1600, 1600, 3), np.float32)
    light[300:1300, 300:1300] = tissue
    light[:, 700:950] *= INKS[ink]
    places = places_of(scanned(light, GLASSES[1]))
    assert tissue_mm2(places) == pytest.approx(0.75, rel=0.07)
    assert (places.at(np.array([[820.0, 100], [820, 800]])) == Place.ARTEFACT).all()
    assert not places.to_stain.pixels(places.to_stain.extent)[:, 710:940].any()


def test_most_of_a_fold_in_real_tissue_is_an_artefact_and_nothing_else_is(data):
    light = read_rgb(data / "other-labs/node-HE.tif")[::2, 1400::2] / 240
    light[320:432] *= light[112:224] * light[480:592]
    folded = places_of(scanned(light, (240, 240, 240))).kinds == Place.ARTEFACT
    assert folded[20:27].mean() > 0.7
    assert folded[:17].sum() + folded[30:].sum() < 0.15 * folded.sum()


def test_black_fill_gives_what_white_fill_gives(data, tmp_path):
    found = {}
    for name in ("black", "white"):
        slide = data / f"faults/black-fill/{name}.ome.tif"
        stain = multivstain.stain(slide, "demo", tmp_path)
        result = multivstain.analyze(stain, slide, tmp_path / name)
        total = tifffile.imread(stain).sum(axis=(1, 2))
        found[name] = [stain.stained_mm2, result.regions[0]["stroma_mm2"], result.cells, int(total[0])]
    assert found["black"] == pytest.approx(found["white"], rel=0.05)
    assert found["white"][0] < 0.4


def test_a_pen_stroke_beside_a_tumour_adds_no_cells(tmp_path):
    rgb = np.full((1600, 2800, 3), 244, np.uint8)
    rgb[200:1400, 200:1400] = generate_section(2400, 2400).rgb[::2, ::2]
    grain = np.random.default_rng(0).uniform(0.6, 1.4, (100, 31, 1)).repeat(16, 0).repeat(16, 1)
    inked = rgb.copy()
    inked[:, 1700:2196] = (244 * np.power(INKS["blue"], grain)).astype(np.uint8)
    drawn = write_geojson(tmp_path / "a.geojson", annotation(box(200, 200, 800, 1400), kind="Tumor"))
    lines = []
    for name, pixels in (("clean", rgb), ("inked", inked)):
        slide = write_tiff(tmp_path / f"{name}.tif", pixels, mpp=0.5)
        stain = multivstain.stain(slide, "demo", tmp_path)
        lines += multivstain.analyze(stain, slide, tmp_path / name, annotations=drawn, frame="he").regions
    assert lines[1] == lines[0]


def is_refused(path, mpp):
    with Slide(path, mpp=mpp) as slide:
        try:
            places = Places(slide.levels, resampled(slide.levels[0], (1, 1)).extent, (1, 1))
            check_is_no_immunostain(slide.levels, places, "It")
        except ImmunostainError:
            return True
    return False


def test_of_all_real_images_exactly_the_immunostains_are_refused(data):
    slides = [*data.glob("other-labs/*.tif"), *data.glob("slides/[COtc]*[fs]"), *data.glob("ihc/*[fg]")]
    tiles = [
        *sorted(data.glob("colon/he/*"))[::9],
        *data.glob("nuclei/*[0-9].png"),
        *data.glob("nuclei-more/*/*[0-9].png"),
    ]
    refused = {path.stem for path in slides if is_refused(path, 0.5)}
    refused |= {path.stem for path in tiles if is_refused(path, 0.25)}
    assert refused == {"node-panCK", "pancreas-CK7", "OS-2-ndpi-Ki67.ome", "skimage-ihc", "Rat-Kidney_PanCytokeratin"}


@pytest.mark.parametrize("share", [0.2, 0.6, 1])
def test_melanin_is_no_immunostain(data, tmp_path, share):
    rgb = read_rgb(data / "other-labs/crohn-HE.tif")[::2, ::2].astype(np.float32)
    pigment = cv2.GaussianBlur(np.random.default_rng(0).random(rgb.shape[:2], np.float32), (0, 0), 4)
    amount = (pigment < np.quantile(pigment, share)) * (rgb[..., 1] < 210)
    brown = rgb * np.exp(amount[..., None] * np.array([-0.5, -0.85, -1.2]))
    assert not is_refused(write_tiff(tmp_path / "a.tif", brown.astype(np.uint8), mpp=1), None)


def test_a_cohort_passes_over_an_immunostain_and_alone_it_is_refused(data, model, section, tmp_path):
    (tmp_path / "case").mkdir()
    write_slide(tmp_path / "case/he.tiff", section.rgb[:600, :600])
    ihc = write_tiff(tmp_path / "case/ki67.tif", read_rgb(data / "ihc/skimage-ihc.png"), mpp=0.5)
    assert run_command("mvs-run", tmp_path / "case", "--model", model.path, "-o", tmp_path / "out").returncode == 0
    summary = tmp_path / "out/mvs-summary.csv"
    assert [line["state"] for line in rows_in(summary)] == ["stained", "passed over"]
    cohort = multivstain.analyze_cohort(summary, tmp_path / "cells")
    assert list(cohort.slides) == ["he"]
    assert cohort.failed == {}
    with pytest.raises(ImmunostainError, match="--skip-stain-check"):
        multivstain.stain(ihc, model, tmp_path, tissue="all")
