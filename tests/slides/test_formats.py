"""Every ordinary kind of H&E file gives the pixels that were saved, and a bad one a clear refusal."""

import shutil
import struct
import zlib

import cv2
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import damage_tile, write_tiff

import multivstain
from multivstain.errors import MvsError, SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import read
from multivstain.slides.readers.opened import level_mpp
from multivstain.slides.slide import Slide, read_rgb

OME = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}


@pytest.fixture(scope="module")
def rgb(section):
    return np.ascontiguousarray(section.rgb[:701, :903])


def write_ome(path, pixels, axes="YXS", channels=None, **options):
    named = {"Channel": {"Name": channels}} if channels else {}
    options = {"photometric": "rgb" if "S" in axes else "minisblack", "tile": (128, 128), **options}
    tifffile.imwrite(path, pixels, ome=True, metadata={"axes": axes, **OME, **named}, **options)


def planes(rgb):
    return rgb.transpose(2, 0, 1)


LOSSLESS = {
    "ome": lambda p, x: write_ome(p, x, compression="zlib"),
    "ome, planar": lambda p, x: write_ome(p, planes(x), "SYX", planarconfig="separate", compression="lzw"),
    "ome, three channels": lambda p, x: write_ome(p, planes(x), "CYX"),
    "ome, named channels": lambda p, x: write_ome(p, planes(x)[::-1], "CYX", ["Blue", "Green", "Red"], tile=None),
    "webp": lambda p, x: write_tiff(p, x, compression="webp", compressionargs={"lossless": True}),
    "jpeg 2000": lambda p, x: write_tiff(p, x, compression="jpeg2000"),
    "zstd": lambda p, x: write_tiff(p, x, compression="zstd"),
    "strips": lambda p, x: write_tiff(p, x, tile=None, rowsperstrip=37, compression="lzw", predictor=True),
    "raw": lambda p, x: write_tiff(p, x, tile=None, compression=None),
    "raw, 16-bit, big-endian": lambda p, x: write_tiff(
        p, x * np.uint16(257), tile=None, compression=None, byteorder=">"
    ),
    "16-bit": lambda p, x: write_tiff(p, x * np.uint16(257)),
    "12 bits in 16": lambda p, x: write_tiff(p, np.rint(x * (4095 / 255)).astype(np.uint16)),
    "floats": lambda p, x: write_tiff(p, x / np.float32(255), photometric="rgb"),
    "imagej": lambda p, x: tifffile.imwrite(p, x, imagej=True, resolution=(4, 4), metadata={"unit": "micron"}),
}


@pytest.mark.parametrize("kind", LOSSLESS)
def test_a_tiff_gives_its_pixels_and_pixel_size(rgb, tmp_path, kind):
    path = tmp_path / "a.tif"
    LOSSLESS[kind](path, rgb)
    with Slide(path) as slide:
        assert slide.mpp == pytest.approx((0.25, 0.25))
        for rect in (slide.bounds, Rect(100, 511, 777, 700)):
            np.testing.assert_array_equal(read(slide.levels[0], rect), rgb[rect.slices])


@pytest.mark.parametrize(
    ("name", "scale", "error"),
    [("a.png", 1, 0), ("a.png", 257, 0), ("a.bmp", 1, 0), ("a.webp", 1, 0), ("A.JPG", 1, 3)],
)
def test_a_picture_gives_its_pixels(rgb, tmp_path, name, scale, error):
    cv2.imwrite(str(tmp_path / name), rgb[..., ::-1] * (np.uint16(scale) if scale > 1 else 1))
    assert np.abs(read_rgb(tmp_path / name) - rgb.astype(int)).mean() <= error


@pytest.mark.parametrize("kind", ["png", "tiled", "strips", "16-bit"])
def test_transparent_areas_lie_on_white(rgb, tmp_path, kind):
    rgba = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    rgba[:300] = 0
    rgba[300:400, :, 3] = 100
    if kind == "png":
        Image.fromarray(rgba).save(tmp_path / "a", "png")
    else:
        values = rgba * np.uint16(257) if kind == "16-bit" else rgba
        write_tiff(tmp_path / "a", values, tile=None if kind == "strips" else (64, 64), extrasamples=["unassalpha"])
    expected = Image.alpha_composite(Image.new("RGBA", rgb.shape[1::-1], "white"), Image.fromarray(rgba))
    assert np.abs(read_rgb(tmp_path / "a") - np.asarray(expected, int)[..., :3]).max() <= 1


@pytest.mark.parametrize("options", [{}, {"compressionargs": {"outcolorspace": "rgb"}}, {"tile": None}])
def test_jpeg_in_an_ome_tiff_has_its_colours(rgb, tmp_path, options):
    write_ome(tmp_path / "a.ome.tif", rgb, compression="jpeg", **options)
    assert np.abs(read_rgb(tmp_path / "a.ome.tif") - rgb.astype(int)).mean() < 4


@pytest.mark.parametrize("codec", ["jpeg", "webp", "jpeg2000", "zlib"])
@pytest.mark.parametrize("how", ["cut", "header", "beyond the end"])
def test_a_damaged_tile_is_an_error_in_every_codec(rgb, tmp_path, codec, how):
    write_ome(tmp_path / "a.ome.tif", rgb, compression=codec)
    with pytest.raises(SlideError, match="damaged"):
        read_rgb(damage_tile(tmp_path / "a.ome.tif", 9, how))


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.tif", "a.bmp"])
@pytest.mark.parametrize("kept", [0.001, 0.6])
def test_a_truncated_picture_is_an_error(rgb, tmp_path, name, kept):
    whole = cv2.imencode(name, rgb)[1].tobytes()
    (tmp_path / name).write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(SlideError, match="damaged"):
        read_rgb(tmp_path / name)


def test_a_missing_tile_is_white(rgb, tmp_path):
    write_ome(tmp_path / "a.ome.tif", rgb, compression="zlib")
    expected = rgb.copy()
    expected[:128, 128:256] = 255
    np.testing.assert_array_equal(read_rgb(damage_tile(tmp_path / "a.ome.tif", 1, "missing")), expected)


@pytest.mark.parametrize("ome", [False, True])
def test_levels_that_are_not_whole_multiples_put_the_tissue_in_its_place(model, section, tmp_path, ome):
    rgb = np.full((4000, 6100, 3), 244, np.uint8)
    rgb[2400:3800, 3700:5900] = section.rgb[:1400, :2200]
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=ome) as tiff:
        for level, size in enumerate([(6100, 4000), (2346, 1538), (902, 592)]):
            pyramid = {"subifds": 2} if ome and not level else {"subfiletype": int(bool(level))}
            small = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
            tiff.write(small, tile=(256, 256), compression="jpeg", metadata={} if ome else None, **pyramid)
    with Slide(tmp_path / "a.tif", mpp=0.25) as slide:
        assert [level.mpp[0] for level in slide.levels] == pytest.approx([0.25, 0.65, 1.69], rel=0.002)
    with multivstain.open(multivstain.stain(tmp_path / "a.tif", model, tmp_path, mpp=0.25)) as stain:
        stained = stain.mask.pixels(stain.mask.extent)
    assert stained[600:950, 925:1475].all()
    assert not stained[:520].any()
    assert not stained[:, :850].any()


@given(width=st.integers(2000, 10**6), height=st.integers(2000, 10**6), factor=st.sampled_from([2, 3, 4, 16]))
def test_a_rounded_level_keeps_its_whole_factor(width, height, factor):
    level = Rect.sized(width // factor, -(-height // factor))
    assert level_mpp((0.25, 0.5), Rect.sized(width, height), level) == (0.25 * factor, 0.5 * factor)


@pytest.mark.parametrize("mpp", [(0.125, 0.125), (0.2, 0.125), (0.25, 0.4), (0.5, 0.45)])
def test_finer_coarser_and_unequal_pixels_give_the_same_stain(model, rgb, tmp_path, mpp):
    rgb = cv2.GaussianBlur(rgb[:700, :900], (0, 0), 1.5)
    scanned = cv2.resize(rgb, None, fx=0.25 / mpp[0], fy=0.25 / mpp[1], interpolation=cv2.INTER_CUBIC)
    stain = tifffile.imread(multivstain.stain(write_tiff(tmp_path / "a.tif", scanned, mpp), model, tmp_path))
    assert np.corrcoef(stain[:, :175, :225].ravel(), model.predict(rgb, 0.25).ravel())[0, 1] > 0.98


@pytest.mark.parametrize("side", [1, 7, 300])
def test_a_region_smaller_than_a_window_is_stained_as_predict_does(model, rgb, tmp_path, side):
    part = rgb[:side, :side]
    Image.fromarray(part).save(tmp_path / "a.png")
    stain = tifffile.imread(multivstain.stain(tmp_path / "a.png", model, tmp_path, mpp=0.25, tissue="all"))
    expected = 255 * model.predict(part, 0.25)
    assert np.abs(stain.reshape(expected.shape) - expected).max() <= 0.51


@pytest.fixture(scope="module")
def cmu(data, folder):
    demo = multivstain.load_model("demo")
    return demo, multivstain.stain(data / "slides/CMU-1-Small-Region.svs", demo, folder / "cmu.ome.tif")


def test_dicom_gives_the_stain_of_the_svs_from_its_folder_or_any_file(data, cmu, tmp_path):
    series = data / "slides/dicom-cmu"
    demo, svs = cmu
    np.testing.assert_array_equal(tifffile.imread(multivstain.stain(series, demo, tmp_path)), tifffile.imread(svs))
    with multivstain.open(tmp_path / "dicom-cmu.ome.tif") as stain:
        for file in series.iterdir():
            with Slide(file) as slide:
                assert slide.bounds.width == 2220
                assert slide.fingerprint() == stain.provenance["source_fingerprint"]


@pytest.mark.parametrize("codec", ["jpeg", "webp"])
def test_lossy_copies_of_the_svs_give_nearly_its_stain(data, cmu, tmp_path, codec):
    demo, svs = cmu
    copy = multivstain.stain(data / f"slides/CMU-1-Small-Region.{codec}.tiff", demo, tmp_path, mpp=0.499)
    with multivstain.open(svs) as stain:
        tissue = stain.mask.pixels(stain.mask.extent)
        expected = np.asarray(stain.levels[0])
    scores = [np.corrcoef(x[tissue], y[tissue])[0, 1] for x, y in zip(tifffile.imread(copy), expected, strict=True)]
    # Skin has next to no CD20, so little is there to correlate.
    assert np.greater_equal(scores, [0.95, 0.95, 0.9, 0.95]).all(), scores


def test_other_real_files_equal_their_own_libraries_pixels(data):
    tiny = data / "slides/dicom-tiny/sm_image.dcm"
    frames = pydicom.dcmread(tiny).pixel_array.reshape(5, 5, 10, 10, 3)
    np.testing.assert_array_equal(read_rgb(tiny), frames.swapaxes(1, 2).reshape(50, 50, 3))
    ome = data / "slides/OS-1-detail.ome.tif"
    np.testing.assert_array_equal(read_rgb(ome), tifffile.imread(ome))
    with Slide(ome) as slide:
        assert slide.levels[0].ycbcr


def test_a_scan_with_bounds_and_unscanned_gaps_is_stained_in_qupaths_frame(model, rgb, tmp_path):
    parts = {(4000, 2400): rgb[:400, :500], (4800, 2600): rgb[300:700, 400:900]}
    expected = np.full((600, 1300, 3), 255, np.uint8)
    expected[:400, :500], expected[200:, 800:] = parts.values()
    slide = write_leica(tmp_path / "a.scn", parts)
    np.testing.assert_array_equal(read_rgb(slide), expected)
    with multivstain.open(multivstain.stain(slide, model, tmp_path, tissue="all")) as stain:
        assert stain.provenance["source_origin_px"] == (4000, 2400)
        assert np.abs(np.asarray(stain.levels[0]) - 255 * model.predict(expected, 0.25)).max() < 0.51


def write_leica(path, parts):
    """`parts` are scans by their corner, in pixels of 250 nm, on glass of 8000 px square."""
    images = []
    macro = {(0, 0): np.full((64, 64, 3), 9, np.uint8)}
    for index, ((x, y), pixels) in enumerate((macro | parts).items()):
        height, width = pixels.shape[:2]
        zoom = 250 if index else 250 * 8000 // 64
        size = f'sizeX="{width}" sizeY="{height}"'
        images.append(
            f'<image><device model="Maker" version="1"/><pixels {size}><dimension {size} r="0" ifd="{index}"/></pixels>'
            f'<view sizeX="{width * zoom}" sizeY="{height * zoom}" offsetX="{250 * x}" offsetY="{250 * y}"/>'
            "<scanSettings><objectiveSettings><objective>40</objective></objectiveSettings><illuminationSettings>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        )
    collection = f'<collection sizeX="2000000" sizeY="2000000">{"".join(images)}</collection>'
    xml = f'<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">{collection}</scn>'
    for pixels in (macro | parts).values():
        write_tiff(path, pixels, description=xml, append=True, bigtiff=True)
    return path


@pytest.mark.parametrize("kept", [300, 1500, 700_000, 1_350_000])
def test_a_truncated_dicom_is_an_error(data, tmp_path, kept):
    for file in (data / "slides/dicom-cmu").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes()[: kept if file.stat().st_size > 10**6 else None])
    with pytest.raises(SlideError):
        read_rgb(tmp_path)


def test_a_folder_of_two_series_is_no_one_slide(data, tmp_path):
    for file in (data / "slides").glob("dicom-*/*"):
        shutil.copyfile(file, tmp_path / file.name)
    with pytest.raises(SlideError, match="2 DICOM slides"):
        Slide(tmp_path)
    assert read_rgb(tmp_path / "sm_image.dcm").shape == (50, 50, 3)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p, x: write_ome(p, planes(x), "CYX", ["DAPI", "CD3", "CD8"]), "multiplex"),
        (lambda p, x: write_ome(p, np.vstack([planes(x)] * 2), "CYX"), "multiplex"),
        (lambda p, x: Image.fromarray(x[..., 0]).save(p, "png"), "grey"),
        (lambda p, x: write_ome(p, np.stack([x, x]), "ZYXS"), "focal planes"),
    ],
)
def test_what_is_not_one_rgb_image_is_refused_by_name(rgb, tmp_path, write, message):
    write(tmp_path / "a.tif", rgb)
    with pytest.raises(SlideError, match=message):
        Slide(tmp_path / "a.tif")


def test_the_label_in_an_ome_tiff_is_never_the_slide(rgb, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(rgb[:200, :300], metadata={"Name": "label"})
        tiff.write(rgb, tile=(256, 256), metadata=OME)
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.ome.tif"), rgb)


def claiming(path, **tags):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name, value in tags.items():
            tiff.pages[0].tags[name].overwrite(value, dtype=4)
    return path


def png_claiming(path, side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    Image.new("RGB", (4, 4)).save(path, "png")
    real = path.read_bytes()
    path.write_bytes(real[:12] + header + struct.pack(">I", zlib.crc32(header)) + real[33:])
    return path


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p, x: claiming(write_tiff(p, x), ImageWidth=2**31 - 1), "limit is 1,000,000"),
        (lambda p, x: claiming(write_tiff(p, x, tile=None), ImageLength=10**7), "limit is 1,000,000"),
        (lambda p, x: claiming(write_tiff(p, x, 1.0), ImageWidth=900_000), "limit is 250|fewer tiles"),
        (lambda p, x: claiming(write_tiff(p, x), ImageWidth=900_000, ImageLength=900_000), "fewer tiles"),
        (lambda p, x: claiming(write_tiff(p, x, tile=(1024, 1024)), TileWidth=2**20, TileLength=2**20), "in one piece"),
        (lambda p, x: png_claiming(p, 200_000), "in one piece"),
    ],
)
def test_a_header_beyond_the_limits_is_refused_before_anything_is_read(model, rgb, tmp_path, write, message):
    path = write(tmp_path / "a.tif", rgb)
    with pytest.raises(MvsError, match=message):
        multivstain.stain(path, model, tmp_path)
