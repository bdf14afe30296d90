"""Root finding for whole arrays of equations, where the caller evaluates them all in one run of the model."""

import numpy as np


def crossings(gaps: np.ndarray) -> np.ndarray:
    """The steps along the first axis at which the sign changes."""
    return ((gaps[:-1] <= 0) & (gaps[1:] > 0)) | ((gaps[:-1] > 0) & (gaps[1:] <= 0))


class Bracket:
    """The Illinois method on an array of equations. The root lies between `old` and `new`."""

    def __init__(self, old: np.ndarray, new: np.ndarray, old_gap: np.ndarray, new_gap: np.ndarray) -> None:
        self.old, self.new, self.old_gap, self.new_gap = old, new, old_gap, new_gap
        self.found = old != new

    @classmethod
    def first_on(cls, grid: np.ndarray, gaps: np.ndarray) -> "Bracket":
        """Around the first change of sign along a grid; empty where there is none."""
        changes = crossings(gaps)
        found, at = changes.any(axis=0), changes.argmax(axis=0)[None]
        ends = [np.where(found, grid[at[0] + side], 0) for side in (0, 1)]
        return cls(*ends, *(np.take_along_axis(gaps, at + side, axis=0)[0] for side in (0, 1)))

    def is_closed(self, tolerance: float) -> bool:
        return bool(((np.abs(self.new - self.old) <= 40 * tolerance) | (self.new_gap == 0)).all())

    def guess(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            share = self.new_gap / (self.new_gap - self.old_gap)
        # Very unequal gaps come from a steep curve, on which halving is quicker.
        share = np.where(np.isfinite(share) & ((np.abs(self.new - self.old) < 0.5) | (self.new_gap == 0)), share, 0.5)
        return self.new + share * (self.old - self.new)

    def update(self, guess: np.ndarray, gap: np.ndarray) -> None:
        crossed = np.sign(gap) != np.sign(self.new_gap)
        self.old, self.old_gap = (
            np.where(crossed, self.new, self.old),
            np.where(crossed, self.new_gap, self.old_gap / 2),
        )
        self.new, self.new_gap = guess, gap
