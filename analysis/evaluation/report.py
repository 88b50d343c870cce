"""The page of `mvs-eval`: the paper's Table 1 and Figure 2, each marker's scores, and regions to look at."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from multivstain import __version__
from multivstain.analysis.evaluation.intervals import ALL, MEAN, Figures
from multivstain.analysis.evaluation.leaks import SlideScore
from multivstain.analysis.evaluation.pair_scores import PairScores
from multivstain.analysis.evaluation.plots import plots_of
from multivstain.analysis.evaluation.regions import ScoredRegion
from multivstain.analysis.pages import Picture, render
from multivstain.analysis.pictures.view import View
from multivstain.analysis.predictors import BLANK, COLOUR
from multivstain.analysis.standing import standing_of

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
# The formats of the figures that do not have three decimals.
_FORMATS = {"psnr": ".1f", "fid": ".1f", "density_bias": "+.0%", "coexpression_pairs_left_out": ".0f"}
_UNDEFINED = "—"
# A row is shaded if its leak is above this.
_MOST_LEAK = 0.1
# A region shows a marker if its mean there is at least this share of its mean over all regions.
_SHOWN_SHARE = 0.5


@dataclass(frozen=True)
class _Row:
    """One row of a table on the page: the labels at its left, and then its figures."""

    labels: list[str]
    cells: list[str]
    is_doubted: bool = False


def write_page(
    path: Path,
    split: str,
    on_pairs: PairScores,
    on_slides: Mapping[str, Sequence[SlideScore]],
    figures: Mapping[str, Figures],
    notes: Sequence[str],
) -> None:
    regions = on_pairs.regions
    keys = [key for of_stainer in figures.values() for key in of_stainer]
    markers = on_pairs.markers or list(dict.fromkeys(marker for marker, _ in keys if marker != MEAN))
    measured = {metric for _, metric in keys}
    metrics = [metric for metric in _TITLES if metric in measured]
    marker_metrics = [metric for metric in metrics if not _is_of_whole_panel(metric)]
    models = [name for name in figures if name not in (COLOUR, BLANK)]
    models_on_pairs = models if regions else []

    by_marker = []
    for marker in markers:
        for name, of_stainer in figures.items():
            cells = [_cell(of_stainer, marker, metric) for metric in marker_metrics]
            is_doubted = name in models_on_pairs and _is_doubted(marker, of_stainer, figures[COLOUR])
            by_marker.append(_Row([marker, name], cells, is_doubted))
    by_group = []
    for (column, group), of_group in on_pairs.groups.items():
        by_group += _overall_rows([column, group], of_group, metrics)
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
        table_1=_overall_rows([], figures, metrics),
        marker_titles=[_TITLES[metric] for metric in marker_metrics],
        by_marker=by_marker,
        by_group=by_group,
        plots=plots_of(markers, regions) if regions else {},
        examples={name: _examples(name, regions, markers) for name in models_on_pairs},
        slides=[_slide(name, score) for name, scores in on_slides.items() for score in scores],
    )


def _is_of_whole_panel(metric: str) -> bool:
    return metric.startswith("coexpression")


def _is_doubted(marker: str, model: Figures, colour: Figures) -> bool:
    known = {metric: {marker: value} for (name, metric), value in model.items() if name == marker}
    return standing_of(marker, known | {"colour_pearson": {marker: colour.get((marker, "pearson"), 0)}}).is_doubted


def _overall_rows(labels: Sequence[str], figures: Mapping[str, Figures], metrics: Sequence[str]) -> list[_Row]:
    """A row for each stainer, of its figures over all markers."""
    rows = []
    for name, of_stainer in figures.items():
        cells = [_cell(of_stainer, ALL if _is_of_whole_panel(metric) else MEAN, metric) for metric in metrics]
        rows.append(_Row([*labels, name], cells))
    return rows


def _cell(figures: Figures, marker: str, metric: str) -> str:
    """A figure, with its interval if it has one. A median has its quartiles instead."""
    value = figures.get((marker, metric))
    if value is None:
        return _UNDEFINED
    ends = ("pearson_q1", "pearson_q3") if metric == "pearson_median" else (f"{metric}_low", f"{metric}_high")
    low, high = (figures.get((marker, end)) for end in ends)
    style = _FORMATS.get(metric, ".3f")
    if low is None:
        return f"{value:{style}}"
    return f"{value:{style}} ({low:{style}} to {high:{style}})"


def _slide(name: str, score: SlideScore) -> dict[str, object]:
    rows = []
    for leak in score.leaks:
        is_blank = math.isnan(leak.share)
        cells = [f"{leak.absent:.3f}", f"{leak.present:.3f}", _UNDEFINED if is_blank else f"{leak.share:.2f}"]
        rows.append(_Row([leak.marker, leak.kind], cells, is_doubted=is_blank or leak.share > _MOST_LEAK))
    images = {"H&E": score.pictures.he, **score.pictures.planes}
    pictures = [_picture(title, image, score.pictures.width_um) for title, image in images.items()]
    return {"model": name, "name": score.slide.he.name, "rows": rows, "pictures": pictures}


def _picture(title: str, image: NDArray[np.uint8], width_um: float, remark: str = "") -> Picture:
    height, width = image.shape[:2]
    return Picture.of(title, image, View(0, 0, width_um / width, width, height), [(remark, "")] if remark else [])


def _examples(name: str, regions: Sequence[ScoredRegion], markers: Sequence[str]) -> list[dict[str, object]]:
    """Ranked by r, as a mean over the markers that vary in the region. A marker that the model misses counts 0.

    An empty region is easy to predict, so the examples come from those that show the most markers.
    """
    sums = [region.sums[name].pixels for region in regions]
    amounts = np.array([pixels.true / pixels.count for pixels in sums])
    shown = (amounts >= _SHOWN_SHARE * amounts.mean(axis=0)).sum(axis=1)
    least_shown = np.quantile(shown, 0.75, method="lower")
    candidates = [
        (np.nan_to_num(pixels.pearson)[pixels.true_varies].mean(), region)
        for region, pixels, count in zip(regions, sums, shown, strict=True)
        if pixels.true_varies.any() and count >= least_shown
    ]
    if not candidates:
        return []
    ranked = sorted(candidates, key=itemgetter(0))
    chosen = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
    return [_example(rank, score, region, name, markers) for rank, (score, region) in chosen.items()]


def _example(rank: str, score: float, region: ScoredRegion, name: str, markers: Sequence[str]) -> dict[str, object]:
    small = region.thumbnails
    pearson = region.sums[name].pixels.pearson
    pairs = []
    for marker, true, predicted, r in zip(markers, small.true, small.predicted[name], pearson, strict=True):
        remark = "" if np.isnan(r) else f"r {r:.2f}"
        real = _picture(f"{marker}, real", true, small.width_um)
        pairs.append([real, _picture(f"{marker}, predicted", predicted, small.width_um, remark)])
    return {
        "rank": rank,
        "file": region.pair.he.name,
        "line": region.pair.row.line if region.pair.row else "",
        "score": score,
        "he": _picture("H&E", small.he, small.width_um),
        "pairs": pairs,
    }
