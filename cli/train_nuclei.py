"""mvs-train-nuclei."""

from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, overwrite_option

_COUNT = click.IntRange(1)


@command
@click.argument("masks", metavar="NAME_mask.tif...", type=Path, nargs=-1, required=True)
@click.option("--mpp", type=click.FloatRange(0.1, 0.6), required=True, help="The pixel size of the tiles, in µm.")
@click.option("--pairs", type=Path, required=True, help="A table of pairs with a nuclear channel, such as DAPI.")
@click.option("--slide", "slides", type=Path, multiple=True, help="An H&E slide for the teacher to label.")
@click.option("-o", "--out", type=Path, default="nuclei.onnx", help="The detector to write.")
@click.option("--backbone", default="convnext_tiny.fb_in22k_ft_in1k", help="The teacher's pretrained encoder.")
@click.option("--backbone-weights", default="", help="A file of weights for --backbone, instead of the hub's.")
@click.option("--teacher-steps", type=_COUNT, default=1000, help="Batches for the teacher to learn from.")
@click.option("--steps", type=_COUNT, default=11_000, help="Batches for the detector to learn from.")
@click.option("--batch", type=_COUNT, default=10, help="Crops in a batch.")
@click.option("--width", type=_COUNT, default=16, help="The network's width: a multiple of 4.")
@click.option("--seed", type=click.IntRange(0), default=0)
@overwrite_option
def main(out: Path, overwrite: bool, **options: Any) -> Outcome:
    """Train a detector for mvs-analyze --nuclei, on tiles of H&E whose nuclei are outlined.

    Each NAME_mask.tif numbers the nuclei of NAME.png or NAME.jpg beside it.
    """
    from multivstain.export.detector import train_detector
    from multivstain.train.detector.recipe import Recipe

    result = train_detector(Recipe(**options), out, overwrite=overwrite, progress=True)
    return Outcome(result, f"Wrote {result.model}.")
