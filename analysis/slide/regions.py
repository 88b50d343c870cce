"""The whole slide and each named annotation: their compartments, densities and phenotype."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.nuclei import Points
from multivstain.analysis.slide.areas import COMPARTMENTS, MARGIN, TUMOUR, Grid, compartments, tumour_around
from multivstain.analysis.slide.gating import Gates
from multivstain.analysis.slide.he_pass import Survey
from multivstain.analysis.slide.phenotype import Compartment, call
from multivstain.geometry import Rect
from multivstain.slides.regions import annotations as drawn
from multivstain.slides.regions.outline import Outline
from multivstain.slides.tissue.flags import Flags

WHOLE = "whole slide"

# By the field of a compartment, whose name fills the gap.
_COLUMNS = {
    "t_per_mm2": "t_per_mm2_{}",
    "t_per_mm2_most": "t_per_mm2_{}_most",
    "t_cells": "t_cells_{}",
    "t_cells_most": "t_cells_{}_most",
    "mm2": "{}_mm2",
}

Line = dict[str, str | int | float | None]


def density_in_words(line: Line, compartment: str) -> str:
    """T cells per mm², as a range where some cells are unsure. Empty where it is unknown."""
    ends = (line[f"t_per_mm2_{compartment}{end}"] for end in ("", "_most"))
    return " to ".join(dict.fromkeys(f"{end:,.0f}" for end in ends if end is not None))


@dataclass(frozen=True)
class Regions:
    """`lines` has the whole slide's first. By cell: its compartment, and its index among `lines`."""

    lines: list[Line]
    tumour: Flags
    compartment: NDArray[np.uint8]
    region: NDArray[np.int32]


class Layout:
    """A slide's cells and areas. Annotations are in µm."""

    def __init__(
        self, grid: Grid, counted: Flags, centres: Points, types: NDArray[np.int16], gates: Gates, survey: Survey
    ) -> None:
        self._grid = grid
        self._counted = counted
        self._centres = centres
        self._types = types
        self._gates = gates
        self._rows, self._columns = grid.squares_of(centres)
        self._survey = survey
        self._t_codes, self._possible_t_codes = gates.sure_and_possible(gates.criteria.t_cells)

    def regions(
        self, annotations: Sequence[drawn.Annotation], outlined: Outline | None, doubts: Sequence[str]
    ) -> Regions:
        """`outlined` is the annotated tumour. With `doubts` about the model, no line has a call."""
        grid = self._grid
        if outlined:
            tumour = outlined.flags(grid.extent, grid.side_um)
            in_tumour = outlined.holds(self._centres)
        else:
            is_tumour = np.isin(self._types, self._gates.codes_of(self._gates.criteria.tumour))
            tumour = tumour_around(grid, self._centres[is_tumour])
            in_tumour = tumour[self._rows, self._columns]
        tumour &= self._counted
        everyone = np.arange(len(self._centres))
        source = "annotation" if outlined else "markers"
        whole, compartment = self._line(grid.extent, self._counted, tumour, everyone, in_tumour, doubts)
        lines = [{"region": WHOLE, "tumour_from": source} | whole]
        region = np.zeros(len(everyone), np.int32)
        smallest = np.full(len(everyone), np.inf)
        taken = {WHOLE}
        repeats = Counter[str]()
        for each in (each for each in annotations if each.name and each.kind != drawn.IGNORE):
            rect, inside, cells = self._extent_of(each, tumour, in_tumour)
            area = inside & self._counted[rect.slices]
            line, _ = self._line(rect, area, area & tumour[rect.slices], cells, in_tumour[cells], doubts)
            name = each.name
            while name in taken:
                repeats[each.name] += 1
                name = f"{each.name} ({repeats[each.name] + 1})"
            taken.add(name)
            closer = cells[smallest[cells] > each.shape.area]
            region[closer] = len(lines)
            smallest[closer] = each.shape.area
            lines.append({"region": name, "tumour_from": source} | line)
        return Regions(lines, tumour, compartment, region)

    def _extent_of(
        self, annotation: drawn.Annotation, tumour: Flags, in_tumour: Flags
    ) -> tuple[Rect, Flags, NDArray[np.intp]]:
        """Its squares and its cells. A named tumour brings its margin along, without which it could have no call."""
        grid = self._grid
        outline = Outline(annotation.shape)
        around = self._gates.criteria.margin_um if annotation.kind == drawn.TUMOUR else 0
        reach = int(around / grid.side_um) + 1
        rect = (outline.reach(grid.side_um).grown(reach, reach) & grid.extent) or Rect.sized(1, 1)
        rows, columns = self._rows, self._columns
        (near,) = (
            (rows >= rect.top) & (rows < rect.bottom) & (columns >= rect.left) & (columns < rect.right)
        ).nonzero()
        inside = outline.flags(rect, grid.side_um)
        held = outline.holds(self._centres[near])
        if around:
            reached = grid.within(inside, around)
            held |= reached[rows[near] - rect.top, columns[near] - rect.left] & ~in_tumour[near]
            inside |= reached & ~tumour[rect.slices]
        return rect, inside, near[held]

    def _line(
        self, rect: Rect, area: Flags, tumour: Flags, cells: NDArray[np.intp], in_tumour: Flags, doubts: Sequence[str]
    ) -> tuple[Line, NDArray[np.uint8]]:
        """Only a region's own tumour has a margin in it, so that of one TMA core never reaches the next."""
        grid = self._grid
        gates = self._gates
        types = self._types[cells]
        codes = compartments(grid, tumour, gates.criteria.margin_um)
        of_cell = codes[self._rows[cells] - rect.top, self._columns[cells] - rect.left].clip(min=MARGIN)
        of_cell[in_tumour] = TUMOUR
        x_um, y_um = grid.middles()
        unlikeness = self._survey.unlikeness_at(x_um[rect.slices[1]], y_um[rect.slices[0]])
        judged = area & ~np.isnan(unlikeness)
        unlike = area & (unlikeness > 1)
        is_t = np.isin(types, self._t_codes)
        may_be_t = np.isin(types, self._possible_t_codes)

        def share(part: Flags | bool) -> float | None:
            return (
                float(np.count_nonzero(unlike & part) / total) if (total := np.count_nonzero(judged & part)) else None
            )

        parts = [
            Compartment(
                name=name,
                mm2=int(np.count_nonzero(area & (codes == code))) * grid.side_um**2 / 1e6,
                cells=int((of_cell == code).sum()),
                t_cells=int(is_t[of_cell == code].sum()) if self._t_codes else None,
                t_cells_most=int(may_be_t[of_cell == code].sum()) if self._t_codes else None,
                unlike_share=share(codes == code),
            )
            for code, name in enumerate(COMPARTMENTS)
        ]
        phenotype, reason = call(parts, gates.criteria, doubts, has_trust_map=self._survey.has_trust_map)
        line: Line = {"phenotype": phenotype}
        for field, title in _COLUMNS.items():
            line |= {title.format(part.name): getattr(part, field) for part in parts}
        counts = np.bincount(types, minlength=len(gates.types)).tolist()
        line |= {"unlike_share": share(True), "reason": reason, "cells": len(cells)}
        return line | {f"cells_{name}": count for name, count in zip(gates.types, counts, strict=True)}, of_cell
