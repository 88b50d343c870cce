"""Replacing a set of files in a folder together, and removing only those that a record shows to be ours."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from multivstain.files import check_replaceable, file_digest, writing
from multivstain.locks import claimed

log = logging.getLogger(__name__)


@contextmanager
def staged(folder: Path, patterns: Sequence[str], *, overwrite: bool, inputs: Iterable[Path]) -> Iterator[Path]:
    """Yield a scratch folder. If the block succeeds, its files that match `patterns` move into `folder`.

    They take the place of those that the last such block wrote. One that someone has changed since is not removed.
    The first pattern names one file. It goes first and arrives last, so it never describes a mix of old and new.
    """
    main = patterns[0]
    protected = {path.resolve() for path in inputs}

    def check(names: Iterable[str]) -> None:
        for path in (folder / name for name in names):
            check_replaceable(path, overwrite=overwrite, inputs=[path] if path.resolve() in protected else [])

    # Its name is fixed, so that what a killed run left is cleared by the next.
    scratch = folder / f".partial-{main}"
    with claimed(folder / main), writing(folder):
        earlier = _read_record(folder, main)
        check(name for name in _matching(folder, patterns) if name in earlier or name in patterns)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
            written = {name: file_digest(scratch / name) for name in _matching(scratch, patterns)}
            check(written)
            _clear(folder, patterns, written, earlier)
            _record_path(folder, main).write_bytes(msgspec.json.encode(written))
            for name in reversed(written):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).replace(folder / name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def is_as_written(folder: Path, main: str, name: str) -> bool:
    """Whether that file is still what `staged` wrote, with `main` as its first pattern."""
    return (folder / name).is_file() and _read_record(folder, main).get(name) == file_digest(folder / name)


def _clear(folder: Path, patterns: Sequence[str], written: dict[str, str], earlier: dict[str, str]) -> None:
    """Remove the files that are about to be replaced, and those of the earlier run that nobody has changed."""
    kept = []
    for name in _matching(folder, patterns):
        if name in written or (name in earlier and earlier[name] == file_digest(folder / name)):
            (folder / name).unlink()
        else:
            kept.append(name)
    if kept:
        more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
        log.warning("Left alone, although not of this run: %s%s.", folder / kept[0], more)


def _matching(root: Path, patterns: Sequence[str]) -> list[str]:
    paths = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return [path.relative_to(root).as_posix() for path in paths if path.name in patterns or path.is_file()]


def _record_path(folder: Path, main: str) -> Path:
    return folder / f".mvs-wrote-{main}.json"


def _read_record(folder: Path, main: str) -> dict[str, str]:
    """Each file's digest, by its name. Without a sound record, nothing counts as ours."""
    try:
        return msgspec.json.decode(_record_path(folder, main).read_bytes(), type=dict[str, str])
    except OSError, msgspec.DecodeError:
        return {}
