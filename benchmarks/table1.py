"""The paper's Table 1 on a table of pairs: train every method with one budget, and score all on the test split.

The multiplex rows are repeated with each training target displaced by 5 to 10 µm. Repeat the command to go on.
"""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from multivstain.analysis.evaluation.run import evaluate
from multivstain.errors import MvsError
from multivstain.export.exporting import export
from multivstain.geometry import Rect
from multivstain.pairs import read_pairs
from multivstain.slides.multiplex import write_multiplex, write_png
from multivstain.slides.pair_images import DOWNSCALE, HE_MPP, PROTEIN_MPP, fit_markers, read_pair
from multivstain.tables import write_table
from multivstain.train.loop import train
from multivstain.train.settings import Settings
from multivstain.workers import usable_cores

PAPER = ("pix2pix", "pyramid-p2p", "multi-v-stain")
MULTIPLEX: dict[str, dict[str, Any]] = {
    **{method: {"method": method} for method in PAPER},
    "multi-v-stain-without-acp": {"method": "multi-v-stain", "acp_weight": 0},
    "residual": {"method": "residual"},
}
COLUMNS = ("ms_ssim", "ms_ssim_4_scales", "fid", "kid", "coexpression_nmse", "pearson", "cell_auc")


def displaced(table: Path, folder: Path) -> Path:
    """Both images are cut to what they still share. The validation pairs stay in register."""
    splits = read_pairs(table)
    random = np.random.default_rng(0)
    rows = []
    markers = fit_markers(splits["train"])
    names = [marker.name for marker in markers]
    scaling = markers if markers[0].arcsinh else None
    folder.mkdir(parents=True, exist_ok=True)
    for index, (split, pair) in enumerate((name, pair) for name in ("train", "valid") for pair in splits[name]):
        images = read_pair(pair, markers)
        angle = random.uniform(0, 2 * math.pi)
        distance = random.uniform(5, 10) / PROTEIN_MPP if split == "train" else 0
        dx, dy = round(distance * math.cos(angle)), round(distance * math.sin(angle))
        whole = Rect.sized(*images.protein.shape[:0:-1])
        part = whole & whole.moved(dx, dy)
        he = f"{index}.png"
        protein = f"{index}.ome.tif"
        write_png(folder / he, images.he[part.scaled(DOWNSCALE).slices])
        write_multiplex(folder / protein, images.protein[:, *part.moved(-dx, -dy).slices], names, PROTEIN_MPP, scaling)
        rows.append({"he": he, "protein": protein, "patient": pair.patient, "split": split, "he_mpp": HE_MPP})
    write_table(folder / "pairs.csv", rows)
    return folder / "pairs.csv"


def trained(table: Path, run: Path, settings: Settings, threads: int) -> Path | None:
    model = run.with_name(f"{run.name}.onnx")
    torch.set_num_threads(threads)
    try:
        if not model.exists():
            result = train(table, run, settings, resume=True)
            export(result.last, model)
            click.echo(f"{run.name}: {result.seconds:.0f} s", err=True)
    except MvsError as error:
        click.echo(f"{run.name} failed: {error}", err=True)
        return None
    return model


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("pairs", type=Path)
@click.option("-o", "--out", type=Path, default="table1")
@click.option("--steps", default=20_000, help="For each network, so a singleplex row takes this for each marker.")
@click.option("--batch", default=16)
@click.option("--width", default=32, help="Of the paper's network.")
@click.option("--encoder", default="vgg19")
@click.option("--encoder-weights", default="")
@click.option("--acp-images", default=0)
@click.option(
    "--singleplex", type=click.Choice(PAPER), multiple=True, default=PAPER, help="Also train these by marker."
)
@click.option("--seed", default=0)
@click.option("--jobs", default=1, help="Runs at a time.")
def main(pairs: Path, out: Path, width: int, singleplex: tuple[str, ...], jobs: int, **budget: Any) -> None:
    # Each run's last weights are scored, so that no row is helped by a lucky checkpoint.
    budget["validate_every"] = budget["steps"]
    of_acp = {name: budget.pop(name) for name in ("encoder", "encoder_weights", "acp_images")}
    moved = out / "displaced" / "pairs.csv"
    moved = moved if moved.exists() else displaced(pairs, moved.parent)
    rows = [(name, pairs, changes) for name, changes in MULTIPLEX.items()]
    rows += [(f"{name}-displaced", moved, changes) for name, changes in MULTIPLEX.items()]
    rows += [(f"{name}-singleplex", pairs, {"method": name, "singleplex": True}) for name in singleplex]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        runs = []
        for name, table, changes in rows:
            size: dict[str, Any] = {} if name.startswith("residual") else {"width": width}
            # An option that a method does not use is refused.
            own = budget | (of_acp if Settings(**changes).acp_weight else {})
            settings = Settings(**own, **changes, **size)
            runs.append(pool.submit(trained, table, out / name, settings, max(1, usable_cores() // jobs)))
        models = [model for run in runs if (model := run.result())]
    scores = evaluate(pairs, models, out, overwrite=True, progress=True).scores
    means = {name: each.get("mean", {}) | each.get("all", {}) for name, each in scores.items()}
    columns = [column for column in COLUMNS if any(column in each for each in means.values())]
    click.echo(f"| model | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, each in means.items():
        click.echo(f"| {name} | {' | '.join(f'{each[c]:.3f}' if c in each else '—' for c in columns)} |")


if __name__ == "__main__":
    main()
