"""mvs-eval."""

from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, names, one_of, overwrite_option


@command
@click.argument("pairs", type=Path, nargs=-1, required=True)
@click.option(
    "--model",
    "models",
    multiple=True,
    required=True,
    metavar="FILE|demo|FOLDER",
    help="A model, or a folder of any tool's predictions. Repeat it to compare.",
)
@click.option("-o", "--out", type=Path, default="eval", help="The folder for metrics.csv and report.html.")
@click.option("--split", type=one_of("test", "valid", "train", "all"), default="test")
@click.option("--by", multiple=True, metavar="COLUMN", help="Also score each group in this column of PAIRS.")
@click.option("--nuclear", type=names, metavar="A,B", help="The channels to find real cells in.  [default: DNA, DAPI]")
@click.option("--fid/--no-fid", default=True, help="FID and KID, which take longest.")
@click.option("--store", is_flag=True, help="Write the figures and thresholds into each model's card.")
@click.option("--backend", type=one_of("auto", "cpu", "cuda", "tensorrt", "torch"), default="auto")
@overwrite_option
def main(pairs: tuple[Path, ...], models: tuple[str, ...], out: Path, **options: Any) -> Outcome:
    """Score virtual stains on PAIRS, the table that mvs-train reads.

    Several tables are folds, and are pooled: give one --model for each, in the same order.
    """
    from multivstain.analysis.evaluation import evaluate

    result = evaluate(pairs, models, out, **options, progress=True)
    lines = list(result.notes)
    for model, markers in result.scores.items():
        if scores := [f"{marker} {each['pearson']:.3f}" for marker, each in markers.items() if "pearson" in each]:
            lines.append(f"Pearson r of {model}: {', '.join(scores)}")
    return Outcome(result, "\n".join([*lines, f"Wrote {result.metrics} and {result.report}."]))
