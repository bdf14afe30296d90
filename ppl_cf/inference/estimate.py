"""What every method returns: the target's distribution in each group, and how far to trust it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ppl_cf.inference.methods import NAMES

NO_DRAW_FITS = "no draw fits the evidence, which is either impossible or too rare to find"
_QUANTILE_POINTS = 256


@dataclass(frozen=True)
class Estimate:
    """Weighted values, by group. A group is one row of evidence with one posterior draw."""

    method: str
    values: np.ndarray  # by group, outcome and element of the target
    weights: np.ndarray  # broadcasts with `values`, and sums to 1 over the outcomes
    mean: np.ndarray
    variance: np.ndarray
    mcse: np.ndarray
    per_group: dict[str, np.ndarray] = field(default_factory=dict)  # diagnostics with one number for each group
    details: dict[str, object] = field(default_factory=dict)  # the other diagnostics
    failures: dict[int, str] = field(default_factory=dict)  # why a group's estimate cannot be trusted
    assumptions: tuple[str, ...] = ()
    joint: dict[str, np.ndarray] = field(default_factory=dict)  # other variables, laid out like `values`
    chains: int = 0  # if the outcomes are that many chains, laid end to end

    @classmethod
    def certain(cls, method: str, values: np.ndarray) -> "Estimate":
        """From the only value that each group can take."""
        zeros = np.broadcast_to(0.0, values.shape)
        return cls(method, values[:, None], np.broadcast_to(1.0, values[:, None].shape), values, zeros, zeros)

    @classmethod
    def weighted(cls, method: str, values: np.ndarray, weights: np.ndarray) -> "Estimate":
        """From weights by group, outcome and part of the plate. They need not be normalised."""
        weights = weights.reshape(weights.shape[: values.ndim] + (1,) * (values.ndim - weights.ndim))
        total = weights.sum(axis=1, keepdims=True)
        weights = weights / np.where(total > 0, total, 1)
        if not np.isfinite(values).all():
            values = np.where(weights > 0, values, 0.0)
        with np.errstate(invalid="ignore", over="ignore"):
            # Centred on a value that occurs, so that a constant comes out with no spread at all.
            centre = np.take_along_axis(
                np.broadcast_to(values, np.broadcast_shapes(values.shape, weights.shape)),
                weights.argmax(axis=1)[:, None],
                axis=1,
            )
            shift = (weights * (values - centre)).sum(axis=1)
            variance = (weights * (values - centre - shift[:, None]) ** 2).sum(axis=1)
            # Each sum keeps the digits that the other loses: of a tiny mean, and of a small spread far from 0.
            mean = np.where(
                np.abs(shift) < np.abs(centre[:, 0]) / 2, centre[:, 0] + shift, (weights * values).sum(axis=1)
            )
        return cls(
            method,
            np.broadcast_to(values, (len(weights), *values.shape[1:])),
            weights,
            mean,
            variance,
            np.zeros_like(mean),
        )

    def take(self, groups: np.ndarray) -> "Estimate":
        """The estimates of some groups."""
        return replace(
            self,
            **{name: getattr(self, name)[groups] for name in ("values", "weights", "mean", "variance", "mcse")},
            per_group={key: array[groups] for key, array in self.per_group.items()},
            failures={at: self.failures[group] for at, group in enumerate(groups.tolist()) if group in self.failures},
            joint={label: array[groups] for label, array in self.joint.items()},
        )

    def redone(self, groups: np.ndarray, again: "Estimate") -> "Estimate":
        """With a new estimate in place of the old one for some groups."""
        count = len(self.mean)
        return merge([(np.arange(count), self), (groups, again)], count)

    def compact(self) -> "Estimate":
        """Summarise each group's distribution, for answers with many groups. The moments stay as they are."""
        if self.values.shape[1] <= _QUANTILE_POINTS:
            return self
        distinct = np.unique(self.values[:, :: max(self.values.shape[1] // 64, 1)])
        if len(distinct) <= _QUANTILE_POINTS and len(distinct := np.unique(self.values)) <= _QUANTILE_POINTS:
            weights = np.stack([(self.weights * (self.values == value)).sum(axis=1) for value in distinct], axis=1)
            values = np.broadcast_to(distinct.reshape(-1, *(1,) * (weights.ndim - 2)), weights.shape)
        else:
            # Close together in the tails, as in a t-digest, so that wide intervals keep their ends.
            edges = np.sin(np.linspace(0, np.pi / 2, _QUANTILE_POINTS + 1)) ** 2
            values = np.moveaxis(quantiles(self.values, self.weights, (edges[1:] + edges[:-1]) / 2), 0, 1)
            weights = np.broadcast_to(np.diff(edges).reshape(-1, *(1,) * (values.ndim - 2)), values.shape)
        return replace(self, values=values, weights=weights, joint={}, chains=0)

    def equally_weighted(self) -> tuple[dict[str, np.ndarray], int]:
        """Draws of the target, under "", and of the other variables, by group; and how many chains they form."""
        arrays = {"": self.values} | self.joint
        if self.chains:
            return arrays, self.chains
        # No more draws than the weights are worth, lest they claim a precision that they lack.
        worth = np.nanmin(self.per_group.get("ess", np.inf), initial=4000)
        room = max(2**24 / self.mean.size, 100 if self.values.shape[1] > 1 else 4)
        count = 4 * int(min(worth, room) // 4 or 1)
        if self.values.shape[1] == 1:
            return {name: values.repeat(count, axis=1) for name, values in arrays.items()}, 4
        drawn = self.resampled(count, np.random.default_rng(0))
        return {"": drawn.values} | drawn.joint, 4

    def resampled(self, count: int, rng: np.random.Generator) -> "Estimate":
        """With `count` outcomes of equal weight in each group, in random order. The moments stay as they are."""
        below = np.moveaxis(self.weights.cumsum(axis=1), 1, -1)
        rows = below.reshape(-1, below.shape[-1])
        # Each part of a plate has an order of its own, or parts with alike lists of outcomes would move together.
        levels = rng.permuted((np.arange(count) + rng.random((len(rows), 1))) / count, axis=1)
        picks = np.array([row.searchsorted(own * row[-1]) for row, own in zip(rows, levels, strict=True)])
        picks = np.moveaxis(picks.reshape(*below.shape[:-1], count), -1, 1)

        def pick(values: np.ndarray) -> np.ndarray:
            # The parts of a plate are drawn apart. What lies outside the plate is the same in every outcome.
            by_part = picks.reshape(*picks.shape[:2], -1)
            own = by_part if values.shape[2:3] == by_part.shape[2:] else by_part[..., :1]
            return np.take_along_axis(values, own.reshape((own.shape + (1,) * values.ndim)[: values.ndim]), axis=1)

        weights = np.full((len(picks), count, *(1,) * (self.values.ndim - 2)), 1 / count)
        joint = {name: pick(values) for name, values in self.joint.items()}
        return replace(self, values=pick(self.values), weights=weights, joint=joint, chains=0)


def weighted_sum(weights: Sequence[float], parts: Sequence[Estimate]) -> Estimate:
    """The mean of a sum of separately estimated terms. Its distribution is unknown."""

    def total(arrays: list[np.ndarray]) -> np.ndarray:
        return np.moveaxis(sum(np.moveaxis(array, 0, -1) for array in arrays), -1, 0)  # type: ignore[arg-type]

    mean = total([weight * part.mean for weight, part in zip(weights, parts, strict=True)])
    mcse = np.sqrt(total([(weight * part.mcse) ** 2 for weight, part in zip(weights, parts, strict=True)]))
    weakest = max(parts, key=lambda part: NAMES.index(part.method))
    failures = {group: why for part in parts for group, why in part.failures.items()}
    return replace(weakest, mean=mean, mcse=mcse, failures=failures, assumptions=_all_assumptions(parts))


def spread_and_error(means: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the variance over posterior draws, along axis 1, into the answer's own and the Monte Carlo error's.

    The first is never put below what the draws could have detected.
    """
    total, error = means.var(axis=1), (errors**2).mean(axis=1)
    return np.minimum(np.maximum(total - error, error * np.sqrt(2 / means.shape[1])), total), error


def _all_assumptions(parts: Sequence[Estimate]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(assumption for part in parts for assumption in part.assumptions))


def quantiles(values: np.ndarray, weights: np.ndarray, levels: Sequence[float] | np.ndarray) -> np.ndarray:
    """Quantiles over the outcomes' axis, by level and group."""
    values, weights = (np.moveaxis(each, 1, -1).copy() for each in (values, np.broadcast_to(weights, values.shape)))
    order = values.argsort(axis=-1)
    below = np.take_along_axis(weights, order, axis=-1).cumsum(axis=-1, dtype=float)
    wanted = np.tile(np.subtract(levels, 1e-12), (*below.shape[:-1], 1))
    places = torch.searchsorted(torch.from_numpy(below), torch.from_numpy(wanted)).numpy()
    places[places == below.shape[-1]] = 0  # a group with no weight at all
    return np.moveaxis(np.take_along_axis(values, np.take_along_axis(order, places, axis=-1), axis=-1), -1, 0)


def merge(parts: Sequence[tuple[np.ndarray, Estimate]], groups: int) -> Estimate:
    """Put estimates for sets of groups together. A later part replaces an earlier one for the groups they share."""
    last = parts[-1][1]
    if len(parts[-1][0]) == groups and (parts[-1][0] == np.arange(groups)).all():
        return last
    width = max(part.values.shape[1] for _, part in parts)

    def gather(arrays: list[np.ndarray | None], by_outcome: bool = False) -> np.ndarray:
        tail = np.broadcast_shapes(*(array.shape[1 + by_outcome :] for array in arrays if array is not None))
        whole = np.zeros((groups, width, *tail)) if by_outcome else np.full((groups, *tail), np.nan)
        for (where, _), array in zip(parts, arrays, strict=True):
            if by_outcome and array is not None:
                whole[where] = 0
                whole[where, : array.shape[1]] = array
            else:
                whole[where] = np.nan if array is None else array
        return whole

    failures: dict[int, str] = {}
    for where, part in parts:
        redone = set(where.tolist()) if failures else set()
        failures = {group: why for group, why in failures.items() if group not in redone}
        failures |= {int(where[at]): why for at, why in part.failures.items()}
    estimates = [part for _, part in parts]
    keys = dict.fromkeys(key for part in estimates for key in part.per_group)
    shared = [name for name in last.joint if all(name in part.joint for part in estimates)]
    return Estimate(
        max((part.method for part in estimates), key=NAMES.index),
        gather([part.values for part in estimates], by_outcome=True),
        gather([part.weights for part in estimates], by_outcome=True),
        gather([part.mean for part in estimates]),
        gather([part.variance for part in estimates]),
        gather([part.mcse for part in estimates]),
        {key: gather([part.per_group.get(key) for part in estimates]) for key in keys},
        last.details,
        failures,
        _all_assumptions(estimates),
        {name: gather([part.joint[name] for part in estimates], by_outcome=True) for name in shared},
    )


def merge_rows(parts: Sequence[tuple[np.ndarray, Estimate]], rows: int, draws: int) -> Estimate:
    """Put estimates for sets of rows together. Each row has a group for each posterior draw."""
    return merge([((own[:, None] * draws + np.arange(draws)).ravel(), part) for own, part in parts], rows * draws)
