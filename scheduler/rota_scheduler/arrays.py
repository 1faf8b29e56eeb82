"""Array types, and the few operations on runs of rows that the vectorised steps share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def run_starts(keys: Ints) -> Ints:
    """Where each run of equal keys begins."""
    starts = np.ones(len(keys), dtype=bool)
    starts[1:] = keys[1:] != keys[:-1]
    return np.flatnonzero(starts)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, joined."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def sum_by(keys: Ints, values: Floats | Ints | Bools, size: int) -> Floats:
    """The sum of the values for each key in `range(size)`."""
    return np.bincount(keys, values, size).astype(np.float64, copy=False)


def max_by(keys: Ints, values: Floats, size: int, empty: float = 0.0) -> Floats:
    """The largest value for each key in `range(size)`, or `empty` for keys that have none. Keys are sorted."""
    largest = np.full(size, empty)
    starts = run_starts(keys)
    largest[keys[starts]] = np.maximum.reduceat(values, starts)
    return largest


def argmax_by(keys: Ints, values: Floats) -> Ints:
    """The first row with the largest value in each run of equal keys."""
    starts = run_starts(keys)
    largest = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(keys)))
    rows = np.flatnonzero(values == largest)
    return rows[run_starts(keys[rows])]
