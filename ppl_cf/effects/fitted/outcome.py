"""The outcome's family, its link, and the scale on which the model sees it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit, logit

from ppl_cf.effects.tables.covariates import on_grid
from ppl_cf.regression.families import Amount, Binary, Count, Family
from ppl_cf.regression.families.links import LOG_MEAN

_LEAST_MEAN = 1e-9  # keeps logarithms finite
_MOST_LOG_MEAN = 9.0  # thousands of times the column's mean: only a wild extrapolation gets there


def positive_mean(link: str, predictor: np.ndarray) -> np.ndarray:
    """The mean of an amount or a count, in units of the column's own."""
    return LOG_MEAN[link](torch.as_tensor(predictor)).clamp(np.log(_LEAST_MEAN), _MOST_LOG_MEAN).exp().numpy()


@dataclass(frozen=True)
class Outcome:
    """The model sees (outcome - origin) / unit. The variance of an amount or a count grows as mean ** `power`."""

    family: Family
    origin: float
    unit: float
    power: float = 0.0

    @property
    def binary(self) -> bool:
        return isinstance(self.family, Binary)

    @property
    def positive(self) -> bool:
        return isinstance(self.family, Amount | Count)

    @property
    def linear(self) -> bool:
        return not (self.binary or self.positive)

    @property
    def name(self) -> str:
        """As in `EffectModel(family=...)`."""
        return "positive" if isinstance(self.family, Amount) else type(self.family).__name__.lower()

    @property
    def link(self) -> str:
        return getattr(self.family, "link", "logit" if self.binary else "identity")

    @property
    def limits(self) -> tuple[float, float]:
        """The range of a mean, in the outcome's own units."""
        if self.binary:
            return self.origin, self.origin + self.unit
        return 0.0 if self.positive else -np.inf, np.inf

    @property
    def effect_limits(self) -> tuple[float, float]:
        low, high = self.limits
        return low - high, high - low

    def scaled(self, y: np.ndarray) -> np.ndarray:
        """Rounded, so that the same table in other units gives the very same numbers."""
        values = (y - self.origin) / self.unit
        if not self.positive:
            return on_grid(values)
        return (values > 0) * np.exp(on_grid(np.log(np.where(values > 0, values, 1))))

    def mean(self, predictor: np.ndarray) -> np.ndarray:
        """The inverse link, on the model's scale."""
        if self.positive:
            return positive_mean(self.link, predictor)
        return expit(predictor) if self.binary else predictor

    def noise_scale(self, mean: np.ndarray) -> np.ndarray:
        """How the size of the noise, or for a binary outcome its variance, goes with the mean."""
        return mean * (1 - mean) if self.binary else np.abs(mean) ** (self.power / 2)

    @property
    def family_unit(self) -> float:
        """One step of the family's values, in the outcome's units. Counts have to stay whole."""
        return 1.0 if isinstance(self.family, Count) else self.unit

    def observed(self, scaled: np.ndarray) -> np.ndarray:
        """Values on the model's scale, as the family takes them."""
        return np.round(scaled * self.unit) if isinstance(self.family, Count) else scaled

    def by_mean(self, mean: np.ndarray) -> tuple[Family, np.ndarray]:
        """The family under a link that can be inverted, and its first parameter for a mean on the model's scale."""
        if isinstance(self.family, Amount | Count):
            return replace(self.family, link="log"), np.log(np.maximum(mean, _LEAST_MEAN))
        return self.family, logit(mean.clip(_LEAST_MEAN, 1 - _LEAST_MEAN)) if self.binary else mean
