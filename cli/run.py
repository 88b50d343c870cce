"""mvs-run."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from multivstain.cli.common import Outcome, command, one_of, overwrite_option
from multivstain.cli.stopping import stopped_at_once

if TYPE_CHECKING:
    from multivstain.runtime.cohort.task import Result


@command
@click.argument("slides", metavar="SLIDE|FOLDER|TABLE.csv...", nargs=-1, required=True)
@click.option("--model", required=True, metavar="FILE|demo", help="A file from mvs-export, or the demo model.")
@click.option("-o", "--out", required=True, metavar="FILE|DIR/", help="The .ome.tif file to write, or a folder.")
@click.option("--mpp", type=float, help="A slide's µm per pixel. Among many, only for those that state no sound size.")
@click.option("--markers", metavar="A,B", help="Write only these markers.")
@click.option("--dtype", type=one_of("uint8", "uint16", "float32"), default="uint8")
@click.option("--tissue", type=one_of("auto", "all"), default="auto", help="Skip glass, or stain everything.")
@click.option("--roi", metavar="FILE.geojson", help="Stain only inside these QuPath annotations.")
@click.option(
    "--backend",
    type=one_of("auto", "cpu", "cuda", "tensorrt", "torch"),
    default="auto",
    help="All but cpu need an NVIDIA GPU.",
)
@click.option("--devices", metavar="0,1", default="0", help="The GPUs to spread each slide over.")
@click.option(
    "--decode", type=one_of("auto", "cpu"), default="auto", help="Decode JPEG on the GPU where possible, or never."
)
@click.option("--tile", type=int, metavar="PX", help="A window's side; smaller takes less memory and more time.")
@click.option("--blend", type=int, metavar="PX", help="Overlap to feather, for a model without exact context.")
@click.option("--skip-stain-check", is_flag=True, help="Stain a slide even if it does not look like H&E.")
@click.option("--scheduler", metavar="ADDRESS|FILE.json", help="Hand the slides to this Dask scheduler's workers.")
@overwrite_option
def main(slides: tuple[str, ...], model: str, out: str, **options: Any) -> Outcome:
    """Predict protein markers for each H&E slide, as a pyramidal OME-TIFF. For research, not diagnosis.

    Repeat the command to go on after an interruption: finished slides are skipped.
    """

    def work() -> list[Result]:
        from multivstain.runtime.cohort.running import stain_cohort

        return stain_cohort(slides, model, out, progress=True, **options)

    results = stopped_at_once(work)
    sound = [result for result in results if result.summary]
    # A case's folder nearly always holds immunostains. They are a problem only if there is nothing else.
    passed_over = [result for result in results if result.state == "passed over"] if sound else []
    problems = [result.reason for result in results if not result.summary and result not in passed_over]

    lines = [_in_words(result) for result in sound]
    lines += [f"Passed over {result.slide}, which looks like an immunostain." for result in passed_over]
    if len(results) > 1:
        counts = Counter(result.state for result in results)
        states = ", ".join(f"{count} {state}" for state, count in counts.items())
        lines.append(f"{states}: see mvs-summary.csv in {out}.")
    return Outcome({"slides": [_flattened(result) for result in results]}, "\n".join(lines), problems=problems)


def _in_words(result: Result) -> str:
    summary = result.summary
    assert summary is not None
    if result.state != "stained":
        return f"{summary.output} is up to date."
    return (
        f"Wrote {summary.output}: {', '.join(summary.markers)} predicted over {summary.stained_mm2:.2f} mm², "
        f"in {summary.seconds:.1f} s on {summary.backend}."
    )


def _flattened(result: Result) -> dict[str, Any]:
    """A result's fields beside its summary's. Where both have a field, the result's holds."""
    fields = asdict(result)
    summary: dict[str, Any] = fields.pop("summary") or {}
    return summary | fields
