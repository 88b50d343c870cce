"""What every command shares: `--json`, `--overwrite`, logging, and errors without a traceback."""

import functools
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from multivstain import MvsError, __version__


class Outcome(NamedTuple):
    """A command's result, for `--json`, and the same in words."""

    result: object
    text: str
    failed: bool = False


# What the extras train and analysis install. Each holds all that its commands import.
_OPTIONAL = {
    *("filelock", "huggingface_hub", "jinja2", "matplotlib", "readimc", "safetensors", "scipy", "skimage"),
    *("tensorboard", "timm", "torch"),
}

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what is already there.")


def names(text: str) -> list[str]:
    if not (found := [name.strip() for name in text.split(",") if name.strip()]):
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
        import msgspec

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
            if error.name not in _OPTIONAL:
                raise
            extra = "analysis" if ".eval" in function.__module__ else "train"
            raise click.ClickException(
                f'This command needs {error.name}.\nIn the project\'s folder, run: pip install ".[{extra}]"'
            ) from error
        click.echo(msgspec.json.encode(outcome.result, enc_hook=str) if as_json else outcome.text)
        if outcome.failed:
            sys.exit(1)

    # Help lists the command's own options before the two shared ones.
    run.params = run.params[2:] + run.params[:2]
    return run


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)
