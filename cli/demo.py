"""mvs-demo."""

import shlex
import sys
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
    # The viewer lies beside this command, which need not be on the path.
    viewer = shlex.join(
        map(str, [Path(sys.argv[0]).with_name("mvs-view"), demo.stain.output, "--he", demo.stain.slide])
    )
    files = f"Slide:   {demo.stain.slide}\nStain:   {demo.stain.output}\nPreview: {demo.preview}"
    return Outcome(demo, f"{files}\nTo open it in the viewer, run:\n  {viewer}")
