"""mvs-train."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from multivstain.cli.common import Outcome, command, one_of, overwrite_option
from multivstain.train.settings import Settings, option_of, read_settings


def setting_options(function: Callable[..., Outcome]) -> Callable[..., Outcome]:
    """An option for each setting. One that is not given stays None, and so leaves the file or the preset its say."""
    for field in reversed(msgspec.structs.fields(Settings)):
        kind, meta = get_args(field.type)
        option, default = option_of(field.name), "by method" if field.default is None else field.default
        text = meta.description + ("" if kind is bool or default == "" else f"  [default: {default}]")
        if kind is bool:
            function = click.option(option, is_flag=True, default=None, help=text)(function)
        else:
            function = click.option(option, type=one_of(*get_args(kind)) if get_args(kind) else kind, help=text)(
                function
            )
    return function


@command
@click.argument("pairs", type=Path)
@click.option("-o", "--out", type=Path, default="run", help="The folder for best.pt and last.pt.")
@click.option("--config", type=Path, help="A TOML file of settings. Options override it.")
@setting_options
@click.option("--note", default="", help="A statement for the model's card and every stain it makes.")
@click.option("--resume", is_flag=True, help="Go on with the run in the folder, with the settings that it kept.")
@overwrite_option
def main(
    pairs: Path, out: Path, config: Path | None, note: str, resume: bool, overwrite: bool, **given: Any
) -> Outcome:
    """Train a translator on PAIRS, a CSV table with the columns he, protein and patient.

    A run that was stopped or killed goes on when the command is repeated.
    """
    from multivstain.train.loop import train
    from multivstain.train.run_folder import RunFolder

    if resume and config is None and RunFolder(out).settings.exists():
        config = RunFolder(out).settings
    settings = read_settings(config, **{name: value for name, value in given.items() if value is not None})
    result = train(pairs, out, settings, note=note, overwrite=overwrite, resume=resume, progress=True)
    scores = ", ".join(f"{name} {r:.3f}" for name, r in result.validation_pearson.items())
    text = f"Wrote {result.best} (step {result.best_step}; validation r: {scores}) and {result.last}."
    if os.environ.get("RANK", "0") != "0":
        # Under torchrun, the first process speaks for all.
        raise click.exceptions.Exit
    return Outcome(result, text)


if __name__ == "__main__":
    main()
