"""Outlines as stars: a centre, and the distance from it to the edge in each of 16 directions. All lengths are µm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from multivstain.geometry import Rect

# Rows of (x, y), from the image's corner.
Points = NDArray[np.float64]
Radii = NDArray[np.float32]

RAYS = 16
_ANGLES = np.arange(RAYS) * (2 * np.pi / RAYS)
DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])

# Tables give positions to 0.01 µm.
ROUNDING_UM = 0.02
# A star that an image's edge cuts needs some room around its centre.
_FROM_EDGE_UM = 0.25
# A cell reaches this far beyond its nucleus, unless it meets another.
CYTOPLASM_UM = 2.5
# Neighbours stay this far from the line between them, so that rounding their corners cannot make them overlap.
_CLEARANCE_UM = 0.02
# The line between two cells is at least this share of the way from either centre.
_LEAST_SHARE = 0.2
# A cell has about six neighbours. A limit keeps the work in proportion where a file piles its cells up.
_MOST_NEIGHBOURS = 14


@dataclass(frozen=True)
class Stars:
    centres: Points
    radii: Radii

    @classmethod
    def discs(cls, centres: Points, radius_um: float) -> Stars:
        return cls(centres, np.full((len(centres), RAYS), radius_um, np.float32))

    @classmethod
    def joined(cls, parts: Sequence[Stars]) -> Stars:
        parts = [cls.discs(np.empty((0, 2)), 0), *parts]
        return cls(np.concatenate([part.centres for part in parts]), np.concatenate([part.radii for part in parts]))

    @classmethod
    def around(cls, centres: NDArray[Any], corners: NDArray[np.floating]) -> Stars:
        """Each ray ends where it last leaves its polygon. `corners` is polygons × corners × 2."""
        start = (corners - centres[:, None])[:, None]
        edge = np.roll(start, -1, axis=2) - start
        ray = DIRECTIONS[:, None].astype(start.dtype)
        with np.errstate(divide="ignore", invalid="ignore"):
            slant = _cross(ray, edge)
            along_ray = _cross(start, edge) / slant
            along_edge = _cross(start, ray) / slant
        # A ray through a corner must not slip between its two edges.
        is_hit = np.abs(along_edge - 0.5) <= 0.5 + 1e-4
        return cls(centres, np.where(is_hit, along_ray, 0).max(axis=2, initial=0).astype(np.float32))

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, which: Any) -> Stars:
        return Stars(self.centres[which], self.radii[which])

    def moved(self, dx: float, dy: float) -> Stars:
        return Stars(self.centres + np.array([dx, dy]), self.radii)

    def corners(self) -> NDArray[np.float64]:
        """Stars × rays × 2."""
        return np.asarray(self.centres[:, None] + self.radii[..., None] * DIRECTIONS)

    def radii_towards(self, which: NDArray[np.intp], offsets: Points) -> Radii:
        """The radius of each star in `which`, along the ray that is nearest to its offset."""
        rays = np.rint(np.arctan2(offsets[:, 1], offsets[:, 0]) * (RAYS / (2 * np.pi))).astype(int) % RAYS
        return np.asarray(self.radii[which, rays])

    def cut_to(self, size_um: Points) -> Stars:
        """Their parts inside an image of this width and height."""
        centres = self.centres.clip(_FROM_EDGE_UM, size_um - _FROM_EDGE_UM)
        radii = self.radii.copy()
        reach = radii.max(axis=1, initial=0)[:, None]
        cut = ((centres < reach) | (centres > size_um - reach)).any(axis=1)
        room = np.where(DIRECTIONS > 0, size_um - centres[cut, None], centres[cut, None])
        radii[cut] = np.minimum(radii[cut], (room / np.abs(DIRECTIONS).clip(min=1e-9)).min(axis=2))
        return Stars(centres, radii)

    def near_pairs(self, margin_um: float = 0) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Every two stars that could touch if both were wider by the margin. The first has the lower index."""
        reach = self.radii.max(axis=1, initial=0) + margin_um
        bound = 2 * float(reach.max(initial=0))
        _, nearest = scipy.spatial.KDTree(self.centres).query(
            self.centres, _MOST_NEIGHBOURS + 1, distance_upper_bound=bound
        )
        one, rank = np.nonzero(nearest < len(self))
        other = nearest[one, rank]
        # Most pairs are found from both ends.
        keys = np.sort((np.minimum(one, other) * len(self) + np.maximum(one, other))[one != other])
        first, second = np.divmod(keys[np.diff(keys, prepend=-1) > 0], max(1, len(self)))
        is_near = np.hypot(*(self.centres[second] - self.centres[first]).T) < reach[first] + reach[second]
        return first[is_near], second[is_near]


def with_cytoplasm(nuclei: Stars) -> tuple[Stars, Stars]:
    """The nuclei and their cells. Each keeps to its own side of a line between it and each neighbour."""
    first, second = nuclei.near_pairs(CYTOPLASM_UM)
    offsets = nuclei.centres[second] - nuclei.centres[first]
    distances = np.hypot(*offsets.T).clip(min=1e-9)
    gaps = distances - nuclei.radii_towards(first, offsets) - nuclei.radii_towards(second, -offsets)
    halfway = nuclei.radii_towards(first, offsets) + gaps / 2
    shares = (halfway / distances).clip(_LEAST_SHARE, 1 - _LEAST_SHARE)

    # A ray meets a line at the line's distance over the cosine between them. The inverse of that needs no special case.
    normals = (offsets / distances[:, None]).astype(np.float32)
    to_first, to_second = ((share * distances - _CLEARANCE_UM).clip(min=1e-3) for share in (shares, 1 - shares))
    inverse_radii = np.ascontiguousarray(1 / (nuclei.radii.T + np.float32(CYTOPLASM_UM)))
    for inverses, direction in zip(inverse_radii, DIRECTIONS.astype(np.float32), strict=True):
        cosines = normals[:, 0] * direction[0] + normals[:, 1] * direction[1]
        np.maximum.at(inverses, first, cosines / to_first.astype(np.float32))
        np.maximum.at(inverses, second, -cosines / to_second.astype(np.float32))
    cell_radii = np.ascontiguousarray(1 / inverse_radii.T)
    return Stars(nuclei.centres, np.minimum(nuclei.radii, cell_radii)), Stars(nuclei.centres, cell_radii)


def moved_inside(centres: Points, bounds: Rect, mpp: tuple[float, float]) -> Points:
    """The centre of a nucleus that the image's edge cuts may lie just past it."""
    return np.asarray(centres.clip(0, np.multiply([bounds.width, bounds.height], mpp) - ROUNDING_UM))


def _cross(a: NDArray[np.floating], b: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.asarray(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
