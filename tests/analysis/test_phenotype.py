"""Types, densities and the call, on generated tumours whose densities are known."""

import numpy as np
import pytest
from support import annotation, box, rows_in, write_geojson, write_tiff
from tumours import MARGIN_UM, PANEL, VALIDATED, Tumour

import multivstain
from multivstain.analysis.slide.gating import Criteria, read_gates
from multivstain.analysis.slide.phenotype import Compartment, call
from multivstain.card import Marker
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.output.mask import Mask
from multivstain.slides.regions.annotations import read_annotations

SIDE = 2048
RADIUS = 400
ZONES = ("tumour", "margin", "stroma")
HOT = (600, 500, 100)
EXCLUDED = (20, 900, 100)
COLD = (20, 60, 40)


@pytest.fixture(scope="module")
def he(folder):
    return Tumour.generate(SIDE, RADIUS, HOT).write_he(folder / "tumour.tiff")


@pytest.fixture
def analysed(he, tmp_path):
    def analysed(densities=HOT, *drawn, gates=None, stained=None, **options):
        tumour = Tumour.generate(SIDE, RADIUS, densities)
        np.savetxt(tmp_path / "given.csv", tumour.centres, "%.2f", ",", header="x_um,y_um", comments="")
        if gates is not None:
            (tmp_path / "gates.toml").write_text(gates)
        return multivstain.analyze(
            tumour.write_stain(tmp_path / "stain.ome.tif", he, **stained or {}),
            he,
            tmp_path / "out",
            annotations=write_geojson(tmp_path / "a.geojson", *drawn) if drawn else None,
            gates=gates and tmp_path / "gates.toml",
            **{"nuclei": tmp_path / "given.csv", "overwrite": True, **options},
        )

    return analysed


def outlined(**named):
    return annotation(Tumour.generate(SIDE, RADIUS, HOT).outline_px(), kind="Tumor", **named)


def densities_of(line):
    return [line[f"t_per_mm2_{zone}"] for zone in ZONES]


@pytest.mark.parametrize(("densities", "phenotype"), [(HOT, "hot"), (EXCLUDED, "excluded"), (COLD, "cold")])
@pytest.mark.parametrize("annotated", [True, False])
def test_densities_and_the_call_are_those_generated(analysed, tmp_path, densities, phenotype, annotated):
    drawn = [outlined()] if annotated else []
    result = analysed(densities, *drawn)
    (line,) = result.regions
    assert result.phenotype == phenotype
    assert densities_of(line) == pytest.approx(densities, rel=0.03 if annotated else 0.1, abs=3 if annotated else 15)
    areas = np.diff([0, np.pi * RADIUS**2, np.pi * (RADIUS + MARGIN_UM) ** 2, SIDE**2]) / 1e6
    assert [line[f"{zone}_mm2"] for zone in ZONES] == pytest.approx(areas, rel=0.01 if annotated else 0.06)
    cells = rows_in(tmp_path / "out/cells.csv")
    assert [cell["cell_type"] for cell in cells] == Tumour.generate(SIDE, RADIUS, densities).types.tolist()
    in_tumour = [cell["cell_type"] for cell in cells if cell["compartment"] == "tumour"]
    assert in_tumour.count("CD8 T") == line["t_cells_tumour"]


def test_the_detector_finds_every_generated_nucleus_once(analysed):
    result = analysed(HOT, outlined(), nuclei=None)
    assert result.cells == (SIDE // 16) ** 2
    assert densities_of(result.regions[0]) == pytest.approx(HOT, rel=0.03)


def test_every_type_has_its_density_in_each_compartment_and_across_the_edge(analysed, tmp_path):
    (line,) = analysed(EXCLUDED, outlined()).regions
    tumour = Tumour.generate(SIDE, RADIUS, EXCLUDED)
    areas = np.diff([0, np.pi * RADIUS**2, np.pi * (RADIUS + MARGIN_UM) ** 2, SIDE**2]) / 1e6
    for name in set(tumour.types):
        expected = np.bincount(tumour.zones[tumour.types == name], minlength=3) / areas
        assert [line[f"per_mm2_{name}_{zone}"] for zone in ZONES] == pytest.approx(expected, rel=0.03, abs=3)
    distances = [float(cell["tumour_distance_um"]) for cell in rows_in(tmp_path / "out/cells.csv")]
    np.testing.assert_allclose(distances, np.hypot(*(tumour.centres - SIDE / 2).T) - RADIUS, atol=3)
    bands = {int(band["from_um"]): band for band in rows_in(tmp_path / "out/profile.csv")}
    for start in (-100, 0, 400):
        ring_mm2 = np.pi * ((RADIUS + start + 50) ** 2 - (RADIUS + start) ** 2) / 1e6
        assert float(bands[start]["mm2"]) == pytest.approx(ring_mm2, rel=0.04)
    assert float(bands[-100]["per_mm2_CD8 T"]) < 100 < 700 < float(bands[100]["per_mm2_CD8 T"])


def test_packed_lymphocytes_are_an_aggregate_and_packed_tumour_cells_are_not(he, tmp_path):
    tumour = Tumour.generate(SIDE, RADIUS, (0, 0, 0), spacing_um=11)
    is_packed = np.hypot(*(tumour.centres - (300, 1700)).T) < 150
    tumour.types[is_packed] = "B"
    np.savetxt(tmp_path / "given.csv", tumour.centres, "%.2f", ",", header="x_um,y_um", comments="")
    result = multivstain.analyze(
        tumour.write_stain(tmp_path / "s.tif", he), he, tmp_path, nuclei=tmp_path / "given.csv"
    )
    _, found = result.regions
    assert (found["region"], found["phenotype"]) == ("lymphoid aggregate 1", None)
    assert found["mm2"] == pytest.approx(np.pi * 0.15**2, rel=0.12)
    is_inside = np.array([bool(cell["aggregate"]) for cell in rows_in(tmp_path / "cells.csv")])
    assert is_inside.sum() == found["cells"]
    assert is_packed[is_inside].mean() > 0.95
    (drawn,) = read_annotations(tmp_path / "aggregates.geojson")
    assert drawn.shape.centroid.coords[0] == pytest.approx((600, 3400), abs=12)


@pytest.mark.parametrize(
    "panel",
    [
        ["CD3_1:1000", "CD8", "CD20", "CD68_1:100", "FOXP3", "CK_1:150", "SMA"],
        ["CD3e", "CD8a", "cd20", "CD68", "FoxP3", "Pan-CK", "\N{GREEK SMALL LETTER ALPHA}-SMA"],
    ],
)
def test_the_published_panels_have_default_types(panel):
    gates = read_gates(None, panel, dict.fromkeys(panel, 0.5))
    means = np.eye(7)
    means[[1, 4], 0] = 1
    expected = ["other T", "CD8 T", "B", "macrophage", "regulatory T", "epithelial", "smooth muscle"]
    assert [gates.types[code] for code in gates.apply(means, panel)] == expected


def test_unstained_and_ignored_areas_count_for_neither_cells_nor_area(analysed, tmp_path):
    mask = Mask.full(Rect.sized(SIDE, SIDE))
    mask.squares[:, 64:] = False
    ignored = annotation(box(0, 0, 4096, 2048), kind="Ignore*")
    result = analysed((3000, 3000, 3000), outlined(), ignored, stained={"mask": mask})
    (line,) = result.regions
    assert sum(line[f"{zone}_mm2"] for zone in ZONES) == pytest.approx(1.024**2)
    assert densities_of(line) == pytest.approx([3000] * 3, rel=0.05)
    assert result.cells == 64**2
    assert all(float(cell["x_um"]) < 1024 < float(cell["y_um"]) for cell in rows_in(tmp_path / "out/cells.csv"))


def test_glass_that_was_stained_does_not_dilute_the_densities(model, section, tmp_path):
    on_glass = np.pad(section.rgb[:1280, :1280], [(640, 640), (640, 640), (0, 0)], constant_values=244)
    slide = write_tiff(tmp_path / "a.tif", on_glass)
    stain = multivstain.stain(slide, model, tmp_path, tissue="all")
    (line,) = multivstain.analyze(stain, slide, tmp_path / "out").regions
    assert line["stroma_mm2"] == pytest.approx(0.32**2, rel=0.25)


def test_each_named_annotation_has_its_row_and_only_its_own_tumours_margin(analysed):
    cores = [
        annotation(box(0, 0, 2048, 4096), name="A-1", object_type="tmaCore"),
        annotation(box(3000, 1500, 3600, 2500), name="=B <2>"),
        annotation(box(9000, 0, 9100, 100), name="A-1"),
        annotation(box(9000, 0, 9100, 100), name="A-1 (2)"),
    ]
    lines = {line["region"]: line for line in analysed(EXCLUDED, outlined(name="lesion"), *cores).regions}
    calls = {name: line["phenotype"] for name, line in lines.items()}
    assert calls == {
        "whole slide": "excluded",
        "lesion": "excluded",
        "A-1": "excluded",
        "=B <2>": "no call",
        "A-1 (2)": "no call",
        "A-1 (2) (2)": "no call",
    }
    assert lines["A-1"]["tumour_mm2"] == pytest.approx(np.pi * 0.4**2 / 2, rel=0.01)
    assert densities_of(lines["lesion"])[:2] == pytest.approx(densities_of(lines["whole slide"])[:2], rel=0.01)
    assert lines["=B <2>"]["margin_mm2"] == 0
    assert lines["=B <2>"]["stroma_mm2"] == pytest.approx(0.15, rel=0.02)


@pytest.mark.parametrize(
    ("figures", "reason"),
    [
        ({"threshold": 0.3}, "never validated"),
        (VALIDATED | {"density_r": 0.4}, "no better than colour"),
        (VALIDATED | {"density_bias": -0.7}, "off by -70%"),
        ({}, "no threshold"),
    ],
)
def test_a_model_that_has_not_earned_it_gets_no_call_unless_the_user_gives_gates(analysed, figures, reason):
    (line,) = analysed(HOT, outlined(), stained={"figures": figures}, gates="[phenotype]\nmargin_um = 500").regions
    assert line["phenotype"] == "no call"
    assert reason in line["reason"]
    assert (line["t_per_mm2_tumour"] is None) == (not figures)
    gates = "[thresholds]\ncd3 = 0.4\nCD8 = 0.4"
    assert analysed(HOT, outlined(), stained={"figures": figures}, gates=gates).phenotype == "hot"


def test_tissue_unlike_the_training_data_gets_no_call(analysed, section):
    (line,) = analysed(HOT, outlined(), stained={"trained": section.rgb}).regions
    assert line["phenotype"] == "no call"
    assert "unlike the training data" in line["reason"]


@pytest.mark.parametrize(
    ("names", "phenotype"), [(("MelanA", "CD20"), "no call"), (("CD3", "CD8a"), "no call"), (("S100", "CD3"), "hot")]
)
def test_a_panel_needs_t_cells_and_a_tumour(analysed, names, phenotype):
    markers = tuple(Marker(name, "#FFFFFF", 1, "intensity") for name in names)
    assert analysed(stained={"markers": markers}).phenotype == phenotype


def test_a_tumour_with_nothing_around_it_is_not_called_cold(analysed):
    assert "excluded from cold" in analysed(COLD, annotation(box(0, 0, 4096, 4096), name="Tumour")).regions[0]["reason"]


def test_cells_that_were_looked_for_only_in_the_tumour_do_not_make_it_cold(analysed, tmp_path):
    tumour = Tumour.generate(SIDE, RADIUS, EXCLUDED)
    np.savetxt(tmp_path / "some.csv", tumour.centres[tumour.zones == 0], "%.2f", ",", header="x_um,y_um", comments="")
    result = analysed(EXCLUDED, outlined(), nuclei=tmp_path / "some.csv")
    assert result.phenotype == "no call"
    assert any("no given cell within" in note for note in result.notes)


def test_tissue_in_which_no_cells_were_looked_for_does_not_dilute_the_densities(analysed, tmp_path):
    centres = Tumour.generate(SIDE, RADIUS, (2000,) * 3).centres
    np.savetxt(tmp_path / "some.csv", centres[centres[:, 0] < 900], "%.2f", ",", header="x_um,y_um", comments="")
    (line,) = analysed((2000,) * 3, outlined(), nuclei=tmp_path / "some.csv").regions
    # Over the whole slide they would be under half of it.
    assert densities_of(line) == pytest.approx([2000] * 3, rel=0.1)


def test_the_users_types_and_settings_decide(analysed):
    gates = """
        [Types]
        helper = { Positive = "CD3", negative = ["cd8a"] }
        cancer = { any = ["Melan-A", "gp100"] }
        [phenotype]
        T_cells = "helper"
        tumor = ["Cancer"]
        excluded-per-mm2 = 100
    """
    (line,) = analysed(COLD, gates=gates).regions
    assert line["cells_helper"] == (Tumour.generate(SIDE, RADIUS, COLD).types == "other T").sum()
    assert line["phenotype"] == "excluded"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets nothing"),
        ("[thresholds]\nCD4 = 0.1", "lacks"),
        ("[thresholds]\nCD3 = 40", "<= 1"),
        ("[thresholds]\nCD3 = 0,4", "decimal points"),
        ("[threshold]\nCD3 = 0.4", "unknown field"),
        ("[types]\nT = { positiv = ['CD3'] }", "positive"),
        ("[types]\nT = { positive = ['CD20'] }", "needs a threshold"),
        ("[phenotype]\nt_cells = ['NK']", "the type NK"),
        ("[phenotype]\nmargin_um = -1", "margin_um"),
    ],
)
def test_a_bad_gates_file_is_named(tmp_path, text, message):
    (tmp_path / "g.toml").write_text(text)
    with pytest.raises(MvsError, match=message):
        read_gates(tmp_path / "g.toml", PANEL, {"CD3": 0.2})


@pytest.mark.parametrize(
    ("drawn", "message"),
    [(annotation(box(0, 0, 99, 99)), "class Tumor"), (annotation(box(9000, 0, 9900, 99), kind="Tumor"), "outside")],
)
def test_annotations_that_cannot_be_meant_are_refused(analysed, drawn, message):
    with pytest.raises(MvsError, match=message):
        analysed(HOT, drawn)


@pytest.mark.parametrize(
    ("stained", "gates", "reason"),
    [
        ({"figures": {k: v for k, v in VALIDATED.items() if k != "density_bias"}}, None, "bias of the model's CD3"),
        ({"has_trust_map": False}, None, "does not record how its training data looked"),
        ({"figures": {"threshold": 0.3}}, "[thresholds]\nCD3 = 0.3\nCD8a = 0.301", "never validated"),
    ],
)
def test_what_is_unknown_gives_no_call(analysed, stained, gates, reason):
    (line,) = analysed(HOT, outlined(), stained=stained, gates=gates).regions
    assert line["phenotype"] == "no call"
    assert reason in line["reason"]


def test_all_reasons_come_at_once_and_no_threshold_makes_tissue_familiar(analysed, section):
    markers = tuple(Marker(name, "#FFFFFF", 1, "intensity") for name in ("CD3", "CD20"))
    (line,) = analysed(stained={"trained": section.rgb, "markers": markers, "figures": {"threshold": 0.3}}).regions
    assert all(reason in line["reason"] for reason in ("--annotations", "never validated", "unlike the training"))
    gates = "[thresholds]\nCD3 = 0.4\nCD8a = 0.4"
    assert analysed(HOT, outlined(), stained={"trained": section.rgb}, gates=gates).phenotype == "no call"


def test_of_two_markers_that_are_spelt_alike_only_the_exact_name_is_taken(tmp_path):
    markers = ["HLA-DR", "HLA_DR"]
    path = tmp_path / "g.toml"
    path.write_text("[thresholds]\nhla-dr = 0.4")
    assert read_gates(path, markers, {}).thresholds == {"HLA-DR": 0.4}
    path.write_text("[thresholds]\nHLADR = 0.4")
    with pytest.raises(MvsError, match="Choose from HLA-DR, HLA_DR"):
        read_gates(path, markers, {})


def compartments(*parts):
    return [Compartment(name, 1, 1000, *part) for name, part in zip(ZONES, parts, strict=True)]


@pytest.mark.parametrize(
    ("parts", "phenotype"),
    [
        # Each has its sure T cells, its possible ones, and its share that is unlike the training data.
        (((250, 400, 0), (0, 0, 1), (0, 0, 1)), "hot"),
        (((150, 400, 0), (900, 900, 0), (0, 0, 0)), "no call"),
        (((10, 20, 0), (900, 900, 0.5), (0, 0, 0)), "no call"),
        (((10, 20, 0), (900, 900, 0.5), (400, 400, 0)), "excluded"),
        (((10, 20, 0), (100, 500, 0), (0, 0, 0)), "no call"),
        (((10, 20, 0), (10, 20, 0), (0, 0, None)), "no call"),
        (((10, 20, 0), (10, 20, 0), (0, 0, 0)), "cold"),
    ],
)
def test_a_call_holds_over_the_range_and_rests_on_trusted_compartments(parts, phenotype):
    assert call(compartments(*parts), Criteria(), [], has_trust_map=True)[0] == phenotype


def test_cells_that_fit_rival_types_are_unsure_and_keratin_alone_is_no_tumour():
    markers = ["CD3", "CD20", "panCK"]
    gates = read_gates(None, markers, dict.fromkeys(markers, 0.5))
    codes = gates.apply(np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0]]), markers)
    codes = gates.with_tumour(codes, np.array([1, 1, 1, 1, 0, 1], bool))
    assert [gates.types[code] for code in codes] == ["T", "unsure: T or B", "B", "tumour", "epithelial", "other"]
    assert [int(np.isin(codes, each).sum()) for each in gates.sure_and_possible(["T"])] == [1, 2]
