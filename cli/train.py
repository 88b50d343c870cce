"""mvs-train."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from multivstain import MvsError
from multivstain.cli.common import Outcome, command, one_of, overwrite_option
from multivstain.train.settings import Settings, option_of, read_settings


def setting_options(function: Callable[..., Outcome]) -> Callable[..., Outcome]:
    """An option for each setting. One that is not given stays None, and so leaves the file or the preset its say."""
    for field in reversed(msgspec.structs.fields(Settings)):
        function = _option_for(field)(function)
    return function


def _option_for(field: msgspec.structs.FieldInfo) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
    kind, meta = get_args(field.type)
    name = option_of(field.name)
    if kind is bool:
        return click.option(name, is_flag=True, default=None, help=meta.description)
    default = "by method" if field.default is None else field.default
    text = meta.description if default == "" else f"{meta.description}  [default: {default}]"
    choices = get_args(kind)
    return click.option(name, type=one_of(*choices) if choices else kind, help=text)


@command
@click.argument("data", type=Path, nargs=-1, required=True)
@click.option("-o", "--out", type=Path, default="run", help="The folder for best.pt and last.pt.")
@click.option("--config", type=Path, help="A TOML file of settings. Options override it.")
@setting_options
@click.option("--note", default="", help="A statement for the model's card and every stain it makes.")
@click.option("--resume", is_flag=True, help="Go on with the run in the folder, with the settings that it kept.")
@overwrite_option
def main(
    data: tuple[Path, ...], out: Path, config: Path | None, note: str, resume: bool, overwrite: bool, **given: Any
) -> Outcome:
    """Train a translator on DATA: a CSV table of pairs, with the columns he, protein and patient.

    With --teacher, DATA also names H&E slides, folders or tables of them, and the pairs may be left out.
    A run that was stopped or killed goes on when the command is repeated.
    """
    from multivstain.pairs import pairs_and_slides
    from multivstain.train.loop import train
    from multivstain.train.run_folder import RunFolder

    recorded = RunFolder(out).settings
    if resume and config is None and recorded.exists():
        config = recorded
    settings = read_settings(config, **{name: value for name, value in given.items() if value is not None})
    would_replace_config = config is not None and not resume and config.resolve() == recorded.resolve()
    if would_replace_config and settings != read_settings(config):
        raise MvsError(
            f"{config} is an input, and is where this run would record its other settings.\n"
            "Put the options into the file, or choose another folder."
        )
    tables, slides = pairs_and_slides(data, expects_slides=bool(settings.teacher))
    if len(tables) > 1:
        raise MvsError(f"{tables[0]} and {tables[1]} are both taken for pairs.\nJoin them into one table.")
    pairs = tables[0] if tables else None
    result = train(pairs, out, settings, slides=slides, note=note, overwrite=overwrite, resume=resume, progress=True)
    figures = {"validation r": result.validation_pearson, "r with the teacher": result.agreement}
    scores = [f"{title}: {_by_marker(pearson)}" for title, pearson in figures.items() if pearson]
    text = f"Wrote {result.best} (step {result.best_step}; {'; '.join(scores)}) and {result.last}."
    if os.environ.get("RANK", "0") != "0":
        # Under torchrun, the first process speaks for all.
        raise click.exceptions.Exit
    return Outcome(result, text)


def _by_marker(pearson: dict[str, float]) -> str:
    return ", ".join(f"{marker} {r:.3f}" for marker, r in pearson.items())


if __name__ == "__main__":
    main()
