"""Scoring models, or other tools' predictions, on a split of pairs and on annotated slides."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from multivstain.analysis.evaluation.fold import Fold, Given
from multivstain.analysis.evaluation.intervals import Figures, figures_of
from multivstain.analysis.evaluation.lab_shift import MOST_FIELDS, movement_of
from multivstain.analysis.evaluation.leaks import (
    EXAMPLE,
    AnnotatedSlide,
    SlideScore,
    check_classes,
    fields_of,
    list_annotated,
    read_expectations,
    score_slide,
    worst_leaks,
)
from multivstain.analysis.evaluation.pair_scores import PairScores, score_pairs
from multivstain.analysis.evaluation.report import write_page
from multivstain.analysis.evaluation.storing import REAL_THRESHOLD, THRESHOLD, Validation, merged
from multivstain.analysis.predictors import BLANK, COLOUR, FolderStainer, ModelStainer, rescaled
from multivstain.errors import MvsError, check_choice
from multivstain.files import PathLike
from multivstain.pairs import SPLITS
from multivstain.runtime.model import load_model
from multivstain.runtime.model_file import store_validation
from multivstain.staging import staged
from multivstain.tables import write_table

_METRICS = "metrics.csv"
_GROUPS = "groups.csv"
_REGIONS = "regions.csv"
_LEAKS = "leaks.csv"
_PAGE = "report.html"


@dataclass(frozen=True)
class Evaluated:
    """`scores` is by model, marker and metric. What is undefined is absent, and `notes` says why."""

    metrics: Path
    report: Path
    scores: dict[str, dict[str, dict[str, float]]]
    notes: list[str]
    seconds: float


def evaluate(
    tables: PathLike | Sequence[PathLike],
    models: Sequence[PathLike],
    out: PathLike,
    *,
    slides: Sequence[PathLike] = (),
    annotations: PathLike | None = None,
    expect: PathLike | None = None,
    split: str = "test",
    by: Sequence[str] = (),
    nuclear: Sequence[str] | None = None,
    fid: bool = True,
    store: bool = False,
    backend: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
) -> Evaluated:
    """Score each of `models`, a model file or a folder of predictions, and write tables and a page to `out`.

    Several `tables` are folds, and are pooled: give each method's models one after another, in the tables' order.
    `slides` have no protein image, and are scored by their annotations against the file `expect`. There may then be
    no table. `store` writes the figures and thresholds into each model's card.
    """
    started = time.perf_counter()
    folder = Path(out)
    notes = list[str]()
    check_choice("split", split, [*SPLITS, "all"])
    paths = [Path(table) for table in tables] if isinstance(tables, list | tuple) else [Path(tables)]  # type: ignore[arg-type]
    if store and (split == "train" or any(str(model) == "demo" for model in models)):
        raise MvsError(
            "--store keeps held-out figures, in a model file of your own.\nGive a file, and another --split."
        )
    _check_fit_together(paths, slides, expect, about_pairs=bool(by or nuclear or split != "test"))
    annotated = list_annotated(slides, annotations)
    inputs = [*paths, *map(Path, slides)]
    with staged(folder, [_METRICS, _GROUPS, _REGIONS, _LEAKS, _PAGE], overwrite=overwrite, inputs=inputs) as scratch:
        given = _stainers(models, max(1, len(paths)), backend)
        folds = [Fold(path, split, each, nuclear, notes) for path, each in zip(paths, given, strict=False)]
        on_slides = _score_slides(annotated, given[0], Path(expect), notes) if expect else {}
        on_pairs = score_pairs(folds, split, by, notes, fid=fid, progress=progress) if folds else PairScores()
        figures = {name: dict(on_pairs.figures.get(name, {})) for name in (*given[0], *on_pairs.figures)}
        for name, stainer in given[0].items():
            if isinstance(stainer, ModelStainer):
                figures[name] |= _lab_shift(name, stainer, folds, annotated, on_pairs.markers)
                figures[name] |= worst_leaks(on_slides.get(name, []))
        notes = list(dict.fromkeys(notes))
        _write_tables(scratch, figures, on_pairs, on_slides)
        write_page(scratch / _PAGE, split, on_pairs, on_slides, figures, notes)
    for index, stainers in enumerate(given if store else ()):
        for name, stainer in stainers.items():
            if isinstance(stainer, ModelStainer):
                notes += _store(name, stainer, folds[index] if folds else None, figures)
    scores: dict[str, dict[str, dict[str, float]]] = {name: {} for name in figures}
    for name, each in figures.items():
        for (marker, metric), value in each.items():
            scores[name].setdefault(marker, {})[metric] = value
    return Evaluated(folder / _METRICS, folder / _PAGE, scores, notes, time.perf_counter() - started)


def _check_fit_together(
    tables: Sequence[Path], slides: Sequence[PathLike], expect: PathLike | None, *, about_pairs: bool
) -> None:
    if slides and not expect:
        raise MvsError(
            f"{slides[0]} has no protein images, so it can be scored only against what you expect.\n"
            f"Pass --expect with a TOML file such as:\n{EXAMPLE}"
        )
    if not slides and (expect or not tables):
        raise MvsError("There is no annotated slide to score.\nName one after the pairs, or instead of them.")
    if slides and len(tables) > 1:
        raise MvsError("Each fold has a model of its own.\nScore the annotated slides in a second command.")
    if about_pairs and not tables:
        raise MvsError("--split, --by and --nuclear would have no effect without a table of pairs.\nLeave them out.")


def _stainers(models: Sequence[PathLike], folds: int, backend: str) -> list[Given]:
    """For each fold, by name. A method is named after its first model, by as much of its path as tells it apart."""
    if not models or len(models) % folds:
        raise MvsError(
            f"There are {len(models)} models for {folds} tables.\nGive --model once for each table, in order."
        )
    firsts = [Path(model) for model in models[::folds]]
    names = [path.name if path.is_dir() else path.stem for path in firsts]
    names = names if len({*names, COLOUR, BLANK, ""}) == len(names) + 3 else [path.as_posix() for path in firsts]
    if len(set(names)) < len(names):
        raise MvsError("One --model is given twice.\nRemove one.")
    loaded = [
        FolderStainer(Path(model))
        if model != "demo" and Path(model).is_dir()
        else ModelStainer(load_model(model), backend)
        for model in models
    ]
    return [dict(zip(names, loaded[fold::folds], strict=True)) for fold in range(folds)]


def _score_slides(
    slides: Sequence[AnnotatedSlide], given: Given, expect: Path, notes: list[str]
) -> dict[str, list[SlideScore]]:
    scores = {}
    for name, stainer in given.items():
        if not isinstance(stainer, ModelStainer):
            raise MvsError(f"{stainer.folder} holds predictions for pairs alone.\nScore the slides with model files.")
        expected = read_expectations(expect, stainer.markers)
        check_classes(slides, expected)
        scores[name] = [score_slide(slide, stainer, expected) for slide in slides]
        for score in scores[name]:
            if not score.leaks:
                raise MvsError(
                    f"{score.slide.annotations} marks no tissue both where a marker belongs and where it does not.\n"
                    "Draw both kinds of region on that slide, or leave it out."
                )
            notes += [
                f"{name} gives no {leak.marker} on {score.slide.he.name} where it belongs, so it has no leak figure."
                for leak in score.leaks
                if math.isnan(leak.share)
            ]
    return scores


def _lab_shift(
    name: str, first: ModelStainer, folds: Sequence[Fold], slides: Sequence[AnnotatedSlide], scored: Sequence[str]
) -> Figures:
    """Pooled over each fold's own model and regions, and over the slides."""
    count = math.ceil(MOST_FIELDS / max(1, len(slides)))
    movement = movement_of(first, (field for slide in slides for field in fields_of(slide, first, count)))
    for fold in folds:
        if isinstance(stainer := fold.given[name], ModelStainer) and stainer.markers == first.markers:
            movement += movement_of(stainer, fold.fields(stainer.model.card.colour))
    shifts = dict(zip(map(str.casefold, first.markers), movement.shift, strict=True))
    markers = scored or first.markers
    return figures_of({"lab_shift": np.array([shifts[marker.casefold()] for marker in markers])}, markers)


def _write_tables(
    folder: Path, figures: Mapping[str, Figures], on_pairs: PairScores, on_slides: Mapping[str, Sequence[SlideScore]]
) -> None:
    tables: dict[str, Sequence[Mapping[str, object]]] = {
        _METRICS: [line for name, each in figures.items() for line in _lines(name, each)],
        _REGIONS: on_pairs.region_lines,
        _GROUPS: [
            {"column": column, "group": group} | line
            for (column, group), of_group in on_pairs.groups.items()
            for name, each in of_group.items()
            for line in _lines(name, each)
        ],
        _LEAKS: [
            {"model": name, "he": score.slide.he.name, "marker": leak.marker, "class": leak.kind}
            | {"mean_there": leak.absent, "mean_where_present": leak.present, "leak": leak.share}
            for name, scores in on_slides.items()
            for score in scores
            for leak in score.leaks
        ],
    }
    for name, lines in tables.items():
        if lines or name == _METRICS:
            write_table(folder / name, lines)


def _lines(name: str, figures: Figures) -> list[dict[str, object]]:
    return [{"model": name, "marker": key[0], "metric": key[1], "value": value} for key, value in figures.items()]


def _store(name: str, stainer: ModelStainer, fold: Fold | None, figures: Mapping[str, Figures]) -> list[str]:
    """Returns a note of what had to go from the card."""
    card = stainer.model.card
    new = Validation()
    spelt = {marker.casefold(): marker for marker in card.marker_names}
    for prefix, source in (("", name), ("colour_", COLOUR)):
        for (marker, metric), value in figures.get(source, {}).items():
            if marker.casefold() in spelt:
                new.setdefault(prefix + metric, {})[spelt[marker.casefold()]] = value
    if fold and fold.fits_thresholds:
        fitted = fold.thresholds[name]
        for metric, thresholds in ((THRESHOLD, fitted.virtual), (REAL_THRESHOLD, fitted.real)):
            for real, threshold in zip(fold.markers, thresholds, strict=True):
                if not np.isnan(threshold):
                    own = card.markers[stainer.row_of(real)]
                    new.setdefault(metric, {})[own.name] = float(rescaled(np.array(threshold), real, own))
    validation, dropped = merged(card.validation, new)
    store_validation(stainer.model.file, validation, card.appearance or (fold.appearance_for(card) if fold else None))
    if not dropped:
        return []
    return [f"The card of {name} has lost {', '.join(dropped)}, which described figures or thresholds now replaced."]
