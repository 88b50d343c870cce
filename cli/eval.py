"""mvs-eval."""

from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, names, one_of, overwrite_option


@command
@click.argument("data", type=Path, nargs=-1, required=True)
@click.option(
    "--model",
    "models",
    multiple=True,
    required=True,
    metavar="FILE|demo|FOLDER",
    help="A model, or a folder of any tool's predictions. Repeat it to compare.",
)
@click.option("-o", "--out", type=Path, default="eval", help="The folder for metrics.csv and report.html.")
@click.option("--expect", type=Path, metavar="FILE.toml", help="In which classes of annotation each marker belongs.")
@click.option("--annotations", type=Path, metavar="FILE.geojson", help="Those of one slide.  [default: beside it]")
@click.option("--split", type=one_of("test", "valid", "train", "all"), default="test")
@click.option("--by", multiple=True, metavar="COLUMN", help="Also score each group in this column of PAIRS.")
@click.option("--nuclear", type=names, metavar="A,B", help="The channels to find real cells in.  [default: DNA, DAPI]")
@click.option("--fid/--no-fid", default=True, help="FID and KID, which take longest.")
@click.option("--store", is_flag=True, help="Write the figures and thresholds into each model's card.")
@click.option("--backend", type=one_of("auto", "cpu", "cuda", "tensorrt", "torch"), default="auto")
@overwrite_option
def main(data: tuple[Path, ...], models: tuple[str, ...], out: Path, **options: Any) -> Outcome:
    """Score virtual stains on DATA: the table of pairs that mvs-train reads, annotated H&E slides, or both.

    Several tables of pairs are folds, and are pooled: give one --model for each, in the same order.
    Slides need --expect, and their annotations in NAME.geojson beside them, or a table with he and annotations.
    """
    from multivstain.analysis.evaluation.run import evaluate
    from multivstain.pairs import pairs_and_slides

    pairs, slides = pairs_and_slides(data, expects_slides=bool(options["expect"]))
    result = evaluate(pairs, models, out, slides=slides, **options, progress=True)
    lines = list(result.notes)
    for model, markers in result.scores.items():
        for title, figures in _in_words(markers).items():
            if figures:
                lines.append(f"{title} of {model}: {', '.join(figures)}")
    lines.append(f"Wrote {result.metrics} and {result.report}.")
    return Outcome(result, "\n".join(lines))


def _in_words(markers: dict[str, dict[str, float]]) -> dict[str, list[str]]:
    """The main figures of one model, by their title, from each marker's scores."""
    pearson = []
    medians = []
    shifts = []
    leaks = []
    for marker, scores in markers.items():
        if "pearson" in scores:
            pearson.append(f"{marker} {scores['pearson']:.3f}")
        if "pearson_median" in scores:
            quartiles = f"{scores['pearson_q1']:.2f} to {scores['pearson_q3']:.2f}"
            medians.append(f"{marker} {scores['pearson_median']:.2f} ({quartiles})")
        if "lab_shift" in scores:
            shifts.append(f"{marker} {scores['lab_shift']:.2f}")
        for metric, value in scores.items():
            if metric.startswith("leak_in_"):
                leaks.append(f"{marker} in {metric.removeprefix('leak_in_')} {value:.3f}")
    return {"Pearson r": pearson, "Median r within a region": medians, "Lab shift": shifts, "Leaks": leaks}
