"""`EffectModel`: each unit's treatment effect, with an interval."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ppl_cf.effects import as_scm, saving
from ppl_cf.effects.comparison import Contrast
from ppl_cf.effects.counterfactual import counterfactuals
from ppl_cf.effects.decisions.methods import DecisionMethods
from ppl_cf.effects.decisions.ratios import is_ratio, ratio_interval
from ppl_cf.effects.diagnostics.draws import to_arviz
from ppl_cf.effects.diagnostics.summary import Digest, Summary
from ppl_cf.effects.diagnostics.training import Training
from ppl_cf.effects.doses.fitting import fit_doses
from ppl_cf.effects.doses.training import DoseTraining
from ppl_cf.effects.estimator import check_weight, fitting
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.fitting.stages import Settings, fit_posterior
from ppl_cf.effects.tables.doses import Doses, refuse_doses
from ppl_cf.effects.tables.fingerprint import Fingerprint
from ppl_cf.effects.tables.roles import SamplingDesign
from ppl_cf.effects.tables.table import Profiles, Schema, TrainingRows, read_training
from ppl_cf.errors import QueryError, check_prob
from ppl_cf.progress import progress
from ppl_cf.scm import SCM

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class EffectModel(DecisionMethods):
    """A Bayesian model of the outcome in every arm, on a learned representation of the covariates.

    It assumes that the covariates hold every common cause of treatment and outcome, and that the treatment
    affects none of them. Effects are on the mean of the outcome, in its own units: for a binary one, in probability.

    With more than two arms, or labels that do not say which is the control, pass ``treated=`` and
    ``control=`` to the methods. A treatment of more than 12 different numbers is a dose, and those two then take
    doses: one for all rows, or one for each. Where a method's `X` is None, it uses the training rows.

    Parameters
    ----------
    family : {"auto", "normal", "positive", "count", "binary"}
        The outcome's distribution. "positive" is for amounts, which may be mostly zero. "auto" chooses from the data.
    method : {"auto", "svi"}
        "svi" fits the Pyro model alone. "auto" adds a search over terms, which finds thresholds and interactions.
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

    def __init__(
        self,
        *,
        family: str = "auto",
        method: str = "auto",
        balance: float = 0.0,
        seed: int | None = None,
        progress_bar: bool = True,
    ):
        self.family, self.method, self.balance = family, method, balance
        self.seed, self.progress_bar = seed, progress_bar

    @property
    def _shown(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*(name for name in ("family", "method") if getattr(self, name) != "auto"), "balance", "seed")

    def fit(
        self,
        X: Any,
        *,
        treatment: Any,
        outcome: Any,
        covariates: Sequence[Any] | None = None,
        weights: Any = None,
        cluster: Any = None,
        propensity: Any = None,
    ) -> Self:
        """Fit the model afresh.

        Parameters
        ----------
        X : DataFrame or array
            One row for each unit. Covariates may be numbers, text, categories or dates, and may be missing.
        treatment, outcome : str or array
            The name of a column of `X`, or one value for each row.
        covariates : list of str, optional
            The columns to adjust for; by default, all the others.
        weights : str or array, optional
            Survey weights. Averages over a table use them wherever it has that column.
        cluster : str or array, optional
            The groups that rows come in, such as villages, or people who were measured often.
        propensity : str, array, float or dict, optional
            The known chance of treatment; with more than two arms, a dict of these by arm.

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
        self._settings()
        schema, units = read_training(X, treatment, outcome, covariates, SamplingDesign(weights, cluster, propensity))
        posterior = self._fitted(schema, units)
        self.schema_, self.units_, self.posterior_ = schema, units, posterior
        self._digest: Digest | None = None
        self._fingerprint = Fingerprint.of(units)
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
        comparison = self._compared(X, treated, control)
        return self._means(comparison, comparison.contrast)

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
        comparison = self._compared(X, treated, control)
        return self._intervals(comparison, comparison.contrast, prob)

    def expected(self, X: Any = None, *, treatment: Any) -> np.ndarray:
        """The posterior mean of each row's mean outcome under one treatment.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        treatment
            The label of an arm; or a dose, for all rows or for each.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.expected({"age": [30, 50]}, treatment=1).round(1)
        array([3., 5.])
        """
        return self._means(*self._under(X, treatment))

    def expected_interval(self, X: Any = None, prob: float = 0.9, *, treatment: Any) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limits of a credible interval for `expected`. Single outcomes scatter more widely.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> np.round(model.expected_interval({"age": [30]}, treatment=1), 1).tolist()
        [[3.0], [3.0]]
        """
        return self._intervals(*self._under(X, treatment), prob)

    def ate(self, X: Any = None, *, scale: str = "difference", treated: Any = None, control: Any = None) -> float:
        """The mean effect over the rows. Pass the treated rows for the effect on the treated.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        scale : {"difference", "ratio"}
            Of the mean outcomes under the two treatments. For an event or a count, that is a risk or a rate ratio.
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
        self._schema()
        if is_ratio(scale) or (X is None and self.units_ is None):
            return float(self._average(X, treated, control, scale, prob=0.5)[0])
        comparison = self._compared(X, treated, control, nonempty=True)
        effects = self.posterior_.means(comparison.x, comparison.novelty, comparison.contrast[None])[0]
        return float(np.average(effects, weights=comparison.weight))

    def ate_interval(
        self, X: Any = None, prob: float = 0.9, *, scale: str = "difference", treated: Any = None, control: Any = None
    ) -> tuple[float, float]:
        """The lower and upper limits of a credible interval for `ate`.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        prob : float
            The level of the credible interval.
        scale, treated, control
            As in `ate`.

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
        _, lower, upper = self._average(X, treated, control, scale, prob)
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
        that. A count or a zero leaves the rank open within a range, and the interval spans that too. For a binary
        outcome the result is the probability of the event.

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
            For a dose, all move to `treated`.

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
        units, novelty, index = self._units(X, treatment, outcome, SamplingDesign())
        arms = self.schema_.arms
        if units.dose is not None:
            if treated is None or control is not None:
                raise QueryError(f"Give the new dose alone, as in counterfactual(table, treated={arms.labels[1]!r}).")
            new = self._compared(X, treated, treated).x[-1]
            units, other = replace(units, x=np.vstack([units.x, units.dose, new])), units.arm + 1
        else:
            is_plain = len(arms) == 2 and treated is None and control is None
            first, second = (1, 0) if is_plain else arms.contrast(treated, control)
            other = np.where(units.arm == first, second, first)
        result = pd.DataFrame(
            counterfactuals(self.posterior_, units, novelty, other, prob).T, index, ["mean", "lower", "upper"]
        )
        return result if len(arms) == 2 else result.assign(treatment=np.array(arms.labels, dtype=object)[other])

    def summary(self, prob: float = 0.9, *, treated: Any = None, control: Any = None) -> Summary:
        """The ATE and ATT of one contrast or of all, overlap, a check of each part, and what drives the effect.

        Parameters
        ----------
        prob : float
            The level of the credible interval.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        Summary
            It prints as a report, and holds ``effects``, ``overlap``, ``drivers``, ``family``, ``converged``,
            ``checks`` and ``notes``.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.summary().effects["mean"].round(1).to_dict()
        {('1 vs 0', 'ATE'): 4.0, ('1 vs 0', 'ATT'): 4.0}
        """
        check_prob(prob)
        if isinstance(self._schema().arms, Doses) and (treated is not None or control is not None):
            fit = self._training(treated, control)
            return Digest.of(fit).summary(fit.schema, self.posterior_, [(1, 0)], prob)
        contrasts = self.schema_.arms.contrasts(treated, control)
        return self._digested().summary(self.schema_, self.posterior_, contrasts, prob)

    def to_arviz(self, *, treated: Any = None, control: Any = None, max_rows: int | None = None) -> Any:
        """Draws for ArviZ, over the training rows or a random `max_rows` of them.

        The posterior holds ``ate``, ``effect`` and, unless the outcome is binary, ``noise_sd``. The outcome appears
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
        training, arms = self._training(), self.schema_.arms
        refuse_doses(arms, "to_arviz", "Use expected_interval or effect_interval.")
        contrasts = [arms.contrast(treated, control)] if len(arms) == 2 else arms.contrasts(treated, control)
        return to_arviz(training, contrasts, max_rows)

    def to_scm(self) -> SCM:
        """The fit as an `SCM`, with a site for each covariate, the treatment and the outcome, and 64 posterior draws.

        A unit keeps its rank, as in `counterfactual`. Covariates that a question leaves open are drawn from a smooth
        summary of the training rows, and do not cause each other.

        Examples
        --------
        >>> trial = pd.DataFrame({"age": [30, 50] * 20, "drug": [0] * 20 + [1] * 20})
        >>> trial["relief"] = trial.drug * trial.age / 10
        >>> scm = cf.EffectModel(seed=0).fit(trial, treatment="drug", outcome="relief").to_scm()
        >>> round(scm.query("relief(drug=1)", given={"age": 50, "drug": 0, "relief": 0}).mean, 1)
        5.0
        """
        return as_scm.to_scm(self._schema(), self.posterior_, self._digested().population)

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
        kind : {"effects", "elbo", "predictive", "overlap", "balance", "dose"}
            Effects with intervals; the course of SVI; the posterior predictive check; the propensity in each
            arm; how far the arms differ in each covariate, before and after weighting; or the response to a dose.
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
        from ppl_cf.effects.diagnostics.figures import plot  # matplotlib is slow to import

        check_prob(prob)
        training = partial(self._training, treated, control)
        return plot(self._schema(), self.posterior_, training, kind, covariate, prob, treated, control, ax)

    def save(self, path: str | os.PathLike[str], *, with_rows: bool = False) -> None:
        """Write the fitted model to one file, atomically.

        Parameters
        ----------
        path : str or Path
            The file to write or replace. No suffix is added.
        with_rows : bool
            Keep the encoded training rows too. Without them, the loaded model predicts for tables that it is given,
            and shows its summary and its average effects.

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
        settings = {name: getattr(self, name) for name in ("family", "method", "balance", "seed", "progress_bar")}
        saved = saving.Saved(settings, self._schema(), self.posterior_, None, self._digested(), self._fingerprint)
        if with_rows:
            saved = saved._replace(units=self._training_units())
        elif self.units_ is not None:
            saved = saved._replace(posterior=saving.without_rows(self.posterior_, self.units_.x))
        saving.write(path, saved)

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
        ...     round(cf.EffectModel.load(pathlib.Path(folder, "model.npz")).ate(), 1)
        4.0
        """
        saved = saving.read(path)
        model = cls(**saved.settings)
        model.schema_, model.units_, model.posterior_ = saved.schema, saved.units, saved.posterior
        model._digest, model._fingerprint = saved.digest, saved.fingerprint or Fingerprint.of(model._training_units())
        return model

    def _settings(self) -> Settings:
        check_weight("balance", self.balance)
        return Settings(self.family, self.method, self.balance).checked()

    def _fitted(self, schema: Schema, units: TrainingRows) -> Posterior:
        fit = fit_posterior if units.dose is None else fit_doses
        with fitting(self.seed) as rng, progress(None, "Fitting", self.progress_bar) as bar:
            return fit(schema, units, self._settings(), rng, bar)

    def _under(self, data: Any, treatment: Any) -> tuple[Contrast | Profiles, np.ndarray]:
        """The rows, and the mixture for one treatment."""
        arms = self._schema().arms
        if isinstance(arms, Doses):
            comparison = self._compared(data, treatment, treatment)
            return comparison, comparison.pair[0]
        number = arms.number(treatment) if np.ndim(treatment) == 0 else None
        if number is None:
            raise QueryError(f"treatment= takes the label of one arm here, such as {arms.labels[1]!r}.")
        return self._covariates(data), self.posterior_.each_arm[number]

    def _means(self, rows: Contrast | Profiles, mixture: np.ndarray) -> np.ndarray:
        return self.posterior_.means(rows.x, rows.novelty, mixture[None])[0].clip(*self.posterior_.limits(mixture))

    def _intervals(self, rows: Contrast | Profiles, mixture: np.ndarray, prob: float) -> tuple[np.ndarray, np.ndarray]:
        check_prob(prob)
        _, lower, upper = self.posterior_.intervals(rows.x, rows.novelty, mixture, prob)
        return lower, upper

    def _average(self, data: Any, treated: Any, control: Any, scale: str, prob: float) -> np.ndarray:
        """The effect on the mean over the rows, and its limits."""
        arms, posterior, ratio = self._schema().arms, self.posterior_, is_ratio(scale)
        if data is None and self.units_ is None and not isinstance(arms, Doses):
            pair = posterior.each_arm[list(arms.contrast(treated, control))]
            means = pair @ self._digested().averages[:, 0]
        else:
            x, novelty, weight, pair, _ = self._compared(data, treated, control, nonempty=True)
            means = posterior.averages(x, novelty, pair, weight[None])[:, 0]
        if ratio:
            return ratio_interval(means, posterior.outcome, prob)
        return posterior.interval(means[0] - means[1], pair[0] - pair[1], prob)

    def _training(self, treated: Any = None, control: Any = None) -> Training:
        """For a dose, with these two as its arms."""
        schema, units = self._schema(), self._training_units()
        if units.dose is None:
            return Training(schema, units, self.posterior_)
        return DoseTraining.at(schema, units, self.posterior_, treated, control)

    def _digested(self) -> Digest:
        self._digest = self._digest or Digest.of(self._training())
        return self._digest
