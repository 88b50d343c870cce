"""Scoring stainers on real pairs: pooled, by group and by region."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from multivstain.analysis.evaluation.fold import Fold, Measured
from multivstain.analysis.evaluation.intervals import (
    LEAST_PATIENTS,
    Figures,
    figures_of,
    intervals,
    spread_over_regions,
)
from multivstain.analysis.evaluation.metrics import Scores, scores_of, summed
from multivstain.analysis.evaluation.ms_ssim import scales_for
from multivstain.errors import MvsError
from multivstain.progress import Progress
from multivstain.slides.pair_images import Planes, read_pair_shape
from multivstain.tables import plain_name
from multivstain.workers import Workers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairScores:
    """`figures` is by stainer, and `groups` by column and value first. All are empty where there are no pairs."""

    markers: list[str] = field(default_factory=list)
    regions: list[Measured] = field(default_factory=list)
    figures: dict[str, Figures] = field(default_factory=dict)
    groups: dict[tuple[str, str], dict[str, Figures]] = field(default_factory=dict)
    region_lines: list[dict[str, object]] = field(default_factory=list)


def score_pairs(
    folds: Sequence[Fold], split: str, by: Sequence[str], notes: list[str], *, fid: bool, progress: bool
) -> PairScores:
    markers = _agree(folds, split, notes)
    columns = _columns(by, folds)
    scales = scales_for(min(_sides(folds, notes)))
    regions = _measure(folds, scales, _features(notes) if fid else None, progress=progress)
    figures = {name: _figures(regions, name, markers, scales, notes) for name in regions[0].tallies}
    if split in ("train", "valid"):
        # The thresholds were fitted to make it zero here.
        figures = {
            name: {key: value for key, value in each.items() if "density_bias" not in key[1]}
            for name, each in figures.items()
        }
    groups = {group: _group_figures(members, markers, scales) for group, members in _groups(regions, columns).items()}
    return PairScores(markers, regions, figures, groups, _region_lines(regions, markers, scales))


def _agree(folds: Sequence[Fold], split: str, notes: list[str]) -> list[str]:
    """The markers that every table and every stainer has."""
    panels = [[marker.name for marker in fold.markers] for fold in folds]
    panels += [stainer.markers for fold in folds for stainer in fold.given.values()]
    shared = set.intersection(*({name.casefold() for name in panel} for panel in panels))
    if not shared:
        listed = "; ".join(dict.fromkeys(", ".join(panel) for panel in panels))
        raise MvsError(f"The pairs and the models have no marker in common: {listed}.\nName the channels alike.")
    if others := sorted({name for panel in panels for name in panel if name.casefold() not in shared}):
        notes.append(f"{', '.join(others)}: not in every model and table, and so not scored.")
    hashes = [pair.hash for fold in folds for pair in fold.scored] if len(folds) > 1 and split == "test" else []
    if len(set(hashes)) < len(hashes):
        raise MvsError(
            "A pair is tested in two of the tables, and would count twice.\nGive the folds of one mvs-prepare."
        )
    if split in ("train", "valid"):
        notes.append(f"These are scores on the {split} split, which training has seen or chosen by. They are too good.")
    markers = [name for name in panels[0] if name.casefold() in shared]
    for fold in folds:
        fold.keep_markers(markers)
    return markers


def _columns(by: Sequence[str], folds: Sequence[Fold]) -> list[str]:
    known = {name for fold in folds for pair in fold.scored if pair.row for name in pair.row.cells}
    if unknown := [name for name in by if plain_name(name) not in known]:
        raise MvsError(f"There is no column {unknown[0]}.\nChoose --by from {', '.join(sorted(known))}.")
    return list(map(plain_name, by))


def _sides(folds: Sequence[Fold], notes: list[str]) -> list[int]:
    """The shorter side of each region that is large enough for MS-SSIM."""
    sides = [min(read_pair_shape(pair)) for fold in folds for pair in fold.scored]
    usable = [side for side in sides if scales_for(side)]
    if len(usable) < len(sides):
        notes.append(f"{len(sides) - len(usable)} of {len(sides)} regions are under 88 px, too small for MS-SSIM.")
    if usable and scales_for(min(usable)) == 4:
        notes.append("Some regions are under 176 px, so MS-SSIM has only its first four scales.")
    return usable or [0]


def _features(notes: list[str]) -> Callable[[Planes], Planes] | None:
    try:
        from multivstain.analysis.evaluation.fid import Inception

        return Inception().features
    # A torchvision that was built for another torch raises RuntimeError.
    except (ImportError, RuntimeError, MvsError) as error:
        notes.append(f"No FID or KID, because Inception cannot be loaded: {' '.join(str(error).split())}")
        log.warning("%s", notes[-1])
        return None


def _measure(
    folds: Sequence[Fold], scales: int, features: Callable[[Planes], Planes] | None, *, progress: bool
) -> list[Measured]:
    total = sum(fold.region_count for fold in folds)
    with Workers() as workers, Progress("score", total, "regions", shown=progress) as bar:
        spread = workers.spread("score")
        return [region for fold in folds for region in fold.measure(scales, features, spread, lambda: bar.advance(1))]


def _figures(regions: Sequence[Measured], name: str, markers: list[str], scales: int, notes: list[str]) -> Figures:
    tallies = [region.tallies[name] for region in regions]
    patients = [region.pair.patient for region in regions]
    if len(set(patients)) < LEAST_PATIENTS:
        notes.append(f"No intervals: there are {len(set(patients))} patients, and a bootstrap needs {LEAST_PATIENTS}.")
    scores = scores_of(summed(tallies), scales) | spread_over_regions(tallies)
    scores |= _distances(regions, name, notes) if regions[0].features else {}
    return figures_of(scores, markers) | intervals(tallies, patients, markers, scales)


def _distances(regions: Sequence[Measured], name: str, notes: list[str]) -> Scores:
    from multivstain.analysis.evaluation import fid as inception

    predicted, true = (np.concatenate([region.features[key] for region in regions], axis=1) for key in (name, None))
    scores = {}
    for metric, least in ((inception.fid, inception.LEAST_FOR_FID), (inception.kid, inception.LEAST_FOR_KID)):
        if true.shape[1] < least:
            notes.append(f"No {metric.__name__.upper()}: there are {true.shape[1]} tiles, and it needs {least}.")
        else:
            scores[metric.__name__] = np.array(list(map(metric, predicted, true)))
            notes.append("FID and KID use torchvision's Inception weights, and do not compare with published figures.")
    return scores


def _groups(regions: Sequence[Measured], columns: Sequence[str]) -> dict[tuple[str, str], list[Measured]]:
    groups = defaultdict(list)
    for column in columns:
        spelling: dict[str, str] = {}
        for region in regions:
            text = region.pair.text(column) or "(empty)"
            groups[column, spelling.setdefault(text.casefold(), text)].append(region)
    return groups


def _group_figures(regions: Sequence[Measured], markers: list[str], scales: int) -> dict[str, Figures]:
    bare = [replace(region, features={}) for region in regions]
    return {name: _figures(bare, name, markers, scales, []) for name in regions[0].tallies}


def _region_lines(regions: Sequence[Measured], markers: list[str], scales: int) -> list[dict[str, object]]:
    lines = []
    for region in regions:
        for name, each in region.tallies.items():
            pearson = scores_of(each, scales)["pearson"]
            known, virtual, real = each["densities"][:3]
            lines += [
                {"he": region.pair.text("he"), "model": name, "marker": marker, "pearson": pearson[index]}
                | ({"real_per_mm2": real[index], "virtual_per_mm2": virtual[index]} if known[index] else {})
                for index, marker in enumerate(markers)
            ]
    return lines
