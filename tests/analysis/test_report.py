"""The reports in headless Chromium, with the network off: on a screen, in a narrow window, and on paper."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support import annotation, box, picture_of, write_geojson
from tumours import PANEL, Tumour

import multivstain
from multivstain.analysis.evaluation.run import evaluate
from multivstain.analysis.pictures.composites import composites
from multivstain.card import Marker
from multivstain.errors import MvsError
from multivstain.slides.colours import as_rgb

ODD = '</script><img src=x onerror="document.title=1"> é'
SIDE = 2048
# A4 less its margins, in the page's pixels.
PAPER_WIDTH = 718


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, section):
    folder = tmp_path_factory.mktemp("report")
    tumour = Tumour.generate(SIDE, 400, (600, 900, 0))
    markers = tuple(Marker(name, "#FFFFFF", 1, "intensity") for name in (*PANEL, ODD))
    he = tumour.write_he(folder / "he.tif")
    stain = tumour.write_stain(folder / "stain.tif", he, markers=markers, trained=section.rgb)
    regions = annotation(tumour.outline_px(), kind="Tumor"), annotation(box(0, 0, 99, 99), name=ODD)
    np.savetxt(folder / "given.csv", tumour.centres, "%.2f", ",", header="x_um,y_um", comments="")
    multivstain.analyze(
        stain, he, folder, annotations=write_geojson(folder / "a.json", *regions), nuclei=folder / "given.csv"
    )
    return stain, he


@pytest.fixture
def opened(browser):
    faults = []
    page = browser.new_page(offline=True, viewport={"width": 1300, "height": 1400})
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or faults.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert not faults


@pytest.fixture
def page(opened, inputs):
    return opened(inputs[1].with_name("report.html"))


def test_it_states_the_call_its_densities_and_the_users_text_as_text(page):
    assert page.locator("#phenotype").inner_text() == "no call"
    expect(page.locator("body")).to_contain_text("100% of the tumour is unlike the training data")
    assert float(page.locator("#regions td").nth(2).inner_text()) == pytest.approx(600, rel=0.03)
    for table in ("regions", "scores", "coexpression"):
        expect(page.locator(f"#{table}")).to_contain_text(ODD)
    assert page.title() == "Virtual stain report"
    expect(page.locator("#overview figcaption").nth(1)).to_contain_text(
        "MelanA, 0 to 0.9 CD20, 0 to 0.9 CD8a, 0 to 0.9"
    )
    expect(page.locator("#overview figcaption").last).to_contain_text("like the training data 0.0%")


def test_markers_and_compartments_are_drawn_in_their_places_and_in_their_keys_colours(page):
    stain = picture_of(page.locator("#overview img").nth(1))
    y, x = ((stain[..., 0] > 100) & (stain[..., 1:].max(axis=2) < 30)).nonzero()
    assert np.array([x.mean(), y.mean(), np.ptp(x)]) / len(stain) * SIDE == pytest.approx([1024, 1024, 800], abs=25)
    compartments = picture_of(page.locator('img[alt="Compartments"]'))
    swatches = page.locator('figure:has(img[alt="Compartments"]) .swatch').all()
    key = np.array([picture_of(swatch)[5, 5] for swatch in swatches])
    for code, x_um in enumerate([1024, 400, 50]):
        colour = compartments[len(compartments) // 2, round(x_um / SIDE * len(compartments))]
        assert np.linalg.norm(key - colour, axis=1).argmin() == code


def test_a_field_shows_single_nuclei_at_the_scans_resolution(page):
    expect(page.locator("#fields")).to_contain_text("The most T cells in the tumour.")
    expect(page.locator("#fields")).to_contain_text("most unlike the training data")
    assert page.locator("#fields img").first.evaluate("image => image.naturalWidth") == 200 / 0.5
    # Nuclei of 6.5 µm lie 16 µm apart.
    field = picture_of(page.locator("#fields img").first)[:300]
    assert (field[..., 0] < 160).mean() == pytest.approx(np.pi * 3.1**2 / 16**2, abs=0.02)


def test_every_page_fits_a_narrow_window_and_paper(opened, inputs, t_cell_cohort, table, model, tmp_path):
    cohort_table, cohort, _ = t_cell_cohort
    multivstain.analyze_cohort(cohort_table, cohort, by="arm")
    scores = evaluate(table, [model.path], tmp_path / "scores", split="valid", fid=False).report
    for path in (inputs[1].with_name("report.html"), cohort / "report.html", scores):
        page = opened(path)
        for media, width in (("screen", 400), ("print", PAPER_WIDTH)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 1000})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.clientWidth > 100)")
        assert page.pdf(format="A4").startswith(b"%PDF")
    expect(page.locator("h3").first).to_contain_text("2.png")


def test_a_cohorts_report_shows_every_slide_and_the_finding(opened, t_cell_cohort):
    table, out, _ = t_cell_cohort
    multivstain.analyze_cohort(table, out, by="arm")
    page = opened(out / "report.html")
    assert page.locator("#slides img").count() == 9
    expect(page.locator("#comparisons")).to_contain_text("treated <b> / control")
    page.locator("#slides a").last.click()
    assert page.locator("#phenotype").inner_text() == "hot"


def test_no_two_markers_of_a_default_composite_add_up_to_a_third():
    (composite,) = composites(["DAPI", "CD3", "CD20", "panCK"])
    colours = np.array([as_rgb(colour) for colour in composite.values()])
    for first, second in zip(*np.triu_indices(3, 1), strict=True):
        assert np.abs(colours - (colours[first] + colours[second]).clip(max=255)).max(axis=1).min() > 100


def test_a_composite_of_an_unknown_marker_is_refused(inputs, tmp_path):
    with pytest.raises(MvsError, match="no marker CD4"):
        multivstain.analyze(*inputs, tmp_path, composite=[["CD3", "CD4"]])
