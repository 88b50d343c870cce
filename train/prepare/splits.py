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
        open_to = empty if len(empty) == len(order) - len(dealt) else names
        dealt[patient] = max(open_to, key=lambda name: due * shares[name] - counts[name])
    return dealt


def fold_patients(strata: Strata, folds: int, seed: int) -> list[Split]:
    """Each patient is tested in one fold. Each fold validates on some of its other patients."""
    if folds < 2 or len(strata) < max(folds, 3 + (folds == 2)):
        raise MvsError(
            f"--folds is {folds}, for {len(strata)} patients.\n"
            "Give at least 2, and few enough that each has a patient to test, one to validate and one to train on."
        )
    tested = split_patients(strata, seed, dict.fromkeys(map(str, range(folds)), 1))
    shares = dict(SHARES)
    del shares["test"]
    return [
        dict.fromkeys(strata, "test")
        | split_patients({p: stratum for p, stratum in strata.items() if tested[p] != str(fold)}, seed + fold, shares)
        for fold in range(folds)
    ]


def balance(regions: Sequence[tuple[str, str]], split: Split) -> list[dict[str, object]]:
    """Patients and regions in each split, for each stratum and for all."""
    strata = strata_of(regions)
    counts = Counter(patient for patient, _ in regions)
    groups = {name or "(none)": [p for p in strata if strata[p] == name] for name in sorted(set(strata.values()))}
    return [
        {"stratum": name}
        | {f"{part}_patients": sum(split[p] == part for p in patients) for part in SPLITS}
        | {f"{part}_regions": sum(counts[p] for p in patients if split[p] == part) for part in SPLITS}
        for name, patients in [*(groups.items() if any(strata.values()) else ()), ("(all)", list(strata))]
    ]
