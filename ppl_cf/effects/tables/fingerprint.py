"""Recognise the training table without keeping it."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from ppl_cf.data.rows import number_rows
from ppl_cf.effects.tables.table import TrainingRows

_BITS_A_ROW = 1.5  # about half of the bits are then set, so a hit says little of any one row
_FALSE_ALARM = 1e-6


@dataclass
class Fingerprint:
    """A Bloom filter too coarse to tell of one row, which still knows a few dozen training rows when it sees them.

    `twins` is the share of training rows that equal another, and so the chance that a new row equals one of them.
    """

    bits: np.ndarray
    twins: float

    @classmethod
    def of(cls, units: TrainingRows) -> "Fingerprint":
        hashes = _hashes(units)
        bits = np.zeros(int(_BITS_A_ROW * len(hashes)) + 1, dtype=bool)
        bits[hashes % len(bits)] = True
        equal = number_rows([hashes], len(hashes))
        return cls(bits, float(np.mean(np.bincount(equal)[equal] > 1)))

    def seen_share(self, units: TrainingRows) -> float:
        """About what share of these rows are training rows; 0 unless there are clearly some."""
        hits = self.bits[np.unique(_hashes(units)) % len(self.bits)]
        chance = 1 - (1 - self.bits.mean()) * (1 - self.twins)
        if binom.sf(hits.sum() - 1, len(hits), chance) > _FALSE_ALARM:
            return 0.0
        return float((hits.mean() - chance) / (1 - chance))


def _hashes(units: TrainingRows) -> np.ndarray:
    """A multiply-and-shift hash of each row. It is written out, as saved files depend on its never changing."""
    hashes = np.zeros(len(units.y), dtype=np.uint64)
    for column in (*units.x, units.arm, units.y):
        hashes = (hashes ^ (column.astype(np.float32) + 0).view(np.uint32)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes
