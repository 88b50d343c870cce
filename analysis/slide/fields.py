"""Choosing the few fields of a slide that show its call, and the reasons to doubt it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.pictures.view import Box
from multivstain.analysis.slide import areas
from multivstain.analysis.slide.results import Results
from multivstain.analysis.slide.trust_map import UNLIKE

SIDE_UM = 200

_LEAST_CELLS = 10


@dataclass(frozen=True)
class Field:
    reason: str
    box: Box


def telling_fields(results: Results) -> list[Field]:
    """A field that is the best example of two things is shown once, for both."""
    centres = results.cells.centres
    if not len(centres):
        return []
    places, of_cell = np.unique((centres // SIDE_UM) @ (1, 1j), return_inverse=True)
    cells = np.bincount(of_cell)
    gates = results.gates
    compartment = results.regions.compartment
    is_t = np.isin(results.types, gates.sure_and_possible(gates.criteria.t_cells)[0])
    reasons: dict[int, list[str]] = {}

    def count(flags: NDArray[np.bool_]) -> NDArray[np.float64]:
        return np.asarray(np.bincount(of_cell, flags, len(places)), np.float64)

    def choose_most(reason: str, flags: NDArray[np.bool_]) -> None:
        if flags.any():
            reasons.setdefault(int(count(flags).argmax()), []).append(reason)

    def choose_typical(reason: str, flags: NDArray[np.bool_]) -> None:
        """The middle one by its T cells, among the fuller half of the fields that are mostly of that kind."""
        (own,) = np.nonzero((count(flags) > cells / 2) & (cells >= min(_LEAST_CELLS, int(cells.max()))))
        if len(own):
            own = own[cells[own] >= np.median(cells[own])]
            reasons.setdefault(int(own[np.argsort(count(is_t)[own])[len(own) // 2]]), []).append(reason)

    in_tumour = compartment == areas.TUMOUR
    if in_tumour.any():
        choose_typical("A typical field of the tumour.", in_tumour)
        choose_most("The most T cells in the tumour.", is_t & in_tumour)
        choose_most("The most T cells around the tumour.", is_t & ~in_tumour)
    else:
        choose_typical("A typical field.", ~in_tumour)
        choose_most("The most T cells.", is_t)
        choose_most("The most epithelial cells.", np.isin(results.types, gates.codes_of(["epithelial"])))
    unsure = gates.codes_of(list(gates.rivals))
    choose_most("A doubt: the most cells that fit two types.", np.isin(results.types, unsure))
    unlikeness = np.nan_to_num(results.trust.at(*centres.T))
    is_worst = unlikeness > max(UNLIKE, 0.99 * float(np.quantile(unlikeness, 0.99)))
    choose_most("A doubt: tissue that is most unlike the training data.", is_worst)

    corners = {index: (places[index].real * SIDE_UM, places[index].imag * SIDE_UM) for index in reasons}
    return [Field(" ".join(reasons[index]), (x, y, x + SIDE_UM, y + SIDE_UM)) for index, (x, y) in corners.items()]
