"""What every command shares: `--json`, `--overwrite`, logging, and errors without a traceback."""

import functools
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from multivstain import MvsError, __version__
from multivstain.errors import printable


class Outcome(NamedTuple):
    """A command's result, for `--json`, and the same in words."""

    result: object
    text: str
    failed: bool = False
    # Each goes to standard error, and makes the command fail.
    problems: Sequence[str] = ()


# What the extras install. Each holds all that its commands import.
_OPTIONAL = {
    *("anndata", "bokeh", "distributed", "h5py", "huggingface_hub", "jinja2", "matplotlib", "pandas", "readimc"),
    *("onnxscript", "safetensors", "scipy", "skimage", "tensorboard", "timm", "torch"),
    *("lazyslide_models", "orjson", "tomli_w", "torchvision", "tornado"),
}
_EXTRA_OF_COMMAND = {"run": "cluster", "eval": "analysis", "eval_ihc": "analysis", "analyze": "cells", "view": "cells"}

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what is already there.")


def names(text: str) -> list[str]:
    """The type of an option that takes names between commas."""
    found = [name.strip() for name in text.split(",") if name.strip()]
    if not found:
        raise ValueError("it names nothing")
    return found


def one_of(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def command(function: Callable[..., Outcome]) -> click.Command:
    """Make a command of a function that carries its own options."""

    @click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
    @click.option("--json", "as_json", is_flag=True, help="Print a JSON summary on standard output.")
    @click.version_option(__version__)
    @functools.wraps(function)
    def run(*, as_json: bool, **options: Any) -> None:
        log = logging.getLogger("multivstain")
        log.handlers = [_AboveTheBar()]
        log.setLevel(logging.INFO)
        # A scheduler's SIGTERM cleans up as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            outcome = function(**options)
        except MvsError as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException("Out of memory.\nClose other programs, or work in smaller pieces.") from error
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in _OPTIONAL:
                raise
            command_name = function.__module__.rpartition(".")[2]
            extra = "published" if options.get("published") else _EXTRA_OF_COMMAND.get(command_name, "train")
            raise click.ClickException(
                f'This command needs {error.name}.\nIn the project\'s folder, run: pip install ".[{extra}]"'
            ) from error
        _print(outcome, as_json=as_json)
        if outcome.failed or outcome.problems:
            sys.exit(1)

    # Help lists the command's own options before the two shared ones.
    run.params = run.params[2:] + run.params[:2]
    return run


def _print(outcome: Outcome, *, as_json: bool) -> None:
    import msgspec

    for problem in dict.fromkeys(outcome.problems):
        click.echo(f"Error: {problem}", err=True)
    if as_json:
        click.echo(msgspec.json.encode(outcome.result, enc_hook=printable))
    elif outcome.text:
        click.echo(printable(outcome.text))


class _AboveTheBar(logging.Handler):
    """Writes log lines to standard error without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)
