"""mvs-prepare."""

from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, names, one_of, overwrite_option


@command
@click.argument("table", type=Path)
@click.option("-o", "--out", type=Path, default="data", help="The folder to write.")
@click.option(
    "--list", "listing", is_flag=True, help="Only write tables to fill in. TABLE may be an IMC file or folder."
)
@click.option("--panel", type=Path, help="A table with the columns channel (the metal tag), name and perhaps keep.")
@click.option("--markers", type=names, metavar="A,B", help="The markers to learn.  [default: all that are kept]")
@click.option("--nuclear", type=names, metavar="A,B", help="The channels to align by.  [default: DNA, DAPI, iridium]")
@click.option("--channels", type=names, metavar="A,B", help="Every channel, in order, of files that name none.")
@click.option("--scaled", is_flag=True, help="The values are already scaled: leave them as they are.")
@click.option(
    "--colour", type=one_of("raw", "srgb"), default="raw", help="srgb applies each H&E's embedded ICC profile."
)
@click.option("--folds", type=int, metavar="K", help="Cross-validate by patient, each fold with its own statistics.")
@click.option("--seed", default=0, help="For the split.")
@click.option(
    "--histoplexer",
    type=(Path, Path),
    metavar="HE_FOLDER IMC_FOLDER",
    help="HistoPlexer's two folders of .npy files. TABLE is then its split file.",
)
@overwrite_option
def main(table: Path, out: Path, listing: bool, **options: Any) -> Outcome:
    """Align, scale and split the regions in TABLE, a CSV with the columns he, imc and patient, for mvs-train."""
    if listing:
        from multivstain.train.prepare.listing import list_acquisitions

        wanted = {name: options[name] for name in ("panel", "channels", "overwrite")}
        listed = list_acquisitions(table, out, **wanted, progress=True)
        return Outcome(
            listed,
            f"Found {listed.count} acquisitions. Fill in he and patient in {listed.acquisitions}, and name and keep in "
            f"{listed.channels}. Then give those as TABLE and --panel.",
        )
    from multivstain.train.prepare.preparing import prepare

    result = prepare(table, out, **options, progress=True)
    lines = [f"Accepted {result.accepted} regions, and set aside {len(result.set_aside)}: see {result.alignment}."]
    lines += [f"Wrote {path}." for path in result.tables]
    if not result.tables:
        lines.append("There is nothing to train on. Check he_mpp, or add hints.")
    return Outcome(result, "\n".join(lines), failed=not result.tables)
