"""Typing cells by gates: the default rules, the user's file, and the thresholds that `mvs-eval` fitted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from multivstain.card import ON_OUTLINES, THRESHOLD
from multivstain.errors import MvsError
from multivstain.markers import lineage_of, position_of
from multivstain.slides.output.metadata import Provenance
from multivstain.toml import as_struct, plain_keys, read_toml

OTHER = "other"
EPITHELIAL = "epithelial"
TUMOUR = "tumour"

Names = tuple[str, ...]

# People copy a threshold to two decimals.
_SAME_THRESHOLD = 0.005
_SPELLINGS_OF_TUMOUR = (TUMOUR, "tumor")
# No panel is made for every kind of cell, so it is no news that one lacks the markers of other types than these.
_EXPECTED_TYPES = ("T", "CD8 T", "other T", "B")
# Where a marker is a probability and has no threshold, a cell is positive if that is more likely than not.
_EVEN_CHANCE = 0.5
_DEFAULTS = Path(__file__).parent / "gates"


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """A cell must be positive for all of `positive`, for one of `any`, and for none of `negative`.

    `excludes` names types that such a cell cannot also be.
    """

    positive: Names = ()
    any: Names = ()
    negative: Names = ()
    excludes: Names = ()

    @property
    def markers(self) -> Names:
        return *self.positive, *self.any, *self.negative

    @property
    def lineages(self) -> set[str]:
        """The lineages that every cell which fits this rule shows."""
        shown = set(map(lineage_of, self.positive))
        of_any = set(map(lineage_of, self.any))
        if len(of_any) == 1:
            shown |= of_any
        return {lineage for lineage in shown if lineage}

    def rules_out(self, name: str) -> bool:
        return _is_among(name, self.excludes)


class Criteria(Struct, frozen=True, forbid_unknown_fields=True):
    """The types that count as T cells and as tumour, and the settings of the call."""

    t_cells: Names = ()
    tumour: Names = _SPELLINGS_OF_TUMOUR
    margin_um: Annotated[float, Meta(gt=0, le=5000)] = 500
    hot_per_mm2: Annotated[float, Meta(gt=0, le=1e5)] = 200
    excluded_per_mm2: Annotated[float, Meta(gt=0, le=1e5)] = 300
    aggregate_per_mm2: Annotated[float, Meta(gt=0, le=1e5)] = 5000


class _File(Struct, forbid_unknown_fields=True):
    thresholds: dict[str, Annotated[float, Meta(ge=0, le=1)]] = {}
    types: dict[str, dict[str, Any]] = {}
    phenotype: dict[str, Any] = {}


@dataclass(frozen=True)
class Gates:
    """Markers are spelt as in the stain. `given` names the thresholds and criteria that the user set.

    `written` is what the user's file holds.
    """

    rules: dict[str, Rule]
    thresholds: dict[str, float]
    criteria: Criteria
    given: Names
    notes: list[str]
    written: dict[str, Any] = field(default_factory=dict)

    @property
    def types(self) -> list[str]:
        """Every type that a cell can get. Those of the rules come first, and those of unsure cells last."""
        by_annotation = [TUMOUR] if EPITHELIAL in self.rules and not self._has_rule_for_tumour else []
        return list(dict.fromkeys([*self.rules, *by_annotation, OTHER, *self.rivals]))

    @property
    def rivals(self) -> dict[str, tuple[int, int]]:
        """Each pair of types that exclude each other, by the type of a cell that fits both."""
        return {
            f"unsure: {first} or {second}": (first_code, second_code)
            for (first_code, first), (second_code, second) in combinations(enumerate(self.rules), 2)
            if self._exclude_each_other(first, second)
        }

    def codes_of(self, names: Sequence[str]) -> list[int]:
        """A type's code is its index among `types`."""
        return [code for code, name in enumerate(self.types) if _is_among(name, names)]

    def sure_and_possible(self, names: Sequence[str]) -> tuple[list[int], list[int]]:
        """The codes of cells that are of one of these types for sure, and of those that at least may be."""
        codes = self.codes_of(names)
        sure = list(codes)
        possible = list(codes)
        for name, (first, second) in self.rivals.items():
            if first in codes and second in codes:
                sure.append(self.types.index(name))
            if first in codes or second in codes:
                possible.append(self.types.index(name))
        return sure, possible

    @property
    def lymphocytes(self) -> list[int]:
        """The codes of T and B cells, with those that may be either."""
        of_lineage = [name for name, rule in self.rules.items() if rule.lineages]
        return self.sure_and_possible([*of_lineage, *self.criteria.t_cells])[0]

    def markers_of(self, names: Sequence[str]) -> list[str]:
        """The markers that the rules of these types use, each once."""
        rules = [rule for name, rule in self.rules.items() if _is_among(name, names)]
        return list(dict.fromkeys(marker for rule in rules for marker in rule.markers))

    def apply(self, means: NDArray[np.float32], markers: Sequence[str]) -> NDArray[np.int16]:
        """Each cell's index among `types`: the first that it fits, unless it also fits one which excludes that."""

        def above(names: Names) -> NDArray[np.bool_]:
            columns = [markers.index(name) for name in names]
            return means[:, columns] > [self.thresholds[name] for name in names]

        def fitting(rule: Rule) -> NDArray[np.bool_]:
            fits = above(rule.positive).all(axis=1) & ~above(rule.negative).any(axis=1)
            if rule.any:
                fits &= above(rule.any).any(axis=1)
            return np.asarray(fits)

        types = self.types
        fits = list(map(fitting, self.rules.values()))
        codes = np.full(len(means), types.index(OTHER), np.int16)
        for code in reversed(range(len(fits))):
            codes[fits[code]] = code
        for name, (first, second) in self.rivals.items():
            codes[(codes == first) & fits[second]] = types.index(name)
        return codes

    def with_tumour(self, codes: NDArray[np.int16], outlined: NDArray[np.bool_]) -> NDArray[np.int16]:
        """Epithelial cells are tumour where the user has `outlined` one."""
        if EPITHELIAL not in self.rules:
            return codes
        is_tumour = outlined & (codes == self.types.index(EPITHELIAL))
        return np.where(is_tumour, self.codes_of(_SPELLINGS_OF_TUMOUR)[0], codes).astype(np.int16)

    @property
    def _has_rule_for_tumour(self) -> bool:
        return any(_is_among(name, _SPELLINGS_OF_TUMOUR) for name in self.rules)

    def _exclude_each_other(self, first: str, second: str) -> bool:
        one = self.rules[first]
        other = self.rules[second]
        if one.rules_out(second) or other.rules_out(first):
            return True
        return bool(one.lineages and other.lineages) and one.lineages.isdisjoint(other.lineages)


def model_thresholds(provenance: Provenance) -> dict[str, float]:
    even = {marker.name: _EVEN_CHANCE for marker in provenance.markers if marker.unit == "probability"}
    return even | provenance.validation.get(THRESHOLD, {})


def fitted_on_discs(provenance: Provenance, gates: Gates) -> list[str]:
    """The markers whose thresholds are the model's, and were fitted before cells had outlines."""
    fitted = provenance.validation.get(THRESHOLD, {})
    on_outlines = provenance.validation.get(ON_OUTLINES, {})
    return [name for name in gates.thresholds if name in fitted and name not in (*on_outlines, *gates.given)]


def read_gates(path: Path | None, markers: Sequence[str], fitted: Mapping[str, float]) -> Gates:
    values = read_toml(path) if path else {}
    if path and not any(values.values()):
        raise MvsError(f"{path} sets nothing.\nAdd [thresholds], [types] or [phenotype].")
    return gates_from(values, str(path), markers, fitted)


def gates_from(values: dict[str, Any], source: str, markers: Sequence[str], fitted: Mapping[str, float]) -> Gates:
    """Each table of the user's `values` replaces or adds to the defaults. `fitted` has the card's thresholds."""
    default_name = "cd8.toml" if _has_marker("CD8a", markers) else "cd3.toml"
    default = as_struct(read_toml(_DEFAULTS / default_name), _File, source="")
    own = as_struct(values, _File, source=source)

    given = {_as_in_stain(name, markers, source): value for name, value in own.thresholds.items()}
    thresholds = {name: fitted[name] for name in markers if name in fitted} | given
    # A threshold that was copied from the card is still the card's, and has only the card's figures behind it.
    changed = [name for name, value in given.items() if abs(value - fitted.get(name, math.inf)) > _SAME_THRESHOLD]

    notes: list[str] = []
    if own.types:
        rules = _own_rules(own, markers, thresholds, source)
    else:
        rules, notes = _default_rules(default, markers, thresholds)
    settings = _phenotype_settings(own, source)
    criteria = as_struct(default.phenotype | settings, Criteria, source=source)
    gates = Gates(rules, thresholds, criteria, (*changed, *settings), notes, values)

    excluded = [name for rule in rules.values() for name in rule.excludes]
    for name in (*settings.get("t_cells", ()), *settings.get("tumour", ()), *excluded):
        if not gates.codes_of([name]):
            raise MvsError(f"{source} names the type {name}, and has no rule for it.\nChoose from {', '.join(rules)}.")
    return gates


def _is_among(type_name: str, names: Sequence[str]) -> bool:
    return type_name.casefold() in map(str.casefold, names)


def _has_marker(name: str, markers: Sequence[str]) -> bool:
    return position_of(name, markers) is not None


def _as_in_stain(name: str, markers: Sequence[str], source: str) -> str:
    position = position_of(name, markers)
    if position is None:
        raise MvsError(f"{source} names {name}, which the stain lacks.\nChoose from {', '.join(markers)}.")
    return markers[position]


def _listed(value: Any) -> Any:
    """A single name may stand for a list of one."""
    return [value] if isinstance(value, str) else value


def _as_rule(name: str, fields: dict[str, Any], source: str) -> Rule:
    listed = {key: _listed(value) for key, value in plain_keys(fields, source).items()}
    return as_struct(listed, Rule, source=f"{source}, type {name}")


def _phenotype_settings(file: _File, source: str) -> dict[str, Any]:
    """Its table [phenotype], in the terms of `Criteria`."""
    settings = {}
    for written_key, value in plain_keys(file.phenotype, source).items():
        key = written_key.replace("tumor", "tumour")
        settings[key] = _listed(value) if key in ("t_cells", "tumour") else value
    return settings


def _own_rules(file: _File, markers: Sequence[str], thresholds: Mapping[str, float], source: str) -> dict[str, Rule]:
    """Every marker that the user's rules name must be in the stain, and have a threshold."""

    def respelt(names: Names) -> Names:
        return tuple(_as_in_stain(name, markers, source) for name in names)

    rules = {}
    for name, fields in file.types.items():
        written = _as_rule(name, fields, source)
        rule = Rule(respelt(written.positive), respelt(written.any), respelt(written.negative), written.excludes)
        rules[name] = _checked(rule, name, thresholds, source)
    return rules


def _default_rules(
    file: _File, markers: Sequence[str], thresholds: Mapping[str, float]
) -> tuple[dict[str, Rule], list[str]]:
    """The default rules that this stain allows, and notes about the others."""
    rules = {}
    notes = []
    for name, fields in file.types.items():
        rule = _as_rule(name, fields, source="")
        in_panel = [each for each in rule.markers if _has_marker(each, markers)]
        is_expected = name in _EXPECTED_TYPES or _usable(rule, in_panel)
        if usable := _usable(rule, list(thresholds)):
            rules[name] = usable
        elif is_expected:
            notes.append(f"No cell is typed {name}: that needs a stain and a threshold for {', '.join(rule.markers)}.")
    return rules, notes


def _usable(rule: Rule, gated: Sequence[str]) -> Rule | None:
    """A default rule on the `gated` markers, which have a threshold. None if it cannot do without the others."""

    def among_gated(names: Names) -> Names:
        positions = [position_of(name, gated) for name in names]
        return tuple(gated[position] for position in positions if position is not None)

    positive = among_gated(rule.positive)
    any_of = among_gated(rule.any)
    if len(positive) < len(rule.positive) or (rule.any and not any_of):
        return None
    return Rule(positive, any_of)


def _checked(rule: Rule, name: str, thresholds: Mapping[str, float], source: str) -> Rule:
    if not rule.markers:
        raise MvsError(f"{source}: the type {name} names no marker.\nGive it positive, any or negative.")
    if missing := [marker for marker in rule.markers if marker not in thresholds]:
        raise MvsError(
            f"{source}: the type {name} needs a threshold for {missing[0]}, and the model has none.\n"
            "Add one under [thresholds], or fit them with mvs-eval --store and pass the model with --model."
        )
    return rule
