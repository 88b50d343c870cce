"""Separating a brightfield image into its stains: A = M C, with non-negative amounts M and unit colours C."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Less absorbance than this is a tint: noise, or another stain's imperfect colour.
LEAST_AMOUNT = 0.2

# A stain is there if it makes up most of some clearly stained pixels.
_OWN_SHARE = 0.6
_LEAST_PIXEL_SHARE = 5e-4
_LEAST_PIXELS = 3
# Three colours fit three channels in many ways, so each is held near its start. This is in units of its own evidence.
_PULL = 0.3
_LEAST_PULL = 1e-3
_MOST_DEGREES = 15
_TRACE_SHARE = 0.2
_ROUNDS = 15


def non_negative(targets: Floats, basis: Floats) -> Floats:
    """For each row of `targets`, the non-negative weights of the rows of `basis` that come closest to it.

    The best fit is the plain least-squares one on some subset of the rows, and there are at most seven subsets.
    """
    products = basis @ targets.T
    gram = basis @ basis.T
    weights = np.zeros_like(products)
    explained = np.zeros(len(targets), np.float32)
    for size in range(1, len(basis) + 1):
        for subset in map(list, combinations(range(len(basis)), size)):
            inverse = np.zeros_like(gram)
            inverse[np.ix_(subset, subset)] = np.linalg.inv(gram[np.ix_(subset, subset)])
            fit = inverse @ products
            gain = np.einsum("sn,sn->n", fit, products)
            better = (fit.min(axis=0) >= 0) & (gain >= explained)
            np.copyto(weights, fit, where=better)
            np.copyto(explained, gain, where=better)
    return weights.T


def unit(colours: NDArray[np.floating]) -> Floats:
    """Each colour, scaled to a length of 1."""
    return np.asarray(colours / np.linalg.norm(colours, axis=-1, keepdims=True), np.float32)


def present(amounts: Floats) -> NDArray[np.bool_]:
    """Whether each stain is there at all. `amounts` is pixels × stains."""
    total = amounts.sum(axis=1, keepdims=True)
    own = (amounts > LEAST_AMOUNT) & (amounts > _OWN_SHARE * total)
    stained_count = np.count_nonzero(total > LEAST_AMOUNT)
    return np.asarray(own.sum(axis=0) > max(_LEAST_PIXELS, _LEAST_PIXEL_SHARE * stained_count))


def fit_colours(absorbances: Floats, start: Floats) -> Floats:
    """Alternating least squares on pixels × 3. An absent stain takes no part, so it cannot drift onto noise."""
    colours = start.copy()
    there = present(non_negative(absorbances, start))
    if not there.any():
        return colours
    for _ in range(_ROUNDS):
        amounts = non_negative(absorbances, colours[there])
        # A trace beside a strong stain is that stain's colour being off. Left in, it would explain the error away.
        amounts *= amounts > _TRACE_SHARE * amounts.sum(axis=1, keepdims=True)
        fitted = _colours_for(amounts, absorbances, start[there])
        cosines = (fitted * start[there]).sum(axis=1)
        near = cosines > np.cos(np.radians(_MOST_DEGREES))
        colours[np.flatnonzero(there)[near]] = fitted[near]
    return colours


def _colours_for(amounts: Floats, absorbances: Floats, start: Floats) -> Floats:
    """The unit colours that fit best. Each is pulled to its start by an added pixel that holds that stain alone."""
    evidence = np.square(amounts).sum(axis=0)
    added_amounts = np.diag(np.sqrt(_PULL * evidence) + _LEAST_PULL)
    all_amounts = np.vstack([amounts, added_amounts])
    all_absorbances = np.vstack([absorbances, added_amounts @ start])
    return unit(non_negative(all_absorbances.T, all_amounts.T).T)
