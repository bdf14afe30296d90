"""When two numbers are the same one, rounded differently. No rule here depends on their units."""

from enum import IntEnum

import numpy as np

_DOUBLE_ROUNDING = 1e-13  # what a sum of some thousands of terms can gather
_SINGLE_ULPS = 2
_TYPED_ROUNDING = 2.5e-7  # seven digits
_MOST_ROUNDING = 2e-3  # large sums that differ by a cent stay apart
_CANCELLATION = 1e-15  # what is left of numbers that should cancel, as a share of their size


class Precision(IntEnum):
    """How numbers may have been rounded, from the least to the most."""

    DOUBLE, SINGLE, TYPED = range(3)


def same(left: np.ndarray | float, right: np.ndarray | float, precision: Precision = Precision.SINGLE) -> np.ndarray:
    """Equality up to rounding, so that 0.1 + 0.2 is 0.3."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap, size = np.abs(np.subtract(left, right)), np.abs(right)
        share = _TYPED_ROUNDING if precision == Precision.TYPED else _DOUBLE_ROUNDING
        equal = np.equal(left, right) | (gap <= np.minimum(share * size, _MOST_ROUNDING))
        if precision > Precision.DOUBLE and (near := ~equal & (gap <= _TYPED_ROUNDING * size)).any():
            ulps = gap / np.spacing(np.float32(size))
            equal = equal | near & (ulps <= _SINGLE_ULPS) & (looks_rounded(left) | looks_rounded(right))
        if not (np.all(right) and np.all(left)):
            equal = equal | ((np.equal(left, 0) | np.equal(right, 0)) & _has_cancelled(gap))
    return equal


def _has_cancelled(sizes: np.ndarray) -> np.ndarray:
    """Whether a number is what rounding leaves of 0: tiny beside the others, or else tiny and a mere few bits long."""
    flat = np.ravel(sizes)
    others = np.unique(flat[:: max(flat.size // 256, 1)])
    others = others[(others > 0) & (others < np.inf)]
    usual = others[len(others) // 2] if len(others) else 0.0
    tiny = sizes <= _CANCELLATION
    return (sizes <= _CANCELLATION * usual) | (tiny & (np.frexp(sizes)[0] * 2**6 % 1 == 0) if tiny.any() else False)


def merge_same(ascending: np.ndarray) -> np.ndarray:
    """Sorted values, without those that are the `same` as the one before."""
    return ascending[~same(ascending, np.append(np.nan, ascending[:-1]))]


def looks_rounded(values: np.ndarray | float) -> np.ndarray:
    """Whether a number is a float32 that needs most of its digits, as 0.1 does once it has been one."""
    with np.errstate(all="ignore"):
        return (
            (np.asarray(values, dtype=np.float32) == np.asarray(values, dtype=float))
            & (np.frexp(values)[0] * 2**16 % 1 != 0)
            & (np.mod(values, 1) != 0)
        )
