"""Cells, each with a name, a centre and two outlines. All lengths are µm from the image's corner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.outlines import Factor, Outlines
from multivstain.analysis.cells.stars import Points, Stars, with_cytoplasm

Texts = NDArray[np.object_]

# A cell that is known only by its centre is given a nucleus of this radius.
_ASSUMED_RADIUS_UM = 2.5


@dataclass(frozen=True)
class Cells:
    """`classes` are those that another program gave. Until `completed`, an id may be empty and an outline unknown."""

    ids: Texts
    classes: Texts
    centres: Points
    nuclei: Outlines
    bodies: Outlines

    @classmethod
    def at(cls, centres: Points) -> Cells:
        unknown = Outlines.unknown(centres)
        return cls(no_texts(len(centres)), no_texts(len(centres)), centres, unknown, unknown)

    @classmethod
    def around(cls, nuclei: Stars) -> Cells:
        """Complete ones."""
        inner, outer = map(Outlines.of_stars, with_cytoplasm(nuclei))
        return replace(cls.at(inner.centroids()), nuclei=inner, bodies=outer)._named()

    @classmethod
    def joined(cls, parts: Sequence[Cells]) -> Cells:
        parts = [cls.at(np.empty((0, 2))), *parts]
        return cls(
            ids=np.concatenate([part.ids for part in parts]),
            classes=np.concatenate([part.classes for part in parts]),
            centres=np.concatenate([part.centres for part in parts]),
            nuclei=Outlines.joined([part.nuclei for part in parts]),
            bodies=Outlines.joined([part.bodies for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, which: Any) -> Cells:
        return Cells(self.ids[which], self.classes[which], self.centres[which], self.nuclei[which], self.bodies[which])

    def where(self, flags: NDArray[np.bool_]) -> Cells:
        return self if flags.all() else self[flags]

    def placed(self, scale: Factor, shift: Factor = 0) -> Cells:
        """Scaled, and then shifted."""
        nuclei, bodies = (each.placed(scale, shift) for each in (self.nuclei, self.bodies))
        return replace(self, centres=self.centres * scale + shift, nuclei=nuclei, bodies=bodies)

    def completed(self) -> Cells:
        """What is known stays as it is. A body that is not known is grown around the nucleus, as the detector's are."""
        lacks_nucleus = self.nuclei.counts == 0
        lacks_body = self.bodies.counts == 0
        if not (lacks_nucleus | lacks_body).any():
            return self._named()
        # A known body takes part as a large nucleus, so that its neighbours keep clear of it.
        radii = self.nuclei.replaced(*self._known_bodies()).as_stars(self.centres).radii
        radii[lacks_nucleus & lacks_body] = _ASSUMED_RADIUS_UM
        inner, outer = with_cytoplasm(Stars(self.centres, radii))
        assumed = Stars(self.centres, inner.radii.clip(0.01, _ASSUMED_RADIUS_UM))
        nuclei = self.nuclei.replaced(np.flatnonzero(lacks_nucleus), Outlines.of_stars(assumed[lacks_nucleus]))
        bodies = self.bodies.replaced(np.flatnonzero(lacks_body), Outlines.of_stars(outer[lacks_body]))
        return replace(self, nuclei=nuclei, bodies=bodies)._named()

    def _known_bodies(self) -> tuple[NDArray[np.intp], Outlines]:
        which = np.flatnonzero(self.bodies.counts)
        return which, self.bodies[which]

    def _named(self) -> Cells:
        """A cell without an id is named after its place, and so keeps its name whichever others are counted."""
        ids = self.ids.copy()
        unnamed = ids == ""
        ids[unnamed] = [f"x{x}y{y}" for x, y in self.centres[unnamed].clip(min=0).astype(int).tolist()]
        taken = set(ids)
        if len(taken) < len(ids):
            _number_repeats(ids, taken)
        return replace(self, ids=ids)


def no_texts(count: int) -> Texts:
    return np.full(count, "", object)


def _number_repeats(ids: Texts, taken: set[str]) -> None:
    """The second cell with the id A becomes A-2."""
    seen = Counter[str]()
    for index, name in enumerate(ids.tolist()):
        seen[name] += 1
        if seen[name] > 1:
            while f"{name}-{seen[name]}" in taken:
                seen[name] += 1
            ids[index] = f"{name}-{seen[name]}"
            taken.add(ids[index])
