"""Turning the objects in another program's file into cells, each of them once."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.outlines import Factor, Outlines

Ring = Sequence[Sequence[float]]

# What an object's class says that it is.
_CELL, _NUCLEUS, _BODY, _NO_CELL = range(4)
# A body whose middle is this near to a nucleus is the same cell.
_NUCLEUS_TO_MIDDLE_UM = 10
_BODIES_TO_TRY = 4
# Lists of more would live long enough to keep Python's garbage collector busy.
_OBJECTS_AT_A_TIME = 200
_PAIRED_AT_A_TIME = 50_000


class Found(NamedTuple):
    """One object, in the file's own units. Without a `centre`, it has an outline."""

    id: str
    class_name: str
    centre: Sequence[float] | None
    nucleus: Ring = ()
    body: Ring = ()


def gathered(objects: Iterable[Found], scale: Factor = 1) -> Cells:
    """InstanSeg gives a cell's nucleus and its body as two objects, and overlapping tiles give one cell twice."""
    remaining = (each for each in objects if _meaning(each.class_name) != _NO_CELL)
    parts = batched(remaining, _OBJECTS_AT_A_TIME, strict=False)
    cells = Cells.joined([_as_cells(part).placed(scale) for part in parts])
    meanings = np.fromiter(map(_meaning, cells.classes), np.uint8, len(cells))
    cells.classes[meanings != _CELL] = ""
    is_kept = np.ones(len(cells), bool)
    nuclei = np.flatnonzero(meanings == _NUCLEUS)
    bodies = np.flatnonzero(meanings == _BODY)
    if len(nuclei) and len(bodies) and np.isfinite(cells.centres).all():
        to_nucleus_um, _ = KDTree(cells.centres[nuclei]).query(cells.centres[bodies])
        is_kept[bodies] = to_nucleus_um > _NUCLEUS_TO_MIDDLE_UM
        paired, their_bodies = _bodies_around(cells, nuclei, bodies[cells.bodies.counts[bodies] > 0])
        is_kept[their_bodies] = False
        cells = replace(cells, bodies=cells.bodies.replaced(paired, cells.bodies[their_bodies]))
    # As complex numbers, points are sorted far more quickly than as rows.
    _, firsts = np.unique(cells.centres[is_kept].round(2) @ (1, 1j), return_index=True)
    is_first = np.zeros(len(cells), bool)
    is_first[np.flatnonzero(is_kept)[firsts]] = True
    return cells.where(is_first)


@lru_cache(maxsize=1024)
def _meaning(class_name: str) -> int:
    name = class_name.strip().casefold()
    if name.endswith("*") or name.startswith("subcellular"):
        return _NO_CELL
    return {"nuclei": _NUCLEUS, "nucleus": _NUCLEUS, "cells": _BODY, "cell": _BODY}.get(name, _CELL)


def _as_cells(objects: Sequence[Found]) -> Cells:
    rings = [_nucleus_and_body(each) for each in objects]
    nuclei, bodies = (_as_outlines(column) for column in zip(*rings, strict=True))
    centres = np.where(nuclei.counts[:, None], nuclei.anchors, bodies.anchors)
    for index, each in enumerate(objects):
        # An outline of under three corners only marks a place.
        if each.centre is not None or not (rings[index][0] or rings[index][1]):
            centres[index] = each.centre or (each.nucleus or each.body)[0][:2]
    ids = np.array([each.id for each in objects], object)
    classes = np.array([sys.intern(str(each.class_name)) for each in objects], object)
    return Cells(ids, classes, centres, nuclei, bodies)


def _nucleus_and_body(found: Found) -> tuple[Ring, Ring]:
    nucleus = _opened(found.nucleus)
    body = _opened(found.body)
    meaning = _meaning(found.class_name)
    if meaning == _CELL or (nucleus and body):
        return nucleus, body
    return (nucleus or body, ()) if meaning == _NUCLEUS else ((), nucleus or body)


def _opened(ring: Ring) -> Ring:
    """Without the repeat of its first corner."""
    corners = ring[:-1] if ring and ring[0] == ring[-1] else ring
    return corners if len(corners) >= 3 else ()


def _as_outlines(rings: Sequence[Ring]) -> Outlines:
    counts = list(map(len, rings))
    numbers = np.fromiter(chain.from_iterable(chain.from_iterable(rings)), np.float64)
    if len(numbers) != 2 * sum(counts):
        numbers = np.array([corner[:2] for ring in rings for corner in ring], np.float64)
    return Outlines.of_corners(numbers.reshape(sum(counts), 2), counts)


def _bodies_around(cells: Cells, nuclei: NDArray[np.intp], bodies: NDArray[np.intp]) -> tuple[Any, Any]:
    """The nuclei whose centre lies in a body, and those bodies. Each body goes to one nucleus."""
    if not len(bodies):
        return bodies, bodies
    ranks = range(1, min(_BODIES_TO_TRY, len(bodies)) + 1)
    _, nearest = KDTree(cells.centres[bodies]).query(cells.centres[nuclei], ranks)
    chosen = np.full(len(nuclei), -1)
    for candidates in bodies[nearest].T:
        waiting = np.flatnonzero(chosen < 0)
        for part in np.array_split(waiting, len(waiting) // _PAIRED_AT_A_TIME + 1) if len(waiting) else ():
            holds = shapely.contains_xy(cells.bodies[candidates[part]].polygons(), cells.centres[nuclei[part]])
            chosen[part[holds]] = candidates[part[holds]]
    found, firsts = np.unique(chosen, return_index=True)
    return nuclei[firsts[found >= 0]], found[found >= 0]
