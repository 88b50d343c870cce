"""report.html in headless Chromium, with the network off."""

import shutil

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import annotation, box, write_geojson
from tumours import PANEL, Tumour

import multivstain
from multivstain.card import Marker
from multivstain.errors import MvsError

ODD = '</script><img src=x onerror="document.title=1"> é'
SIDE = 2560


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, section):
    folder = tmp_path_factory.mktemp("report")
    tumour = Tumour.generate(SIDE, 500, (600, 900, 0))
    markers = tuple(Marker(name, "#FFFFFF", 1, "intensity") for name in (*PANEL, ODD))
    he = tumour.write_he(folder / "he.tif")
    return tumour, tumour.write_stain(folder / "stain.tif", he, markers=markers, trained=section.rgb), he


@pytest.fixture(scope="module")
def page(inputs):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    tumour, stain, he = inputs
    faults = []
    drawn = write_geojson(
        he.with_name("a.json"), annotation(tumour.outline_px(), kind="Tumor"), annotation(box(0, 0, 99, 99), name=ODD)
    )
    multivstain.analyze(stain, he, he.parent, annotations=drawn)

    def note_if_outside(request):
        if not request.url.startswith(("data:", "file:", "blob:")):
            faults.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True, viewport={"width": 1300, "height": 1400})
        page.on("pageerror", faults.append)
        page.on("request", note_if_outside)
        page.goto(he.with_name("report.html").as_uri())
        page.wait_for_selector('body[data-pending="0"]')
        yield page
    assert not faults


def until_shown(page, pane, condition):
    """Drawing takes a few frames."""
    for _ in range(100):
        screenshot = page.locator(f"#plot-{pane}").screenshot()
        picture = cv2.imdecode(np.frombuffer(screenshot, np.uint8), cv2.IMREAD_COLOR_RGB)
        above_scale_bar = picture[: len(picture) * 4 // 5]
        if condition(above_scale_bar.astype(int)):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"pane {pane} does not show it")


def red_of(picture):
    return (picture[..., 0] > 40) & (picture[..., 1:].max(axis=2) < 20)


def test_it_states_the_call_its_densities_and_the_users_text_as_text(page):
    assert page.locator("#phenotype").inner_text() == "no call"
    expect(page.locator("#regions")).to_contain_text("100% of the tumour is unlike the training data")
    assert float(page.locator("#regions td").nth(2).inner_text()) == pytest.approx(600, rel=0.03)
    for table in ("regions", "scores", "coexpression"):
        expect(page.locator(f"#{table}")).to_contain_text(ODD)
    assert page.title() == "Virtual stain report"
    ticked = [page.locator(f'label:has(input[data-pane="{index}"]:checked)').all_inner_texts() for index in (1, 2, 3)]
    assert ticked == [["MelanA", "CD20", "CD8a"], ["MelanA", "HLA-DR", "HLA-ABC"], ["MelanA", "CD16", "CD31"]]


def test_a_marker_is_drawn_in_its_place_and_can_be_switched_off(page):
    def is_the_tumour(picture):
        y, x = red_of(picture).nonzero()
        side = picture.shape[1]
        return len(x) and np.allclose(
            [x.mean(), y.mean(), np.ptp(x)], [side / 2, side / 2, side * 1000 / SIDE / 1.02], atol=5
        )

    until_shown(page, 1, is_the_tumour)
    page.locator('input[data-pane="1"]').first.uncheck()
    until_shown(page, 1, lambda picture: not red_of(picture).any())
    page.locator('input[data-pane="1"]').first.check()
    until_shown(page, 1, is_the_tumour)


def test_zooming_and_panning_the_he_moves_every_pane_and_brings_detail(page):
    def in_view(pane):
        script = "name => ['start', 'end'].map(key => Bokeh.documents[0].get_model_by_name(name).x_range[key])"
        return page.evaluate(script, f"pane {pane}")

    def shows_single_cells(picture):
        """With black between them, which the overview is too coarse for."""
        bright_share = (picture[..., 0] > 190).mean()
        black_share = (picture.max(axis=2) < 12).mean()
        return bright_share > 0.25 and black_share > 0.25

    page.locator("#plot-0").hover()
    for _ in range(30):
        if np.ptp(in_view(0)) < 400:
            break
        page.mouse.wheel(0, -120)
        page.wait_for_timeout(50)
    until_shown(page, 1, shows_single_cells)
    before = in_view(5)
    place = page.locator("#plot-0").bounding_box()
    page.mouse.down()
    page.mouse.move(place["x"], place["y"] + place["height"] / 2, steps=8)
    page.mouse.up()
    assert in_view(5)[0] - before[0] == pytest.approx(np.ptp(before) / 2, rel=0.2)
    page.locator("#reset").click()
    assert np.ptp(in_view(3)) == pytest.approx(1.02 * SIDE)


def test_a_composite_of_an_unknown_marker_is_refused(inputs, tmp_path):
    _, stain, he = inputs
    with pytest.raises(MvsError, match="no marker CD4"):
        multivstain.analyze(stain, he, tmp_path, composite=[["CD3", "CD4"]])
