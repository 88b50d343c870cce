"""Writing files so that, under their final names, they are always whole."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from multivstain.errors import ExistsError, MvsError

PathLike = str | os.PathLike[str]


def file_digest(path: Path) -> str:
    """The first 16 hexadecimal digits of the file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def bare_name(path: Path) -> str:
    """Without its ending, which for an OME-TIFF has two parts."""
    return re.sub(r"(?i)(?<=.)\.ome$", "", path.stem)


def check_replaceable(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    if not path.exists():
        return
    if path.is_dir():
        raise MvsError(f"{path} is a folder.\nGive the name of a file to write.")
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise MvsError(f"{path} is an input of this job, and is never replaced.\nChoose another output name.")
    if not overwrite:
        raise ExistsError(f"{path} already exists.\nChoose another name, or pass --overwrite to replace it.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report any error of the system inside the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise MvsError(
            f"Cannot write {path}: {error.strerror or error}.\nChoose a writable folder with enough space."
        ) from error


def partial_of(path: Path) -> Path:
    """What an interrupted, resumable writing of `path` leaves."""
    return path.with_name(f"{path.name}.partial")


@contextmanager
def written_whole(
    path: Path, *, overwrite: bool, inputs: Iterable[Path] = (), resumable: bool = False
) -> Iterator[Path]:
    """Yield a temporary file beside `path`, and rename it to `path` if the block succeeds.

    A `resumable` one always has the same name, so the caller must have claimed `path`. It outlives an interruption.
    """
    check_replaceable(path, overwrite=overwrite, inputs=inputs)
    base = path if resumable else path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    partial = partial_of(base)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        inherited = partial.exists()
        partial.touch(exist_ok=resumable)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            # Another job may have finished under this name in the meantime.
            check_replaceable(path, overwrite=overwrite)
            partial.replace(path)
        except BaseException as error:
            # A slip in the second command must not cost what the first had done. But a full disk needs the space.
            is_kept = (inherited and not isinstance(error, OSError)) or isinstance(error, KeyboardInterrupt)
            if not (resumable and is_kept):
                partial.unlink(missing_ok=True)
            raise
