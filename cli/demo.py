"""mvs-demo."""

from pathlib import Path

import click

from multivstain.cli.common import Outcome, command, overwrite_option


@command
@click.option("-o", "--out", type=Path, default="demo-output", help="The folder to write to.")
@overwrite_option
def main(out: Path, overwrite: bool) -> Outcome:
    """Generate an H&E slide, stain it with the demo model, and draw a preview."""
    from multivstain.runtime.demo import run_demo

    demo = run_demo(out, overwrite=overwrite)
    return Outcome(demo, f"Slide:   {demo.stain.slide}\nStain:   {demo.stain.output}\nPreview: {demo.preview}")
