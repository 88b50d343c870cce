"""The card of a model that another program trained."""

from collections.abc import Sequence

from multivstain.card import Card, Geometry, Marker, Training
from multivstain.slides.colours import marker_colours


def imported_card(names: Sequence[str], geometry: Geometry, *, origin: str, note: str) -> Card:
    """Nothing is known of its counts, its training pairs or its accuracy."""
    markers = tuple(Marker(*marker, 1.0, "intensity") for marker in zip(names, marker_colours(names), strict=True))
    training = Training({"imported_from": origin}, 0, 0, ())
    return Card(markers=markers, geometry=geometry, note=note, training=training, validation={})
