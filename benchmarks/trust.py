"""Whether the trust map follows a model's error, on held-out pairs spoiled in six ways and to three degrees."""

from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray
from scipy import stats
from spoiling import GEOMETRIC, SPOILERS

import multivstain
from multivstain.analysis.pixels import PixelSums
from multivstain.pairs import Pair, read_pairs
from multivstain.runtime.model import Model
from multivstain.slides.checks.trust import features_of_region, unlikeness
from multivstain.slides.pair_images import HE_MPP, read_pair

STRENGTHS = (0.25, 0.5, 1.0)


@dataclass(frozen=True)
class Case:
    """By tile, the mean unlikeness and 1 − r against the truth; the share of squares above 1; and r of all pixels."""

    unlikeness: NDArray[np.float64]
    error: NDArray[np.float64]
    flagged: float
    pearson: float


def measure(model: Model, pairs: list[Pair], kind: str = "", strength: float = 0) -> Case:
    assert model.card.appearance is not None
    scores = []
    errors = []
    total = PixelSums.none()
    for pair in pairs:
        images = read_pair(pair, model.card.markers)
        he = SPOILERS[kind](images.he, strength) if kind else images.he
        true = images.protein
        if kind in GEOMETRIC:
            planes = (np.dstack([(255 * plane).astype(np.uint8)] * 3) for plane in true)
            true = np.stack([SPOILERS[kind](plane, strength)[..., 0] / 255 for plane in planes], dtype=np.float32)
        squares = unlikeness(features_of_region(he, HE_MPP), model.card.appearance)
        predicted = model.predict(he, HE_MPP)
        total += PixelSums.of(predicted, true)
        if not np.isnan(squares).all() and true.any():
            scores.append(squares[~np.isnan(squares)])
            errors.append(1 - np.corrcoef(predicted.ravel(), true.ravel())[0, 1])
    flagged = float((np.concatenate(scores) > 1).mean())
    return Case(np.array(list(map(np.mean, scores))), np.array(errors), flagged, float(total.pearson.mean()))


@click.command(help=__doc__)
@click.argument("pairs", type=Path)
@click.option("--model", default="demo")
@click.option("--split", default="test")
@click.option("--every", default=1, help="Take only every so many pairs.")
def main(pairs: Path, model: str, split: str, every: int) -> None:
    loaded = multivstain.load_model(model)
    chosen = read_pairs(pairs)[split][::every]
    cases = [clean := measure(loaded, chosen)]
    click.echo(f"clean: r {clean.pearson:.2f}, {clean.flagged:.0%} flagged")
    for kind in SPOILERS:
        cases += (own := [measure(loaded, chosen, kind, strength) for strength in STRENGTHS])
        rho = stats.spearmanr(*np.hstack([(each.unlikeness, each.error) for each in (clean, *own)])).statistic
        click.echo(f"| {kind} | {' | '.join(f'{c.pearson:.2f}, {c.flagged:.0%}' for c in own)} | {rho:.2f} |")
    by_tile = stats.spearmanr(*np.hstack([(each.unlikeness, each.error) for each in cases])).statistic
    by_case = stats.spearmanr([each.unlikeness.mean() for each in cases], [-each.pearson for each in cases]).statistic
    click.echo(f"Spearman's correlation with the error: {by_tile:.2f} over tiles, {by_case:.2f} over the cases")


if __name__ == "__main__":
    main()
