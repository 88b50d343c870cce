"""Reading slides: the direct JPEG path against OpenSlide, damage, and pixel sizes."""

import shutil

import numpy as np
import openslide
import pytest
import simplejpeg
import tifffile
from support import damage_tile, openslide_pixels, with_bounds, write_tiff

import multivstain
from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import read
from multivstain.slides.readers.openslide import OpenSlideLevel, lay_on_white
from multivstain.slides.slide import Slide
from multivstain.workers import in_turn


@pytest.fixture
def without_openslide_reads(monkeypatch):
    """So that the direct path cannot pass by handing its tiles to OpenSlide."""
    return lambda: monkeypatch.delattr(OpenSlideLevel, "read_into")


@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "CMU-1-Small-Region.jpeg.tiff", "crohn-biopsy-HE4-20x.tiff"]
)
def test_direct_decoding_equals_openslide_on_real_slides(data, name, without_openslide_reads):
    path = data / "slides" / name
    with openslide.OpenSlide(path) as reference:
        width, height = reference.dimensions
        rect = Rect(max(0, width - 3501), max(0, height - 3333), width, height)
        expected = np.asarray(reference.read_region((rect.left, rect.top), 0, (rect.width, rect.height)))
    assert expected[..., :3].std() > 10
    without_openslide_reads()
    with Slide(path, mpp=0.5) as slide:
        np.testing.assert_array_equal(read(slide.levels[0], rect), expected[..., :3])


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": (2, 2)},
        {"subsampling": (2, 1), "tile": (128, 512)},
        {"subsampling": (1, 1), "tile": (240, 240)},
        {"compressionargs": {"outcolorspace": "rgb"}},
    ],
)
def test_direct_decoding_equals_openslide(section, tmp_path, options, without_openslide_reads):
    path = write_tiff(tmp_path / "a.tif", section.rgb[:700, :900], compression="jpeg", **options)
    expected = openslide_pixels(path)
    assert np.abs(expected - section.rgb[:700, :900].astype(int)).mean() < 5
    without_openslide_reads()
    with Slide(path) as slide:
        np.testing.assert_array_equal(read(slide.levels[0], slide.levels[0].extent), expected)


@pytest.mark.parametrize("level", range(4))
def test_direct_decoding_equals_openslide_on_ndpi(data, level, without_openslide_reads):
    path = data / "slides" / "test3-DAPI-2-387.ndpi"
    expected = openslide_pixels(path, level)
    with Slide(path) as slide:
        raster = slide.levels[level]
        without_openslide_reads()
        np.testing.assert_array_equal(read(raster, raster.extent), expected)


def test_a_damaged_ndpi_is_an_error(data, tmp_path):
    path = shutil.copyfile(data / "slides" / "test3-DAPI-2-387.ndpi", tmp_path / "a.ndpi")
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.filehandle.seek(tiff.pages[0].dataoffsets[100] + 500)
        tiff.filehandle.write(b"\xff\xd9" * 4)
    with pytest.raises(SlideError, match="damaged"), Slide(path) as slide:
        read(slide.levels[0], slide.levels[0].extent)


def test_other_codecs_read_as_through_openslide_python(data):
    path = data / "slides" / "tcga-cr-7395-01a-01-ts1.svs"
    with Slide(path, mpp=1) as slide:
        with openslide.OpenSlide(path) as reference:
            expected = np.asarray(reference.read_region((900, 700), 0, (1300, 1200)))[..., :3]
        np.testing.assert_array_equal(read(slide.levels[0], Rect(900, 700, 2200, 1900)), expected)


def test_a_tile_of_the_wrong_size_is_not_sound(slide, tmp_path):
    path = shutil.copy(slide, tmp_path / "a.tif")
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        jpeg = simplejpeg.encode_jpeg(np.zeros((128, 128, 3), np.uint8))
        tiff.filehandle.seek(tiff.pages[0].dataoffsets[0])
        tiff.filehandle.write(jpeg)
    with Slide(path) as opened:
        assert opened.levels[0].sound_jpegs(Rect(0, 0, 300, 300), in_turn) is None
        assert len(opened.levels[0].sound_jpegs(Rect(256, 0, 600, 300), in_turn)) == 4


def test_the_tiff_tag_outranks_the_jpeg_marker_as_in_openslide(section, tmp_path, without_openslide_reads):
    path = write_tiff(tmp_path / "a.tif", section.rgb[:300, :300], compression="jpeg", subsampling=(1, 1))
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(2)
    expected = openslide_pixels(path)
    without_openslide_reads()
    with Slide(path) as slide:
        np.testing.assert_array_equal(read(slide.levels[0], slide.levels[0].extent), expected)


@pytest.mark.parametrize("how", ["cut", "header", "zeroed end", "marker", "beyond the end"])
def test_a_damaged_tile_is_an_error_as_in_openslide(slide, tmp_path, how):
    path = damage_tile(shutil.copy(slide, tmp_path / "a.tif"), 12, how)
    with pytest.raises(openslide.OpenSlideError):
        openslide_pixels(path)
    with pytest.raises(SlideError, match="damaged"), Slide(path) as opened:
        read(opened.levels[0], opened.levels[0].extent)


def test_a_missing_tile_is_white(slide, tmp_path):
    expected = openslide_pixels(slide).copy()
    expected[:256, 256:512] = 255
    with Slide(damage_tile(shutil.copy(slide, tmp_path / "a.tif"), 1, "missing")) as opened:
        np.testing.assert_array_equal(read(opened.levels[0], opened.levels[0].extent), expected)


def test_partly_transparent_pixels_are_laid_on_white():
    rgba = np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8)
    alpha = rgba[..., 3:] / 255
    bgra = np.dstack([(rgba[..., 2::-1] * alpha).round().astype(np.uint8), rgba[..., 3]])
    out = np.zeros((30, 40, 3), np.uint8)
    lay_on_white(bgra, out)
    assert np.abs(out - (rgba[..., :3] * alpha + 255 * (1 - alpha))).max() <= 0.51


def test_the_frame_starts_at_the_corner_of_the_bounds(slide, monkeypatch):
    whole = openslide_pixels(slide)
    with_bounds(monkeypatch, x=301, y=77, width=1500, height=900)
    with Slide(slide) as opened:
        np.testing.assert_array_equal(read(opened.levels[0], opened.levels[0].extent), whole[77:977, 301:1801])


@pytest.mark.parametrize(
    ("claimed", "given"), [(None, None), (352.78, None), (0.00499, None), (0.25, 0), (0.25, np.nan)]
)
def test_a_missing_or_impossible_pixel_size_names_the_option(section, tmp_path, claimed, given):
    with pytest.raises(SlideError, match="--mpp"):
        multivstain.stain(write_tiff(tmp_path / "a.tif", section.rgb[:300, :300], claimed), "demo", tmp_path, mpp=given)


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.jpeg.tiff", "tcga-cr-7395-01a-01-ts1.svs"])
def test_real_slides_with_bad_pixel_sizes_open_with_the_option(data, name, tmp_path):
    with pytest.raises(SlideError, match="--mpp"):
        multivstain.stain(data / "slides" / name, "demo", tmp_path)
    with Slide(data / "slides" / name, mpp=0.499) as slide:
        assert slide.mpp == (0.499, 0.499)


def test_a_multiplex_image_is_not_taken_for_a_slide(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.ones((5, 300, 300), np.uint8), photometric="minisblack")
    with pytest.raises(SlideError, match="multiplex"):
        Slide(path)


def test_the_fingerprint_follows_the_contents_not_the_name(slide, tmp_path):
    renamed, changed = (shutil.copy(slide, tmp_path / name) for name in ("b.tif", "c.tif"))
    with Slide(slide) as a, Slide(renamed) as b, Slide(damage_tile(changed, 0, "zeroed end")) as c:
        assert a.fingerprint() == b.fingerprint() != c.fingerprint()
