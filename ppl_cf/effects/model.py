"""`EffectModel`: each unit's treatment effect, with an interval."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ppl_cf.effects.counterfactual import counterfactual_draws
from ppl_cf.effects.diagnostics import Diagnostics, Summary
from ppl_cf.effects.estimator import Estimator, check_weight, fitting
from ppl_cf.effects.posterior import Posterior, interval
from ppl_cf.effects.saving import FORMAT
from ppl_cf.effects.table import read_training
from ppl_cf.errors import check_prob
from ppl_cf.progress import progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class EffectModel(Estimator):
    """A Bayesian model of the outcome in every arm, on a learned representation of the covariates.

    It assumes that the covariates hold every common cause of treatment and outcome, and that the treatment
    affects none of them. Effects on a binary outcome are differences in probability.

    With more than two arms, or labels that do not say which is the control, pass ``treated=`` and
    ``control=`` to the methods. Where a method's `X` is None, it uses the training rows.

    Parameters
    ----------
    balance : float
        Weight, per row, of the discrepancy between the arms in the learned smooth features.
    seed : int, optional
        The same seed and table give the same fit. None follows torch's global generator.
    progress_bar : bool
        Show a bar on fits that take more than a moment.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> frame = pd.DataFrame({"age": rng.uniform(20, 60, 300), "drug": rng.integers(2, size=300)})
    >>> frame["relief"] = frame.drug * frame.age / 10 + rng.normal(0, 0.3, 300)
    >>> model = cf.EffectModel(seed=0).fit(frame, treatment="drug", outcome="relief")
    >>> model.effect(pd.DataFrame({"age": [30, 50]})).round()
    array([3., 5.])
    >>> lower, upper = model.ate_interval(prob=0.99)
    >>> bool(lower < frame.age.mean() / 10 < upper)
    True
    >>> list(model.counterfactual(frame).columns)
    ['mean', 'lower', 'upper']
    >>> model.summary().drivers.index[0]
    'age'
    """

    _shown = ("balance", "seed")
    posterior_: Posterior

    def __init__(self, *, balance: float = 0.0, seed: int | None = None, progress_bar: bool = True):
        self.balance, self.seed, self.progress_bar = balance, seed, progress_bar

    def fit(self, X: Any, *, treatment: Any, outcome: Any, covariates: Sequence[Any] | None = None) -> Self:
        """Fit the model afresh.

        Parameters
        ----------
        X : DataFrame or array
            One row for each unit. Covariates may be numbers, text, categories or dates, and may be missing.
        treatment, outcome : str or array
            The name of a column of `X`, or one value for each row.
        covariates : list of str, optional
            The columns to adjust for; by default, all the others.

        Raises
        ------
        DataError
            If a column cannot be used as it is. No row is ever dropped.

        Examples
        --------
        >>> trial = pd.DataFrame({"age": [30, 50] * 20, "drug": ["no"] * 20 + ["yes"] * 20})
        >>> trial["relief"] = (trial.drug == "yes") * trial.age / 10
        >>> cf.EffectModel(seed=0).fit(trial, treatment="drug", outcome="relief")
        EffectModel(balance=0.0, seed=0): drug on relief, fitted to 40 rows
        """
        check_weight("balance", self.balance)
        schema, units = read_training(X, treatment, outcome, covariates)
        with fitting(self.seed) as rng, progress(None, "Fitting", self.progress_bar) as bar:
            posterior = Posterior.fit(units.x, units.arm, schema.scaled(units.y), schema.binary, self.balance, rng, bar)
        self.schema_, self.units_, self.posterior_ = schema, units, posterior
        return self

    def effect(self, X: Any = None, *, treated: Any = None, control: Any = None) -> np.ndarray:
        """The posterior mean of each row's effect: the average effect among units with its covariates.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        ndarray
            One effect for each row, in the outcome's units.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.effect({"age": [30, 50]}).round(1)
        array([3., 5.])
        """
        contrast = self._schema().arms.contrast(treated, control)
        return self.schema_.unit * self.posterior_.effect(*self._covariates(X), contrast)

    def effect_interval(
        self, X: Any = None, prob: float = 0.9, *, treated: Any = None, control: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limits of a credible interval for each row's `effect`.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        prob : float
            The level of the credible interval.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        lower, upper : ndarray
            One limit for each row.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> lower, upper = model.effect_interval({"age": [30, 50]}, prob=0.95)
        >>> (lower < [3, 5]) & ([3, 5] < upper)
        array([ True,  True])
        """
        check_prob(prob)
        contrast = self._schema().arms.contrast(treated, control)
        x, novelty = self._covariates(X)
        limits = np.empty((3, len(novelty)))
        for rows, draws in self.posterior_.outcomes(x, novelty, self.posterior_.mixtures([contrast])):
            limits[:, rows] = self._effect_interval(draws[0], prob)
        return limits[1], limits[2]

    def ate(self, X: Any = None, *, treated: Any = None, control: Any = None) -> float:
        """The mean effect over the rows. Pass the treated rows for the effect on the treated.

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
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> round(model.ate(), 1)
        4.0
        """
        contrast = self._schema().arms.contrast(treated, control)
        return float(self.schema_.unit * self.posterior_.effect(*self._covariates(X, nonempty=True), contrast).mean())

    def ate_interval(
        self, X: Any = None, prob: float = 0.9, *, treated: Any = None, control: Any = None
    ) -> tuple[float, float]:
        """The lower and upper limits of a credible interval for `ate`.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        prob : float
            The level of the credible interval.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        lower, upper : float
            They bound the mean over these rows, not over a population that the rows were drawn from.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> lower, upper = model.ate_interval(prob=0.95)
        >>> lower < 4 < upper
        True
        """
        check_prob(prob)
        contrast = self._schema().arms.contrast(treated, control)
        x, novelty = self._covariates(X, nonempty=True)
        draws = self.posterior_.average_effects(x, novelty, [contrast], np.ones((1, len(novelty)), dtype=bool))
        _, lower, upper = self._effect_interval(draws[0, 0], prob)
        return float(lower), float(upper)

    def counterfactual(
        self,
        X: Any = None,
        prob: float = 0.9,
        *,
        treatment: Any = None,
        outcome: Any = None,
        treated: Any = None,
        control: Any = None,
    ) -> pd.DataFrame:
        """Each unit's outcome under the other treatment, given the outcome it had.

        A unit is assumed to keep its noise, that is its rank among like units, in both arms. No data can test
        that. For a binary outcome the result is the probability of the event.

        Parameters
        ----------
        X : DataFrame or array
            Covariates, with the treatment and outcome columns used in `fit`.
        prob : float
            The level of the credible interval.
        treatment, outcome : str or array, optional
            Other column names, or the values themselves.
        treated, control : optional
            With more than two arms: units in `treated` move to `control`, and all others move to `treated`.

        Returns
        -------
        DataFrame
            ``mean``, ``lower`` and ``upper`` for each row; with more than two arms, also the new ``treatment``.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.counterfactual({"age": [50]}, treatment=[0], outcome=[0])["mean"].round(1).tolist()
        [5.0]
        """
        check_prob(prob)
        units, novelty, index = self._units(X, treatment, outcome)
        schema, posterior, arms = self.schema_, self.posterior_, self.schema_.arms
        first, second = (
            (1, 0) if len(arms) == 2 and treated is None and control is None else arms.contrast(treated, control)
        )
        other, y = np.where(units.arm == first, second, first), schema.scaled(units.y)
        limits = np.empty((3, len(y)))
        for rows, means in posterior.outcomes(units.x, novelty, np.eye(len(arms))):
            draws = counterfactual_draws(means, posterior.noise, units.arm[rows], y[rows], other[rows], schema.binary)
            limits[:, rows] = interval(draws, prob, (0, 1) if schema.binary else None)
        result = pd.DataFrame(schema.origin + schema.unit * limits.T, index, ["mean", "lower", "upper"])
        return result if len(arms) == 2 else result.assign(treatment=np.array(arms.labels, dtype=object)[other])

    def summary(self, prob: float = 0.9, *, treated: Any = None, control: Any = None) -> Summary:
        """The ATE and ATT of one contrast or of all, overlap, convergence, and what drives the effect.

        Parameters
        ----------
        prob : float
            The level of the credible interval.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        Summary
            It prints as a report, and holds ``effects``, ``overlap``, ``drivers``, ``converged`` and ``notes``.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.summary().effects["mean"].round(1).to_dict()
        {('1 vs 0', 'ATE'): 4.0, ('1 vs 0', 'ATT'): 4.0}
        """
        check_prob(prob)
        return self._diagnostics().summary(self.schema_.arms.contrasts(treated, control), prob)

    def to_arviz(self, *, treated: Any = None, control: Any = None, max_rows: int | None = None) -> Any:
        """Draws for ArviZ, over the training rows or a random `max_rows` of them.

        The posterior holds ``ate``, ``effect`` and, for a continuous outcome, ``noise_sd``. The outcome appears
        in the groups ``posterior_predictive``, ``log_likelihood`` and ``observed_data``.

        Parameters
        ----------
        treated, control : optional
            The labels of the arms to compare.
        max_rows : int, optional
            Keep a large table's draws small. ``ate`` is still over all rows.

        Returns
        -------
        InferenceData or DataTree
            Whichever the installed ArviZ takes.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.to_arviz().posterior["effect"].shape
        (1, 512, 40)
        """
        diagnostics, arms = self._diagnostics(), self.schema_.arms
        contrasts = [arms.contrast(treated, control)] if len(arms) == 2 else arms.contrasts(treated, control)
        return diagnostics.to_arviz(contrasts, max_rows)

    def plot(
        self,
        kind: str = "effects",
        *,
        covariate: Any = None,
        prob: float = 0.9,
        treated: Any = None,
        control: Any = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw one diagnostic of the training rows.

        Parameters
        ----------
        kind : {"effects", "elbo", "predictive", "overlap", "balance"}
            Effects with intervals; the course of SVI; the posterior predictive check; the propensity in each
            arm; or how far the arms differ before and after the representation.
        covariate : str, optional
            Draw the effects against this covariate, and not in sorted order.
        prob : float
            The level of the credible interval.
        treated, control : optional
            The labels of the arms to compare.
        ax : Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        Axes

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.plot("effects", covariate="age").get_xlabel()
        'age'
        """
        from ppl_cf.plots import effects

        check_prob(prob)
        return effects.plot(self._diagnostics(), kind, covariate, prob, treated, control, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically. The file includes the encoded training rows.

        Parameters
        ----------
        path : str or Path
            The file to write or replace. No suffix is added.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(pathlib.Path(folder, "model.npz"))
        ...     [file.name for file in pathlib.Path(folder).iterdir()]
        ['model.npz']
        """
        fitted = {"schema": self._schema(), "units": self.units_, "posterior": self.posterior_}
        settings = {"balance": self.balance, "seed": self.seed, "progress_bar": self.progress_bar}
        FORMAT.write(path, {"settings": settings, **fitted})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model that `save` wrote. No code in the file is run.

        Parameters
        ----------
        path : str or Path
            The file to read.

        Returns
        -------
        EffectModel

        Raises
        ------
        DataError
            If the file is damaged, or has a newer format.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(pathlib.Path(folder, "model.npz"))
        ...     cf.EffectModel.load(pathlib.Path(folder, "model.npz")).ate() == model.ate()
        True
        """
        content = FORMAT.read(path)
        try:
            model = cls(**content["settings"])
            model.schema_, model.units_, model.posterior_ = content["schema"], content["units"], content["posterior"]
            model._diagnostics().predictive(model.units_.take(np.arange(2)))  # the parts must fit together
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise FORMAT.damaged(path) from error
        return model

    def _diagnostics(self) -> Diagnostics:
        return Diagnostics(self._schema(), self.units_, self.posterior_)

    def _effect_interval(self, draws: np.ndarray, prob: float) -> np.ndarray:
        return self.schema_.unit * interval(draws, prob, (-1, 1) if self.schema_.binary else None)
