"""The card of a model that another program trained."""

from collections.abc import Sequence

from multivstain.card import IMPORTED_FROM, Card, Geometry, Marker, Training, Unit
from multivstain.slides.colours import marker_colours


def imported_card(
    names: Sequence[str], geometry: Geometry, *, origin: str, note: str, unit: Unit = "intensity"
) -> Card:
    """Nothing is known of its counts, its training pairs or its accuracy."""
    colours = marker_colours(names)
    markers = tuple(Marker(name, colour, 1.0, unit) for name, colour in zip(names, colours, strict=True))
    training = Training(settings={IMPORTED_FROM: origin}, step=0, patients=0, pair_hashes=())
    return Card(markers=markers, geometry=geometry, note=note, training=training, validation={})
