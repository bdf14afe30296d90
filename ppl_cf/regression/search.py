"""Find the terms that the evidence supports, for each predictor of a family."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ppl_cf.regression.families import Family
from ppl_cf.regression.inputs import Inputs
from ppl_cf.regression.laplace import Block, Posterior
from ppl_cf.regression.terms import Term, Terms

_MOST_ROUNDS = 12
_MOST_FEATURES = 500
_COST = 2.0  # in nats, of any term; the number of its rivals adds to that
_TOGETHER = 0.25  # terms that gain this share of the best one's nats join in the same round
_ROUGH, _FINE = 2.0, 0.05  # the nats left to gain when a fit stops, during the search and after it
_CONSTANT_VARIANCE, _SHAPE_VARIANCE = 100.0, 1.0
_MOST_SEARCHED = 6  # with more predictors than this, as for many labels, each gets only lines
_DOUBT = 0.5  # in nats: a term that was left out may be as large as the evidence allows to within this


class Offer(NamedTuple):
    """What adding a block would gain in nats, less its cost, and the variances at which it does best and nearly so."""

    block: Block
    gain: float
    variance: float
    largest_variance: float


class Search:
    """Greedy search. Each round scores every candidate against the present fit, adds the best, and drops the idle."""

    def __init__(self, family: Family, inputs: Inputs, coordinates: torch.Tensor, values: np.ndarray, is_linear: bool):
        self.terms, self.coordinates, self.is_done = Terms(inputs), coordinates, False
        terms, self.rounds = self.terms, 0
        self.held = coordinates[:, 1 : 1 + terms.size].numpy()
        self.parents = np.unique(terms.parent[terms.varies]).tolist()
        self.is_curved = np.zeros(terms.parent.max(initial=-1) + 1, dtype=bool)
        for at in np.flatnonzero(~terms.is_label):
            self.is_curved[terms.parent[at]] = len(np.unique(self.held[:1000, at])) > 2

        names = (*family.predictors, *family.shapes)
        self.main = [at for at, name in enumerate(family.predictors) if name not in ("spread", "dispersion", "skew")]
        self.others = [at for at in range(len(family.predictors)) if at not in self.main]
        blocks = []
        for at, name in enumerate(names):
            variance = _SHAPE_VARIANCE if name == "skew" or name in family.shapes else _CONSTANT_VARIANCE
            blocks.append(Block(at, terms.constant(), np.ones((1, len(values))), variance, is_fixed=True))
        # The graph says that each parent matters, so each has a line, on the scale that suits the link.
        self.lined = terms.varies & ~terms.is_tamed if is_linear else terms.is_even
        if self.parents:
            blocks += self._blocks([terms.lines(self.lined, go_on=True)], self.main, cost=0.0)
        self.posterior = Posterior(family, values, blocks)
        self.posterior.settle(_ROUGH)
        self.is_done = not self.parents or len(self.main) > _MOST_SEARCHED
        self.singles = [] if self.is_done else self._of_single_parents()
        self.pairs: dict[tuple[int, ...], list[Block]] = {}
        self.offers: list[Offer] = []

    def _blocks(self, terms: Iterable[Term], parameters: list[int], cost: float | None = None) -> list[Block]:
        terms, blocks = list(terms), []
        if cost is None:
            cost = _COST + 0.5 * np.log(max(len(terms), 1))
        for term in terms:
            features = np.ascontiguousarray((term.basis(self.coordinates).numpy() * term.amplitudes).T)
            blocks += [Block(parameter, term, features, cost=cost) for parameter in parameters]
        return blocks

    def _of_single_parents(self) -> list[Block]:
        blocks = []
        for parameters, go_on in ((self.main, True), (self.others, False)):
            terms = [
                term
                for parent in self.parents
                for term in self.terms.of_one_parent(parent, self.is_curved[parent], go_on)
            ]
            blocks += self._blocks(terms, parameters) if parameters else []
        if len(self.parents) > 1:
            blocks += self._blocks([self.terms.lines(self.terms.is_even, go_on=False)], self.others)
        return blocks

    def _slopes(self, parameter: int) -> np.ndarray:
        """The slope of a predictor along each even coordinate, at some of the rows."""
        terms = self.terms
        with torch.enable_grad():
            held = torch.from_numpy(self.held[:500]).requires_grad_()
            coordinates = torch.cat([self.coordinates[:500, :1], held, held, 0 * held], dim=1)
            total = sum(
                block.term.basis(coordinates).sum(0) @ torch.from_numpy(block.weights * block.term.amplitudes)
                for block in self.posterior.blocks
                if block.parameter == parameter
            )
            slopes = torch.autograd.grad(total, held)[0].numpy()  # type: ignore[arg-type]
        for at in np.flatnonzero(terms.is_tamed):  # the parent's own scale comes just before its log scale
            slopes[:, at] += slopes[:, at - 1]
        return slopes * terms.is_even

    def _candidates(self) -> list[Block]:
        """Those that depend on the fit are made afresh."""
        slopes = [self._slopes(parameter) for parameter in self.main]
        strength = np.bincount(self.terms.parent, sum((each**2).mean(axis=0) for each in slopes))
        strongest = sorted(self.parents, key=lambda parent: -strength[parent])
        key = () if len(self.parents) <= 3 else (*sorted(strongest[:3]), *sorted(strongest[:12]))
        if key not in self.pairs:
            self.pairs = {key: self._blocks(self.terms.of_pairs(strongest, self.is_curved), self.main)}
        candidates = self.singles + self.pairs[key]
        if len(self.parents) > 1 and self.is_curved.any():
            for parameter, each in zip(self.main, slopes, strict=True):
                terms = list(self.terms.along_slopes(each, self.held))
                candidates += self._blocks(terms, [parameter], cost=2 * _COST)
                candidates += self._blocks([terms[0], *terms[3:4]] if terms else [], self.others, cost=2 * _COST)
        return [block for block in candidates if block not in self.posterior.blocks]

    def _offers(self, candidates: list[Block]) -> list[Offer]:
        """Score tests of all the candidates, each with what the present terms can explain taken out."""
        posterior, offers = self.posterior, []
        leftover = posterior.root @ posterior.gradient()
        for parameter in sorted({block.parameter for block in candidates}):
            information, scores = posterior.information[parameter], posterior.scores[parameter]
            weighted = [posterior.features[own] * each for own, each in zip(posterior.owned, information, strict=True)]
            weighted, rooted = np.vstack(weighted), np.sqrt(information[parameter])
            # Where the scores vary more than the family says, a few wild rows could otherwise pay for any term.
            excess = max((scores**2).sum() / information[parameter].sum(), 1.0) if parameter in self.others else 1.0
            for block in (block for block in candidates if block.parameter == parameter):
                shared = posterior.root @ (weighted @ block.features.T)
                own = block.features * rooted
                curvatures, axes = np.linalg.eigh(own @ own.T - shared.T @ shared)
                pulls = (block.features @ scores - leftover @ shared) @ axes
                offers.append(_offer(block, curvatures.clip(min=0), pulls**2 / excess, float((own**2).sum())))
        return sorted(offers, key=lambda offer: -offer.gain)

    def advance(self) -> None:
        """One round."""
        posterior, self.rounds = self.posterior, self.rounds + 1
        self.offers = self._offers(self._candidates())
        added: list[Block] = []
        room = _MOST_FEATURES - len(posterior.weights)
        for block, gain, variance, _ in self.offers:
            rivals = (other for other in added if other.parameter == block.parameter)
            is_apart = all(other.term.parents.isdisjoint(block.term.parents) for other in rivals)
            if gain > max(_TOGETHER * self.offers[0].gain, 0) and is_apart and len(block.features) <= room:
                block.variance, block.weights = variance, np.zeros(len(block.features))
                added.append(block)
                room -= len(block.features)
        before = set(posterior.blocks)
        if added:
            posterior.arrange(posterior.blocks + added)
            posterior.settle(_ROUGH)
            self._drop_idle()
        self.is_done = set(posterior.blocks) == before or self.rounds == _MOST_ROUNDS

    def _drop_idle(self) -> None:
        posterior = self.posterior
        while optional := {block: posterior.worth(block) for block in posterior.blocks if block.cost}:
            idlest = min(optional, key=optional.__getitem__)
            if optional[idlest] > 0:
                return
            posterior.drop(idlest)
            posterior.settle(_ROUGH)

    def finish(self) -> None:
        while not self.is_done:
            self.advance()
        self.posterior.settle(_FINE)

    def doubts(self) -> list[Block]:
        """For each predictor, terms that the data neither call for nor rule out, with no weight but some variance."""
        doubts = []
        for parameter in self.main + self.others:
            offers = (offer for offer in self.offers if offer.block.parameter == parameter)
            offers = (offer for offer in offers if offer.block not in self.posterior.blocks)
            wide = (offer for offer in offers if len(offer.block.term.parents) >= min(len(self.parents), 2))
            if offer := next((offer for offer in wide if 1 < len(offer.block.features) <= 64), None):
                doubts.append(Block(parameter, offer.block.term, offer.block.features, offer.largest_variance, True))
        return doubts


def _offer(block: Block, curvatures: np.ndarray, squared_pulls: np.ndarray, size: float) -> Offer:
    """The evidence for a block as a function of its prior variance, along axes that make its weights independent."""
    variances = np.geomspace(1e-2, 1e10, 49)[:, None] / max(size, 1e-9)
    shrunk = 1 + variances * curvatures
    gains = 0.5 * (variances * squared_pulls / shrunk - np.log(shrunk)).sum(axis=1)
    best = gains.argmax()
    allowed = np.flatnonzero((gains > gains[best] - _DOUBT) & (variances[:, 0] <= max(variances[best, 0], 1.0)))
    return Offer(block, gains[best] - block.cost, float(variances[best, 0]), float(variances[allowed[-1], 0]))
