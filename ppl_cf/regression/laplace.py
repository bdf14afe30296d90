"""The posterior of a family's predictors for a given set of terms, as a normal distribution about its mode."""

import copy
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import numpy as np
import torch
from scipy import linalg

from ppl_cf.regression.families import Family
from ppl_cf.regression.terms import BasisTerm

_MOST_STEPS, _MOST_HALVINGS = 25, 12
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-14, 1e5  # of a term's weights: the Hessian stays invertible between them


@dataclass(eq=False)
class Block:
    """A term in the predictor of one parameter. Unless it `is_fixed`, the evidence sets its prior variance."""

    parameter: int
    term: BasisTerm
    features: np.ndarray  # by feature and row
    variance: float = 1.0
    is_fixed: bool = False
    cost: float = 0.0  # minus the log prior odds of having it at all
    least_variance: float = _LEAST_VARIANCE
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if not len(self.weights):
            self.weights = np.zeros(len(self.features))


class LaplacePosterior:
    """Fisher scoring for the weights, with MacKay's updates of the prior variances in between."""

    def __init__(self, family: Family, values: np.ndarray, blocks: list[Block], offsets: np.ndarray) -> None:
        self.offsets = offsets  # by parameter
        self.family, self.values = family, torch.from_numpy(values)
        self.count = len(family.predictors) + len(family.shapes)
        self.spread = family.predictors.index("spread") if "spread" in family.predictors else None
        self.arrange(blocks)

    def arrange(self, blocks: list[Block]) -> None:
        """Take these blocks, with the weights that they hold."""
        self._lay_out(blocks)
        self._expand()

    def refitted(self, blocks: list[Block]) -> "LaplacePosterior":
        """A copy with other blocks, whose weights are set to come as close as they can to the present fit."""
        other = copy.copy(self)
        other._lay_out(blocks)
        other._curve()
        pulls = np.einsum("pqn,qn->pn", self.information, self.fitted) + self.scores
        other._set(other.covariance @ other._by_feature(pulls))
        other._expand()
        return other

    def _set(self, weights: np.ndarray) -> None:
        self.weights = weights
        for block, place in zip(self.blocks, self.places, strict=True):
            block.weights = weights[place]

    def _lay_out(self, blocks: list[Block]) -> None:
        self.blocks = sorted(blocks, key=lambda block: block.parameter)
        sizes = [len(block.features) for block in self.blocks]
        ends = np.cumsum(sizes)
        self.places = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
        self.features = np.vstack([block.features for block in self.blocks])
        self.weights = np.concatenate([block.weights for block in self.blocks])
        edges = np.repeat([block.parameter for block in self.blocks], sizes).searchsorted(np.arange(self.count + 1))
        self.owned = [slice(*edges[at : at + 2]) for at in range(self.count)]

    def parameters(self, weights: np.ndarray) -> np.ndarray:
        return np.stack([weights[own] @ self.features[own] for own in self.owned]) + self.offsets[:, None]

    def _log_likelihood(self, parameters: np.ndarray) -> float:
        return float(self.family.log_prob(list(torch.from_numpy(parameters)), self.values).sum())

    def _precisions(self) -> np.ndarray:
        return np.concatenate([np.full(len(block.features), 1 / block.variance) for block in self.blocks])

    def _expand(self) -> None:
        """The gradient and the expected curvature of the log likelihood at the weights."""
        self.fitted = self.parameters(self.weights)
        parameters = list(torch.from_numpy(self.fitted))
        self.log_likelihood = self._log_likelihood(self.fitted)
        self.scores = self.family.score(parameters, self.values).numpy()
        self.information = self.family.information(parameters).numpy()
        self._curve()

    def _curve(self) -> None:
        self.curvature = np.zeros((len(self.weights),) * 2)
        for first, second in combinations_with_replacement(range(self.count), 2):
            rows, columns, information = self.owned[first], self.owned[second], self.information[first, second]
            if first == second:
                rooted = self.features[rows] * np.sqrt(information)
                self.curvature[rows, rows] = rooted @ rooted.T
            else:
                self.curvature[rows, columns] = self.features[rows] @ (self.features[columns] * information).T
                self.curvature[columns, rows] = self.curvature[rows, columns].T
        self._invert()

    def _invert(self) -> None:
        # A trace of ridge, since features can repeat each other exactly.
        hessian = self.curvature + np.diag(self._precisions() + 1e-12 * self.curvature.diagonal())
        self.root = linalg.lapack.dtrtri(linalg.cholesky(hessian, lower=True, check_finite=False), lower=True)[0]
        self.covariance = self.root.T @ self.root

    def leverage(self, parameter: int) -> np.ndarray:
        """The share of each row's fitted parameter that the row itself decides."""
        own = self.owned[parameter]
        variances = np.einsum("fn,fn->n", self.covariance[own, own] @ self.features[own], self.features[own])
        return variances * self.information[parameter, parameter]

    def gradient(self) -> np.ndarray:
        return self._by_feature(self.scores) - self._precisions() * self.weights

    def _by_feature(self, pulls: np.ndarray) -> np.ndarray:
        return np.concatenate([self.features[own] @ each for own, each in zip(self.owned, pulls, strict=True)])

    def settle(self, tolerance: float) -> None:
        """Step until less than `tolerance` nats are left to gain."""
        if not np.array_equal(self.fitted, self.parameters(self.weights)):
            self._expand()
        for _ in range(_MOST_STEPS):
            self._update_variances()
            gain = self._step()
            self._expand()
            if gain < tolerance:
                break

    def _update_variances(self) -> None:
        mode = self.weights + self.covariance @ self.gradient()
        for block, place in zip(self.blocks, self.places, strict=True):
            if not block.is_fixed:
                used = len(block.features) - self.covariance.diagonal()[place].sum() / block.variance
                wanted = (mode[place] @ mode[place] + 1e-3 * block.variance) / (max(used, 0) + 1e-3)
                block.variance = float(np.clip(wanted, max(block.variance / 30, block.least_variance), _MOST_VARIANCE))
        self._invert()

    def _step(self) -> float:
        # A location fits part of the noise. Counting that back in, as REML does, keeps the spread from collapsing.
        push = np.zeros_like(self.weights)
        if self.spread is not None:
            push[self.owned[self.spread]] = self.features[self.owned[self.spread]] @ self.leverage(0)
        precisions = self._precisions()

        def objective(weights: np.ndarray) -> float:
            return self._log_likelihood(self.parameters(weights)) + weights @ (push - 0.5 * precisions * weights)

        start = self.log_likelihood + self.weights @ (push - 0.5 * precisions * self.weights)
        gradient = self.gradient() + push
        direction = self.covariance @ gradient
        for halvings in range(_MOST_HALVINGS):
            weights = self.weights + direction / 2**halvings
            if (reached := objective(weights)) > start:
                self._set(weights)
                return max(reached - start, direction @ gradient / 8)  # a short step may leave much to gain
        return 0.0

    def worth(self, block: Block) -> float:
        """The log Bayes factor for a block that is in the model, by the Savage-Dickey ratio, less its cost."""
        place = self.places[self.blocks.index(block)]
        variances, axes = np.linalg.eigh(self.covariance[place, place])
        variances = np.maximum(variances, 1e-14 * variances[-1])
        return 0.5 * ((block.weights @ axes) ** 2 / variances + np.log(variances / block.variance)).sum() - block.cost

    def drop(self, block: Block) -> None:
        """Remove a block, and let the others take over what they can of its work. Settle before going on."""
        gone = self.places[self.blocks.index(block)]
        shift = self.covariance[:, gone] @ np.linalg.lstsq(self.covariance[gone, gone], block.weights, rcond=1e-14)[0]
        self._set(self.weights - shift)
        self.curvature = np.delete(np.delete(self.curvature, gone, axis=0), gone, axis=1)
        self._lay_out([other for other in self.blocks if other is not block])
        self._invert()

    def evidence(self) -> float:
        """The log of the marginal likelihood times the prior of the terms."""
        precisions = self._precisions()
        occam = np.log(self.root.diagonal()).sum() + 0.5 * (np.log(precisions) - precisions * self.weights**2).sum()
        return self.log_likelihood + occam - sum(block.cost for block in self.blocks)

    def held_out_shifts(self) -> np.ndarray:
        """By parameter and row: how the fit at a row would move if that row were left out, to one Newton step."""
        pulls = np.vstack([self.features[own] * scores for own, scores in zip(self.owned, self.scores, strict=True)])
        moves = (self.covariance @ pulls) * self.features
        shifts = -np.stack([moves[own].sum(axis=0) for own in self.owned])
        if self.spread is not None:  # the row's own share of the curvature goes too
            shifts[0] /= 1 - self.leverage(0).clip(max=0.9)
        return shifts
