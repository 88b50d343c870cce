"""Adding up dataclasses of sums, field by field. A field is an array, or another such dataclass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from multivstain.analysis.pixels import Floats


def summed[Sums](records: Sequence[Sums]) -> Sums:
    return _by_field(lambda *arrays: np.sum(arrays, axis=0), *records)


def scaled[Sums](record: Sums, factors: np.typing.ArrayLike) -> Sums:
    return _by_field(lambda array: array * factors, record)


def stacked[Sums](records: Sequence[Sums]) -> Sums:
    """Each array gains a first axis, which runs over the records."""
    return _by_field(lambda *arrays: np.array(arrays), *records)


def resampled_totals[Sums](records: Sequence[Sums], resamples: int) -> Iterator[Sums]:
    """The bootstrap: each total is of as many records as there are, drawn with replacement."""
    count = len(records)
    stack = stacked(records)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), resamples)
    for times_drawn in draws.astype(np.float64):
        yield _weighted_total(stack, times_drawn)


def _weighted_total[Sums](stack: Sums, weights: Floats) -> Sums:
    def total(array: Floats) -> Floats:
        # For arrays this small, numpy.tensordot takes several times as long.
        return (weights @ array.reshape(len(weights), -1)).reshape(array.shape[1:])

    return _by_field(total, stack)


def _by_field[Sums](combine: Callable[..., Any], *records: Sums) -> Sums:
    """`combine` is given the same array of every record."""
    first = records[0]
    combined = {}
    for name, field in vars(first).items():
        values = [getattr(record, name) for record in records]
        is_array = isinstance(field, np.ndarray | np.generic)
        combined[name] = combine(*values) if is_array else _by_field(combine, *values)
    return type(first)(**combined)
