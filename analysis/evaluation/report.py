"""The page of `mvs-eval`: the paper's Table 1 and Figure 2, each marker's scores, and regions to look at."""

import io
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from multivstain import __version__
from multivstain.analysis.evaluation.fold import Measured
from multivstain.analysis.evaluation.intervals import ALL, MEAN, Figures
from multivstain.analysis.evaluation.leaks import SlideScore
from multivstain.analysis.evaluation.metrics import summed
from multivstain.analysis.evaluation.pair_scores import PairScores
from multivstain.analysis.pages import as_address, embedded, render
from multivstain.analysis.pixels import PixelSums
from multivstain.analysis.predictors import BLANK, COLOUR

_TITLES = {
    "ms_ssim": "MS-SSIM ↑",
    "ms_ssim_4_scales": "MS-SSIM, 4 scales ↑",
    "fid": "FID ↓",
    "kid": "KID ↓",
    "coexpression_nmse": "NMSE ↓",
    "coexpression_pairs_left_out": "pairs left out",
    "pearson": "Pearson r ↑",
    "pearson_median": "r within a region ↑",
    "psnr": "PSNR ↑",
    "rmse": "RMSE ↓",
    "cell_auc": "cell AUC ↑",
    "density_r": "density r ↑",
    "density_bias": "density bias",
    "lab_shift": "lab shift ↓",
}
_MOST_PAIRS = 60
_MOST_LEAK = 0.1
_SHAPES = "o^sDvP"


def write_page(
    path: Path,
    split: str,
    on_pairs: PairScores,
    on_slides: Mapping[str, Sequence[SlideScore]],
    figures: Mapping[str, Figures],
    notes: Sequence[str],
) -> None:
    regions = on_pairs.regions
    groups = on_pairs.groups
    markers = on_pairs.markers or list(dict.fromkeys(m for each in figures.values() for m, _ in each if m != MEAN))
    metrics = [metric for metric in _TITLES if any(key[1] == metric for each in figures.values() for key in each)]
    by_marker = [metric for metric in metrics if not metric.startswith("coexpression")]
    models = [name for name in figures if name not in (COLOUR, BLANK)]

    def overall(each: Figures) -> list[str]:
        return [_cell(each, MEAN if metric in by_marker else ALL, metric) for metric in metrics]

    def doubt(name: str, marker: str) -> bool:
        own, colour = (figures.get(key, {}).get((marker, "pearson"), 0) for key in (name, COLOUR))
        return bool(regions) and name in models and own <= colour + 0.05

    plots = {}
    if regions:
        with rc_context({"text.parse_math": False, "font.size": 9}):
            plots = {"coexpression": _figure_2(markers, regions), "densities": _densities(markers, regions)}
    render(
        path,
        "evaluation.html",
        version=__version__,
        split=split,
        region_count=len(regions),
        patient_count=len({region.pair.patient for region in regions}),
        markers=markers,
        notes=notes,
        titles=[_TITLES[metric] for metric in metrics],
        table_1=[([name], overall(each), False) for name, each in figures.items()],
        marker_titles=[_TITLES[metric] for metric in by_marker],
        by_marker=[
            ([marker, name], [_cell(each, marker, metric) for metric in by_marker], doubt(name, marker))
            for marker in markers
            for name, each in figures.items()
        ],
        by_group=[
            ([*group, name], overall(each), False) for group, own in groups.items() for name, each in own.items()
        ],
        plots=plots,
        examples={name: _examples(name, regions) for name in models if regions},
        slides=[_slide(name, score) for name, scores in on_slides.items() for score in scores],
    )


def _slide(name: str, score: SlideScore) -> dict[str, object]:
    rows = [
        (
            [leak.marker, leak.kind],
            [f"{leak.absent:.3f}", f"{leak.present:.3f}", "—" if np.isnan(leak.share) else f"{leak.share:.2f}"],
            not leak.share <= _MOST_LEAK,
        )
        for leak in score.leaks
    ]
    pictures = {"H&E": as_address(score.he, "jpeg")} | {m: as_address(plane) for m, plane in score.planes.items()}
    return {"model": name, "name": score.slide.he.name, "rows": rows, "pictures": pictures, "um": score.um}


def _cell(figures: Figures, marker: str, metric: str) -> str:
    value, low, high = (figures.get((marker, metric + end)) for end in ("", "_low", "_high"))
    if metric == "pearson_median":
        low, high = (figures.get((marker, f"pearson_{quartile}")) for quartile in ("q1", "q3"))
    style = {"psnr": ".1f", "fid": ".1f", "density_bias": "+.0%", "coexpression_pairs_left_out": ".0f"}.get(
        metric, ".3f"
    )
    if value is None:
        return "—"
    return f"{value:{style}}" + ("" if low is None else f" ({low:{style}} to {high:{style}})")


def _figure_2(markers: Sequence[str], regions: Sequence[Measured]) -> str | None:
    """Of a large panel, the pairs that really go together most strongly, either way."""
    means = {}
    for name in (name for name in regions[0].tallies if name != BLANK):
        sums, counts = summed([region.tallies[name] for region in regions])["spearman"]
        means[name], true = sums / np.where(counts > 0, counts, np.nan)
    strongest = [index for index in np.argsort(-np.abs(true)) if not np.isnan(true[index])][:_MOST_PAIRS]
    if not (order := sorted(strongest, key=true.__getitem__)):
        return None
    figure = Figure((max(6, 2 + 0.22 * len(order)), 4), layout="constrained")
    names = list(combinations(markers, 2))
    axes = figure.subplots()
    lines = axes.plot(true[order], "_", color="black", markersize=14, markeredgewidth=2)
    for index, values in enumerate(means.values()):
        lines += axes.plot(values[order], _SHAPES[index % len(_SHAPES)], alpha=0.8)
    axes.set_xticks(range(len(order)), [" : ".join(names[index]) for index in order], rotation=90)
    axes.set(ylabel="mean Spearman correlation", ylim=(-1.05, 1.05))
    axes.grid(alpha=0.3)
    figure.legend(lines, ["truth", *means], loc="outside upper center", ncols=4, frameon=False)
    return _drawn(figure)


def _densities(markers: Sequence[str], regions: Sequence[Measured]) -> str | None:
    counts = {
        name: np.array([r.tallies[name]["densities"] for r in regions]) for name in regions[0].tallies if name != BLANK
    }
    if not counts[COLOUR][:, 0].any():
        return None
    columns = min(5, len(markers))
    rows = -(-len(markers) // columns)
    figure = Figure((max(5, 2.4 * columns), 0.6 + 2.4 * rows), layout="constrained")
    for index, marker in enumerate(markers):
        axes = figure.add_subplot(rows, columns, index + 1)
        lines = []
        for shape, each in enumerate(counts.values()):
            _, virtual, real = each[each[:, 0, index] > 0, :3, index].T
            lines += axes.plot(real, virtual, _SHAPES[shape % len(_SHAPES)], markersize=3, alpha=0.7)
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.6)
        axes.set(title=marker, xlabel="real, per mm²", ylabel="virtual, per mm²")
    figure.legend(lines, list(counts), loc="outside upper center", ncols=4, frameon=False)
    return _drawn(figure)


def _examples(name: str, regions: Sequence[Measured]) -> list[dict[str, object]]:
    """Ranked by r, as a mean over the markers that vary in the region. A marker that the model misses counts 0."""
    sums = [PixelSums(region.tallies[name]["pixels"]) for region in regions]
    scores = {
        i: np.nan_to_num(each.pearson)[each.true_varies].mean() for i, each in enumerate(sums) if each.true_varies.any()
    }
    ranked = sorted(scores, key=scores.__getitem__)
    chosen = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]} if ranked else {}
    return [
        {
            "rank": rank,
            "line": row.line if (row := regions[index].pair.row) else "",
            "score": scores[index],
            "he": as_address(regions[index].he),
            "true": list(map(as_address, regions[index].planes[None])),
            "predicted": list(map(as_address, regions[index].planes[name])),
        }
        for rank, index in chosen.items()
    ]


def _drawn(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return embedded(buffer.getvalue(), "png")
