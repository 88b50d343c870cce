"""The bundled model, on real and generated tissue."""

import csv

import cv2
import numpy as np
import openslide
import pytest
import tifffile

import multivstain
from multivstain.slides.regions.annotations import read_annotations
from multivstain.slides.regions.outline import Outline
from multivstain.slides.synthetic import generate_section


@pytest.fixture(scope="module")
def demo():
    return multivstain.load_model("demo")


def test_it_is_small_and_says_what_it_is(demo, slide, tmp_path):
    assert demo.path.stat().st_size <= 15e6
    assert demo.markers == ["DAPI", "CD3", "CD20", "panCK"]
    assert len(demo.card.training.pair_hashes) == 368
    with tifffile.TiffFile(multivstain.stain(slide, "demo", tmp_path)) as tiff:
        description = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Description"]
    assert "Demonstration model, trained on 368 colon tiles" in description


def test_pearson_on_the_colon_test_split(demo, data):
    with (data / "colon" / "pairs-restored.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    images = [cv2.imread(str(data / "colon" / row["he"]), cv2.IMREAD_COLOR_RGB) for row in rows]
    predicted = np.hstack([demo.predict(image, mpp=0.25).reshape(4, -1) for image in images])
    true = np.hstack([tifffile.imread(data / "colon" / row["protein"]).reshape(4, -1) for row in rows])
    assert len(rows) == 50
    assert np.mean([np.corrcoef(x, y)[0, 1] for x, y in zip(predicted, true, strict=True)]) >= 0.72


def test_dapi_is_on_nuclei_panck_on_glands_and_little_on_glass(demo):
    section = generate_section(2560, 2048, glass=True)
    dapi, _, _, panck = stain = demo.predict(section.rgb, mpp=0.25)
    nuclei, glands, tissue = (mask[2::4, 2::4] for mask in (section.nuclei, section.epithelium, section.tissue))
    assert dapi[nuclei].mean() > 3 * dapi[tissue & ~nuclei].mean()
    assert panck[glands].mean() > 2 * panck[tissue & ~glands].mean()
    assert stain[:, ~tissue].mean(axis=1).max() < 0.02


def test_dapi_follows_haematoxylin_on_a_real_20x_slide(demo, data):
    with openslide.OpenSlide(data / "slides" / "crohn-biopsy-HE4-20x.tiff") as slide:
        rgb = np.asarray(slide.read_region((12500, 3500), 0, (1200, 1200)))[..., :3]
    dapi = demo.predict(rgb, mpp=0.526)[0]
    # Haematoxylin absorbs red; eosin hardly does.
    red_absorbance = cv2.resize(-np.log((rgb[..., 0] + 1.0) / 256), dapi.shape[::-1], interpolation=cv2.INTER_AREA)
    assert np.corrcoef(dapi.ravel(), red_absorbance.ravel())[0, 1] > 0.7


def test_on_another_labs_biopsy_each_marker_stays_where_it_belongs(demo, data, tmp_path):
    with multivstain.open(multivstain.stain(data / "other-labs/crohn-HE.tif", demo, tmp_path)) as stain:
        planes = dict(zip(stain.markers, np.asarray(stain.levels[0]), strict=True))
        extent = stain.mask.extent
    inside = {}
    for region in read_annotations(data / "other-labs/crohn-HE.geojson"):
        inside[region.kind] = inside.get(region.kind, False) | Outline(region.shape).flags(extent, 2)
    leaks = [("panCK", "lymphoid", "epithelium"), ("panCK", "stroma", "epithelium")]
    leaks += [("CD3", "epithelium", "lymphoid"), ("CD20", "epithelium", "lymphoid")]
    for marker, absent, present in leaks:
        assert planes[marker][inside[absent]].mean() < 0.1 * planes[marker][inside[present]].mean()


def test_a_lymph_node_shows_little_keratin_and_most_on_its_metastasis(demo, data, tmp_path):
    stain = multivstain.stain(data / "other-labs/node-HE.tif", demo, tmp_path)
    positive = cv2.blur(tifffile.imread(stain)[3] / 255, (10, 10)) > 0.15
    _, _, statistics, centres = cv2.connectedComponentsWithStats(positive.view(np.uint8))
    assert positive.sum() * stain.mpp[0] * stain.mpp[1] / 1e6 < 0.08
    # The real cytokeratin section has it here.
    assert centres[1 + statistics[1:, cv2.CC_STAT_AREA].argmax()] == pytest.approx((1100, 1170), abs=120)
