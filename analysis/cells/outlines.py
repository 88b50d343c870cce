"""Many small polygons, each with any number of corners, in a few arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from multivstain.analysis.cells.stars import DIRECTIONS, RAYS, Points, Stars

Indices = NDArray[np.intp]
# One number for both axes, or one each for x and y.
Factor = float | tuple[float, float] | NDArray[np.float64]

# Work on corners is done for about this many at a time, which keeps it in the processor's cache.
_CORNERS_AT_A_TIME = 8192


@dataclass(frozen=True)
class Outlines:
    """Polygon i has the corners `anchors[i] + offsets[starts[i] : starts[i + 1]]`. One without corners is unknown."""

    anchors: Points
    offsets: NDArray[np.float32]
    starts: Indices

    @classmethod
    def of_stars(cls, stars: Stars) -> Outlines:
        offsets = stars.radii[..., None] * DIRECTIONS.astype(np.float32)
        return cls(stars.centres, offsets.reshape(-1, 2), np.arange(len(stars) + 1) * RAYS)

    @classmethod
    def of_corners(cls, corners: Points, counts: ArrayLike) -> Outlines:
        """Each is anchored at its centroid, or at its first corner if it has no area."""
        starts = _starts(counts)
        known = np.diff(starts) > 0
        anchors = np.full((len(known), 2), np.nan)
        anchors[known] = corners[starts[:-1][known]]
        owners = np.repeat(np.arange(len(known)), np.diff(starts))
        rough = cls(anchors, (corners - anchors[owners]).astype(np.float32), starts)
        anchors = rough.centroids()
        return cls(anchors, (corners - anchors[owners]).astype(np.float32), starts)

    @classmethod
    def unknown(cls, anchors: Points) -> Outlines:
        return cls(anchors, np.empty((0, 2), np.float32), np.zeros(len(anchors) + 1, np.intp))

    @classmethod
    def joined(cls, parts: Sequence[Outlines]) -> Outlines:
        parts = [cls.unknown(np.empty((0, 2))), *parts]
        anchors = np.concatenate([part.anchors for part in parts])
        offsets = np.concatenate([part.offsets for part in parts])
        return cls(anchors, offsets, _starts(np.concatenate([part.counts for part in parts])))

    def centroids(self) -> Points:
        """That of an outline without area is its anchor."""
        here, ahead, twice_area = self._triangles()
        totals = 3 * self._summed(twice_area)
        moments = np.column_stack([self._summed(twice_area * each) for each in (here + ahead).T])
        return np.asarray(self.anchors + moments / np.where(totals, totals, np.inf)[:, None])

    def __len__(self) -> int:
        return len(self.anchors)

    def __getitem__(self, which: Any) -> Outlines:
        firsts = self.starts[:-1][which]
        counts = self.starts[1:][which] - firsts
        starts = _starts(counts)
        taken = np.repeat(firsts - starts[:-1], counts)
        taken += np.arange(starts[-1])
        return Outlines(self.anchors[which], self.offsets.take(taken, axis=0), starts)

    @property
    def counts(self) -> Indices:
        return np.diff(self.starts)

    @property
    def owners(self) -> Indices:
        """Each corner's polygon."""
        return np.repeat(np.arange(len(self)), self.counts)

    @property
    def following(self) -> Indices:
        """Each corner's next one, around its polygon."""
        ahead = np.arange(1, len(self.offsets) + 1)
        known = self.counts > 0
        ahead[self.starts[1:][known] - 1] = self.starts[:-1][known]
        return ahead

    def corners(self) -> Points:
        return np.repeat(self.anchors, self.counts, axis=0) + self.offsets

    def rings(self, scale: Factor = 1) -> tuple[Points, Indices]:
        """The corners times `scale`, with each polygon's first repeated at its end, and where each polygon starts."""
        corners = self.corners() * scale
        closed = np.insert(corners, self.starts[1:], corners[self.starts[:-1]], axis=0)
        return closed, self.starts + np.arange(len(self.starts))

    def polygons(self) -> NDArray[np.object_]:
        """For shapely. All must be known."""
        corners, starts = self.rings()
        return np.asarray(
            shapely.from_ragged_array(shapely.GeometryType.POLYGON, corners, (starts, np.arange(len(starts))))
        )

    def placed(self, scale: Factor, shift: Factor = 0) -> Outlines:
        """Scaled, and then shifted."""
        return Outlines(self.anchors * scale + shift, self.offsets * np.asarray(scale, np.float32), self.starts)

    def replaced(self, which: Indices, others: Outlines) -> Outlines:
        if len(which) == len(self) and np.array_equal(which, np.arange(len(self))):
            return others
        order = np.arange(len(self))
        order[which] = len(self) + np.arange(len(others))
        return Outlines.joined([self, others])[order] if len(which) else self

    def areas(self) -> NDArray[np.float32]:
        areas = np.zeros(len(self), np.float32)
        for which in self._parts(np.arange(len(self))):
            part = self[which]
            areas[which] = np.abs(part._summed(part._triangles()[2])) / 2
        return areas

    def as_stars(self, centres: Points) -> Stars:
        """As seen from `centres`. An unknown one has no radius."""
        radii = np.zeros((len(self), RAYS), np.float32)
        counts = self.counts
        by_count = np.argsort(counts, kind="stable")
        for which in self._parts(by_count[counts[by_count] > 0]):
            # A polygon with fewer corners than the others repeats its last.
            steps = np.minimum(np.arange(counts[which].max()), counts[which, None] - 1)
            corners = self.offsets[self.starts[which, None] + steps]
            seen_from = (centres[which] - self.anchors[which]).astype(np.float32)
            radii[which] = Stars.around(seen_from, corners).radii
        return Stars(centres, radii)

    def _parts(self, which: Indices) -> Iterator[Indices]:
        shares = np.cumsum(self.counts[which]) // _CORNERS_AT_A_TIME
        return (part for part in np.split(which, np.flatnonzero(np.diff(shares)) + 1) if len(part))

    def _triangles(self) -> tuple[Points, Points, NDArray[np.float64]]:
        """Each side's two ends, and twice the signed area between it and the anchor."""
        here = self.offsets.astype(np.float64)
        ahead = here[self.following]
        return here, ahead, here[:, 0] * ahead[:, 1] - here[:, 1] * ahead[:, 0]

    def _summed(self, by_corner: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.bincount(self.owners, by_corner, len(self)), np.float64)


def _starts(counts: ArrayLike) -> Indices:
    return np.concatenate([[0], np.cumsum(np.asarray(counts, np.intp))]).astype(np.intp)
