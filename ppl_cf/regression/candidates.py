"""Which terms are worth scoring, given the fit so far."""

from functools import cache, cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from ppl_cf.regression.bases import NetworkBasis, Products
from ppl_cf.regression.inputs import Inputs
from ppl_cf.regression.laplace import LaplacePosterior
from ppl_cf.regression.network import grow_network
from ppl_cf.regression.terms import BasisTerm, Terms

_COST = 3.0  # in nats, of any term. The number of its rivals adds to that, and so does its size
_COST_PER_FEATURE = 0.02
_MOST_PRODUCTS = 8  # of all pairs of parents, those that a quick screening favours
_MOST_IN_PAIRS, _MOST_IN_NETWORK, _MOST_SQUARED = 3, 8, 3  # how many of the strongest parents or coordinates
_ROWS_FOR_SLOPES, _ROWS_FOR_NETWORK = 500, 5000


class Ladder(NamedTuple):
    """Terms from smooth to rough. After the first `eager`, each is scored only if the one before showed promise."""

    terms: list[BasisTerm]
    eager: int = 1


class Candidates:
    """The terms for some rows, with their features."""

    def __init__(self, inputs: Inputs, parents: torch.Tensor) -> None:
        self.terms, self.coordinates = Terms(inputs), inputs(parents)
        terms, self._features = self.terms, dict[BasisTerm, np.ndarray]()
        self.held = self.coordinates[:, 1 : 1 + terms.size].numpy()
        self.parents: list[int] = np.unique(terms.parent[terms.varies]).tolist()
        self.curved = {int(terms.parent[at]) for at in range(terms.size) if len(np.unique(self.held[:, at])) > 2}
        self._interactions = cache(lambda pair: list(terms.interactions(*pair)))
        self._smooth_in = cache(terms.smooth_in)

    def features(self, term: BasisTerm) -> np.ndarray:
        """By feature and row."""
        if term not in self._features:
            self._features[term] = np.ascontiguousarray(term.basis(self.coordinates).numpy().T)
        return self._features[term]

    @cached_property
    def surfaces(self) -> list[BasisTerm]:
        """Smooth terms in all the parents at once."""
        return self.terms.smooth_in(self.parents)

    def cost(self, term: BasisTerm) -> float:
        return _COST + 0.5 * np.log(len(self.parents)) + _COST_PER_FEATURE * len(term.basis)

    @cached_property
    def _lines(self) -> dict[bool, list[BasisTerm]]:
        """Each parent's lines, on each of its scales; by whether they go on beyond the margins."""
        terms = self.terms
        sets = [terms.of([parent], mask) for parent in self.parents for mask in (terms.is_plain, terms.is_even)]
        distinct = dict.fromkeys(tuple(each) for each in (*sets, np.flatnonzero(terms.is_even)))
        return {go_on: [terms.lines(each, go_on) for each in distinct] for go_on in (False, True)}

    def simple(self, posterior: LaplacePosterior, parameter: int, is_main: bool) -> list[Ladder]:
        """Terms in one parent, and for a main predictor the products of two."""
        terms = self._lines[is_main] + (self._products(posterior, parameter) if is_main else [])
        curves = [Ladder(self._smooth_in((parent,)), eager=3 if is_main else 1) for parent in sorted(self.curved)]
        return [Ladder([term]) for term in terms] + curves

    def _products(self, posterior: LaplacePosterior, parameter: int) -> list[BasisTerm]:
        scores, parent = posterior.scores[parameter], self.terms.parent
        pulls = (self.held.T * scores) @ self.held
        screening = pulls**2 / ((self.held.T**2 * scores**2) @ self.held**2 + 1e-12)
        best = np.unravel_index(np.argsort(-screening, axis=None), screening.shape)
        pairs = dict.fromkeys(
            (int(min(pair)), int(max(pair))) for pair in zip(*(parent[at] for at in best), strict=True)
        )
        useful = [
            pair for pair in pairs if set(pair) <= set(self.parents) and (pair[0] != pair[1] or pair[0] in self.curved)
        ]
        return [term for pair in useful[:_MOST_PRODUCTS] for term in self._interactions(pair)]

    def joint(self, slopes: np.ndarray, is_main: bool) -> list[Ladder]:
        """Smooth surfaces, in the directions and the pairs of parents where the fit changes most."""
        if len(self.parents) < 2 or not self.curved:
            return []
        ladders = [Ladder(terms) for terms in self.terms.along_slopes(slopes, self.held)]
        strongest = [parent for parent in self._strongest(slopes) if parent in self.curved][:_MOST_IN_PAIRS]
        return ladders + [Ladder(self._smooth_in(pair)) for pair in combinations(sorted(strongest), 2) if is_main]

    def _strongest(self, slopes: np.ndarray) -> list[int]:
        strength = np.bincount(self.terms.parent, (slopes**2).mean(axis=0))
        return sorted(self.parents, key=lambda parent: -strength[parent])

    def slopes(self, posterior: LaplacePosterior, parameter: int) -> np.ndarray:
        """The slope of a predictor along each even coordinate, at some of the rows."""
        with torch.enable_grad():
            held = torch.from_numpy(self.held[:_ROWS_FOR_SLOPES]).requires_grad_()
            coordinates = torch.cat([self.coordinates[: len(held), :1], held, held, 0 * held], dim=1)
            own = (block for block in posterior.blocks if block.parameter == parameter)
            total = sum(block.term.basis(coordinates).sum(0) @ torch.from_numpy(block.weights) for block in own)
            slopes = torch.autograd.grad(total, held)[0].numpy()  # type: ignore[arg-type]
        for at in np.flatnonzero(self.terms.is_tamed):  # a parent's own scale comes just before its log scale
            slopes[:, at] += slopes[:, at - 1]
        return slopes * self.terms.is_even

    def network(self, posterior: LaplacePosterior, parameter: int, rng: np.random.Generator) -> BasisTerm | None:
        """A network that could do the work of all a predictor's optional terms; None if lines alone do better."""
        rows, terms = slice(_ROWS_FOR_NETWORK), self.terms
        precision = posterior.information[parameter, parameter, rows] + 1e-12
        target = posterior.fitted[parameter, rows] + posterior.scores[parameter, rows] / precision
        fixed = [
            block.features[:, rows] for block in posterior.blocks if block.parameter == parameter and not block.cost
        ]
        strongest = self._strongest(self.slopes(posterior, parameter))[:_MOST_IN_NETWORK]
        places = [0, *(terms.of(strongest, terms.is_even)[: 2 * _MOST_IN_NETWORK] + 1)]
        options = [[(0, at) for at in places]]
        if len(places) <= 1 + _MOST_SQUARED:
            plain = [0, *(terms.of(strongest, terms.is_plain) + 1)]
            options.append([(0, at) for at in plain] + [(at, at) for at in terms.of(self.curved, terms.is_plain) + 1])
        found = []
        for inputs in map(terms.products, options):
            layer = grow_network(self.features(inputs)[:, rows], np.vstack(fixed), target, precision, rng)
            found.append((layer.evidence, inputs, layer.inner))
        _, inputs, inner = max(found, key=lambda each: each[0])
        assert isinstance(inputs.basis, Products)
        return (
            BasisTerm(NetworkBasis(inputs.basis, torch.from_numpy(inner.T.copy())), inputs.parents)
            if len(inner)
            else None
        )
