"""From T-cell densities to hot, excluded or cold, and the reasons for making no call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from multivstain.analysis.cells.means import LEAST_CELLS
from multivstain.analysis.slide.gating import Criteria, Gates
from multivstain.slides.output.metadata import Provenance

Figures = Mapping[str, Mapping[str, float]]

NO_CALL = "no call"
# In a smaller area, a few cells would decide.
LEAST_MM2 = 0.05
# A model whose positive cells are this many times too many or too few would move slides across the thresholds.
_MOST_BIAS_FACTOR = 2
MOST_UNLIKE_SHARE = 0.25
_OWN_THRESHOLDS = "set your own thresholds with --gates"
_FINE_TUNE = "Leave out what is not tissue with the class Ignore, or fine-tune on this lab's pairs (mvs-train --init)."


@dataclass(frozen=True)
class Compartment:
    """`t_cells` are sure, and `t_cells_most` adds the unsure. `unlike_share` is of what the trust map judges."""

    name: str
    mm2: float
    cells: int
    t_cells: int | None
    t_cells_most: int | None
    unlike_share: float | None

    @property
    def is_telling(self) -> bool:
        """Tissue without cells is where nobody looked for them, and not a desert."""
        return self.mm2 >= LEAST_MM2 and self.cells >= LEAST_CELLS

    @property
    def t_per_mm2(self) -> float | None:
        return self.t_cells / self.mm2 if self.mm2 and self.t_cells is not None else None

    @property
    def t_per_mm2_most(self) -> float | None:
        return self.t_cells_most / self.mm2 if self.mm2 and self.t_cells_most is not None else None


def doubts_about_model(gates: Gates, provenance: Provenance, *, annotated: bool) -> list[str]:
    """Reasons to make no call. Each says what to do about it. A figure that the model's card lacks is a doubt too."""
    t_markers = gates.markers_of(gates.criteria.t_cells)
    if not t_markers:
        return [
            "There is no type of T cell: the panel lacks its markers, or they have no threshold. "
            "Run mvs-eval --store, or define the type with --gates."
        ]
    fitted = [marker for marker in t_markers if marker not in gates.given]
    doubts = [_doubt_about_densities(marker, provenance.validation) for marker in fitted]
    doubts += [_doubt_about_bias(marker, provenance.validation, _OWN_THRESHOLDS) for marker in fitted]
    if not annotated:
        of_tumour = [marker for marker in gates.markers_of(gates.criteria.tumour) if marker not in gates.given]
        doubts += [_doubt_about_bias(marker, provenance.validation, "annotate the tumour") for marker in of_tumour]
    if fitted and provenance.appearance is None:
        doubts.append(
            "The model does not record how its training data looked, so this slide cannot be compared with it. "
            f"Run mvs-eval --store, or {_OWN_THRESHOLDS}."
        )
    return [doubt for doubt in doubts if doubt]


def _doubt_about_densities(marker: str, validation: Figures) -> str | None:
    own = validation.get("density_r", {}).get(marker)
    colour = validation.get("colour_density_r", {}).get(marker) or 0
    if own is None:
        return f"The model's {marker} densities were never validated. Run mvs-eval --store, or {_OWN_THRESHOLDS}."
    # A baseline that finds the same number of cells everywhere has no correlation.
    if own <= max(colour, 0):
        return (
            f"The model's {marker} densities are no better than colour alone (r {own:.2f} against {colour:.2f}). "
            f"Use a better model, or {_OWN_THRESHOLDS}."
        )
    return None


def _doubt_about_bias(marker: str, validation: Figures, otherwise: str) -> str | None:
    bias = validation.get("density_bias", {}).get(marker)
    if bias is None:
        return (
            f"The bias of the model's {marker} densities is unknown. "
            f"Run mvs-eval --store on a test split, or {otherwise}."
        )
    if not 1 / _MOST_BIAS_FACTOR <= 1 + bias <= _MOST_BIAS_FACTOR:
        return (
            f"The model's {marker} densities were off by {bias:+.0%} in validation. Use a better model, or {otherwise}."
        )
    return None


@dataclass(frozen=True)
class Call:
    """`deciding` are the compartments that it rests on."""

    phenotype: str
    reason: str
    deciding: Sequence[Compartment]


def call(
    parts: Sequence[Compartment], criteria: Criteria, doubts: Sequence[str], *, has_trust_map: bool
) -> tuple[str, str]:
    """From the tumour, margin and stroma: the phenotype and why, or every reason for making no call."""
    tumour, *around = parts
    telling = [part for part in around if part.is_telling]
    by_densities = _by_densities(tumour, telling, criteria)
    reasons = list(doubts)
    if has_trust_map and (distrust := [reason for reason in map(_distrust_of, by_densities.deciding) if reason]):
        reasons += [*distrust, _FINE_TUNE]
    if by_densities.phenotype == NO_CALL:
        reasons.insert(0, by_densities.reason)
    if reasons:
        return NO_CALL, " ".join(filter(None, reasons))
    return by_densities.phenotype, by_densities.reason


def _by_densities(tumour: Compartment, around: Sequence[Compartment], criteria: Criteria) -> Call:
    """A call must hold whether or not the unsure cells are T cells."""
    hot = criteria.hot_per_mm2
    excluded = criteria.excluded_per_mm2
    everything = [tumour, *around]
    if not tumour.is_telling:
        reason = (
            f"There is less than {LEAST_MM2} mm² of tumour with cells. Draw it in mvs-view. Or outline it in "
            "QuPath with the class Tumor, export that as GeoJSON, and pass it with --annotations."
        )
        return Call(NO_CALL, reason, around)
    if tumour.t_per_mm2 is None or tumour.t_per_mm2_most is None:
        # There is no type of T cell, which the doubts about the model already say.
        return Call(NO_CALL, "", everything)
    if tumour.t_per_mm2 >= hot:
        return Call("hot", f"The tumour has at least {hot:g} T cells per mm².", [tumour])
    if tumour.t_per_mm2_most >= hot:
        return Call(NO_CALL, _unsure(tumour, hot), everything)
    few = f"The tumour has under {hot:g} T cells per mm²"
    if not around:
        lacking = "but there is too little tissue with cells around it to tell excluded from cold"
        return Call(NO_CALL, f"{few}, {lacking}. Stain and analyse its surroundings too.", everything)
    if dense := [part for part in around if (part.t_per_mm2 or 0) >= excluded]:
        trusted = [part for part in dense if not _distrust_of(part)]
        witness = (trusted or dense)[0]
        return Call("excluded", f"{few}, and the {witness.name} at least {excluded:g}.", [tumour, witness])
    if unsure := [part for part in around if (part.t_per_mm2_most or 0) >= excluded]:
        return Call(NO_CALL, _unsure(unsure[0], excluded), everything)
    return Call("cold", f"{few}, and its margin and the stroma under {excluded:g}.", everything)


def _unsure(part: Compartment, limit: float) -> str:
    return (
        f"The {part.name} has {part.t_per_mm2:,.0f} to {part.t_per_mm2_most:,.0f} T cells per mm², on both sides of "
        f"{limit:g}, because some cells fit another type too. Use a model or --gates that tell these types apart."
    )


def _distrust_of(part: Compartment) -> str | None:
    if part.unlike_share is None:
        return f"The {part.name} is too sparse to be compared with the training data."
    if part.unlike_share > MOST_UNLIKE_SHARE:
        return f"{part.unlike_share:.0%} of the {part.name} is unlike the training data."
    return None
