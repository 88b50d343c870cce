"""mvs-view: its server as any program meets it, and its page in headless Chromium."""

import http.client
import json
import signal
import subprocess
import tomllib
from types import SimpleNamespace
from urllib.parse import urlsplit

import cv2
import numpy as np
import psutil
import pytest
from playwright.sync_api import expect
from support import command_path, picture_of, rows_in
from tumours import PANEL, Tumour

import multivstain
from multivstain.card import Marker
from multivstain.errors import MvsError

ODD = '<img src=x onerror="document.title=1"> é'
SIDE = 1024
RADIUS = 300


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewer")
    tumour = Tumour.generate(SIDE, RADIUS, (600, 900, 0))
    markers = tuple(Marker(name, "#FFFFFF", 1, "intensity") for name in (*PANEL, ODD))
    he = tumour.write_he(folder / "he.tif")
    stain = tumour.write_stain(folder / "stain.tif", he, markers=markers)
    np.savetxt(folder / "given.csv", tumour.centres, "%.2f", ",", header="x_um,y_um", comments="")
    multivstain.analyze(stain, he, folder / "analysis", nuclei=folder / "given.csv")
    return SimpleNamespace(tumour=tumour, stain=stain, he=he, analysis=folder / "analysis")


@pytest.fixture
def viewer(files, tmp_path):
    with multivstain.view(files.stain, files.he, analysis=files.analysis, out=tmp_path, browser=False) as viewer:
        yield viewer


@pytest.fixture
def opened(browser, viewer):
    """It names the viewer so that the page closes first. A page reports it when its server stops."""
    faults = []
    page = browser.new_page(viewport={"width": 1334, "height": 700})
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: dialog.accept())

    def opened(url):
        page.on("request", lambda each: each.url.startswith((url, "blob:", "data:")) or faults.append(each.url))
        page.goto(url)
        page.wait_for_selector("body[data-painted]")
        return at_rest(page)

    yield opened
    page.close()
    assert not faults


def at_rest(page):
    page.wait_for_selector('body[data-pending="0"]')
    return page


def until_shown(page, pane, condition):
    """Drawing takes a few frames."""
    for _ in range(100):
        above_scale_bar = picture_of(at_rest(page).locator(f"#pane-{pane}"))[:-70]
        # The screenshot may take in a pixel of the page around the pane.
        above_scale_bar[:2] = above_scale_bar[:, :2] = above_scale_bar[:, -2:] = 0
        if condition(above_scale_bar):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"pane {pane} does not show it")


def near(picture, colour):
    return np.abs(picture - colour).max(axis=2) < 50


def on_screen(page, x_um, y_um, um=None):
    """In the left pane, whose middle is the slide's. Without `um`, it shows the whole slide."""
    pane = page.locator("#pane-0").bounding_box()
    um = um or 1.02 * SIDE / min(pane["width"], pane["height"])
    return pane["x"] + pane["width"] / 2 + (x_um - SIDE / 2) / um, pane["y"] + pane["height"] / 2 + (
        y_um - SIDE / 2
    ) / um


def draw(page, kind, corners_um):
    page.click(f'button[data-kind="{kind}"]')
    page.mouse.move(*on_screen(page, *corners_um[0]))
    page.mouse.down()
    for corner in corners_um[1:]:
        page.mouse.move(*on_screen(page, *corner), steps=4)
    page.mouse.up()


def answer(url, path, request=None):
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc)
    connection.request("GET" if request is None else "POST", path, None if request is None else json.dumps(request))
    response = connection.getresponse()
    return response.status, response.read()


def test_a_marker_is_drawn_in_its_place_and_can_be_shown_alone_recoloured_and_brightened(opened, viewer):
    page = opened(viewer.url)
    pane = page.locator("#pane-1").bounding_box()
    px = min(pane["width"], pane["height"]) / SIDE / 1.02

    def is_the_tumour(flags):
        y, x = flags.nonzero()
        return len(x) and np.allclose(
            [x.mean(), y.mean(), np.ptp(x)], [pane["width"] / 2, pane["height"] / 2, 2 * RADIUS * px], atol=6
        )

    until_shown(page, 1, lambda picture: is_the_tumour(near(picture, (226, 0, 0))))
    row = page.locator(".marker").filter(has_text="S100")
    row.locator(".alone").click()
    row.locator(".colour").fill("#404040")
    row.locator(".brightness").fill("1")
    until_shown(page, 1, lambda picture: picture.max() < 96 and is_the_tumour(picture[..., 0] > 45))
    until_shown(page, 1, lambda picture: abs(np.median(picture[picture > 45]) - 64) < 4)
    expect(row).to_contain_text("Shown from 0 to 0.10")
    expect(page.locator("#markers")).to_contain_text(ODD)
    assert page.title() == "Multi-V-Stain viewer"


def test_cells_lie_on_their_nuclei_tell_their_values_and_follow_filter_and_threshold(opened, viewer, files):
    page = opened(viewer.url)
    page.click("#closest")
    t_cell = (0, 208, 255)
    until_shown(page, 0, lambda picture: near(picture, t_cell).any())
    centres = files.tumour.centres[files.tumour.types == "CD8 T"]
    x_um, y_um = centres[np.hypot(*(centres - SIDE / 2).T).argmin()]
    page.mouse.move(*on_screen(page, x_um, y_um, 0.5), steps=2)
    expect(page.locator("#pointed")).to_contain_text(f"CD8 T, 77 µm², x{int(x_um)}y{int(y_um)}")
    expect(page.locator("#pointed .positive").first).to_have_text("CD30.8000.800+")

    page.locator("#types input").first.uncheck()
    until_shown(page, 0, lambda picture: not near(picture, t_cell).any())
    page.locator("#types input").first.check()
    slider = page.locator(".marker").filter(has_text="CD8a").locator(".threshold")
    slider.hover(position={"x": 100, "y": 20})
    page.mouse.down()
    until_shown(page, 0, lambda picture: near(picture, (0, 255, 96)).any())
    page.mouse.move(slider.bounding_box()["x"] + 290, slider.bounding_box()["y"] + 20)
    until_shown(page, 0, lambda picture: not near(picture, (0, 255, 96)).any())
    page.mouse.up()
    expect(page.locator("#types .line").first).to_have_text("CD8 T0")
    expect(page.locator("#outdated")).to_be_visible()


def test_what_is_drawn_and_set_outlives_a_reload_and_makes_a_new_analysis(opened, viewer, files, tmp_path):
    page = opened(viewer.url)
    draw(page, "tumour", [(100, 100), (600, 100), (600, 500), (100, 500)])
    expect(page.locator("#regions .line")).to_have_count(1)
    page.fill("#name", ODD)
    draw(page, "", [(700, 700), (900, 700), (900, 900), (700, 900)])
    page.locator(".marker").filter(has_text="CD20").locator(".threshold").fill("0.9")
    expect(page.locator("#types")).to_contain_text("B0")
    page.reload()
    expect(page.locator("#regions")).to_contain_text(ODD)
    page.click("#analyse")
    expect(page.locator("#outdated")).to_be_hidden(timeout=60_000)
    whole, named = rows_in(tmp_path / "analysis/regions.csv")
    assert (whole["tumour_from"], whole["cells_B"], named["region"]) == ("annotation", "0", ODD)
    assert [float(whole["tumour_mm2"]), float(named["mm2"])] == pytest.approx([0.2, 0.04], rel=0.05)
    assert tomllib.loads((tmp_path / "gates.toml").read_text()) == {"thresholds": {"CD20": 0.9}}


def test_a_saved_picture_has_both_panes_a_true_scale_bar_and_the_page_fits_a_narrow_window(opened, viewer):
    page = opened(viewer.url)
    page.click("#closest")
    with page.expect_download() as download:
        at_rest(page).click("#figure")
    picture = cv2.imread(download.value.path())
    assert picture.shape[1] > 4 * page.locator("#pane-0").bounding_box()["width"]
    _, _, boxes, _ = cv2.connectedComponentsWithStats((picture[:, :1000].max(axis=2) == 0).view(np.uint8))
    # 50 µm, in pixels of half the scan's 0.5.
    assert boxes[1:, cv2.CC_STAT_WIDTH].max() == 200
    page.select_option("#layout", "both")
    page.set_viewport_size({"width": 420, "height": 800})
    until_shown(
        page,
        0,
        lambda shown: shown.shape[1] > 400 and near(shown, (226, 160, 200)).any() and near(shown, (240, 50, 60)).any(),
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert page.pdf().startswith(b"%PDF")


def test_a_cohorts_folder_offers_each_slide(opened, t_cell_cohort):
    with multivstain.view(t_cell_cohort[1], browser=False) as viewer:
        page = opened(viewer.url)
        expect(page.locator("#phenotype")).to_have_text("cold")
        page.select_option("#slide", "8")
        page.wait_for_url(f"{viewer.url}?slide=8")
        page.wait_for_selector("body[data-painted]")
        expect(page.locator("#phenotype")).to_have_text("hot")
        page.close()


def test_nothing_is_answered_without_the_token_and_no_other_file_with_it(viewer):
    token = urlsplit(viewer.url).path
    for path in ("/", "/main.js", "/slides", "/0/about", token[:-2] + "/", f"/{token}"):
        assert answer(viewer.url, path) == answer(viewer.url, path, {}) == (403, b"")
    for path in ("../server.py", "%2e%2e/server.py", "/main.js", "stain.tif", "bokeh.js"):
        assert answer(viewer.url, token + path) == (404, b"")
    assert answer(viewer.url, token + "0/picture", {"width": 10**6})[0] == 400
    assert answer(viewer.url, token + "1/about", {})[0] == 404
    assert answer(viewer.url, token + "0/about", {})[0] == 200


def test_a_file_of_the_users_is_replaced_only_on_their_word(viewer, tmp_path):
    token = urlsplit(viewer.url).path
    (tmp_path / "gates.toml").write_text("# mine")
    answer(viewer.url, token + "0/threshold", {"channel": 0, "value": 0.5})
    assert [answer(viewer.url, f"{token}0/{action}", {})[0] for action in ("save", "analyse")] == [409, 409]
    assert (tmp_path / "gates.toml").read_text() == "# mine"
    assert [answer(viewer.url, token + "0/save", request)[0] for request in ({"replace": True}, {})] == [200, 200]
    assert "MelanA = 0.5" in (tmp_path / "gates.toml").read_text()


def test_the_command_prints_its_address_listens_on_loopback_alone_and_stops(files):
    arguments = [command_path("mvs-view"), files.stain, "--he", files.he, "--no-browser"]
    with psutil.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        url = process.stdout.readline().strip()
        try:
            assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}
            assert json.loads(answer(url, urlsplit(url).path + "0/state", {})[1])["analysis"] is None
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 0


def test_another_stains_analysis_is_refused(files, t_cell_cohort):
    with pytest.raises(MvsError, match="of another stain"):
        multivstain.view(files.stain, files.he, analysis=t_cell_cohort[1] / "slides/0", browser=False)
