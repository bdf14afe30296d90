"""Propose products worth a closer look: those that match the residuals, and variations of those in use."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ppl_cf.effects.features import terms
from ppl_cf.effects.features.terms import (
    ABOVE,
    BELOW,
    LINEAR,
    MAX_FACTORS,
    POWERS,
    SHAPES,
    STEPS,
    Product,
    ShapedCovariate,
)
from ppl_cf.effects.priors import PRIORS

MAX_KNOTS, MAX_PARENTS = 1024, 64
_FRESH_PARENTS, _FRESH_STEPS = 20, 8
# Close knots are near copies, and few of them are on offer at once, so the prior counts only so many.
_DISTINCT_STEPS, _DISTINCT_KNOTS = 16, 6
# Quantiles at which knots are first tried. Later rounds move them.
_STEP_LEVELS, _KNOT_LEVELS = (0.04, 0.12, 0.25, 0.38, 0.5, 0.62, 0.75, 0.88, 0.96), (0.2, 0.5, 0.8)
_KNOT_MOVES = (0.1, 0.5)  # a short and a long one, in standard deviations
_DEPTH_HANDICAP = 2.0  # nats for each factor, so that simple candidates reach the pool first


class Grower:
    """Searches the products over the covariates `x`, as (columns, rows), whose rows are sorted by arm."""

    def __init__(self, x: np.ndarray, arm: np.ndarray, loadings: np.ndarray, rng: np.random.Generator):
        self.x, self.arm, self.loadings, self.rng = x, arm, loadings, rng
        self.arms = [slice(*ends) for ends in pairwise(np.searchsorted(arm, range(loadings.shape[1] + 1)))]
        self.knots = [_knots(column) for column in x]
        self.bins = [np.searchsorted(knots, column) for knots, column in zip(self.knots, x, strict=True)]
        self.atoms = [atom for column in range(len(x)) for atom in self._coarse_atoms(column)]
        self.columns, self.first_atoms = np.unique([atom.column for atom in self.atoms], return_index=True)
        self.single = x.astype(np.float32)
        self.values = terms.evaluate([(atom,) for atom in self.atoms], self.single)
        self.squares = self.values**2

    def log_prior(self, product: Product) -> float:
        """The log prior of a product's depth, shapes and knots, given its columns."""
        total = math.log(PRIORS.depth_odds[len(product) - 1] * math.factorial(len(product)))  # in any order
        for column, shape, _ in product:
            knots = len(self.knots[column])
            places = 1 if shape in POWERS else min(knots, _DISTINCT_STEPS if shape in STEPS else _DISTINCT_KNOTS)
            total += math.log(0.5 if knots == 1 else SHAPES[shape].share / places)
        return total

    def propose(
        self, in_use: Sequence[tuple[Product, int, float]], residual: np.ndarray, weight: np.ndarray, size: int
    ) -> list[Product]:
        """About `size` products besides those in use, which come with their head and coefficient."""
        kept = list(dict.fromkeys(product for product, _, _ in in_use))
        if not self.atoms:
            return kept
        moved = [new for term in in_use for new in self._moved_steps(*term, residual, weight)]
        varied = [new for product in kept for new in self._variations(product)]
        nearby = self._some(moved, size // 4) + self._some(varied, size // 3)
        matching = self._matching(kept, residual, weight, size - len(nearby))
        return list(dict.fromkeys(kept + nearby + matching))

    def _coarse_atoms(self, column: int) -> list[ShapedCovariate]:
        knots = self.knots[column]
        if len(knots) <= 1:
            return [ShapedCovariate(column, ABOVE, knot) for knot in knots.tolist()]

        def at(*levels: float) -> list[float]:
            places = np.searchsorted(knots, np.quantile(self.x[column], levels))
            return np.unique(knots[np.minimum(places, len(knots) - 1)]).tolist()

        atoms = [ShapedCovariate(column, shape) for shape in POWERS]
        atoms += [ShapedCovariate(column, ABOVE, knot) for knot in at(*_STEP_LEVELS)]
        if len(knots) > 3:
            shapes = (terms.RISE, terms.FALL, terms.BUMP)
            atoms += [ShapedCovariate(column, shape, knot) for shape in shapes for knot in at(*_KNOT_LEVELS)]
            if knots[-1] > -2 * knots[0]:  # a long upper tail, as of incomes and counts
                atoms.append(ShapedCovariate(column, terms.LOG, float(knots[0])))
        return atoms

    def _matching(self, kept: list[Product], residual: np.ndarray, weight: np.ndarray, size: int) -> list[Product]:
        """Extend parts of the products in use by the factor that best matches the residuals."""
        parts = [product for product in kept if len(product) < MAX_FACTORS]
        parts += [_without(product, place) for product in kept for place in range(len(product))]
        # Fresh parents find an interaction whose covariates do nothing alone.
        fresh: list[Product] = [(self.atoms[first],) for first in self.first_atoms]
        fresh += self._some([(atom,) for atom in self.atoms if atom.shape == ABOVE], _FRESH_STEPS)
        parents = list(dict.fromkeys([(), *self._some(parts, MAX_PARENTS), *self._some(fresh, _FRESH_PARENTS)]))

        values = terms.evaluate(parents, self.single)
        matched = values * (weight * residual).astype(np.float32)
        squared = values**2 * weight.astype(np.float32)
        by_arm = [
            (
                matched[:, rows] @ self.values[:, rows].T,
                matched[:, rows].sum(1, keepdims=True),
                squared[:, rows] @ self.squares[:, rows].T,
                squared[:, rows] @ self.values[:, rows].T,
                squared[:, rows].sum(1, keepdims=True),
            )
            for rows in self.arms
        ]
        match, parent_match, norm, overlap, parent_norm = (np.array(sums) for sums in zip(*by_arm, strict=True))
        # Score what an atom adds to its parent, within each arm and in all together.
        share = overlap / (parent_norm + 1e-6)
        match, norm = match - share * parent_match, np.maximum(norm - share * overlap, 1e-4 * norm) + 1
        gain = np.maximum((match**2 / norm).max(0), match.sum(0) ** 2 / norm.sum(0)) / 2
        if len(self.arms) == 2:
            contrast = (match[1] * norm[0] - match[0] * norm[1]) ** 2 / (norm.prod(0) * norm.sum(0))
            gain = np.maximum(gain, contrast / 2)
        gain += np.array([self.log_prior((atom,)) for atom in self.atoms]) / 2
        gain -= _DEPTH_HANDICAP * np.array([len(parent) for parent in parents])[:, None]

        ends = [*self.first_atoms[1:], len(self.atoms)]
        best = np.maximum.reduceat(gain, self.first_atoms, axis=1)
        found: list[Product] = []
        for flat in np.argsort(-best, axis=None)[:size]:
            row, column = divmod(int(flat), best.shape[1])
            parent, first = parents[row], self.first_atoms[column]
            atom = self.atoms[first + gain[row, first : ends[column]].argmax()]
            forms = [atom, self.atoms[first]] if not parent else [atom]
            if atom.shape == ABOVE and parent:
                forms.append(atom._replace(shape=BELOW))
            if all(other.column != atom.column or (other.shape in STEPS and other != atom) for other in parent):
                found += [_with(parent, form) for form in forms] + ([parent] if parent else [])
        return list(dict.fromkeys(found))[:size]

    def _moved_steps(
        self, product: Product, head: int, coefficient: float, residual: np.ndarray, weight: np.ndarray
    ) -> Iterator[Product]:
        """The product with one factor made a step at the best knots; a slightly wrong knot costs a lot."""
        for place, factor in enumerate(product):
            knots, rest = self.knots[factor.column], _without(product, place)
            if len(knots) == 1:
                continue
            height, value = terms.evaluate([rest, (factor,)], self.x)
            height = height * self.loadings[head, self.arm]
            unexplained = residual + coefficient * height * value
            match, norm = (
                np.bincount(self.bins[factor.column], weight * height * other, len(knots) + 1).cumsum()
                for other in (unexplained, height)
            )
            # The gain from one level on each side of the knot.
            gain = match[:-1] ** 2 / (norm[:-1] + 1) + (match[-1] - match[:-1]) ** 2 / (norm[-1] - norm[:-1] + 1)
            best = knots[np.argsort(-gain / 2 - self.rng.gumbel(size=len(knots)))[:3]].tolist()
            if factor.shape in STEPS:
                yield from (_with(rest, factor._replace(knot=knot)) for knot in best)
            else:
                yield from (_with(rest, ShapedCovariate(factor.column, shape, best[0])) for shape in STEPS)

    def _variations(self, product: Product) -> Iterator[Product]:
        for place, factor in enumerate(product):
            rest, knots = _without(product, place), self.knots[factor.column]
            if rest:
                yield rest
            if factor.shape in STEPS:
                yield _with(rest, factor._replace(shape=ABOVE + BELOW - factor.shape))
            if len(knots) == 1:
                continue
            yield _with(rest, ShapedCovariate(factor.column, LINEAR))
            shapes = self.rng.integers(1, len(SHAPES) if len(knots) > 3 else BELOW + 1, size=4).tolist()
            for shape in shapes + ([] if factor.shape in POWERS + STEPS else [factor.shape] * 2):
                near = np.searchsorted(knots, factor.knot + self.rng.normal() * self.rng.choice(_KNOT_MOVES))
                knot = 0.0 if shape in POWERS else float(knots[min(near, len(knots) - 1)])
                yield _with(rest, ShapedCovariate(factor.column, shape, knot))

    def _some(self, products: list[Product], most: int) -> list[Product]:
        distinct = list(dict.fromkeys(products))
        return [distinct[index] for index in self.rng.permutation(len(distinct))[:most]]


def _knots(column: np.ndarray) -> np.ndarray:
    """Points between neighbouring values."""
    values = np.unique(column)
    between = (values[1:] + values[:-1]) / 2
    return between[:: len(between) // MAX_KNOTS + 1]


def _with(product: Product, factor: ShapedCovariate) -> Product:
    return tuple(sorted((*product, factor)))


def _without(product: Product, place: int) -> Product:
    return product[:place] + product[place + 1 :]
