"""A fitted effect model as a structural causal model, with a site for each column."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ppl_cf.data.rows import number_rows
from ppl_cf.effects.doses.overlap import DoseOverlap
from ppl_cf.effects.features.representation import chunks
from ppl_cf.effects.fitted.population import CovariateMixture
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.tables.covariates import Categorical
from ppl_cf.effects.tables.doses import Doses
from ppl_cf.effects.tables.table import Schema
from ppl_cf.language.states import SpeltStates
from ppl_cf.learning.model import DRAW
from ppl_cf.regression.families import Amount, Family, Normal
from ppl_cf.scm import SCM

KIND = "_kind"
_STRIDE = 8  # between the posterior draws that are kept, as a query's time grows with their number
_MOST_DAYS = 100_000  # from 1970, that pandas can hold


@dataclass(frozen=True, eq=False)
class FittedStory:
    """A kind of unit sets the covariates, they set the treatment, and both set the outcome."""

    schema: Schema
    posterior: Posterior
    population: CovariateMixture

    mixing_site = KIND  # any covariates are possible under any kind

    def __call__(self) -> None:
        draw = pyro.sample(DRAW, dist.Categorical(torch.ones(self.draw_count)))
        kind = pyro.sample(KIND, dist.Categorical(torch.tensor(self.population.shares)))
        covariates = [pyro.sample(name, self._covariate(name, kind)) for name in self.schema.covariates.spans()]
        treatment = pyro.sample(self.schema.treatment, self._treatment(covariates))
        parameters = _rowwise(self._parameters, draw, treatment, *covariates)
        pyro.sample(self.schema.outcome, self._family().distribution(parameters.unbind(-1)))

    @property
    def draw_count(self) -> int:
        return self.posterior.ignorance.shape[1] // _STRIDE

    def _covariate(self, name: str, kind: Tensor) -> Any:
        if name in self.population.chances:
            return dist.Categorical(torch.tensor(self.population.chances[name])[kind])
        mean, sd = torch.tensor(self.population.moments[name])[kind].unbind(-1)
        return dist.Normal(mean, sd)

    def _treatment(self, covariates: list[Tensor]) -> Any:
        if isinstance(self.schema.arms, Doses):
            mean, sd = _rowwise(self._usual_doses, *covariates).unbind(-1)
            return dist.Normal(mean, sd)
        return dist.Categorical(_rowwise(self._propensities, *covariates))

    def _family(self) -> Family:
        """In the outcome's own units."""
        outcome = self.posterior.outcome
        family = outcome.by_mean(np.ones(1))[0]
        if isinstance(family, Normal):
            return Normal(outcome.origin, outcome.unit)
        return replace(family, unit=outcome.unit) if isinstance(family, Amount) else family

    def _encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        frame = pd.DataFrame(index=range(len(values)))
        for column, cells in zip(self.schema.covariates.columns, np.nan_to_num(values).T, strict=True):
            if isinstance(column, Categorical):
                frame[column.name] = np.array(column.levels)[cells.astype(int)]
            else:
                frame[column.name] = (
                    pd.to_datetime(cells.clip(-_MOST_DAYS, _MOST_DAYS), unit="D") if column.dates else cells
                )
        return self.schema.covariates.encode(frame)

    def _propensities(self, values: np.ndarray) -> np.ndarray:
        return self.posterior.propensities(self._encode(values)[0]).T

    def _usual_doses(self, values: np.ndarray) -> np.ndarray:
        """The mean and the standard deviation of each row's dose."""
        doses, overlap = self.schema.arms, self.posterior.overlap
        assert isinstance(doses, Doses) and isinstance(overlap, DoseOverlap)
        means = doses.scale.decode(overlap.log_odds(self._encode(values)[0]))
        return np.column_stack([means, np.full(len(means), overlap.spread * doses.scale.spread)])

    def _parameters(self, values: np.ndarray) -> np.ndarray:
        """For rows of a draw, a treatment and covariates. A unit comes once for each draw, and is computed once."""
        draw, unit = values[:, 0].astype(int), number_rows(values[:, 1:].T, len(values))
        distinct = values[np.unique(unit, return_index=True)[1], 1:]
        family = self.posterior.outcome.family
        parameters = np.empty((len(values), len(family.predictors + family.shapes)))
        for part in chunks(0, len(distinct)):
            x, novelty = self._encode(distinct[part, 1:])
            arm = distinct[part, 0]
            if isinstance(doses := self.schema.arms, Doses):
                dose = doses.standardised(pd.Series(np.nan_to_num(arm)), self.schema.treatment)
                x, arm = np.vstack([x, dose, dose]), np.zeros(len(arm))
            by_draw = self.posterior.distribution(x, novelty, arm.astype(int), _STRIDE)[1]
            rows = np.flatnonzero((unit >= part.start) & (unit < part.stop))
            parameters[rows] = np.stack(by_draw, axis=-1)[unit[rows] - part.start, draw[rows]]
        return parameters


def to_scm(schema: Schema, posterior: Posterior, population: CovariateMixture) -> SCM:
    story, outcome = FittedStory(schema, posterior, population), posterior.outcome
    labels = {column.name: column.spellings for column in schema.covariates.columns if isinstance(column, Categorical)}
    if not isinstance(schema.arms, Doses):
        labels[schema.treatment] = schema.arms.labels
    if outcome.binary and outcome.limits != (0, 1):
        labels[schema.outcome] = [repr(value) for value in outcome.limits]
    return SCM(
        story,
        noise={schema.outcome: "monotone"} if outcome.family.is_discrete else None,
        states={name: SpeltStates(map(str, spelt)) for name, spelt in labels.items()},
        posterior_samples={DRAW: torch.arange(story.draw_count)},
    )


def _rowwise(function: Callable[[np.ndarray], np.ndarray], *values: Tensor) -> Tensor:
    """Apply a NumPy function of rows to the values of some sites."""
    if has_torch_function(values):
        # As one torch operation, so that the reader sees which sites it takes and need not probe for them.
        return handle_torch_function(_rowwise, values, function, *values)
    columns = torch.broadcast_tensors(*(torch.as_tensor(value).double() for value in values))
    return _Rowwise.apply(function, torch.stack(columns, dim=-1) if values else torch.zeros(0))


class _Rowwise(torch.autograd.Function):
    """Hands NumPy a whole batch of units under `torch.vmap`. No gradient passes."""

    @staticmethod
    def forward(function: Callable[[np.ndarray], np.ndarray], values: Tensor) -> Tensor:
        rows = values.reshape(values.shape[:-1].numel(), values.shape[-1]).numpy()
        return torch.tensor(function(rows)).reshape(*values.shape[:-1], -1)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, values: Tensor) -> tuple[Tensor, int]:  # type: ignore[override]
        return _Rowwise.apply(function, values.movedim(axes[1], 0)), 0
