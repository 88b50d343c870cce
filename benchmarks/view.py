"""How quickly `mvs-view` shows a 100,000 px slide with a million cells, in Chromium on the same cores."""

import shutil
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import psutil
from analyze import write_inputs
from playwright.sync_api import Page, sync_playwright
from stain import timed, verdict

SCRIPTS = Path(sysconfig.get_path("scripts"))
TARGETS = {"first picture, s": 3, "pan or zoom, s": 0.5, "server, GB": 1}

_SIDE_UM = 25_000
_ZOOMS = 9


def sharp_after(page: Page, action: Callable[[], object]) -> float:
    """Seconds from the action's end until the last picture has been handed to the plot."""
    action()
    ended = time.time()
    page.wait_for_function("since => document.body.dataset.painted > since", arg=1000 * ended - 1)
    page.wait_for_selector('body[data-pending="0"]')
    return float(page.evaluate("Number(document.body.dataset.painted)")) / 1000 - ended


def moves(page: Page) -> list[float]:
    def pan() -> None:
        page.mouse.move(450, 500)
        page.mouse.down()
        page.mouse.move(150, 300)
        page.mouse.up()

    page.mouse.move(280, 400)
    seconds = []
    for _ in range(_ZOOMS):
        seconds.append(sharp_after(page, lambda: page.mouse.wheel(0, -150)))
        seconds.append(sharp_after(page, pan))
    return seconds


@click.command(help=__doc__)
@click.option("--folder", type=Path, help="Keep the generated files here, and use them again.")
def main(folder: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = folder or Path(scratch)
        inputs = [folder / "stain.ome.tif", "--he", folder / "he.tiff"]
        if not (folder / "analysis/summary.json").exists():
            write_inputs(folder, 1_000_000, _SIDE_UM)
            run = timed([SCRIPTS / "mvs-analyze", *inputs, "--nuclei", folder / "cells.csv", "-o", folder / "analysis"])
            click.echo(f"The analysis took {run.seconds:.0f} s and {run.peak_gb:.1f} GB.")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1500, "height": 850}
        )
        command = [SCRIPTS / "mvs-view", *inputs, "--analysis", folder / "analysis", "--no-browser"]
        started = time.time()
        server = psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
        try:
            address = server.stdout.readline().strip()
            click.echo(f"The address came after {time.time() - started:.2f} s.")
            page.goto(address)
            page.wait_for_selector("body[data-painted]")
            first = time.time() - started
            page.wait_for_selector("#call")
            page.wait_for_selector('body[data-pending="0"]')
            seconds = moves(page)
            page.mouse.move(200, 200, steps=40)
            page.wait_for_timeout(1500)
            gigabytes = server.memory_info().rss / 1e9
        finally:
            server.terminate()
    click.echo(f"Pans and zooms: median {statistics.median(seconds):.2f} s, of {' '.join(f'{s:.2f}' for s in seconds)}")
    for (what, target), value in zip(TARGETS.items(), (first, max(seconds), gigabytes), strict=True):
        verdict(what, value, target)


if __name__ == "__main__":
    main()
