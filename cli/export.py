"""mvs-export."""

from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, one_of, overwrite_option


@command
@click.argument("checkpoint", type=Path)
@click.option("-o", "--out", type=Path, required=True, help="The .onnx file to write.")
@click.option(
    "--precision",
    type=one_of("fp32", "fp16"),
    default="fp32",
    help="How the weights are stored; fp16 halves the file.",
)
@click.option(
    "--context",
    type=int,
    metavar="PX",
    help="Pixels read around each window. Below 512, seams are blended instead of exact.  [default: exact]",
)
@click.option("--tensorrt", is_flag=True, help="Also build an engine for this machine's GPU, beside the ONNX file.")
@overwrite_option
def main(checkpoint: Path, out: Path, **options: Any) -> Outcome:
    """Turn a CHECKPOINT from mvs-train into one ONNX file for mvs-run, and check it."""
    from multivstain.export.exporting import export

    result = export(checkpoint, out, **options)
    return Outcome(
        result,
        (
            f"Wrote {result.model}{f' and {result.engine}' if result.engine else ''}. "
            f"It differs from the checkpoint by at most {result.float32_error:.3f} of 255 "
            f"in float32, and {result.float16_error:.2f} in float16."
        ),
    )
