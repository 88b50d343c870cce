"""The two plots on the page of `mvs-eval`: co-expression, which is the paper's Figure 2, and densities."""

import math
from collections.abc import Sequence
from itertools import combinations, cycle

import numpy as np
from matplotlib.figure import Figure

from multivstain.analysis.evaluation.pooling import stacked, summed
from multivstain.analysis.evaluation.regions import ScoredRegion
from multivstain.analysis.pages import plotted
from multivstain.analysis.pixels import Floats
from multivstain.analysis.predictors import BLANK, COLOUR

_MOST_PAIRS = 60
_MOST_COLUMNS = 5
# Matplotlib's codes for the shapes of points, of which each stainer has one.
_SHAPES = "o^sDvP"


def plots_of(markers: Sequence[str], regions: Sequence[ScoredRegion]) -> dict[str, str | None]:
    """Each plot as an address that holds it, or None if it would be empty."""
    names = [name for name in regions[0].sums if name != BLANK]
    return {"coexpression": _coexpression(names, markers, regions), "densities": _densities(names, markers, regions)}


def _coexpression(names: Sequence[str], markers: Sequence[str], regions: Sequence[ScoredRegion]) -> str | None:
    totals = {name: summed([region.sums[name].coexpression for region in regions]) for name in names}
    # The truth is the same for every stainer.
    true = totals[COLOUR].true.mean
    shown = _strongest(true)
    if not shown:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        lines = axes.plot(true[shown], "_", color="black", markersize=14, markeredgewidth=2)
        for total, shape in zip(totals.values(), cycle(_SHAPES)):
            lines += axes.plot(total.predicted.mean[shown], shape, alpha=0.8)
        labels = [" : ".join(pair) for pair in combinations(markers, 2)]
        axes.set_xticks(range(len(shown)), [labels[index] for index in shown], rotation=90)
        axes.set(ylabel="mean Spearman correlation", ylim=(-1.05, 1.05))
        axes.grid(alpha=0.3)
        figure.legend(lines, ["truth", *names], loc="outside upper center", ncols=4, frameon=False)

    return plotted(draw, max(6, 2 + 0.22 * len(shown)), 4)


def _strongest(correlations: Floats) -> list[int]:
    """The positions of the pairs that go together most strongly, either way, from the most negative one up."""
    by_strength = np.argsort(-np.abs(correlations))
    defined = [int(index) for index in by_strength if not np.isnan(correlations[index])]
    return sorted(defined[:_MOST_PAIRS], key=lambda index: correlations[index])


def _densities(names: Sequence[str], markers: Sequence[str], regions: Sequence[ScoredRegion]) -> str | None:
    # Each array in these is regions × markers.
    densities = {name: stacked([region.sums[name].densities for region in regions]) for name in names}
    if not densities[COLOUR].count.any():
        return None
    columns = min(_MOST_COLUMNS, len(markers))
    rows = math.ceil(len(markers) / columns)

    def draw(figure: Figure) -> None:
        for index, marker in enumerate(markers):
            axes = figure.add_subplot(rows, columns, index + 1)
            lines = []
            for per_mm2, shape in zip(densities.values(), cycle(_SHAPES)):
                known = per_mm2.count[:, index] > 0
                real = per_mm2.true[known, index]
                virtual = per_mm2.predicted[known, index]
                lines += axes.plot(real, virtual, shape, markersize=3, alpha=0.7)
            axes.axline((0, 0), slope=1, color="grey", linewidth=0.6)
            axes.set(title=marker, xlabel="real, per mm²", ylabel="virtual, per mm²")
        figure.legend(lines, names, loc="outside upper center", ncols=4, frameon=False)

    return plotted(draw, max(5, 2.4 * columns), 0.6 + 2.4 * rows)
