"""The estimators of Johansson, Shalit and Sontag (2016), "Learning representations for counterfactual inference".

Both minimise, over a representation Phi and a hypothesis h,

    mean |h(Phi(x), t) - y|  +  alpha * discrepancy(Phi)  +  gamma * mean |h(Phi(x), 1 - t) - y of the neighbour|

where a unit's neighbour is the nearest one in the other arm. They then fix Phi and refit the output by ridge
regression. Covariates and outcome are standardised first, so the weights do not depend on units. The
discrepancy's weight rises from zero to alpha over the first third of the steps.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import nn

from ppl_cf.effects.estimator import Estimator, check_count, check_weight, fitting
from ppl_cf.effects.features.discrepancy import discrepancy
from ppl_cf.effects.features.representation import chunks
from ppl_cf.effects.tables.doses import refuse_doses
from ppl_cf.effects.tables.table import read_training
from ppl_cf.errors import DataError, QueryError, listing
from ppl_cf.progress import progress

_BATCH, _NEIGHBOURS, _RIDGE = 256, 20_000, 1e-3


class _Network(nn.Module):
    """Phi, then layers on [Phi, t], then a linear output."""

    def __init__(self, phi: nn.Module, after: nn.Module, width: int):
        super().__init__()
        self.phi, self.after, self.output = phi, after, nn.Linear(width, 1)

    def last_layer(self, phi: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return self.after(torch.cat([phi, t[:, None]], dim=1))

    def forward(self, phi: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return self.output(self.last_layer(phi, t))[:, 0]


class _Reweighting(nn.Module):
    """diag(w) x, with w on the simplex."""

    def __init__(self, columns: int):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(columns))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.logits.softmax(0)


def nearest_opposite(x: torch.Tensor, t: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """For each of `rows`, the nearest row in the other arm; in a very large arm, the nearest of a sample."""
    nearest = torch.empty_like(rows)
    for arm in (0, 1):
        others, own = torch.where(t != arm)[0], torch.where(t[rows] == arm)[0]
        others = others[torch.randperm(len(others))[:_NEIGHBOURS]]
        for part in own.split(512):
            nearest[part] = others[torch.cdist(x[rows[part]], x[others]).argmin(1)]
    return nearest


def objective(
    network: _Network,
    x: torch.Tensor,
    t: torch.Tensor,
    y: torch.Tensor,
    neighbours_y: torch.Tensor,
    alpha: float,
    gamma: float,
) -> torch.Tensor:
    """The paper's three terms."""
    phi = network.phi(x)
    loss = (network(phi, t) - y).abs().mean() + alpha * discrepancy(phi, t)
    return loss + gamma * (network(phi, 1 - t) - neighbours_y).abs().mean() if gamma else loss


class _Balancing(Estimator):
    """Training and prediction; a subclass supplies the network."""

    _learning_rate: float
    _weight_decay: float
    network_: _Network

    def __init__(self, alpha: float, gamma: float, steps: int, seed: int | None, progress_bar: bool):
        self.alpha, self.gamma, self.steps, self.seed, self.progress_bar = (alpha, gamma, steps, seed, progress_bar)

    def _network(self, columns: int) -> _Network:
        raise NotImplementedError

    def fit(self, X: Any, *, treatment: Any, outcome: Any, covariates: Sequence[Any] | None = None) -> Self:
        """Fit afresh, to a table with two arms. The arguments are those of `EffectModel.fit`.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.BalancingLinear(steps=20, seed=0).fit({"age": age}, treatment=drug, outcome=age + 2 * drug)
        >>> model
        BalancingLinear(alpha=1.0, gamma=1.0, seed=0): treatment on outcome, fitted to 40 rows
        """
        check_weight("alpha", self.alpha)
        check_weight("gamma", self.gamma)
        check_count("steps", self.steps, least=1)
        schema, units = read_training(X, treatment, outcome, covariates)
        refuse_doses(schema.arms, type(self).__name__, "Use EffectModel.")
        if len(schema.arms) > 2:
            raise DataError(
                f"The treatment {schema.treatment!r} has arms {listing(schema.arms.labels)}, and "
                f"{type(self).__name__} compares two. Keep two of them, or use EffectModel."
            )
        with fitting(self.seed):
            x, t, y = (torch.tensor(a, dtype=torch.float32) for a in (units.x.T, units.arm, schema.scaled(units.y)))
            network = self._network(x.shape[1])
            self._train(network, x, t, y)
            _refit_output(network.double().requires_grad_(False), x, t, y)
        self.schema_, self.units_, self.network_ = schema, units, network
        return self

    def effect(self, X: Any = None, *, treated: Any = None, control: Any = None) -> np.ndarray:
        """h(x, treated) - h(x, control) for each row of `X`, or of the training table.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.BalancingLinear(steps=20, seed=0).fit({"age": age}, treatment=drug, outcome=age + 2 * drug)
        >>> model.effect({"age": [30, 50]}).round(1)
        array([2., 2.])
        """
        first, second = self._schema().arms.contrast(treated, control)
        outcomes = self._outcomes(self._covariates(X)[0])
        return outcomes[first] - outcomes[second]

    def ate(self, X: Any = None, *, treated: Any = None, control: Any = None) -> float:
        """The mean of `effect`.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        float

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.BalancingLinear(steps=20, seed=0).fit({"age": age}, treatment=drug, outcome=age + 2 * drug)
        >>> round(model.ate(), 1)
        2.0
        """
        first, second = self._schema().arms.contrast(treated, control)
        means = self._outcomes(self._covariates(X, nonempty=True)[0]).mean(1)
        return float(means[first] - means[second])

    def counterfactual(self, X: Any = None, *, treatment: Any = None, outcome: Any = None) -> pd.DataFrame:
        """h(x, 1 - t) for each row, in the column ``mean``. These estimators give no intervals.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        treatment, outcome : str or array, optional
            Column names or values; by default, the columns used in `fit`.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.BalancingLinear(steps=20, seed=0).fit({"age": age}, treatment=drug, outcome=age + 2 * drug)
        >>> model.counterfactual({"age": [30]}, treatment=[0], outcome=[31])["mean"].round(1).tolist()
        [32.0]
        """
        units, _, index = self._units(X, treatment, outcome)
        return pd.DataFrame({"mean": np.choose(1 - units.arm, self._outcomes(units.x))}, index)

    def ite(
        self, X: Any = None, *, treatment: Any = None, outcome: Any = None, treated: Any = None, control: Any = None
    ) -> np.ndarray:
        """The paper's individual effect, which keeps the observed outcome and predicts only the other.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        treatment, outcome : str or array, optional
            Column names or values; by default, the columns used in `fit`.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.BalancingLinear(steps=20, seed=0).fit({"age": age}, treatment=drug, outcome=age + 2 * drug)
        >>> model.ite({"age": [30]}, treatment=[0], outcome=[31]).round(1)
        array([1.])
        """
        first, _ = self._schema().arms.contrast(treated, control)
        units = self._units(X, treatment, outcome)[0]
        return np.where(units.arm == first, 1, -1) * (units.y - np.choose(1 - units.arm, self._outcomes(units.x)))

    def _train(self, network: _Network, x: torch.Tensor, t: torch.Tensor, y: torch.Tensor) -> None:
        batches = torch.randint(len(y), (self.steps, _BATCH))
        neighbours_y = torch.zeros(len(y))
        if self.gamma:
            rows = batches.unique()
            neighbours_y[rows] = y[nearest_opposite(x, t, rows)]
        # With the default alpha of 0.99, the first steps are ten times the learning rate.
        optimiser = torch.optim.RMSprop(
            network.parameters(), self._learning_rate, alpha=0.9, weight_decay=self._weight_decay, foreach=True
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.steps)
        with progress(self.steps, "Fitting", self.progress_bar) as bar:
            for step, rows in enumerate(batches):
                # Before Phi predicts anything, the cheapest way to balance it is to switch every unit off for good.
                alpha = self.alpha * min(1, 3 * step / self.steps)
                optimiser.zero_grad()
                objective(network, x[rows], t[rows], y[rows], neighbours_y[rows], alpha, self.gamma).backward()
                optimiser.step()
                schedule.step()
                bar.update()

    def _outcomes(self, x: np.ndarray) -> np.ndarray:
        """h in both arms, as (2, rows), in the outcome's units."""
        values = np.empty((2, x.shape[1]))
        for rows in chunks(0, x.shape[1]):
            phi = self.network_.phi(torch.tensor(x[:, rows].T, dtype=torch.float64))
            values[:, rows] = [self.network_(phi, phi.new_full((len(phi),), arm)).numpy() for arm in (0, 1)]
        return self.schema_.origin + self.schema_.unit * (values.clip(0, 1) if self.schema_.binary else values)


class BalancingLinear(_Balancing):
    """Balancing linear regression (BLR): reweight the covariates, then fit a line. Its effect is a constant.

    Parameters
    ----------
    alpha, gamma : float
        Weights of the discrepancy and of the nearest-neighbour term.
    steps : int
        Steps of RMSProp.
    seed, progress_bar
        As in `EffectModel`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x, t = rng.normal(size=(200, 3)), rng.integers(2, size=200)
    >>> round(cf.BalancingLinear(seed=0).fit(x, treatment=t, outcome=x[:, 0] + 2 * t).ate(), 1)
    2.0
    """

    _shown = ("alpha", "gamma", "seed")
    _learning_rate, _weight_decay = 0.03, 0.0

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        gamma: float = 1.0,
        steps: int = 300,
        seed: int | None = None,
        progress_bar: bool = True,
    ):
        super().__init__(alpha, gamma, steps, seed, progress_bar)

    def _network(self, columns: int) -> _Network:
        return _Network(_Reweighting(columns), nn.Identity(), columns + 1)


class BalancingNet(_Balancing):
    """Balancing neural network (BNN): ReLU layers make Phi, and more of them act on [Phi, t].

    Parameters
    ----------
    layers : (int, int)
        Layers before and after the treatment enters. With none after, as in BNN-4-0, the effect is a constant.
    units : int
        The width of each layer.
    alpha, gamma, steps, seed, progress_bar
        As in `BalancingLinear`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x, t = rng.normal(size=(300, 2)), rng.integers(2, size=300)
    >>> net = cf.BalancingNet(layers=(2, 2), steps=300, seed=0).fit(x, treatment=t, outcome=t * (2 + x[:, 0]))
    >>> net.effect([[-1, 0], [1, 0]]).round()
    array([1., 3.])
    """

    _shown = ("layers", "alpha", "gamma", "seed")
    _learning_rate, _weight_decay = 0.01, 3e-3

    def __init__(
        self,
        layers: tuple[int, int] = (2, 2),
        *,
        units: int = 25,
        alpha: float = 1.0,
        gamma: float = 0.0,
        steps: int = 600,
        seed: int | None = None,
        progress_bar: bool = True,
    ):
        super().__init__(alpha, gamma, steps, seed, progress_bar)
        self.layers, self.units = layers, units

    def _network(self, columns: int) -> _Network:
        if np.shape(self.layers) != (2,):
            raise QueryError(f"layers must be a pair such as (2, 2) or (4, 0); got {self.layers!r}.")
        before, after = self.layers
        check_count("layers[0]", before, least=1)
        check_count("layers[1]", after, least=0)
        check_count("units", self.units, least=1)
        widths = [self.units + 1] + [self.units] * after
        return _Network(_relu_layers([columns] + [self.units] * before), _relu_layers(widths), widths[-1])


def _relu_layers(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(*(layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())))


def _refit_output(network: _Network, x: torch.Tensor, t: torch.Tensor, y: torch.Tensor) -> None:
    """Replace the output layer, in place, by a ridge regression on what feeds it."""
    features, target = network.last_layer(network.phi(x.double()), t.double()), y.double()
    centred = features - features.mean(0)
    weights = torch.linalg.solve(centred.T @ centred + _RIDGE * torch.eye(centred.shape[1]), centred.T @ target)
    network.output.weight.copy_(weights)
    network.output.bias.copy_(target.mean() - features.mean(0) @ weights)
