"""mvs-eval-ihc."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from multivstain.cli.common import Outcome, command, one_of, overwrite_option


def stain_and_numbers(count: int) -> Callable[[str], tuple[str, list[int]]]:
    """The type of an option such as dab=120,80,40, which has `count` numbers."""

    def parse(text: str) -> tuple[str, list[int]]:
        stain, _, numbers = text.partition("=")
        parts = numbers.split(",")
        if len(parts) != count:
            raise ValueError(f"write a stain, =, and {count} whole numbers between commas")
        return stain.strip().casefold(), list(map(int, parts))

    return parse


@command
@click.argument("real", type=Path)
@click.argument("virtual", type=Path)
@click.option("-o", "--out", type=Path, help="A folder for each pair's scores and pictures.")
@click.option("--mpp", type=float, help="µm per pixel, where the files do not state it.")
@click.option("--control", type=Path, help="A serial section, to align and score beside the virtual stain.")
@click.option("--preset", type=one_of("pin4", "h-dab"), default="pin4")
@click.option(
    "--colour",
    "colours",
    type=stain_and_numbers(3),
    multiple=True,
    metavar="STAIN=R,G,B",
    help="The colour that nuclei, amacr, basal or dab starts from.",
)
@click.option(
    "--sample",
    "samples",
    type=stain_and_numbers(2),
    multiple=True,
    metavar="STAIN=X,Y",
    help="Take that colour at this pixel of REAL instead.",
)
@overwrite_option
def main(real: Path, virtual: Path, out: Path | None, colours: Any, samples: Any, **options: Any) -> Outcome:
    """Score a VIRTUAL PIN-4 or DAB stain against the REAL one: two images, or two folders of same-named ones."""
    from multivstain.analysis.ihc.compare import compare_ihc

    result = compare_ihc(real, virtual, out, colours=dict(colours), samples=dict(samples), **options, progress=True)
    return Outcome(result, _as_table(result))


def _as_table(result: dict[str, Any]) -> str:
    """A line for each stain's overlap, precision and recall, with the control's beside the virtual stain's."""
    columns = {"virtual": result}
    if "control" in result:
        columns["control"] = result["control"]
    lines = [_line("", columns)]
    for key in result:
        stain = key.split("_")[0]
        if stain in result["colours"] and key.endswith(("_jaccard", "_precision", "_recall")):
            values = [scores.get(key) for scores in columns.values()]
            lines.append(_line(key, ["undefined" if value is None else f"{value:.3f}" for value in values]))
    return "\n".join(lines)


def _line(title: str, cells: Iterable[str]) -> str:
    return f"{title:<18}" + "".join(f"{cell:>11}" for cell in cells)
