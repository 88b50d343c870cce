"""Which markers are shown together, in what colours, and how brightly."""

from collections.abc import Mapping, Sequence

from multivstain.analysis.pictures.tissue import Light
from multivstain.errors import MvsError
from multivstain.markers import is_nuclear, position_of
from multivstain.slides.colours import by_golden_angle

# Red, green and blue of each panel in the paper's Figure 3.
_FIGURE_3 = (("MelanA", "CD20", "CD8a"), ("MelanA", "HLA-DR", "HLA-ABC"), ("MelanA", "CD16", "CD31"))
# No two of the first three add up to the third, or to the nuclei's grey.
_COLOURS = ("#FF0000", "#00FF00", "#2070FF", "#FFFF00", "#FF00FF", "#00FFFF", "#FFFFFF")
_SPARE_COLOURS = ("#FF8000", "#A060FF", "#FF80B0", "#00B090")
_NUCLEAR_GREY = "#585858"
_MARKERS_IN_A_GROUP = 3
_MOST_GROUPS = 2
# Without a choice, those of these that the panel has come first.
_TELLING = ("panCK", "MelanA", "CD3", "CD20", "CD68", "CD8a", "FOXP3", "SMA")
# A marker is at its brightest from this many times its threshold on.
_TOP_IN_THRESHOLDS = 3
_LEAST_TOP = 0.1

# A marker's colour, by its name.
Composite = dict[str, str]


def composites(markers: Sequence[str], chosen: Sequence[Sequence[str]] = ()) -> list[Composite]:
    """The user's, or those of Figure 3 that the panel allows, or else three markers at a time over the nuclei."""
    if chosen:
        return [_in_primaries(names, markers) for names in chosen]
    if allowed := [names for names in _FIGURE_3 if all(position_of(name, markers) is not None for name in names)]:
        return [_in_primaries(names, markers) for names in allowed]
    telling = [markers[position] for name in _TELLING if (position := position_of(name, markers)) is not None]
    others = list(dict.fromkeys(name for name in (*telling, *markers) if not is_nuclear(name)))
    nuclear = dict.fromkeys([name for name in markers if is_nuclear(name)][:1], _NUCLEAR_GREY)
    # A stain of a nuclear marker alone still gets one composite.
    starts = range(0, max(1, len(others)), _MARKERS_IN_A_GROUP)[:_MOST_GROUPS]
    return [_in_primaries(others[start : start + _MARKERS_IN_A_GROUP], markers) | nuclear for start in starts]


def spare_colours(markers: Sequence[str], shown: Composite) -> Composite:
    """For the markers that are not `shown`: colours that those do not have, and as long as they last, do not mix to."""
    others = [name for name in markers if name not in shown]
    spare = [*_SPARE_COLOURS, *map(by_golden_angle, range(len(others)))]
    return dict(zip(others, spare, strict=False))


def top_of(marker: str, thresholds: Mapping[str, float]) -> float:
    """It follows from the model's thresholds alone, so every slide of a study is shown alike."""
    if marker not in thresholds:
        return 1
    return round(min(1, max(_LEAST_TOP, _TOP_IN_THRESHOLDS * thresholds[marker])), 2)


def lights_of(composite: Composite, markers: Sequence[str], thresholds: Mapping[str, float]) -> list[Light]:
    return [Light(markers.index(name), colour, top_of(name, thresholds)) for name, colour in composite.items()]


def key_of(lights: Sequence[Light], markers: Sequence[str]) -> list[tuple[str, str]]:
    return [(f"{markers[light.channel]}, 0 to {light.top:.2g}", light.colour) for light in lights]


def _in_primaries(names: Sequence[str], markers: Sequence[str]) -> Composite:
    as_in_stain = []
    for name in names:
        position = position_of(name, markers)
        if position is None:
            raise MvsError(f"The stain has no marker {name}.\nChoose --composite from {', '.join(markers)}.")
        as_in_stain.append(markers[position])
    if len(names) > len(_COLOURS):
        raise MvsError(f"A composite has {len(names)} markers.\nGive up to {len(_COLOURS)}.")
    return dict(zip(as_in_stain, _COLOURS, strict=False))
