"""What a marker's name tells: which names are the same, and which markers no cell has together."""

import re
from collections.abc import Sequence
from itertools import combinations

# No cell is of two of these lineages. Cytokeratin is not among them: a lymphocyte takes up its neighbours' signal.
_LINEAGES = {"cd3": "T", "cd8a": "T", "cd20": "B", "cd19": "B", "cd79a": "B"}
_GREEK = str.maketrans("\N{GREEK SMALL LETTER ALPHA}\N{GREEK SMALL LETTER EPSILON}", "ae")
_SYNONYMS = {
    "cd8": "cd8a",
    "cd3e": "cd3",
    "ecad": "ecadherin",
    **dict.fromkeys(["ck", "cytokeratin", "pancytokeratin", "pankeratin"], "panck"),
    **dict.fromkeys(["asma", "alphasma", "acta2"], "sma"),
}
_NUCLEAR = re.compile(r"dna|dapi|hoechst|iridium|ir19[13]$|19[13]ir", re.IGNORECASE)


def plain_marker(marker: str) -> str:
    """Melan-A is MelanA, CD8 is CD8a, and CD3_1:1000, which names its dilution, is CD3."""
    undiluted = re.sub(r"[\s_]1:\d+$", "", marker.casefold())
    plain = re.sub(r"[\s_-]", "", undiluted.translate(_GREEK))
    return _SYNONYMS.get(plain, plain)


def position_of(marker: str, names: Sequence[str]) -> int | None:
    """The one rule for finding a marker in a panel. If two are spelt alike, only its own name will do."""
    for spelling in (str, str.casefold, plain_marker):
        found = [position for position, name in enumerate(names) if spelling(name) == spelling(marker)]
        if len(found) == 1:
            return found[0]
    return None


def is_nuclear(marker: str) -> bool:
    return bool(_NUCLEAR.match(marker))


def nuclear_position(names: Sequence[str]) -> int | None:
    return next((position for position, name in enumerate(names) if is_nuclear(name)), None)


def lineage_of(marker: str) -> str | None:
    return _LINEAGES.get(plain_marker(marker))


def rivals_among(markers: Sequence[str]) -> list[tuple[int, int]]:
    """The positions of each two markers that belong to different lineages."""
    known = [(index, lineage) for index, name in enumerate(markers) if (lineage := lineage_of(name))]
    return [(first, second) for (first, one), (second, other) in combinations(known, 2) if one != other]
