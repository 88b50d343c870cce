"""`mvs-run` at its limits: ten times the area, headers that claim too much, Ctrl-C, and an output over 4 GB."""

import signal
import subprocess
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import tifffile
from inputs import generate_model
from stain import MVS_RUN, timed
from viewers import READERS

import multivstain
from multivstain.geometry import Rect
from multivstain.slides.synthetic import generate_section, write_slide

CHECKS = ("area", "headers", "interrupt", "large")


def slide_of(side: int, folder: Path, kind: str = "pyramid") -> Path:
    path = folder / f"{kind}-{side}.tiff"
    rgb = generate_section(2560, 2304).rgb
    if kind == "pyramid":
        write_slide(path, rgb, size=(side, side))
        return path
    rows = rgb.take(range(side), axis=1, mode="wrap")
    strips = (rows[top % len(rows) :][: min(16, side - top)].tobytes() for top in range(0, side, 16))
    size = {"resolution": (4e4, 4e4), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, strips, shape=(side, side, 3), dtype=np.uint8, rowsperstrip=16, bigtiff=True, **size)  # type: ignore[arg-type]
    return path


def area(folder: Path) -> None:
    model = generate_model(32, 10, folder)
    for kind in ("pyramid", "untiled"):
        small, large = (
            timed([MVS_RUN, slide_of(side, folder, kind), "--model", model, "-o", folder / "a.tif", "--overwrite"])
            for side in (12_650, 40_000)
        )
        click.echo(
            f"{kind}, ten times the area: {small.seconds:.1f} to {large.seconds:.1f} s (at most 11 times), "
            f"{small.peak_gb:.2f} to {large.peak_gb:.2f} GB (at most 1.25 times)"
        )


def headers(folder: Path) -> None:
    for tags in ({"ImageWidth": 2**31 - 1}, {"ImageWidth": 990_000, "ImageLength": 990_000}, {"TileWidth": 2**30}):
        with tifffile.TiffFile(path := slide_of(2000, folder), mode="r+") as tiff:
            for name, value in tags.items():
                tiff.pages.first.tags[name].overwrite(value, dtype=4)
        run = timed([MVS_RUN, path, "--model", "demo", "-o", folder / "h.tif"], status=1)
        click.echo(f"{tags}: refused in {run.seconds:.2f} s and {1000 * run.peak_gb:.0f} MB (at most 2 s and 500 MB)")


def interrupt(folder: Path) -> None:
    command = [MVS_RUN, slide_of(30_000, folder), "--model", "demo", "-o", folder / "i.tif"]
    waits = []
    for moment in (0.2, 0.5, 0.8, 1.2, 2, 3, 5, 7):
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
            time.sleep(moment)
            process.send_signal(signal.SIGINT)
            sent = time.perf_counter()
        waits.append(time.perf_counter() - sent)
    click.echo(f"Ctrl-C at {len(waits)} moments: stopped within {max(waits):.2f} s (at most 2)")


def large(folder: Path) -> None:
    model = generate_model(8, 40, folder)
    out = folder / "large.ome.tif"
    run = timed([MVS_RUN, slide_of(36_000, folder), "--model", model, "--dtype", "uint16", "-o", out])
    with multivstain.open(out) as stain:
        places = [(0, 39, Rect.of_grid(34, 34, 256, 256)), (4, 17, Rect.of_grid(1, 1, 256, 256))]
        equal = [
            name
            for name, reader in READERS.items()
            if all(
                np.array_equal(reader(out, *place, folder), stain.read(place[2], place[1], place[0]))
                for place in places
            )
        ]
    click.echo(
        f"40 markers, {out.stat().st_size / 1e9:.1f} GB in {run.seconds:.0f} s: read right by {', '.join(equal)}"
    )


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(CHECKS), multiple=True)
def main(only: tuple[str, ...]) -> None:
    for check in (area, headers, interrupt, large):
        if check.__name__ in (only or CHECKS):
            with tempfile.TemporaryDirectory() as name:
                check(Path(name))


if __name__ == "__main__":
    main()
