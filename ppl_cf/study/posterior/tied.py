"""Draws for districts that imperfect tables tie together, so that the sheet of `SheetSampler` is curved."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from ppl_cf.bounds.polynomial import Polynomials
from ppl_cf.study.posterior.hamiltonian import SheetSampler
from ppl_cf.study.posterior.response_model import District
from ppl_cf.study.views import Views

# Chains reach the sheet by way of ever larger shares of the data, which lets them find each of its parts.
_FIRST_ROWS, _GROWTH, _STEPS_A_STAGE = 8, 4, 12
_NUDGE = 1e-5


@dataclass(frozen=True, eq=False)
class _Sums:
    """Polynomials of positive entries, for a batch of vectors."""

    owners: np.ndarray  # weights by polynomial and term
    powers: np.ndarray  # by term and entry

    @classmethod
    def of(cls, polynomials: Polynomials, entries: int) -> "_Sums":
        terms = polynomials.terms
        owners = (polynomials.owners == np.arange(polynomials.count)[:, None]) * terms.weights
        return cls(owners, 1.0 * (terms.factors[..., None] == np.arange(entries)).sum(axis=1))

    def __call__(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their values, and the slopes of their logarithms in those of the entries."""
        parts = self.owners * np.exp(logs @ self.powers.T)[:, None]
        values = parts.sum(axis=-1)
        return values, parts @ self.powers / values[..., None]


class TiedSampler(SheetSampler):
    """Chains for the weights of several districts, side by side and each up to a scale."""

    def __init__(self, districts: Sequence[District], views: Views, generator: np.random.Generator) -> None:
        self.generator, self.step = generator, 0.2
        self.priors = np.concatenate([np.full(len(part.functions), part.concentration) for part in districts])
        self.size, self.unit = len(self.priors), np.ones(len(self.priors))
        self.rows = np.hstack([part.functions.rows(views.responses) for part in districts])
        members = linalg.block_diag(*(np.ones((len(part.functions),) * 2) for part in districts))
        self.districts = 1.0 * (self.rows @ members > 0)  # all functions of each response's district
        self.chances = _Sums.of(Polynomials([event.chance for event in views.events]), len(self.rows))
        self.givens = _Sums.of(Polynomials([event.given for event in views.events]), len(self.rows))
        self.all_counts = np.array([event.count for event in views.events])
        self.shares = np.array([event.share for event in views.events])

    def scatter(self, chains: int) -> np.ndarray:
        gammas = self.generator.standard_gamma(self.priors, (chains, self.size)) + 1e-3 * self.priors
        share = _FIRST_ROWS / self.all_counts.sum()
        while True:
            self.counts = self.all_counts * min(share, 1.0)
            self._set_shapes(np.concatenate([self.priors, self.counts + 1]))
            self.rates = 1.0 * (np.arange(len(self.shapes)) < self.size)
            gaps, _ = self._constraints(np.hstack([gammas, np.zeros((chains, len(self.counts)))]))
            position = self._position(np.hstack([gammas, gaps * self.counts]))
            if share >= 1:
                return position
            self.run(position, _STEPS_A_STAGE, tune=True)
            gammas, share = self._variables(position)[0][:, : self.size], share * _GROWTH

    def _constraints(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each event's variable is its count times its probability over its share."""
        gammas = variables[:, : self.size]
        sums, totals = gammas @ self.rows.T + 1e-290, gammas @ self.districts.T + 1e-280
        logs = np.log(sums / totals)
        (chances, up), (givens, down) = self.chances(logs), self.givens(logs)
        ratios = chances / givens / self.shares
        slopes = (up - down) * ratios[..., None]
        by_gamma = (slopes / sums[:, None]) @ self.rows - (slopes / totals[:, None]) @ self.districts
        by_count = np.broadcast_to(-np.diag(1 / self.counts), (len(gammas), len(self.counts), len(self.counts)))
        return ratios - variables[:, self.size :] / self.counts, np.concatenate([by_gamma, by_count], axis=-1)

    def _widening(self, position: np.ndarray, normals: np.ndarray, duals: np.ndarray, growth: np.ndarray) -> np.ndarray:
        """By finite differences: the sum of each normal's change along its dual."""
        lengths = np.abs(duals).max(axis=-1, keepdims=True) / _NUDGE
        variables, growth, _ = self._variables((position[:, None] + duals / lengths).reshape(-1, position.shape[1]))
        slopes = self._constraints(variables)[1].reshape(*duals.shape[:2], *duals.shape[1:])
        moved = np.einsum("ciik->cik", slopes) * (variables * growth).reshape(duals.shape)
        return ((moved - normals) * lengths).sum(axis=1)
