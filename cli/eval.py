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
        lines += [f"{title} of {model}: {', '.join(parts)}" for title, parts in _in_words(markers).items() if parts]
    return Outcome(result, "\n".join([*lines, f"Wrote {result.metrics} and {result.report}."]))


def _in_words(markers: dict[str, dict[str, float]]) -> dict[str, list[str]]:
    def each_with(metric: str) -> list[tuple[str, dict[str, float]]]:
        return [(marker, each) for marker, each in markers.items() if metric in each]

    return {
        "Pearson r": [f"{marker} {each['pearson']:.3f}" for marker, each in each_with("pearson")],
        "Median r within a region": [
            f"{marker} {each['pearson_median']:.2f} ({each['pearson_q1']:.2f} to {each['pearson_q3']:.2f})"
            for marker, each in each_with("pearson_median")
        ],
        "Lab shift": [f"{marker} {each['lab_shift']:.2f}" for marker, each in each_with("lab_shift")],
        "Leaks": [
            f"{marker} in {metric.removeprefix('leak_in_')} {value:.3f}"
            for marker, each in markers.items()
            for metric, value in each.items()
            if metric.startswith("leak_in_")
        ],
    }
