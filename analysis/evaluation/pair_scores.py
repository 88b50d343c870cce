"""Scoring stainers on real pairs: pooled, by group and by region."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from multivstain.analysis.evaluation.fold import Fold
from multivstain.analysis.evaluation.intervals import (
    LEAST_PATIENTS,
    Figures,
    figures_of,
    intervals,
    spread_over_regions,
)
from multivstain.analysis.evaluation.metrics import Scores, scores_of
from multivstain.analysis.evaluation.ms_ssim import scales_for
from multivstain.analysis.evaluation.pooling import summed
from multivstain.analysis.evaluation.regions import FeaturesOf, ScoredRegion, TileFeatures, score_regions
from multivstain.analysis.evaluation.thresholds import Thresholds, fit_thresholds, thresholds_in_cards
from multivstain.analysis.predictors import BLANK, COLOUR, BlankStainer, ColourStainer, Stainer
from multivstain.errors import MvsError
from multivstain.markers import position_of
from multivstain.progress import Progress
from multivstain.slides.pair_images import read_pair_shape
from multivstain.tables import plain_name
from multivstain.workers import Workers

_SEEN_SPLITS = ("train", "valid")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairScores:
    """`figures` is by stainer, and `groups` by column and value first. All are empty where there are no pairs.

    `thresholds` has one entry for each fold, by stainer.
    """

    markers: list[str] = field(default_factory=list)
    regions: list[ScoredRegion] = field(default_factory=list)
    thresholds: list[dict[str, Thresholds]] = field(default_factory=list)
    figures: dict[str, Figures] = field(default_factory=dict)
    groups: dict[tuple[str, str], dict[str, Figures]] = field(default_factory=dict)
    region_lines: list[dict[str, object]] = field(default_factory=list)


def with_shared_markers(folds: Sequence[Fold], notes: list[str]) -> list[Fold]:
    """The folds with only the markers that every table and every stainer has, in the order of the first table."""
    tables = [[marker.name for marker in fold.markers] for fold in folds]
    panels = tables + [stainer.markers for fold in folds for stainer in fold.given.values()]
    spellings = [_spellings_in(panel, tables[0]) for panel in panels]
    shared = [name for name in tables[0] if all(name in spelt for spelt in spellings)]
    if not shared:
        listed = "; ".join(dict.fromkeys(", ".join(panel) for panel in panels))
        raise MvsError(f"The pairs and the models have no marker in common: {listed}.\nName the channels alike.")
    left_out: set[str] = set()
    for panel, spelt in zip(panels, spellings, strict=True):
        left_out |= set(panel) - {spelt[name] for name in shared}
    if left_out:
        notes.append(f"{', '.join(sorted(left_out))}: not in every model and table, and so not scored.")
    narrowed = []
    for fold, spelt in zip(folds, spellings[: len(folds)], strict=True):
        by_name = {marker.name: marker for marker in fold.markers}
        narrowed.append(replace(fold, markers=tuple(by_name[spelt[name]] for name in shared)))
    return narrowed


def score_pairs(
    folds: Sequence[Fold], split: str, by: Sequence[str], notes: list[str], *, fid: bool, progress: bool
) -> PairScores:
    """The folds must have the same markers, as `with_shared_markers` leaves them."""
    markers = [marker.name for marker in folds[0].markers]
    if split == "test" and len(folds) > 1:
        _check_tested_once(folds)
    if split in _SEEN_SPLITS:
        notes.append(f"These are scores on the {split} split, which training has seen or chosen by. They are too good.")
    columns = _columns(by, folds)
    scales = _ms_ssim_scales(folds, notes)
    features_of = _inception_features(notes) if fid else None
    regions, thresholds = _score_folds(folds, scales, features_of, notes, progress=progress)

    patient_count = len({region.pair.patient for region in regions})
    if patient_count < LEAST_PATIENTS:
        notes.append(f"No intervals: there are {patient_count} patients, and a bootstrap needs {LEAST_PATIENTS}.")
    names = list(regions[0].sums)
    features = [region.features for region in regions if region.features]
    figures = {}
    for name in names:
        distances = _distances(features, name, notes) if features else {}
        figures[name] = _figures(regions, name, markers, scales, distances)
        if split in _SEEN_SPLITS:
            figures[name] = _without_density_bias(figures[name])
    groups = {}
    for group, members in _groups(regions, columns).items():
        groups[group] = {name: _figures(members, name, markers, scales, distances={}) for name in names}
    return PairScores(markers, regions, thresholds, figures, groups, _region_lines(regions, markers))


def _spellings_in(panel: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """How the panel spells each of the names that it has."""
    spellings = {}
    for index, name in enumerate(names):
        position = position_of(name, panel)
        # Of two names that are spelt alike, only one may claim the panel's marker.
        if position is not None and position_of(panel[position], names) == index:
            spellings[name] = panel[position]
    return spellings


def _check_tested_once(folds: Sequence[Fold]) -> None:
    hashes = [pair.hash for fold in folds for pair in fold.scored]
    if len(set(hashes)) < len(hashes):
        raise MvsError(
            "A pair is tested in two of the tables, and would count twice.\nGive the folds of one mvs-prepare."
        )


def _columns(by: Sequence[str], folds: Sequence[Fold]) -> list[str]:
    rows = [pair.row for fold in folds for pair in fold.scored if pair.row]
    known = {name for row in rows for name in row.cells}
    if unknown := [name for name in by if plain_name(name) not in known]:
        raise MvsError(f"There is no column {unknown[0]}.\nChoose --by from {', '.join(sorted(known))}.")
    return list(map(plain_name, by))


def _ms_ssim_scales(folds: Sequence[Fold], notes: list[str]) -> int:
    """As many as fit every region that is large enough for MS-SSIM at all."""
    fitting = [scales_for(min(read_pair_shape(pair))) for fold in folds for pair in fold.scored]
    if too_small := fitting.count(0):
        notes.append(f"{too_small} of {len(fitting)} regions are under 88 px, too small for MS-SSIM.")
    scales = min((count for count in fitting if count), default=0)
    if scales == 4:
        notes.append("Some regions are under 176 px, so MS-SSIM has only its first four scales.")
    return scales


def _inception_features(notes: list[str]) -> FeaturesOf | None:
    try:
        from multivstain.analysis.evaluation.fid import Inception

        return Inception().features
    # A torchvision that was built for another torch raises RuntimeError.
    except (ImportError, RuntimeError, MvsError) as error:
        reason = " ".join(str(error).split())
        notes.append(f"No FID or KID, because Inception cannot be loaded: {reason}")
        log.warning("%s", notes[-1])
        return None


def _score_folds(
    folds: Sequence[Fold], scales: int, features_of: FeaturesOf | None, notes: list[str], *, progress: bool
) -> tuple[list[ScoredRegion], list[dict[str, Thresholds]]]:
    """The regions of all folds, and the thresholds of each fold."""
    regions = []
    by_fold = []
    total = sum(len(fold.for_thresholds) + len(fold.scored) for fold in folds)
    with Workers() as workers, Progress("score", total, "regions", shown=progress) as bar:
        spread = workers.spread("score")
        advance = partial(bar.advance, 1)
        for fold in folds:
            stainers = _with_baselines(fold, notes)
            if fold.for_thresholds:
                thresholds = fit_thresholds(fold, stainers, notes, advance)
            else:
                thresholds = thresholds_in_cards(fold.markers, stainers, notes)
            by_fold.append(thresholds)
            scored = score_regions(fold, stainers, thresholds, scales=scales, features_of=features_of, spread=spread)
            for region in scored:
                regions.append(region)
                notes.append(f"Real cells come from {region.cell_source}.")
                advance()
    return regions, by_fold


def _with_baselines(fold: Fold, notes: list[str]) -> dict[str, Stainer]:
    if not fold.training:
        notes.append("There are no training pairs, so the colour baseline is fitted on those it is scored on.")
    colour = ColourStainer(fold.training or fold.scored, fold.markers)
    return {**fold.given, COLOUR: colour, BLANK: BlankStainer()}


def _figures(regions: Sequence[ScoredRegion], name: str, markers: list[str], scales: int, distances: Scores) -> Figures:
    sums = [region.sums[name] for region in regions]
    patients = [region.pair.patient for region in regions]
    scores = scores_of(summed(sums), scales) | spread_over_regions(sums) | distances
    return figures_of(scores, markers) | intervals(sums, patients, markers, scales)


def _without_density_bias(figures: Figures) -> Figures:
    """On the pairs that the thresholds were fitted to, it is zero by design."""
    return {(marker, metric): value for (marker, metric), value in figures.items() if "density_bias" not in metric}


def _distances(features: Sequence[TileFeatures], name: str, notes: list[str]) -> Scores:
    """FID and KID of one stainer, where there are enough tiles."""
    from multivstain.analysis.evaluation.fid import LEAST_FOR_FID, LEAST_FOR_KID, fid, kid

    predicted = np.concatenate([region.predicted[name] for region in features], axis=1)
    true = np.concatenate([region.true for region in features], axis=1)
    tile_count = true.shape[1]
    scores = {}
    for metric, distance, least in (("fid", fid, LEAST_FOR_FID), ("kid", kid, LEAST_FOR_KID)):
        if tile_count < least:
            notes.append(f"No {metric.upper()}: there are {tile_count} tiles, and it needs {least}.")
        else:
            scores[metric] = np.array(list(map(distance, predicted, true, strict=True)))
            notes.append("FID and KID use torchvision's Inception weights, and do not compare with published figures.")
    return scores


def _groups(regions: Sequence[ScoredRegion], columns: Sequence[str]) -> dict[tuple[str, str], list[ScoredRegion]]:
    """Values that differ only in case are one group, under the spelling that comes first."""
    groups = defaultdict(list)
    for column in columns:
        spellings: dict[str, str] = {}
        for region in regions:
            text = region.pair.text(column) or "(empty)"
            group = spellings.setdefault(text.casefold(), text)
            groups[column, group].append(region)
    return groups


def _region_lines(regions: Sequence[ScoredRegion], markers: list[str]) -> list[dict[str, object]]:
    lines = []
    for region in regions:
        for name, sums in region.sums.items():
            pearson = sums.pixels.pearson
            for index, marker in enumerate(markers):
                line = {"he": region.pair.text("he"), "model": name, "marker": marker, "pearson": pearson[index]}
                if sums.densities.count[index]:
                    line["real_per_mm2"] = sums.densities.true[index]
                    line["virtual_per_mm2"] = sums.densities.predicted[index]
                lines.append(line)
    return lines
