"""How far a model's card says that one marker can be trusted, in a sentence."""

from collections.abc import Mapping
from dataclasses import dataclass

# A marker does little more than follow the dye if its r beats the colour baseline's by no more than this.
LEAST_GAIN = 0.05
# Below this median r within a region, a marker tells regions apart at best, and not cells.
LEAST_MEDIAN = 0.2


@dataclass(frozen=True)
class Standing:
    text: str
    is_doubted: bool


def standing_of(marker: str, validation: Mapping[str, Mapping[str, float]]) -> Standing:
    pearson, median, colour = (
        validation.get(metric, {}).get(marker) for metric in ("pearson", "pearson_median", "colour_pearson")
    )
    if pearson is None:
        return Standing("Not validated here.", is_doubted=True)
    figures = f"r {pearson:.2f}" if median is None else f"r {pearson:.2f}, and {median:.2f} within a region"
    if pearson <= (colour or 0) + LEAST_GAIN:
        return Standing(f"Validated at {figures}: hardly better than colour alone.", is_doubted=True)
    if median is not None and median < LEAST_MEDIAN:
        return Standing(f"Validated at {figures}: do not trust it cell by cell.", is_doubted=True)
    return Standing(f"Validated at {figures}.", is_doubted=False)
