"""Which doses rows receive, and where there are none like a given row to learn from."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from ppl_cf.effects.features.representation import Surface
from ppl_cf.effects.fitted.overlap import Overlap

_CELLS = 128
# Rows are near each other within these shares of the dose's unexplained spread: in dose, and in expected dose.
_BANDWIDTHS = np.array([0.3, 0.4])
_LIKE_A_PROPENSITY = 0.25  # the spread that the priors expect of an unshrunk input


@dataclass
class DoseOverlap(Overlap):
    """A row's expected dose takes the place of its propensity (Imai and van Dyk, 2004), and of its log odds.

    `counts` holds the rows near each dose and expected dose, on a grid between the `ends`. `spread` is that of
    doses about the expected one.
    """

    ends: np.ndarray
    spread: float

    @classmethod
    def around(cls, expected: Surface, x: np.ndarray, dose: np.ndarray) -> "DoseOverlap":
        usual = expected.values(x)[0]
        overlap = cls([expected], np.zeros(0), np.array([dose.min() - 1.0, dose.max() + 1.0]), np.std(dose - usual))
        places = overlap._places(dose, usual)
        counts = np.histogramdd(places.T, _CELLS, [(-0.5, _CELLS - 0.5)] * 2)[0]
        widths = np.maximum(_BANDWIDTHS * np.std(places[0] - places[1]), 1)
        overlap.counts = 2 * np.pi * widths.prod() * gaussian_filter(counts, widths, mode="constant")
        return overlap

    def log_odds(self, x: np.ndarray) -> np.ndarray:
        """The expected dose, as (1, rows). Whatever follows the covariates in `x` is ignored."""
        (expected,) = self.surfaces
        return expected.values(x[: expected.representation.linear.shape[1]])

    def inputs(self, x: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        return np.vstack([x, _LIKE_A_PROPENSITY * log_odds], dtype=x.dtype)

    def emptiness(self, log_odds: np.ndarray) -> np.ndarray:
        """The one arm is never empty. A dose may be: see `emptiness_at`."""
        return np.zeros_like(log_odds)

    def inverse_propensities(self, log_odds: np.ndarray) -> np.ndarray:
        return np.ones_like(log_odds)

    def emptiness_at(self, x: np.ndarray, dose: np.ndarray) -> np.ndarray:
        """Near 1 where no like row had such a dose, and near 0 where a few did."""
        return np.exp(-map_coordinates(self.counts, self._places(dose, self.log_odds(x)[0]), order=1))

    def _places(self, dose: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return (np.array([dose, expected]) - self.ends[0]) / np.ptp(self.ends) * (_CELLS - 1)
