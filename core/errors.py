"""The errors that a user can act on. Each message says what is wrong, and how to fix it."""

from collections.abc import Sequence


class MvsError(Exception):
    """An input, an option or the machine prevents the job."""


class SlideError(MvsError):
    """An image is unreadable or damaged, or its pixel size is unusable."""


class ImmunostainError(SlideError):
    """A slide is sound, but is an immunostain and not H&E."""


class ModelError(MvsError):
    """A model or checkpoint is unreadable, or computes something other than it should."""


class BackendError(MvsError):
    """An inference back end is absent, or does not reproduce the model's reference."""


class ExistsError(MvsError):
    """An output is already there, and may not be replaced."""


class BusyError(MvsError):
    """Another process is writing the same output."""


def check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise MvsError(f"--{option} is {value!r}.\nChoose from {', '.join(choices)}.")


def printable(value: object) -> str:
    """A file's name need not be UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()


def in_words(error: Exception, subject: object) -> str:
    """A message for any error that working on `subject` met."""
    if isinstance(error, MvsError):
        return printable(error)
    if isinstance(error, MemoryError):
        return f"Out of memory on {printable(subject)}.\nClose other programs, or work in smaller pieces."
    return printable(
        f"Unexpected {type(error).__name__} on {subject}: {error}.\nTry again, and report it if it recurs."
    )
