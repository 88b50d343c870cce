"""Scoring models, or other tools' predictions, on a split of pairs and on annotated slides."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from multivstain.analysis.evaluation.fold import Fold, Given, read_fold
from multivstain.analysis.evaluation.intervals import Figures
from multivstain.analysis.evaluation.lab_shift import lab_shift
from multivstain.analysis.evaluation.leaks import (
    EXAMPLE,
    AnnotatedSlide,
    SlideScore,
    check_classes,
    list_annotated,
    read_expectations,
    score_slide,
    worst_leaks,
)
from multivstain.analysis.evaluation.pair_scores import PairScores, score_pairs, with_shared_markers
from multivstain.analysis.evaluation.report import write_page
from multivstain.analysis.evaluation.storing import store_in_card
from multivstain.analysis.predictors import BLANK, COLOUR, FolderStainer, ModelStainer
from multivstain.errors import MvsError, check_choice
from multivstain.files import PathLike
from multivstain.pairs import SPLITS
from multivstain.runtime.model import load_model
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
    paths = [Path(tables)] if isinstance(tables, str | os.PathLike) else [Path(table) for table in tables]
    if store and (split == "train" or "demo" in map(str, models)):
        raise MvsError(
            "--store keeps held-out figures, in a model file of your own.\nGive a file, and another --split."
        )
    _check_fit_together(paths, slides, expect, about_pairs=bool(by or nuclear or split != "test"))
    annotated = list_annotated(slides, annotations)
    inputs = [*paths, *map(Path, slides)]
    with staged(folder, [_METRICS, _GROUPS, _REGIONS, _LEAKS, _PAGE], overwrite=overwrite, inputs=inputs) as scratch:
        given = _stainers(models, max(1, len(paths)), backend)
        folds = [read_fold(path, split, given[index], nuclear) for index, path in enumerate(paths)]
        on_slides = _score_slides(annotated, given[0], Path(expect), notes) if expect else {}
        on_pairs = PairScores()
        if folds:
            folds = with_shared_markers(folds, notes)
            on_pairs = score_pairs(folds, split, by, notes, fid=fid, progress=progress)
        figures = {name: dict(of_stainer) for name, of_stainer in on_pairs.figures.items()}
        for name, stainer in given[0].items():
            if isinstance(stainer, ModelStainer):
                figures.setdefault(name, {})
                figures[name] |= lab_shift(name, stainer, folds, annotated)
                figures[name] |= worst_leaks(on_slides.get(name, []))
        notes = list(dict.fromkeys(notes))
        _write_tables(scratch, figures, on_pairs, on_slides)
        write_page(scratch / _PAGE, split, on_pairs, on_slides, figures, notes)
    if store:
        notes += _store(given, folds, on_pairs, figures)
    scores = {name: _by_marker(of_stainer) for name, of_stainer in figures.items()}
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


def _stainers(models: Sequence[PathLike], fold_count: int, backend: str) -> list[Given]:
    """Those of each fold. `models` holds all of one method's, and then all of the next one's."""
    if not models or len(models) % fold_count:
        raise MvsError(
            f"There are {len(models)} models for {fold_count} tables.\nGive --model once for each table, in order."
        )
    names = _method_names([Path(model) for model in models[::fold_count]])
    loaded = [_load_stainer(model, backend) for model in models]
    return [dict(zip(names, loaded[fold::fold_count], strict=True)) for fold in range(fold_count)]


def _method_names(first_models: Sequence[Path]) -> list[str]:
    """A method is named after its first model, by the whole path if short names would not tell them apart."""
    names = [path.name if path.is_dir() else path.stem for path in first_models]
    if len(set(names)) < len(names) or set(names) & {COLOUR, BLANK, ""}:
        names = [path.as_posix() for path in first_models]
    if len(set(names)) < len(names):
        raise MvsError("One --model is given twice.\nRemove one.")
    return names


def _load_stainer(model: PathLike, backend: str) -> ModelStainer | FolderStainer:
    if model != "demo" and Path(model).is_dir():
        return FolderStainer(Path(model))
    return ModelStainer(load_model(model), backend)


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


def _write_tables(
    folder: Path, figures: Mapping[str, Figures], on_pairs: PairScores, on_slides: Mapping[str, Sequence[SlideScore]]
) -> None:
    write_table(folder / _METRICS, _figure_lines(figures))
    optional = {
        _REGIONS: on_pairs.region_lines,
        _GROUPS: _group_lines(on_pairs),
        _LEAKS: _leak_lines(on_slides),
    }
    for name, lines in optional.items():
        if lines:
            write_table(folder / name, lines)


def _figure_lines(figures: Mapping[str, Figures]) -> list[dict[str, object]]:
    return [
        {"model": name, "marker": marker, "metric": metric, "value": value}
        for name, of_stainer in figures.items()
        for (marker, metric), value in of_stainer.items()
    ]


def _group_lines(on_pairs: PairScores) -> list[dict[str, object]]:
    return [
        {"column": column, "group": group, **line}
        for (column, group), figures in on_pairs.groups.items()
        for line in _figure_lines(figures)
    ]


def _leak_lines(on_slides: Mapping[str, Sequence[SlideScore]]) -> list[dict[str, object]]:
    return [
        {
            "model": name,
            "he": score.slide.he.name,
            "marker": leak.marker,
            "class": leak.kind,
            "mean_there": leak.absent,
            "mean_where_present": leak.present,
            "leak": leak.share,
        }
        for name, scores in on_slides.items()
        for score in scores
        for leak in score.leaks
    ]


def _store(
    given: Sequence[Given], folds: Sequence[Fold], on_pairs: PairScores, figures: Mapping[str, Figures]
) -> list[str]:
    """Each model gets the pooled figures, and the thresholds of its own fold. Returns notes for the user."""
    notes = []
    for index, stainers in enumerate(given):
        fold = folds[index] if folds else None
        for name, stainer in stainers.items():
            if isinstance(stainer, ModelStainer):
                thresholds = on_pairs.thresholds[index][name] if fold else None
                notes += store_in_card(name, stainer, figures, fold, thresholds)
    return notes


def _by_marker(figures: Figures) -> dict[str, dict[str, float]]:
    nested: dict[str, dict[str, float]] = {}
    for (marker, metric), value in figures.items():
        nested.setdefault(marker, {})[metric] = value
    return nested
