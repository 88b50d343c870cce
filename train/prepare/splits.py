"""Sharing patients out among splits and folds, so that each gets its part of every stratum."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from multivstain.errors import MvsError
from multivstain.pairs import SPLITS

# Close to the paper's 231, 38 and 67 regions.
SHARES = {"train": 0.7, "valid": 0.1, "test": 0.2}

# Each patient's stratum, and each patient's split.
Strata = Mapping[str, str]
Split = dict[str, str]


def strata_of(regions: Sequence[tuple[str, str]]) -> Strata:
    """From each region's (patient, stratum). A patient has the stratum of most of their regions."""
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for patient, stratum in sorted(regions):
        seen[patient][stratum.casefold()] += 1
    return {patient: counts.most_common(1)[0][0] for patient, counts in seen.items()}


def split_patients(strata: Strata, seed: int, shares: Mapping[str, float] = SHARES) -> Split:
    """Patients are dealt, stratum after stratum, to whichever part is furthest behind. No part stays empty."""
    order = sorted(strata)
    random.Random(seed).shuffle(order)
    names = list(shares)[: len(order)]
    dealt: Split = {}
    for patient in sorted(order, key=strata.__getitem__):
        counts = Counter(dealt.values())
        due = (len(dealt) + 1) / sum(shares[name] for name in names)
        empty = [name for name in names if not counts[name]]
        patients_left = len(order) - len(dealt)
        open_to = empty if len(empty) == patients_left else names
        dealt[patient] = max(open_to, key=lambda name: due * shares[name] - counts[name])
    return dealt


def fold_patients(strata: Strata, folds: int, seed: int) -> list[Split]:
    """Each patient is tested in one fold. Each fold validates on some of its other patients."""
    # Each of two folds tests half of the patients, and needs two more to train and to validate on.
    least_patients = 4 if folds == 2 else max(folds, 3)
    if folds < 2 or len(strata) < least_patients:
        raise MvsError(
            f"--folds is {folds}, for {len(strata)} patients.\n"
            "Give at least 2, and few enough that each has a patient to test, one to validate and one to train on."
        )
    equal_shares = {str(fold): 1 for fold in range(folds)}
    tested_in = split_patients(strata, seed, equal_shares)
    shares = {name: share for name, share in SHARES.items() if name != "test"}
    splits = []
    for fold in range(folds):
        untested = {patient: stratum for patient, stratum in strata.items() if tested_in[patient] != str(fold)}
        splits.append(dict.fromkeys(strata, "test") | split_patients(untested, seed + fold, shares))
    return splits


def balance(regions: Sequence[tuple[str, str]], split: Split) -> list[dict[str, object]]:
    """Patients and regions in each split, for each stratum and for all."""
    strata = strata_of(regions)
    counts = Counter(patient for patient, _ in regions)

    def line(stratum: str, patients: list[str]) -> dict[str, object]:
        cells: dict[str, object] = {"stratum": stratum}
        for part in SPLITS:
            cells[f"{part}_patients"] = sum(split[patient] == part for patient in patients)
        for part in SPLITS:
            cells[f"{part}_regions"] = sum(counts[patient] for patient in patients if split[patient] == part)
        return cells

    lines = []
    if any(strata.values()):
        for stratum in sorted(set(strata.values())):
            patients = [patient for patient in strata if strata[patient] == stratum]
            lines.append(line(stratum or "(none)", patients))
    return [*lines, line("(all)", list(strata))]
