"""The OME-TIFF, as tifffile, Bio-Formats and `multivstain.open` read it."""

import importlib.metadata
import itertools
import os
import re
import shutil
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import xmlschema
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, replace
from support import MARKERS, damage_tile, write_protein, write_tiff
from viewers import READERS

import multivstain
from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.output.mask import Mask
from multivstain.slides.output.metadata import Metadata, Provenance, from_ome_xml, to_ome_xml
from multivstain.slides.output.writer import PyramidWriter
from multivstain.slides.synthetic import generate_section, write_slide
from multivstain.workers import in_turn

NAMES = [marker.name for marker in MARKERS]


@pytest.fixture(scope="module", params=["uint8", "uint16", "float32"])
def result(request, model, tmp_path_factory):
    """Three levels, two blocks, and some tiles of pure glass."""
    folder = tmp_path_factory.mktemp("output")
    rgb = np.full((1100, 4401, 3), 244, np.uint8)
    rgb[:, 2600:] = generate_section(1801, 1100).rgb
    write_slide(folder / "s.tif", rgb, mpp=0.26)
    return multivstain.stain(folder / "s.tif", model, folder / "a.ome.tif", dtype=request.param)


def levels_of(path):
    with tifffile.TiffFile(path) as tiff:
        return [level.asarray() for level in tiff.series[0].levels]


@settings(max_examples=25)
@given(
    width=st.integers(1, 2200),
    height=st.integers(1, 1100),
    dtype=st.sampled_from(["uint8", "uint16", "float32"]),
    block_side=st.sampled_from([256, 512, 768, 1024]),
)
def test_each_level_is_the_mean_of_the_one_below(tmp_path_factory, width, height, dtype, block_side):
    random = np.random.default_rng(width)
    extent = Rect.sized(width, height)
    pixels = (random.random((2, height, width)) * {"uint8": 255, "uint16": 65535, "float32": 1}[dtype]).astype(dtype)
    provenance = Provenance(
        **dict.fromkeys(["model_note", "model_hash", "version", "backend", "source_fingerprint"], "\x01"),
        **dict.fromkeys(["source_size_px", "source_origin_px", "source_mpp"], (1, 1)),
        options={},
        stained_mm2=0,
        markers=MARKERS[:2],
    )
    path = tmp_path_factory.mktemp("pyramid") / "a.ome.tif"
    blocks = list(extent.squares(block_side))
    random.shuffle(blocks)
    metadata = Metadata(provenance, np.dtype(dtype), (1.0, 1.0), Mask.full(extent))
    with PyramidWriter(path, metadata, block_side=block_side) as writer:
        for index, block in enumerate(blocks):
            if index % 3 == 2:
                pixels[:, *block.slices] = 0
            else:
                writer.write_block(block & extent, pixels[:, *block.slices], in_turn)
        writer.finish(in_turn)
    with multivstain.open(path) as stain:
        levels = [np.asarray(level) for level in stain.levels]
    np.testing.assert_array_equal(levels[0], pixels)
    np.testing.assert_array_equal(tifffile.imread(path).reshape(pixels.shape), pixels)
    for below, level in itertools.pairwise(levels):
        rows, columns = below.shape[1] // 2, below.shape[2] // 2
        means = below[:, : 2 * rows, : 2 * columns].reshape(2, rows, 2, columns, 2).mean(axis=(2, 4))
        assert level.shape == means.shape
        assert np.abs(level - means).max() <= (1e-6 if dtype == "float32" else 0.5)
    assert max(levels[-1].shape[1:]) <= 256 or min(levels[-1].shape[1:]) == 1


def test_bioformats_reads_the_metadata(result, bioformats):
    text = bioformats("ImageInfo", "-nopix", "-noflat", "-omexml", "-novalid", result.output)
    assert "OME-TIFF" in text
    assert "Series count = 1" in text
    assert "Resolutions = 4" in text
    assert "RGB = false" in text
    root = ElementTree.fromstring(re.search(r"<OME .*</OME>", text, re.DOTALL)[0])
    pixels = root.find("{*}Image/{*}Pixels")
    assert [int(pixels.get(f"Size{axis}")) for axis in "XYCZT"] == [1101, 275, 3, 1, 1]
    assert [float(pixels.get(f"PhysicalSize{axis}")) for axis in "XY"] == pytest.approx([1.04, 1.04])
    assert pixels.get("PhysicalSizeXUnit") == "µm"
    assert [channel.get("Name") for channel in pixels.iterfind("{*}Channel")] == NAMES
    colours = [int(channel.get("Color")) % 2**32 for channel in pixels.iterfind("{*}Channel")]
    assert colours == [0x0050FFFF, 0x00FF00FF, 0xFF0000FF]
    assert "predicted" in root.findtext("{*}Image/{*}Description")
    assert result.model_hash in text


@pytest.mark.parametrize("level", [0, 3])
def test_bioformats_reads_the_same_pixels(result, bioformats, tmp_path, level):
    bioformats("ImageConverter", "-series", str(level), result.output, tmp_path / "plain.tif")
    converted = tifffile.imread(tmp_path / "plain.tif", key=range(3))
    assert not converted[..., 0].any()
    assert converted[..., -1].any()
    np.testing.assert_array_equal(converted, levels_of(result)[level])


def test_the_xml_obeys_the_ome_schema(result, jar):
    with zipfile.ZipFile(jar) as archive, tifffile.TiffFile(result) as tiff:
        schema = xmlschema.XMLSchema(archive.read("released-schema/2016-06/ome.xsd").decode(), allow="local")
        assert not list(schema.iter_errors(tiff.ome_metadata))


def test_the_xml_is_the_same_each_time_and_keeps_awkward_text(result):
    with multivstain.open(result) as stain:
        metadata = stain.metadata
    # tifffile gives the first two names a meaning of its own.
    names = ("Namespace", "Value", '<é & "{0}" &amp;>')
    markers = tuple(replace(marker, name=name) for marker, name in zip(MARKERS, names, strict=True))
    provenance = replace(metadata.provenance, markers=markers, model_note=names[2])
    metadata = Metadata(provenance, metadata.dtype, metadata.mpp, metadata.mask)
    xml = to_ome_xml(metadata)
    assert to_ome_xml(metadata) == xml
    assert from_ome_xml(xml.decode(), metadata.mask.extent, metadata.dtype).provenance == provenance
    root = ElementTree.fromstring(xml)
    assert tuple(channel.get("Name") for channel in root.iterfind(".//{*}Channel")) == names
    formulas = root.iterfind(".//{*}MapAnnotation[@Namespace='multivstain/back-to-counts']//{*}M")
    assert {entry.get("K"): entry.text for entry in formulas} == metadata.formulas
    assert root.find("{*}Image/{*}Pixels").get("BigEndian") == "false"


def test_open_gives_lazy_levels_and_what_they_mean(result, model):
    with multivstain.open(result) as stain:
        assert stain.markers == NAMES
        assert stain.scale == pytest.approx((1.04, 1.04))
        for lazy, stored in zip(stain.levels, levels_of(result), strict=True):
            assert not isinstance(lazy[1], np.ndarray)
            np.testing.assert_array_equal(lazy[1], stored[1])
        unit, formula = stain.formulas["CD8a"].split(" = ")
        assert unit == "counts"
        assert eval(formula, {"pixel": stain.display_range[1] / 2}) == 6.25
        provenance = stain.provenance
    assert provenance["model_hash"] == model.hash
    assert provenance["model_note"] == "Random weights."
    assert provenance["version"] == importlib.metadata.version("multi-v-stain")
    assert provenance["options"]["tissue"] == "auto"
    assert provenance["source_size_px"] == (4401, 1100)
    assert 1801 * 1100 * 0.26**2 / 1e6 < provenance["stained_mm2"] < 2100 * 1100 * 0.26**2 / 1e6


@pytest.mark.parametrize(("markers", "channels"), [(" cd8A, dna", [1, 0]), (["CD8a"], [1])])
def test_a_marker_subset_keeps_names_with_pixels(model, slide, tmp_path, markers, channels):
    everything = tifffile.imread(multivstain.stain(slide, model, tmp_path / "all.tif"))
    with multivstain.open(multivstain.stain(slide, model, tmp_path / "some.tif", markers=markers)) as stain:
        assert stain.markers == [NAMES[channel] for channel in channels]
        np.testing.assert_array_equal(stain.levels[0], everything[channels])


def test_nothing_that_could_name_a_patient_is_copied(model, section, tmp_path):
    (tmp_path / "Surname").mkdir()
    description = "Aperio Image Library\n600x600|MPP = 0.25|Filename = Surname|Patient = Surname"
    slide = write_tiff(
        tmp_path / "Surname" / "Surname.svs",
        section.rgb[:600, :600],
        description=description,
        compression="jpeg",
    )
    assert b"Surname" not in multivstain.stain(slide, model, slide.parent).output.read_bytes()


def test_a_damaged_stain_is_an_error_not_black(model, slide, tmp_path):
    path = damage_tile(multivstain.stain(slide, model, tmp_path).output, 1, "zeroed end")
    with multivstain.open(path) as stain, pytest.raises(SlideError, match="damaged"):
        np.asarray(stain.levels[0])


def test_open_refuses_other_files(slide, tmp_path):
    for path in (slide, tmp_path / "absent.tif", __file__):
        with pytest.raises(SlideError, match="mvs-run"):
            multivstain.open(path)


@pytest.mark.parametrize("reader", READERS)
def test_other_programs_read_40_markers_from_beyond_4_gb(result_with_a_gap, bioformats, tmp_path, reader):
    if reader == "Viv" and not shutil.which("npm"):
        pytest.skip("Viv needs Node")
    path, pixels = result_with_a_gap
    np.testing.assert_array_equal(
        READERS[reader](path, 0, 39, Rect.of_grid(1, 1, 256, 256), tmp_path), pixels[39, 256:, 256:]
    )
    means = pixels[17].reshape(256, 2, 256, 2).mean(axis=(1, 3))
    assert np.abs(READERS[reader](path, 1, 17, Rect.sized(256, 256), tmp_path) - means).max() <= 0.5


@pytest.fixture(scope="module")
def result_with_a_gap(model, slide, tmp_path_factory):
    """The gap takes no disk, and puts every tile where 32 bits cannot point."""
    path = tmp_path_factory.mktemp("gap") / "a.ome.tif"
    extent = Rect.sized(512, 512)
    pixels = np.random.default_rng(0).integers(65536, size=(40, *extent.shape), dtype=np.uint16)
    markers = tuple(replace(MARKERS[2], name=f"{MARKERS[2].name} {index}") for index in range(40))
    with multivstain.open(multivstain.stain(slide, model, path.parent)) as stain:
        metadata = Metadata(
            replace(stain.metadata.provenance, markers=markers), pixels.dtype, (1.0, 1.0), Mask.full(extent)
        )
    with PyramidWriter(path, metadata, block_side=512) as writer:
        os.truncate(path, 2**32 + 1000)
        writer.write_block(extent, pixels, in_turn)
        writer.finish(in_turn)
    return path, pixels


def test_more_markers_than_the_limit_are_refused(model, tmp_path):
    with pytest.raises(multivstain.MvsError, match="limit is 256"):
        type(model.card)(**asdict(model.card) | {"markers": MARKERS * 86})
    write_protein(tmp_path / "a.ome.tif", np.zeros((257, 4, 4), np.uint8), map(str, range(257)))
    with pytest.raises(multivstain.MvsError, match="limit is 256"):
        read_multiplex(tmp_path / "a.ome.tif")
