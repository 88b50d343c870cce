"""Pearson r on one split of a pairs table: through `predict`, and for the bare checkpoint if one is given."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import multivstain
from multivstain.analysis.pixels import PixelSums
from multivstain.pairs import read_pairs
from multivstain.slides.raster import Rgb
from multivstain.train.checkpoint import load_checkpoint
from multivstain.train.examples import store_examples
from multivstain.train.validation import translate


@click.command(help=__doc__)
@click.argument("pairs", type=Path)
@click.option("--model", required=True)
@click.option("--checkpoint", type=Path)
@click.option("--split", type=click.Choice(["valid", "test"]), default="valid", show_default=True)
def main(pairs: Path, model: str, checkpoint: Path | None, split: str) -> None:
    loaded = multivstain.load_model(model)
    card = loaded.card
    ways: dict[str, Callable[[Rgb], NDArray[np.float32]]] = {
        "predict": partial(loaded.predict, mpp=card.geometry.input_mpp)
    }
    if checkpoint:
        ways["checkpoint"] = partial(translate, load_checkpoint(checkpoint).translator)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        examples = store_examples(read_pairs(pairs)[split], card.markers, Path(folder, split))
        for name, way in ways.items():
            sums = (PixelSums.of(way(each.he).clip(0, 1), each.protein.transpose(2, 0, 1)) for each in examples)
            scores = sum(sums, PixelSums.none()).pearson
            markers = ", ".join(f"{marker} {r:.3f}" for marker, r in zip(loaded.markers, scores, strict=True))
            click.echo(f"{name}: {markers}, mean {statistics.fmean(scores):.3f}")


if __name__ == "__main__":
    main()
