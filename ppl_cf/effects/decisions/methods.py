"""The methods of `EffectModel` that turn its effects into decisions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.data import cells
from ppl_cf.effects.comparison import Contrast
from ppl_cf.effects.decisions.assignment import best_arms, read_costs
from ppl_cf.effects.decisions.evaluation import Evaluation, arms_to_check, check_held_out, evaluate
from ppl_cf.effects.decisions.groups import GroupEffects, group_effects, group_rows
from ppl_cf.effects.decisions.ratios import is_ratio
from ppl_cf.effects.decisions.sensitivity import Moments, Sensitivity
from ppl_cf.effects.estimator import Estimator
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.scores import Scores, mean_score
from ppl_cf.effects.tables.doses import Doses, refuse_doses
from ppl_cf.effects.tables.fingerprint import Fingerprint
from ppl_cf.effects.tables.roles import SamplingDesign, find_column, values_by_row
from ppl_cf.effects.tables.table import Schema, TrainingRows
from ppl_cf.errors import DataError, check_prob


class DecisionMethods(Estimator):
    """Each reads its table, and leaves the sums to a file of its own."""

    posterior_: Posterior
    _fingerprint: Fingerprint

    def effects_by(
        self,
        column: Any,
        X: Any = None,
        bins: Any = 5,
        *,
        prob: float = 0.9,
        scale: str = "difference",
        treated: Any = None,
        control: Any = None,
    ) -> GroupEffects:
        """The average effect in each group of rows.

        Parameters
        ----------
        column : str or array
            A column of `X`, or a value for each row. Without `X`, the column must be a covariate.
        X : DataFrame, optional
            Covariates; by default, the training rows.
        bins : int or list
            A column of more numbers than this is cut into so many groups of about equal size; or, the edges.
        prob, scale, treated, control
            As in `ate_interval`.

        Returns
        -------
        DataFrame
            ``effect``, ``lower``, ``upper`` and ``rows`` by group. Its ``plot()`` is a forest plot.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.effects_by("age").effect.round(1).tolist()
        [3.0, 5.0]
        """
        check_prob(prob)
        ratio, comparison = is_ratio(scale), self._compared(X, treated, control, nonempty=True)
        schema = self.schema_
        if X is None and np.ndim(column) == 0:
            values, name = pd.Series(schema.covariates.decode(column, comparison.x)), str(column)
        else:
            values, name = find_column(self._frame(X, len(comparison.weight)), column, "column")
        table = group_effects(self.posterior_, comparison, group_rows(values, name, bins), ratio, prob)
        table.index.name, title = name, f"{schema.treatment}: {comparison.text}"
        table.attrs = {"title": title, "outcome": schema.outcome, "ratio": ratio, "prob": prob}
        return table

    def assign(
        self, X: Any = None, cost: Any = 0, budget: float | None = None, *, control: Any = None, maximize: bool = True
    ) -> np.ndarray:
        """The arm with the best expected outcome, less its cost, for each row.

        Parameters
        ----------
        X : DataFrame or array, optional
            Covariates; by default, the training rows.
        cost : float, str, array or dict
            Of treating a row, in the outcome's units: a number, a column or a value for each row; or these by arm.
        budget : float, optional
            The share of rows that may be treated. A row that would gain nothing is left alone whatever it is.
        control : optional
            The arm that stands for no treatment, if the labels do not say.
        maximize : bool
            False where a lower outcome is better.

        Returns
        -------
        ndarray
            The label of each row's arm.

        Examples
        --------
        >>> age, drug = np.tile([30, 50], 20), np.repeat([0, 1], 20)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug * age / 10)
        >>> model.assign({"age": [30, 50]}, cost=4)
        array([0, 1])
        """
        arms = self._schema().arms
        refuse_doses(arms, "assign", "Compare expected(X, treatment=dose) at the doses that you could give.")
        untreated, (x, novelty, weight) = arms.control(control), self._covariates(X)
        net = (1 if maximize else -1) * self.posterior_.means(x, novelty, self.posterior_.each_arm)
        net -= read_costs(cost, self._frame(X, len(weight)), arms, untreated)
        return pd.Series(arms.labels).to_numpy()[best_arms(net - net[untreated], untreated, weight, budget)]

    def evaluate(
        self,
        held_out: Any,
        assignment: Any = None,
        *,
        prob: float = 0.9,
        cost: Any = 0,
        maximize: bool = True,
        treated: Any = None,
        control: Any = None,
        treatment: Any = None,
        outcome: Any = None,
        weights: Any = None,
        cluster: Any = None,
        propensity: Any = None,
    ) -> Evaluation:
        """Check the model, and an assignment, by doubly robust scores on rows that the fit has not seen.

        Parameters
        ----------
        held_out : DataFrame or array
            Covariates, with the other columns that were used in `fit`.
        assignment : array or str, optional
            An arm for each row, as from `assign`; a column of them; or one arm for all. With two arms, true
            and false say whom to treat.
        prob : float
            The level of the confidence intervals.
        cost, maximize
            As in `assign`.
        treated, control : optional
            The arms to compare. With several treatments and none named, each row's best is set against the control.
        treatment, outcome, weights, cluster, propensity : str or array, optional
            Other column names, or the values themselves.

        Returns
        -------
        Evaluation
            It prints as a report, and holds ``ate``, ``calibration``, ``heterogeneity_p``, ``qini`` and ``value``.

        Raises
        ------
        DataError
            If the model was fitted to these rows, or to a clear share of them.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> frame = pd.DataFrame({"age": rng.uniform(20, 60, 600), "drug": rng.integers(2, size=600)})
        >>> frame["relief"] = frame.drug * frame.age / 10 + rng.normal(0, 0.3, 600)
        >>> model = cf.EffectModel(seed=0).fit(frame[:300], treatment="drug", outcome="relief")
        >>> check = model.evaluate(frame[300:])
        >>> round(check.ate.mean), check.heterogeneity_p < 0.001
        (4, True)
        """
        check_prob(prob)
        schema, sign = self._schema(), 1 if maximize else -1
        refuse_doses(arms := schema.arms, "evaluate")
        units, novelty = self._held_out(held_out, treatment, outcome, SamplingDesign(weights, cluster, propensity))
        scores, rows = Scores.of(self.posterior_, units, novelty), np.arange(len(units.y))
        arm, untreated, text = arms_to_check(arms, sign * scores.means, treated, control)
        check_held_out(units, arms, np.append(arm, untreated))
        predicted, measured = scores.means - scores.means[untreated], scores.values - scores.values[untreated]
        title = f"Effect of {schema.treatment} ({text}) on {schema.outcome}, in {len(rows):,} held-out rows"
        result = evaluate(predicted[arm, rows], measured[arm, rows], units, sign, prob, title, schema.outcome)
        if assignment is not None:
            frame = self._frame(held_out, len(rows))
            is_arm = isinstance(assignment, str) and assignment not in frame.columns
            chosen, name = values_by_row(frame, [assignment] * len(rows) if is_arm else assignment, "assignment")
            is_rule = chosen.dtype == bool and len(arms) == 2 and not cells.truths(arms.labels)
            arm = np.where(chosen, 1 - untreated, untreated) if is_rule else arms.encode(chosen, name)
            check_held_out(units, arms, arm)
            costs = read_costs(cost, frame, arms, untreated)
            extra = costs[arm, rows] - costs[untreated]
            result.value = mean_score(sign * measured[arm, rows] - extra, units, prob)
            result.predicted_value = mean_score(sign * predicted[arm, rows] - extra, units, prob).mean
        return result

    def sensitivity(
        self, benchmark: Any = None, *, prob: float = 0.9, treated: Any = None, control: Any = None
    ) -> Sensitivity:
        """How strong a missing confounder would have to be to explain away the average effect in the training rows.

        Parameters
        ----------
        benchmark : str or list, optional
            Covariates to compare with. Each takes a refit without it, and those in an inner list go out together.
        prob : float
            The level of the confidence intervals.
        treated, control : optional
            The labels of the arms to compare.

        Returns
        -------
        Sensitivity
            It prints as a report, and has ``robustness_value``, ``bounds()``, ``benchmarks`` and ``plot()``.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> age, drug = rng.uniform(20, 60, 300), rng.integers(2, size=300)
        >>> model = cf.EffectModel(seed=0).fit({"age": age}, treatment=drug, outcome=drug + rng.normal(size=300))
        >>> lower, upper = model.sensitivity().bounds(0.05, 0.05)
        >>> 0 < lower < 1 < upper
        True
        """
        check_prob(prob)
        schema, units = self._schema(), self._training_units()
        refuse_doses(schema.arms, "sensitivity")
        comparison = self._compared(None, treated, control)

        def moments(posterior: Posterior, units: TrainingRows) -> Moments:
            return Moments.of(Scores.of(posterior, units, comparison.novelty), comparison.contrast, units)

        scores = Scores.of(self.posterior_, units, comparison.novelty)
        full, shares = Moments.of(scores, comparison.contrast, units), {}
        for names, x in self._without(benchmark, units.x).items():
            fewer = replace(units, x=x)
            shares[names] = full.shares_of(moments(self._fitted(schema, fewer), fewer))
        ate = float(np.average(comparison.contrast @ scores.means, weights=comparison.weight))
        title = f"Sensitivity of the effect of {schema.treatment} ({comparison.text}) on {schema.outcome}"
        return Sensitivity(title, schema.outcome, prob, ate, full, shares)

    def _fitted(self, schema: Schema, units: TrainingRows) -> Posterior:
        raise NotImplementedError

    def _compared(self, data: Any, treated: Any, control: Any, nonempty: bool = False) -> Contrast:
        rows = self._covariates(data, nonempty)
        if isinstance(arms := self.schema_.arms, Doses):
            return Contrast.of_doses(arms, rows, self._frame(data, len(rows.weight)), treated, control)
        return Contrast.of_arms(arms, rows, treated, control)

    def _held_out(
        self, data: Any, treatment: Any, outcome: Any, given: SamplingDesign
    ) -> tuple[TrainingRows, np.ndarray]:
        """Rows that are new to the fit, with the design of its own unless another is `given`."""
        if data is None:
            raise DataError("evaluate needs rows that the fit has not seen. Hold some out before fitting.")
        named = self.schema_.design.within(self._frame(data, 0))
        design = SamplingDesign(*(usual if own is None else own for own, usual in zip(given, named, strict=True)))
        units, novelty, _ = self._units(data, treatment, outcome, design)
        fitted = self.schema_.design[:2] if self.units_ is None else (self.units_.weight, self.units_.cluster)
        for role, before, now in zip(("weights", "cluster"), fitted, design, strict=False):
            if before is not None and now is None:
                raise DataError(f"The fit had {role}=, so these rows need it too. Keep its column, or pass {role}=.")
        if share := self._fingerprint.seen_share(units):
            raise DataError(
                f"The model was fitted to about {round(share, 1) or share:.0%} of these rows, so they would flatter "
                "it. Hold rows out before fitting, and pass only those."
            )
        return units, novelty

    def _without(self, benchmark: Any, x: np.ndarray) -> dict[str, np.ndarray]:
        """For each benchmark, the encoded rows with its covariates set to zero."""
        tables = {}
        for group in [] if benchmark is None else _listed(benchmark):
            table = tables[" + ".join(map(str, _listed(group)))] = x.copy()
            for name in _listed(group):
                table[self.schema_.covariates.span(name)] = 0
        return tables


def _listed(names: Any) -> Sequence[Any]:
    return [names] if np.isscalar(names) else list(names)
