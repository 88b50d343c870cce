"""Writing files so that, under their final names, they are always whole."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from multivstain.errors import MvsError

PathLike = str | os.PathLike[str]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def check_replaceable(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    if not path.exists():
        return
    if path.is_dir():
        raise MvsError(f"{path} is a folder.\nGive the name of a file to write.")
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise MvsError(f"{path} is an input of this job, and is never replaced.\nChoose another output name.")
    if not overwrite:
        raise MvsError(f"{path} already exists.\nChoose another name, or pass --overwrite to replace it.")


@contextmanager
def written_whole(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary file beside `path`, and rename it to `path` if the block succeeds."""
    check_replaceable(path, overwrite=overwrite, inputs=inputs)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            # Another job may have finished under this name in the meantime.
            check_replaceable(path, overwrite=overwrite)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise MvsError(
            f"Cannot write {path}: {error.strerror or error}.\nChoose a writable folder with enough space."
        ) from error


@contextmanager
def staged(folder: Path, patterns: Iterable[str], *, overwrite: bool, inputs: Iterable[Path]) -> Iterator[Path]:
    """Yield a scratch folder. If the block succeeds, its files that match `patterns` replace those in `folder`.

    The first pattern's files go first and arrive last, so they never describe a mixture of old and new.
    """
    patterns, protected = list(patterns), {path.resolve() for path in inputs}

    def matching(root: Path) -> list[Path]:
        return [path for pattern in patterns for path in sorted(root.glob(pattern))]

    for path in matching(folder):
        check_replaceable(path, overwrite=overwrite, inputs=[path] if path.resolve() in protected else [])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)
            for path in matching(folder):
                path.unlink()
            for path in reversed(matching(Path(scratch))):
                target = folder / path.relative_to(scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
    except OSError as error:
        raise MvsError(f"Cannot write to {folder}: {error}.\nChoose a writable folder with enough space.") from error
