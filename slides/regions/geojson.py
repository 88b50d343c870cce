"""Reading JSON of any size piece by piece, and the features of QuPath's GeoJSON."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np

from multivstain.errors import MvsError
from multivstain.limits import MOST_NESTING

CELL_TYPES = ("cell", "detection")
# Our own collections start with this member, which gives the width and height of their pixels.
PIXEL_SIZE = "pixel_size_um"

# QuPath writes these for a missing measurement, and JSON has no such words.
_NOT_FINITE = re.compile(rb"(?<![^:\[,\s])(?:NaN|-?Infinity)(?=\s*[,\]}])")
_ESCAPED = re.compile(rb"\\.")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int32)
_LONGEST_WORD = 64


class _Checked:
    """A file as strict JSON. Deep nesting and long outlines are refused before the parser spends memory on them."""

    def __init__(self, file: IO[bytes], path: Path, most_vertices: int | None) -> None:
        self._file = file
        self._path = path
        self._most_vertices = most_vertices
        self._held = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        self._depth = 0
        self._quotes = 0
        self._vertices = 0

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        chunk = self._whole_words(size)
        self._check_structure(chunk)
        return _NOT_FINITE.sub(b"null", chunk) if b"NaN" in chunk or b"Infinity" in chunk else chunk

    def _whole_words(self, size: int) -> bytes:
        """The next chunk. It ends at a comma or a bracket, so that a word such as NaN is never cut in two."""
        fresh = self._file.read(size)
        chunk = self._held + fresh
        last = max(chunk.rfind(mark, -_LONGEST_WORD) for mark in b",]}")
        end = last + 1 if fresh and last >= 0 else len(chunk)
        self._held = chunk[end:]
        return chunk[:end]

    def _check_structure(self, chunk: bytes) -> None:
        structure = _ESCAPED.sub(b"", chunk).translate(None, _NOT_STRUCTURE)
        if not structure:
            return
        marks = np.frombuffer(structure, np.uint8)
        quotes = self._quotes + np.cumsum(marks == ord('"'))
        is_outside_string = quotes % 2 == 0
        depths = self._depth + np.cumsum(_DEPTH_STEPS[marks] * is_outside_string)
        self._quotes = int(quotes[-1])
        self._depth = int(depths[-1])
        if depths.max() > MOST_NESTING:
            raise MvsError(
                f"{self._path} nests its brackets over {MOST_NESTING} deep, which is the limit.\nExport it again."
            )
        self._vertices = 0 if b"{" in structure else self._vertices + structure.count(b"[")
        if self._most_vertices and self._vertices > self._most_vertices:
            raise too_many_vertices(self._path, self._most_vertices)


def too_many_vertices(path: Path, most: int) -> MvsError:
    return MvsError(
        f"{path} has over {most:,} vertices, which is the limit.\n"
        "In QuPath, use Objects > Annotations > Simplify shape."
    )


@contextmanager
def json_stream(path: Path, expected: str, *, most_vertices: int | None = None) -> Iterator[Any]:
    """For ijson. What goes wrong inside the block is taken to show that the file is not the `expected` kind."""
    try:
        with path.open("rb") as file:
            yield _Checked(file, path, most_vertices)
    except OSError as error:
        raise MvsError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from error
    except (ijson.JSONError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise MvsError(
            f"{path} is not {expected} in UTF-8, or is cut short.\nIn QuPath, use File > Export objects as GeoJSON."
        ) from error


def features_prefix(path: Path, expected: str) -> str | None:
    """Where the features are: in a list, a collection, or alone. None for JSON of another kind."""
    with json_stream(path, expected) as stream:
        for prefix, event, value in ijson.parse(stream):
            if not prefix and event == "start_array":
                return "item"
            if not prefix and event == "map_key":
                if value in ("features", "geometry", "coordinates"):
                    return "features.item" if value == "features" else ""
                if value in ("nuc", "mag", "cells") or value.isdigit():
                    break
    return None


def stated_pixel_size(path: Path, expected: str) -> tuple[float, float] | None:
    with json_stream(path, expected) as stream:
        events = ijson.parse(stream, use_float=True)
        for prefix, event, _ in events:
            if event != "start_array":
                continue
            if prefix != PIXEL_SIZE:
                return None
            _, _, width_um = next(events)
            _, _, height_um = next(events)
            return float(width_um), float(height_um)
    return None


def object_type(feature: Any, default: str) -> str:
    """QuPath 0.3 spelt the key in another way, and 0.2 gave only a class name as the id."""
    properties = feature.get("properties") or {}
    if stated := properties.get("objectType") or properties.get("object_type"):
        return str(stated).lower()
    oldest = re.fullmatch(r"Path(\w+)Object", str(feature.get("id")))
    return oldest[1].lower() if oldest else default


def class_of(feature: Any) -> str:
    """With a colon between the parts of a derived class."""
    given = (feature.get("properties") or {}).get("classification") or ""
    if isinstance(given, dict):
        given = given.get("name") or given.get("names") or ""
    return ":".join(map(str, given)) if isinstance(given, list) else str(given)
