"""mvs-view."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command


@command
@click.argument("stain", metavar="STAIN.ome.tif|COHORT/|TABLE.csv", type=Path)
@click.option("--he", type=Path, metavar="SLIDE", help="The slide that the stain was made from.")
@click.option("--analysis", type=Path, metavar="DIR", help="The folder that mvs-analyze wrote, to see the cells.")
@click.option("--model", metavar="FILE|demo", help="The stain's model, if mvs-eval has stored figures in it since.")
@click.option(
    "-o",
    "--out",
    type=Path,
    metavar="DIR",
    help="The folder for what you draw and set.  [default: review/ in the analysis]",
)
@click.option("--port", type=int, default=0, show_default="any free one", help="Fix it for an SSH tunnel.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def main(stain: Path, no_browser: bool, **options: Any) -> Outcome:
    """Show a STAIN beside its H&E, with its cells, in the browser. For research, not diagnosis.

    Only this machine can reach it, and only with the address that is printed. Stop it with Ctrl-C.
    """
    from multivstain.analysis.viewer.viewing import view

    with view(stain, **options, browser=not no_browser) as viewer, suppress(KeyboardInterrupt):
        as_json = click.get_current_context().params["as_json"]
        click.echo(json.dumps({"url": viewer.url}) if as_json else viewer.url)
        click.echo("Open that address in a browser. Stop the viewer with Ctrl-C.", err=True)
        while True:
            time.sleep(1)
    # The address is all the output, and has been printed.
    raise click.exceptions.Exit
