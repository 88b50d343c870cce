"""A stain equals one pass of the checkpoint over the whole image, however it was cut up."""

import cv2
import numpy as np
import pytest
import tifffile
from support import one_pass, openslide_pixels, write_tiff

import multivstain
from multivstain.export.exporting import export
from multivstain.slides.raster import ArrayRaster, read
from multivstain.slides.resample import resampled
from multivstain.slides.synthetic import generate_section, write_slide


@pytest.fixture(scope="module")
def whole(checkpoint, slide):
    expected = one_pass(checkpoint.translator, openslide_pixels(slide))
    assert expected.std(axis=(1, 2)).min() > 0.05
    return expected


@pytest.mark.parametrize(
    "options",
    [{}, {"tile": 4096}, {"tile": 1}, {"tile": 700}, {"tile": 1280}, {"tile": 9000}, {"tile": 512, "blend": 200}],
)
def test_any_tile_equals_one_pass(model, slide, whole, tmp_path, options):
    result = multivstain.stain(slide, model, tmp_path / "a.ome.tif", backend="cpu", **options)
    assert np.abs(tifffile.imread(result) - 255 * whole).max() <= 0.51


@pytest.mark.parametrize(("dtype", "full"), [("uint16", 65535), ("float32", 1)])
def test_finer_types_are_finer(model, slide, whole, tmp_path, dtype, full):
    pixels = tifffile.imread(multivstain.stain(slide, model, tmp_path, backend="cpu", dtype=dtype, tile=1024))
    assert pixels.dtype == dtype
    assert np.abs(pixels / full - whole).max() < 5e-5


@pytest.mark.parametrize("mpp", [0.526, 0.19, 0.11])
def test_resampled_slides_equal_one_pass(checkpoint, model, slide, tmp_path, mpp):
    raster = resampled(ArrayRaster(openslide_pixels(slide), (mpp, mpp)), (0.25, 0.25))
    expected = one_pass(checkpoint.translator, read(raster, raster.extent))
    for tile in (768, None):
        result = multivstain.stain(slide, model, tmp_path / f"{tile}.tif", backend="cpu", mpp=mpp, tile=tile)
        assert np.abs(tifffile.imread(result) - 255 * expected).max() <= 0.51


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (130, 1000), (513, 258)])
def test_predict_equals_one_pass_on_images_smaller_than_the_context(checkpoint, model, section, shape):
    rgb = section.rgb[: shape[0], : shape[1]]
    predicted = model.predict(rgb, mpp=0.25, backend="cpu")
    assert predicted.dtype == np.float32
    np.testing.assert_allclose(predicted, one_pass(checkpoint.translator, rgb), atol=5e-5)


def test_skipping_glass_changes_no_stained_pixel_for_any_tile(checkpoint, model, tmp_path):
    section = generate_section(4500, 2100, glass=True)
    write_slide(tmp_path / "s.tif", section.rgb)
    expected = 255 * one_pass(checkpoint.translator, openslide_pixels(tmp_path / "s.tif"))
    for tile in (512, None):
        result = multivstain.stain(tmp_path / "s.tif", model, tmp_path / f"{tile}.tif", backend="cpu", tile=tile)
        with multivstain.open(result) as stain:
            stained = stain.mask.pixels(stain.mask.extent)
        assert stained[section.tissue[::4, ::4]].all()
        assert stained.mean() < 0.9
        assert result.stained_mm2 == pytest.approx(stained.sum() / 1e6)
        assert np.abs(tifffile.imread(result) - expected * stained).max() <= 0.51


@pytest.mark.parametrize("context", [0, 100])
def test_feathering_shrinks_the_error_of_a_small_context(checkpoint_path, slide, whole, tmp_path, context):
    model = multivstain.load_model(export(checkpoint_path, tmp_path / "m.onnx", context=context).model)
    assert not model.card.geometry.exact
    rgb = openslide_pixels(slide)
    abutting, feathered = (model.predict(rgb, 0.25, backend="cpu", tile=768, blend=b) - whole for b in (0, None))

    def worst_step(error):
        return np.abs(np.diff(error, axis=2)).max()

    assert np.abs(abutting).max() > 2 / 255
    assert np.abs(feathered).max() < np.abs(abutting).max() / 4
    assert worst_step(feathered) < worst_step(abutting) / 4


def test_blending_leaves_no_seam_between_blocks(contextless_model, section, monkeypatch):
    in_one_block = contextless_model.predict(section.rgb, 0.25, tile=768)
    monkeypatch.setattr("multivstain.runtime.plan._BLENDED_BLOCK_SIDE", 256)
    np.testing.assert_allclose(contextless_model.predict(section.rgb, 0.25, tile=768), in_one_block, atol=1e-6)


@pytest.mark.parametrize("mpp", [(0.526, 0.526), (0.263, 0.263), (0.24, 0.26), (0.5, 0.4)])
def test_the_far_corner_overlays_the_slide(tmp_path, mpp):
    rgb = np.full((1103, 6001, 3), (225, 160, 200), np.uint8)
    centre = np.array([5850, 950])
    cv2.ellipse(rgb, centre.tolist(), [round(4 / size) for size in mpp], 0, 0, 360, (80, 55, 130), -1)
    result = multivstain.stain(write_tiff(tmp_path / "s.tif", rgb, mpp), "demo", tmp_path / "a.tif", tissue="all")
    with tifffile.TiffFile(result) as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        dapi = tiff.asarray()[0].astype(float)
    size = np.array([pixels["PhysicalSizeX"], pixels["PhysicalSizeY"]])
    overhang = np.array(dapi.shape[::-1]) - np.array([6001, 1103]) * mpp / size
    assert ((overhang > -1e-3) & (overhang < 1)).all()
    found = np.argwhere(dapi > (dapi.max() + np.median(dapi)) / 2).mean(axis=0)[::-1]
    assert np.abs(found + 0.5 - (centre + 0.5) * mpp / size).max() < 1
