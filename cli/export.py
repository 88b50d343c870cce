"""mvs-export."""

from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, one_of, overwrite_option


@command
@click.argument("checkpoint", type=Path, required=False)
@click.option("-o", "--out", type=Path, required=True, help="The .onnx file to write.")
@click.option(
    "--from",
    "published",
    type=one_of("gigatime", "gigatime-flash", "rosie"),
    help="CHECKPOINT holds this published stainer's weights. Without CHECKPOINT, they are downloaded.",
)
@click.option(
    "--card", type=Path, metavar="FILE.toml", help="Describes CHECKPOINT, if that is another program's .onnx or .pt2."
)
@click.option(
    "--output-mpp",
    type=float,
    metavar="UM",
    help="The stain's pixel size, for another program's network.  [default: 1, or its own for an .onnx]",
)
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
    help="Pixels read around each window. With too few for exact seams, they are blended.  [default: exact]",
)
@click.option("--tensorrt", is_flag=True, help="Also build an engine for this machine's GPU, beside the ONNX file.")
@overwrite_option
def main(checkpoint: Path | None, out: Path, **options: Any) -> Outcome:
    """Turn a CHECKPOINT from mvs-train, or another program's network, into one ONNX file for mvs-run, and check it."""
    from multivstain.export.exporting import export

    result = export(checkpoint, out, **options)
    text = f"Wrote {result.model} and {result.engine}." if result.engine else f"Wrote {result.model}."
    if result.float32_error is not None:
        half = "" if result.float16_error is None else f", and {result.float16_error:.2f} in float16"
        text += f" It differs from the checkpoint by at most {result.float32_error:.3f} of 255 in float32{half}."
    else:
        text += f" It gives {len(result.markers)} markers, in pixels of {result.output_mpp:g} µm.\n{result.statement}"
    return Outcome(result, text)
