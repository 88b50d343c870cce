"""How long scoring takes: a test set of the paper's size, and a large pair of IHC images."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import click
import cv2
import numpy as np
from inputs import generate_model
from pin4 import amounts_of, photographed

from multivstain.slides.multiplex import write_multiplex, write_png
from multivstain.slides.synthetic import generate_section
from multivstain.tables import write_table

# The paper's regions, each of 1 mm².
SPLITS = {"train": 231, "valid": 38, "test": 67}
MARKERS = 10


def timed(name: str, *arguments: object) -> str:
    started = time.perf_counter()
    command = [str(Path(sysconfig.get_path("scripts"), name)), *map(str, arguments)]
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{name} failed.")
    return f"{time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 1e6:.1f} GB"


def write_pairs(folder: Path) -> Path:
    """One region stands for all. Nothing is cached between regions, so that saves only disk."""
    section = generate_section(2000, 2000)
    random = np.random.default_rng(0)
    write_png(folder / "he.png", np.tile(section.rgb, (2, 2, 1)))
    masks = [np.tile(mask[2::4, 2::4], (2, 2)) for mask in (section.nuclei, section.epithelium)]
    planes = [masks[index % 2] * cv2.resize(random.random((50, 50)), (1000, 1000)) for index in range(MARKERS)]
    write_multiplex(folder / "p.ome.tif", np.array(planes, np.float32), [f"M{i}" for i in range(MARKERS)], 1.0)
    rows = []
    for split, count in SPLITS.items():
        os.link(folder / "he.png", folder / f"{split}.png")
        rows += [
            {"he": f"{split}.png", "protein": "p.ome.tif", "patient": f"{split}{index // 4}", "split": split}
            for index in range(count)
        ]
    write_table(folder / "pairs.csv", rows)
    return folder / "pairs.csv"


def write_ihc(folder: Path, mpp: float) -> list[Path]:
    """10,000 px square."""
    random = np.random.default_rng(0)
    paths = [folder / "real.png", folder / "virtual.png"]
    grid = (int(2000 * mpp / 16) + 1,) * 2
    for seed, path in enumerate(paths):
        amounts = amounts_of(random.integers(3, size=grid), random.random(grid) < 0.4, mpp)[:2000, :2000]
        write_png(path, np.tile(photographed(amounts, seed), (5, 5, 1)))
    return paths


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["eval", "ihc"]))
def main(only: str | None) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for mpp in (0.25, 0.5) if only != "eval" else ():
            taken = timed("mvs-eval-ihc", *write_ihc(folder, mpp), "--mpp", mpp, "-o", folder / str(mpp))
            click.echo(f"mvs-eval-ihc, 10,000 px at {mpp} µm: {taken} (targets: 30 s and 2 GB)")
        if only != "ihc":
            model = generate_model(32, MARKERS, folder)
            taken = timed(
                "mvs-eval", write_pairs(folder), "--model", model, "--nuclear", "M0", "--no-fid", "-o", folder
            )
            click.echo(f"mvs-eval, 67 regions and {MARKERS} markers: {taken} (target: 360 s on two cores)")


if __name__ == "__main__":
    main()
