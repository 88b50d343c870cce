"""The bundled model, on real and generated tissue."""

import csv

import cv2
import numpy as np
import openslide
import pytest
import tifffile

import multivstain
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
    assert np.mean([np.corrcoef(x, y)[0, 1] for x, y in zip(predicted, true, strict=True)]) >= 0.71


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
