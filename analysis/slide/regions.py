"""The whole slide, each named annotation and each lymphoid aggregate: their compartments, densities and phenotype."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.cells.stars import Points
from multivstain.analysis.slide import areas
from multivstain.analysis.slide.aggregates import aggregates_among
from multivstain.analysis.slide.areas import COMPARTMENTS, Grid, Line, compartments, tumour_around
from multivstain.analysis.slide.edge import Edge, across_edge
from multivstain.analysis.slide.gating import Gates
from multivstain.analysis.slide.phenotype import Compartment, call
from multivstain.analysis.slide.trust_map import UNLIKE, TrustMap
from multivstain.geometry import Rect
from multivstain.slides.regions.annotations import IGNORE, TUMOUR, Annotation
from multivstain.slides.regions.outline import Outline
from multivstain.slides.tissue.flags import Flags

WHOLE = "whole slide"
AGGREGATE = "lymphoid aggregate"

# The column for each field of `Compartment`. The compartment's name fills the gap.
_COLUMNS = {
    "t_per_mm2": "t_per_mm2_{}",
    "t_per_mm2_most": "t_per_mm2_{}_most",
    "t_cells": "t_cells_{}",
    "t_cells_most": "t_cells_{}_most",
    "mm2": "{}_mm2",
}


def figures_by_type(counts: NDArray[np.int64], mm2: Sequence[float], types: Sequence[str]) -> Line:
    """Densities and counts, in all and in each compartment. `counts` is compartments × types."""

    def density(count: int, area: float) -> float | None:
        return count / area if area else None

    totals = dict(zip(types, counts.sum(axis=0).tolist(), strict=True))
    line: Line = {f"cells_{name}": count for name, count in totals.items()}
    line |= {f"per_mm2_{name}": density(count, sum(mm2)) for name, count in totals.items()}
    for compartment, area, own in zip(COMPARTMENTS, mm2, counts.tolist(), strict=True):
        by_type = dict(zip(types, own, strict=True))
        line |= {f"per_mm2_{name}_{compartment}": density(count, area) for name, count in by_type.items()}
        line[f"{compartment}_cells"] = sum(own)
        line |= {f"{compartment}_cells_{name}": count for name, count in by_type.items()}
    return line


def density_in_words(line: Line, compartment: str) -> str:
    """T cells per mm², as a range where some cells are unsure. Empty where it is unknown."""
    sure = line[f"t_per_mm2_{compartment}"]
    most = line[f"t_per_mm2_{compartment}_most"]
    ends = [f"{end:,.0f}" for end in (sure, most) if end is not None]
    return " to ".join(dict.fromkeys(ends))


@dataclass(frozen=True)
class Regions:
    """`lines` has the whole slide's first. `squares` is 0 where nothing counts, and else 1 more than the compartment.

    By cell: its compartment, and the indices among `lines` of its annotation and its aggregate, or 0.
    """

    lines: list[Line]
    squares: NDArray[np.uint8]
    aggregates: list[Annotation]
    edge: Edge
    compartment: NDArray[np.uint8]
    region: NDArray[np.int32]
    aggregate: NDArray[np.int32]


class CellMap:
    """A slide's typed cells on its `counted` squares, from which any region can be summed up. Annotations are in µm."""

    def __init__(
        self, grid: Grid, counted: Flags, centres: Points, types: NDArray[np.int16], gates: Gates, trust: TrustMap
    ) -> None:
        self._grid = grid
        self._counted = counted
        self._centres = centres
        self._types = types
        self._gates = gates
        self._rows, self._columns = grid.squares_of(centres)
        self._trust = trust
        self._t_codes, self._possible_t_codes = gates.sure_and_possible(gates.criteria.t_cells)

    def regions(self, annotations: Sequence[Annotation], outlined: Outline | None, doubts: Sequence[str]) -> Regions:
        """`outlined` is the annotated tumour. With `doubts` about the model, no line has a call."""
        tumour, in_tumour = self._tumour(outlined)
        source = "annotation" if outlined else "markers"
        all_cells = np.arange(len(self._centres))
        gates = self._gates
        margin_um = gates.criteria.margin_um
        codes = compartments(self._grid, tumour, margin_um)
        whole, compartment = self._line(self._grid.extent, self._counted, codes, all_cells, in_tumour, doubts)
        lines = [{"region": WHOLE, "kind": "slide", "tumour_from": source} | whole]

        named = [each for each in annotations if each.name and each.kind != IGNORE]
        shapes = aggregates_among(
            self._centres[np.isin(self._types, gates.lymphocytes)], gates.criteria.aggregate_per_mm2
        )
        found = [Annotation(f"{AGGREGATE} {number}", AGGREGATE, shape) for number, shape in enumerate(shapes, 1)]
        names = iter(_distinct_names([*named, *found]))

        # A cell's region is the smallest that holds it.
        region = np.zeros(len(all_cells), np.int32)
        smallest_um2 = np.full(len(all_cells), np.inf)
        for annotation in named:
            rect, area, cells = self._extent_of(annotation, tumour, in_tumour)
            # Only a region's own tumour has a margin in it, so that of one TMA core never reaches the next.
            own_codes = compartments(self._grid, area & tumour[rect.slices], margin_um)
            line, _ = self._line(rect, area, own_codes, cells, in_tumour[cells], doubts)
            claimed = cells[smallest_um2[cells] > annotation.shape.area]
            region[claimed] = len(lines)
            smallest_um2[claimed] = annotation.shape.area
            lines.append({"region": next(names), "kind": "annotation", "tumour_from": source} | line)

        aggregate = np.zeros(len(all_cells), np.int32)
        for annotation in found:
            rect, area, cells = self._extent_of(annotation, tumour, in_tumour)
            line, _ = self._line(rect, area, codes[rect.slices], cells, in_tumour[cells], doubts)
            aggregate[cells] = len(lines)
            no_call: Line = {"phenotype": None, "reason": None}
            lines.append({"region": next(names), "kind": AGGREGATE, "tumour_from": source} | line | no_call)
        lines[0]["lymphoid_aggregates"] = len(found)

        edge = across_edge(
            self._grid, self._counted, tumour, self._centres, in_tumour, self._types, gates.types, margin_um
        )
        return Regions(lines, (codes + 1) * self._counted, found, edge, compartment, region, aggregate)

    def _tumour(self, outlined: Outline | None) -> tuple[Flags, Flags]:
        """Which counted squares are tumour, and which cells lie in it."""
        grid = self._grid
        if outlined:
            tumour = outlined.flags(grid.extent, grid.side_um)
            in_tumour = outlined.holds(self._centres)
        else:
            is_tumour_cell = np.isin(self._types, self._gates.codes_of(self._gates.criteria.tumour))
            tumour = tumour_around(grid, self._centres[is_tumour_cell])
            in_tumour = tumour[self._rows, self._columns]
        tumour &= self._counted
        return tumour, in_tumour

    def _extent_of(
        self, annotation: Annotation, tumour: Flags, in_tumour: Flags
    ) -> tuple[Rect, Flags, NDArray[np.intp]]:
        """Its counted squares and its cells. A named tumour brings its margin along, or it could have no call."""
        grid = self._grid
        outline = Outline(annotation.shape)
        margin_um = self._gates.criteria.margin_um if annotation.kind == TUMOUR else 0
        reach = int(margin_um / grid.side_um) + 1
        rect = outline.reach(grid.side_um).grown(reach, reach) & grid.extent
        if not rect:
            # An annotation beyond the slide's edge still gets its line.
            rect = Rect.sized(1, 1)
        rows = self._rows
        columns = self._columns
        in_rect = (rows >= rect.top) & (rows < rect.bottom) & (columns >= rect.left) & (columns < rect.right)
        near = np.flatnonzero(in_rect)
        inside = outline.flags(rect, grid.side_um)
        held = outline.holds(self._centres[near])
        if margin_um:
            reached = grid.within(inside, margin_um)
            held |= reached[rows[near] - rect.top, columns[near] - rect.left] & ~in_tumour[near]
            inside |= reached & ~tumour[rect.slices]
        return rect, inside & self._counted[rect.slices], near[held]

    def _line(
        self,
        rect: Rect,
        area: Flags,
        codes: NDArray[np.uint8],
        cells: NDArray[np.intp],
        in_tumour: Flags,
        doubts: Sequence[str],
    ) -> tuple[Line, NDArray[np.uint8]]:
        """Its line, and the compartment of each of its `cells`. `area` and the compartments' `codes` cover `rect`."""
        grid = self._grid
        gates = self._gates
        types = self._types[cells]
        # Whether a cell is in the tumour is known more exactly than its square can tell.
        of_cell = codes[self._rows[cells] - rect.top, self._columns[cells] - rect.left].clip(min=areas.MARGIN)
        of_cell[in_tumour] = areas.TUMOUR
        x_um, y_um = grid.middles()
        unlikeness = self._trust.at(x_um[rect.slices[1]], y_um[rect.slices[0]])
        judged = area & ~np.isnan(unlikeness)
        unlike = area & (unlikeness > UNLIKE)
        is_t = np.isin(types, self._t_codes)
        may_be_t = np.isin(types, self._possible_t_codes)

        def unlike_share(part: Flags | bool) -> float | None:
            total = np.count_nonzero(judged & part)
            return float(np.count_nonzero(unlike & part) / total) if total else None

        parts = [
            Compartment(
                name=name,
                mm2=int(np.count_nonzero(area & (codes == code))) * grid.side_um**2 / 1e6,
                cells=int((of_cell == code).sum()),
                t_cells=int(is_t[of_cell == code].sum()) if self._t_codes else None,
                t_cells_most=int(may_be_t[of_cell == code].sum()) if self._t_codes else None,
                unlike_share=unlike_share(codes == code),
            )
            for code, name in enumerate(COMPARTMENTS)
        ]
        phenotype, reason = call(parts, gates.criteria, doubts, has_trust_map=self._trust.exists)
        line: Line = {"phenotype": phenotype}
        for field, title in _COLUMNS.items():
            line |= {title.format(part.name): getattr(part, field) for part in parts}
        line |= {"unlike_share": unlike_share(True), "reason": reason, "cells": len(cells)}
        type_count = len(gates.types)
        counts = np.bincount(of_cell.astype(int) * type_count + types, minlength=len(COMPARTMENTS) * type_count)
        line |= figures_by_type(counts.reshape(-1, type_count), [part.mm2 for part in parts], gates.types)
        line["mm2"] = sum(part.mm2 for part in parts)
        line["mean_unlikeness"] = float(unlikeness[judged].mean()) if judged.any() else None
        return line, of_cell


def _distinct_names(annotations: Sequence[Annotation]) -> list[str]:
    """A name that is taken gets a number, as in "A-1 (2)"."""
    names = []
    taken = {WHOLE}
    repeats = Counter[str]()
    for annotation in annotations:
        name = annotation.name
        while name in taken:
            repeats[annotation.name] += 1
            name = f"{annotation.name} ({repeats[annotation.name] + 1})"
        taken.add(name)
        names.append(name)
    return names
