"""mvs-run."""

from typing import Any

import click

from multivstain.cli.common import Outcome, command, one_of, overwrite_option


@command
@click.argument("slides", metavar="SLIDE...", nargs=-1, required=True)
@click.option("--model", required=True, metavar="FILE|demo", help="A file from mvs-export, or the demo model.")
@click.option("-o", "--out", required=True, metavar="FILE|DIR/", help="The .ome.tif file to write, or a folder.")
@click.option("--mpp", type=float, help="The slide's µm per pixel, where its own is missing or wrong.")
@click.option("--markers", metavar="A,B", help="Write only these markers.")
@click.option("--dtype", type=one_of("uint8", "uint16", "float32"), default="uint8")
@click.option("--tissue", type=one_of("auto", "all"), default="auto", help="Skip glass, or stain everything.")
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
@overwrite_option
def main(slides: tuple[str, ...], model: str, out: str, **options: Any) -> Outcome:
    """Predict protein markers for each H&E SLIDE, as a pyramidal OME-TIFF. For research, not diagnosis."""
    from multivstain.runtime.staining import stain_all

    results = stain_all(slides, model, out, progress=True, **options)
    return Outcome(
        {"slides": results},
        "\n".join(
            f"Wrote {result.output}: {', '.join(result.markers)} predicted over {result.stained_mm2:.2f} mm², "
            f"in {result.seconds:.1f} s on {result.backend}."
            for result in results
        ),
    )
