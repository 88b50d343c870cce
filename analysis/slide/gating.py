"""Typing cells by gates: the default rules, the user's file, and the thresholds that `mvs-eval` fitted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from multivstain.errors import MvsError
from multivstain.markers import lineage_of, plain_marker
from multivstain.toml import as_struct, plain_keys, read_toml

OTHER = "other"
EPITHELIAL = "epithelial"
TUMOUR = "tumour"

Names = tuple[str, ...]

# People copy a threshold to two decimals.
_SAME_THRESHOLD = 0.005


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
        """Those that every cell which fits it shows."""
        of_any = set(map(lineage_of, self.any))
        found = set(map(lineage_of, self.positive)) | (of_any if len(of_any) == 1 else set())
        return {lineage for lineage in found if lineage}

    def rules_out(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self.excludes)


class Criteria(Struct, frozen=True, forbid_unknown_fields=True):
    """The types that count as T cells and as tumour, and the settings of the call."""

    t_cells: Names = ()
    tumour: Names = ("tumour", "tumor")
    margin_um: Annotated[float, Meta(gt=0, le=5000)] = 500
    hot_per_mm2: Annotated[float, Meta(gt=0, le=1e5)] = 200
    excluded_per_mm2: Annotated[float, Meta(gt=0, le=1e5)] = 300


class _File(Struct, forbid_unknown_fields=True):
    thresholds: dict[str, Annotated[float, Meta(ge=0, le=1)]] = {}
    types: dict[str, dict[str, Any]] = {}
    phenotype: dict[str, Any] = {}


@dataclass(frozen=True)
class Gates:
    """Markers are spelt as in the stain. `given` names the thresholds and criteria that the user set."""

    rules: dict[str, Rule]
    thresholds: dict[str, float]
    criteria: Criteria
    given: Names
    notes: list[str]

    @property
    def types(self) -> list[str]:
        """Those of the rules come first, and those of unsure cells last."""
        by_annotation = [TUMOUR] if EPITHELIAL in self.rules and not self._has_rule_for_tumour else []
        return list(dict.fromkeys([*self.rules, *by_annotation, OTHER, *self.rivals]))

    @property
    def rivals(self) -> dict[str, tuple[int, int]]:
        """Each pair of types that exclude each other, by the type of a cell that fits both."""
        names = list(self.rules)
        pairs = (pair for pair in combinations(range(len(names)), 2) if self._exclude(*(names[i] for i in pair)))
        return {f"unsure: {names[first]} or {names[second]}": (first, second) for first, second in pairs}

    def codes_of(self, names: Sequence[str]) -> list[int]:
        return [code for code, name in enumerate(self.types) if name.casefold() in map(str.casefold, names)]

    def sure_and_possible(self, names: Sequence[str]) -> tuple[list[int], list[int]]:
        """The codes of cells that are of one of these types for sure, and of those that at least may be."""
        codes = self.codes_of(names)
        types = self.types
        fitting = {types.index(name): len(set(pair) & set(codes)) for name, pair in self.rivals.items()}
        sure, possible = ([code for code, count in fitting.items() if count >= least] for least in (2, 1))
        return codes + sure, codes + possible

    def markers_of(self, names: Sequence[str]) -> list[str]:
        rules = [rule for name, rule in self.rules.items() if name.casefold() in map(str.casefold, names)]
        return list(dict.fromkeys(marker for rule in rules for marker in rule.markers))

    def apply(self, means: NDArray[np.float32], markers: Sequence[str]) -> NDArray[np.int16]:
        """Each cell's index among `types`: the first that it fits, unless it also fits one which excludes that."""

        def above(names: Names) -> NDArray[np.bool_]:
            return means[:, [markers.index(name) for name in names]] > [self.thresholds[name] for name in names]

        def fitting(rule: Rule) -> NDArray[np.bool_]:
            fits = above(rule.positive).all(axis=1) & ~above(rule.negative).any(axis=1)
            return np.asarray(fits & above(rule.any).any(axis=1) if rule.any else fits)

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
        return np.where(is_tumour, self.codes_of([TUMOUR, "tumor"])[0], codes).astype(np.int16)

    @property
    def _has_rule_for_tumour(self) -> bool:
        return any(name.casefold() in (TUMOUR, "tumor") for name in self.rules)

    def _exclude(self, first: str, second: str) -> bool:
        one, other = self.rules[first], self.rules[second]
        is_stated = one.rules_out(second) or other.rules_out(first)
        return is_stated or (bool(one.lineages and other.lineages) and not one.lineages & other.lineages)


def read_gates(path: Path | None, markers: Sequence[str], fitted: Mapping[str, float]) -> Gates:
    """Each table of the user's file replaces or adds to the defaults. `fitted` has the card's thresholds."""
    spelt = {plain_marker(name): name for name in markers}
    source = str(path)
    default = as_struct(
        read_toml(Path(__file__).parent / f"gates/{'cd8' if 'cd8a' in spelt else 'cd3'}.toml"), _File, source=""
    )
    own = as_struct(read_toml(path), _File, source=source) if path else _File()

    if path and own == _File():
        raise MvsError(f"{path} sets nothing.\nAdd [thresholds], [types] or [phenotype].")

    def known(name: str) -> str:
        if plain_marker(name) not in spelt:
            raise MvsError(f"{path} names {name}, which the stain lacks.\nChoose from {', '.join(markers)}.")
        return name if name in markers else spelt[plain_marker(name)]

    given = {known(name): value for name, value in own.thresholds.items()}
    thresholds = {name: fitted[name] for name in markers if name in fitted} | given
    # A threshold that was copied from the card is still the card's, and has only the card's figures behind it.
    changed = [name for name, value in given.items() if abs(value - fitted.get(name, math.inf)) > _SAME_THRESHOLD]
    rules = {}
    notes = []
    for name, fields in (own.types or default.types).items():
        listed = {key: [v] if isinstance(v, str) else v for key, v in plain_keys(fields, source).items()}
        rule = as_struct(listed, Rule, source=f"{path}, type {name}")
        if own.types:
            positive, some, negative = (tuple(map(known, part)) for part in (rule.positive, rule.any, rule.negative))
            rules[name] = _checked(Rule(positive, some, negative, rule.excludes), name, thresholds, source)
        elif usable := _usable(rule, {plain_marker(marker): marker for marker in thresholds}):
            rules[name] = usable
        elif name not in (TUMOUR, EPITHELIAL) or any(plain_marker(marker) in spelt for marker in rule.markers):
            notes.append(f"No cell is typed {name}: that needs a stain and a threshold for {', '.join(rule.markers)}.")
    chosen = plain_keys(own.phenotype, source)
    chosen = {
        k.replace("tumor", "tumour"): [v] if k in ("t_cells", "tumour", "tumor") and isinstance(v, str) else v
        for k, v in chosen.items()
    }
    gates = Gates(
        rules, thresholds, as_struct(default.phenotype | chosen, Criteria, source=source), (*changed, *chosen), notes
    )
    excluded = (name for rule in rules.values() for name in rule.excludes)
    for name in (*chosen.get("t_cells", ()), *chosen.get("tumour", ()), *excluded):
        if not gates.codes_of([name]):
            raise MvsError(f"{path} names the type {name}, and has no rule for it.\nChoose from {', '.join(rules)}.")
    return gates


def _usable(rule: Rule, gated: Mapping[str, str]) -> Rule | None:
    """A default rule, on those of its markers that have a threshold."""
    positive, some = (
        tuple(gated[plain_marker(n)] for n in names if plain_marker(n) in gated) for names in (rule.positive, rule.any)
    )
    return Rule(positive, some) if len(positive) == len(rule.positive) and (some or not rule.any) else None


def _checked(rule: Rule, name: str, thresholds: Mapping[str, float], source: str) -> Rule:
    if not rule.markers:
        raise MvsError(f"{source}: the type {name} names no marker.\nGive it positive, any or negative.")
    if missing := [marker for marker in rule.markers if marker not in thresholds]:
        raise MvsError(
            f"{source}: the type {name} needs a threshold for {missing[0]}, and the model has none.\n"
            "Add one under [thresholds], or fit them with mvs-eval --store and pass the model with --model."
        )
    return rule
