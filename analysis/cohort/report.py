"""A cohort's report.html: every slide at a glance, and the comparisons."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from multivstain import __version__
from multivstain.analysis.cohort.comparing import LEVEL, Groups, densities_of
from multivstain.analysis.pages import embedded, plotted, render
from multivstain.analysis.slide.areas import Line
from multivstain.analysis.slide.folder import REPORT, THUMBNAIL, Analysis
from multivstain.analysis.slide.phenotype import MOST_UNLIKE_SHARE
from multivstain.slides.output.metadata import STATEMENT

_COLUMNS = 4
_MOST_PANELS = 32
_MOST_RATIOS = 80
_SURE_COLOUR = "#C25400"


def write_report(
    path: Path,
    lines: Sequence[Line],
    slides: Mapping[str, Analysis],
    by: str | None,
    groups: Groups,
    comparisons: Sequence[Line],
    warnings: Sequence[str],
) -> None:
    """`lines` has one for each slide of the table, with its group if it has one."""
    cards = []
    for line in lines:
        card: dict[str, Any] = dict(line)
        if analysis := slides.get(str(line["slide"])):
            card["thumbnail"] = embedded(Path(analysis.folder, THUMBNAIL).read_bytes(), "jpeg")
            card["link"] = f"slides/{quote(str(line['slide']), safe='')}/{REPORT}"
        cards.append(card)
    render(
        path,
        "cohort.html",
        version=__version__,
        statement=STATEMENT,
        model_note=next((each.model_note for each in slides.values()), ""),
        cards=cards,
        most_unlike=MOST_UNLIKE_SHARE,
        by=by,
        groups=groups,
        comparisons=comparisons,
        level=LEVEL,
        warnings=warnings,
        ratios=_ratios(comparisons) if comparisons else None,
        densities=_densities(groups, comparisons) if comparisons else None,
    )


def _surest(comparisons: Sequence[Any], count: int) -> list[Any]:
    """In their own order."""
    ranks = np.argsort([line["q"] for line in comparisons], kind="stable")[:count]
    return [comparisons[index] for index in sorted(ranks)]


def _ratios(comparisons: Sequence[Line]) -> str:
    shown = _surest(comparisons, _MOST_RATIOS)

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for row, line in enumerate(shown):
            colour = _SURE_COLOUR if line["q"] < LEVEL else "grey"
            axes.plot(
                [line["ratio_low"] or line["ratio"], line["ratio_high"] or line["ratio"]], [row] * 2, color=colour
            )
            axes.plot(line["ratio"], row, "o", color=colour)
        labels = [
            f"{line['cell_type']}, {line['compartment']}: {line['group']} / {line['reference']}" for line in shown
        ]
        axes.set_yticks(range(len(shown)), labels)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel="ratio of densities, with its 95% interval", ylim=(len(shown) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")

    return plotted(draw, 8, 0.8 + 0.22 * len(shown))


def _densities(groups: Groups, comparisons: Sequence[Line]) -> str:
    measures = list(
        dict.fromkeys((line["cell_type"], line["compartment"]) for line in _surest(comparisons, _MOST_PANELS))
    )
    rows = math.ceil(len(measures) / _COLUMNS)

    def draw(figure: Any) -> None:
        for index, (cell_type, compartment) in enumerate(measures, 1):
            axes = figure.add_subplot(rows, _COLUMNS, index)
            for place, members in enumerate(groups.values()):
                if densities := densities_of(members, cell_type, compartment):
                    axes.plot(place + np.linspace(-0.15, 0.15, len(densities)), densities, "o", markersize=4, alpha=0.7)
                    axes.hlines(np.median(densities), place - 0.3, place + 0.3, "black")
            axes.set_xticks(range(len(groups)), list(groups), rotation=30 if len(groups) > 2 else 0)
            axes.set(title=f"{cell_type}, {compartment}", ylabel="per mm²", xlim=(-0.6, len(groups) - 0.4))
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])

    return plotted(draw, 2.5 * _COLUMNS, 2.2 * rows)
