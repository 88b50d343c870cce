"""mvs-train."""

from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, one_of, overwrite_option


@command
@click.argument("pairs", type=Path)
@click.option("-o", "--out", type=Path, default="run", help="The folder for best.pt and last.pt.")
@click.option("--method", type=one_of("regression"), default="regression")
@click.option("--steps", default=6000, help="Batches to learn from.")
@click.option("--width", default=32, help="The network's width: a multiple of 4.")
@click.option("--head", type=one_of("linear", "relu"), default="linear")
@click.option("--batch", default=16, help="Crops in a batch.")
@click.option("--crop", default=512, help="A crop's side in H&E pixels: a multiple of 256.")
@click.option("--learning-rate", default=2e-3, help="The schedule's peak.")
@click.option("--validate-every", default=250, help="Steps between checkpoints.")
@click.option("--seed", default=0)
@click.option("--note", default="", help="A statement for the model's card and every stain it makes.")
@overwrite_option
def main(pairs: Path, out: Path, note: str, overwrite: bool, **settings: Any) -> Outcome:
    """Train a translator on PAIRS, a CSV table with the columns he, protein and patient."""
    from multivstain.train.loop import train
    from multivstain.train.settings import Settings

    result = train(pairs, out, Settings(**settings), note=note, overwrite=overwrite, progress=True)
    scores = ", ".join(f"{name} {r:.3f}" for name, r in result.validation_pearson.items())
    return Outcome(result, f"Wrote {result.best} (step {result.best_step}; validation r: {scores}) and {result.last}.")
