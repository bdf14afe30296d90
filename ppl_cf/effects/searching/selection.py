"""Gibbs sampling of which products are in the model, with all weights integrated out.

The model has a row of slots, each empty or holding a term. One step empties a slot and refills it from all
the candidates at once, so a term can be born, die, move its knot or change its head in a single move.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dger

from ppl_cf.effects.features.terms import Product, pack
from ppl_cf.effects.priors import PRIORS
from ppl_cf.effects.searching.gram import Layer

MAX_TERMS = 150  # a sweep's time grows with their square


def term_scales(noise: np.ndarray) -> np.ndarray:
    """Prior standard deviations of a term's weight: small beside the noise, or large beside the outcome."""
    return np.array([PRIORS.small_term * np.sqrt(noise.mean()), PRIORS.large_term])


class HeadTerm(NamedTuple):
    """A product in one head, and the index of its prior scale."""

    product: Product
    head: int
    size: int


class Pool:
    """The candidate products and their prior, in which heads and covariates that are in use come cheaper."""

    def __init__(self, products: list[Product], log_prior: Sequence[float], covariates: int, thinness: np.ndarray):
        self.products, self.covariates = products, covariates
        self.place = {product: place for place, product in enumerate(products)}
        self.log_shape = np.array(log_prior, dtype=float) - math.log(2) - thinness
        self.columns = pack(products)[:, :, 0].astype(int).T
        self.head_rate = np.array([1.0] + [PRIORS.arms_term_share / max(len(thinness) - 1, 1)] * (len(thinness) - 1))

    def log_odds(self, places: np.ndarray, heads: np.ndarray) -> np.ndarray:
        """Log prior odds of each candidate, as (heads, products), beside the given terms."""
        # A missing factor has column -1, which is the extra count at the end.
        uses = np.bincount(self.columns[:, places].ravel() % (self.covariates + 1), minlength=self.covariates + 1)
        urn = uses[:-1] + PRIORS.fresh_covariates / self.covariates
        log_share = np.append(np.log(urn / urn.sum()), 0.0)
        rate = PRIORS.term_rate * (np.bincount(heads, minlength=len(self.head_rate)) + self.head_rate)
        return np.log(rate)[:, None] + (self.log_shape + log_share[self.columns].sum(0))

    def log_prior(self, terms: Sequence[HeadTerm]) -> float:
        """The log prior of the terms in one order, against none."""
        places = np.array([self.place[term.product] for term in terms], dtype=int)
        heads = np.array([term.head for term in terms], dtype=int)
        return sum(self.log_odds(places[:k], heads[:k])[heads[k], places[k]] for k in range(len(terms))) - sum(
            math.lgamma(count + 1) for count in np.bincount(heads)
        )


class Slots:
    """The terms beside the fixed weights of `layer`. The pool's products are the Gram matrix's last features."""

    def __init__(self, layer: Layer, pool: Pool, terms: Sequence[HeadTerm], spare: int):
        self.pool, self.loadings, self.scales = pool, layer.loadings, term_scales(layer.noise)
        gram, self.width = layer.gram, len(pool.products)
        self.xx, self.per_noise = gram.xx[:, -self.width :, -self.width :], layer.loadings / layer.noise

        # Integrate out the fixed weights. `left` is what remains of each candidate's squared norm and `match`
        # of its product with the target; `_fill` and `_empty` keep them so as terms come and go.
        crosses = layer.cross(slice(-self.width, None), np.arange(len(layer.noise)))
        self.known = np.array([layer.whiten(cross) for cross in crosses])
        explained = (np.tensordot(self.loadings, self.known, 1) ** 2).sum(1)
        self.left = ((self.per_noise * self.loadings) @ self.xx.diagonal(0, 1, 2) - explained).ravel()
        fitted = layer.whiten(layer.shift) @ self.known
        self.match = (self.per_noise @ gram.xy[:, -self.width :] - self.loadings @ fitted).ravel()

        count = max(min(len(terms) + spare, MAX_TERMS), len(terms))
        self.held, self.size = np.full(count, -1), np.zeros(count, dtype=int)
        self.products, self.regression = np.zeros((2, count, len(self.left)))
        self.covariance, self.mean = np.zeros((count, count)), np.zeros(count)
        for slot, term in enumerate(terms):
            self._fill(slot, term.head * self.width + pool.place[term.product], term.size)

    def terms(self) -> list[HeadTerm]:
        return [
            HeadTerm(self.pool.products[held % self.width], held // self.width, size)
            for held, size in zip(self.held.tolist(), self.size.tolist(), strict=True)
            if held >= 0
        ]

    def sweep(self, rng: np.random.Generator) -> None:
        """Resample every slot once."""
        precision = self.scales[:, None] ** -2
        for slot in rng.permutation(len(self.held)):
            left, match, before = self.left, self.match, self.held[slot]
            if before >= 0:
                lost = self.regression[slot] / self.covariance[slot, slot]
                left, match = left + lost * self.regression[slot], match + lost * self.mean[slot]
            others = self.held[(self.held >= 0) & (self.held != before)]
            total = np.maximum(left, 0) + precision
            log_odds = (match**2 / total - np.log(total / precision)) / 2
            log_odds += self.pool.log_odds(others % self.width, others // self.width).ravel()
            log_odds[:, others] = -np.inf
            log_empty = math.log(len(self.held) - len(others))  # the term could sit in any free slot
            top = max(log_odds.max(), log_empty)
            odds = np.exp(np.maximum(log_odds - top, -60), dtype=np.float32).cumsum(dtype=float)
            choice = int(np.searchsorted(odds, rng.random() * (odds[-1] + math.exp(log_empty - top))))
            size, after = divmod(choice, len(left)) if choice < len(odds) else (self.size[slot], -1)
            if (after, size) != (before, self.size[slot]):
                if before >= 0:
                    self._empty(slot)
                if after >= 0:
                    self._fill(slot, after, size)

    def _fill(self, slot: int, candidate: int, size: int) -> None:
        head, place = divmod(candidate, self.width)
        known = self.loadings[head] @ self.known[:, :, place]
        by_arm = self.per_noise[head][:, None] * self.xx[:, place] - known @ self.known
        self.products[slot] = (self.loadings @ by_arm).ravel()
        through = self.regression[:, candidate].copy()
        new = self.products[slot] - through @ self.products
        through[slot] = -1
        self._update(through, new, self.match[candidate], max(self.left[candidate], 0) + self.scales[size] ** -2)
        self.held[slot], self.size[slot] = candidate, size

    def _empty(self, slot: int) -> None:
        through = self.covariance[slot].copy()
        self._update(through, -self.regression[slot], -self.mean[slot], -through[slot])
        self.regression[slot] = self.covariance[slot] = self.covariance[:, slot] = self.mean[slot] = 0
        self.held[slot] = -1

    def _update(self, through: np.ndarray, new: np.ndarray, match: float, pivot: float) -> None:
        """One step of Gaussian elimination; a negative pivot undoes one."""
        dger(-1 / pivot, new, through, a=self.regression.T, overwrite_a=True)
        self.covariance += np.outer(through, through / pivot)
        self.mean -= through * (match / pivot)
        self.left = self.left - new**2 / pivot
        self.match = self.match - new * (match / pivot)
