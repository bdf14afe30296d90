"""The two scales of an average effect: a difference of mean outcomes, or their ratio."""

import numpy as np
from scipy.special import ndtri

from ppl_cf.effects.fitted.outcome import Outcome
from ppl_cf.errors import QueryError, suggestion

SCALES = ("difference", "ratio")
_CLEAR_OF_ZERO = 3.0  # standard deviations, for a mean that nothing keeps above zero


def is_ratio(scale: str) -> bool:
    if scale not in SCALES:
        raise QueryError(f"There is no scale {scale!r}. {suggestion(scale, SCALES)}")
    return scale == "ratio"


def ratio_interval(means: np.ndarray, outcome: Outcome, prob: float) -> np.ndarray:
    """The ratio and its limits, from draws of the treated and the control mean, as (2, ..., draws).

    The interval is normal on the log scale, as is usual for risks and rates.
    """
    centres = means.mean(-1)
    margin = 0 if outcome.limits[0] >= 0 else _CLEAR_OF_ZERO * means.std(-1)
    if (centres <= margin).any():
        raise QueryError(
            f"A ratio needs mean outcomes that are clearly above 0, and one is {centres[centres <= margin][0]:.3g}. "
            "Use scale='difference'."
        )
    treated, control = means / centres[..., None]
    ratio, factor = centres[0] / centres[1], np.exp(ndtri((1 + prob) / 2) * (treated - control).std(-1))
    return np.array([ratio, ratio / factor, ratio * factor])
