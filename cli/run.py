"""mvs-run."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from multivstain.cli.common import Outcome, command, one_of, overwrite_option
from multivstain.cli.stopping import stopped_at_once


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

    def work() -> Any:
        from multivstain.runtime.cohort.running import stain_cohort

        return stain_cohort(slides, model, out, progress=True, **options)

    results = stopped_at_once(work)
    lines = [
        f"Wrote {made.output}: {', '.join(made.markers)} predicted over {made.stained_mm2:.2f} mm², "
        f"in {made.seconds:.1f} s on {made.backend}."
        if result.state == "stained"
        else f"{made.output} is up to date."
        for result in results
        if (made := result.summary)
    ]
    if len(results) > 1:
        states = ", ".join(f"{count} {state}" for state, count in Counter(each.state for each in results).items())
        lines.append(f"{states}: see mvs-summary.csv in {out}.")
    flat = [(own.pop("summary") or {}) | own for own in map(asdict, results)]
    # A case's folder nearly always holds immunostains. They are a problem only if there is nothing else.
    passed_over = [result for result in results if result.state == "passed over" and any(r.summary for r in results)]
    lines[-1:-1] = [f"Passed over {result.slide}, which looks like an immunostain." for result in passed_over]
    problems = [result.reason for result in results if not result.summary and result not in passed_over]
    return Outcome({"slides": flat}, "\n".join(lines), problems=problems)
