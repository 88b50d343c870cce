"""Reading a settings file as editors save it."""

import tomllib
from pathlib import Path
from typing import Any

import msgspec

from multivstain.errors import MvsError
from multivstain.limits import MOST_SETTINGS_BYTES
from multivstain.tables import plain_name


def read_toml(path: Path) -> dict[str, Any]:
    """The keys come back in lower case, with underscores between words."""
    try:
        if path.stat().st_size > MOST_SETTINGS_BYTES:
            raise MvsError(
                f"{path} has over {MOST_SETTINGS_BYTES:,} bytes, and so is no file of settings.\nCheck the path."
            )
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MvsError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from error
    except UnicodeDecodeError as error:
        raise MvsError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from error
    except RecursionError as error:
        raise MvsError(f"{path} nests its brackets too deeply.\nWrite one key = value a line.") from error
    except tomllib.TOMLDecodeError as error:
        raise MvsError(
            f"{path} is not TOML: {error}.\n"
            "Write one key = value a line, with decimal points, and text and paths in 'single quotes'."
        ) from error
    return plain_keys(values, path)


def plain_keys(values: dict[str, Any], source: object) -> dict[str, Any]:
    plain = {plain_name(key): value for key, value in values.items()}
    if len(plain) < len(values):
        raise MvsError(f"{source} gives one setting twice, in different spellings.\nRemove one.")
    return plain


def as_struct[T](values: dict[str, Any], kind: type[T], *, source: str) -> T:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(field.name for field in msgspec.structs.fields(kind))  # type: ignore[arg-type]
        raise MvsError(f"{source}: {error}.\nCorrect it. The settings are {known}.") from error
