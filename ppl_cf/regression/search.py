"""Find the terms that the evidence supports, for each predictor of a family."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl_cf.regression.candidates import Candidates, Ladder
from ppl_cf.regression.families import Family, Warped
from ppl_cf.regression.laplace import Block, LaplacePosterior
from ppl_cf.regression.scales import is_natural

_MOST_ROUNDS = 6
_MOST_FEATURES = 400
_TOGETHER = 0.2  # terms that gain this share of the best one's nats join in the same round
_PROMISING = 1.0  # the nats, before its cost, that make a term's rougher version worth scoring
_ROUGH, _FINE = 2.0, 0.05  # the nats left to gain when a fit stops, during the search and after it
_CONSTANT_VARIANCE = 100.0
# The least prior variance of the slopes, for each row that a slope has: with rows enough, they are not shrunk.
_LINE_VARIANCE, _ENOUGH_VARIANCE = 0.03, 4.0
_FIRST_TAIL = 0.7  # until the first terms are in, noise is symmetric, with tails that wild rows cannot sway
_SHAPE_COST = 1.0  # noise is taken to be normal unless its skew or tail gains this much
_MOST_SEARCHED = 6  # with more main predictors than this, as for many labels, each gets only lines
# In nats: a term that was left out may be as large as the evidence allows to within this. Where a mechanism has
# needed curves or a fitted warp, it is far likelier to have more.
_DOUBT, _DOUBT_IF_RICH = 0.5, 3.0
_VARIANCES = np.geomspace(1e-2, 1e10, 49)  # to try, in units of the variance that the data could just detect
_MINOR = ("spread", "dispersion", "skew")


class Offer(NamedTuple):
    """A block with its best variance, and the nats that it would gain, before its cost, at each of some variances."""

    block: Block
    variances: np.ndarray
    gains: np.ndarray

    @property
    def gain(self) -> float:
        return self.gains.max() - self.block.cost

    def largest_variance(self, doubt: float) -> float:
        """Within `doubt` nats of the best. Where the data say nothing, it stops at the scale of the column."""
        allowed = (self.gains > self.gains.max() - doubt) & (self.variances <= max(self.block.variance, 1.0))
        return float(self.variances[allowed][-1])


class TermSearch:
    """Greedy search. Each round scores the candidates against the present fit, and adds the best.

    It starts with the terms in one parent and their products, lest a joint term take their place.
    """

    def __init__(self, family: Family, candidates: Candidates, values: np.ndarray) -> None:
        self.candidates = candidates
        self.main = [at for at, name in enumerate(family.predictors) if name not in _MINOR]
        self.minor = [at for at, name in enumerate(family.predictors) if name in _MINOR]
        terms, blocks, shapes = candidates.terms, [], []
        constant, names = terms.constant(), (*family.predictors, *family.shapes)
        offsets = np.array([_FIRST_TAIL * name.endswith("tail") for name in names])
        for at, name in enumerate(names):
            ones = candidates.features(constant)
            if name == "skew" or name.endswith("tail"):
                shapes.append(Block(at, constant, ones, 1.0, True, _SHAPE_COST, weights=offsets[at : at + 1]))
            else:
                blocks.append(Block(at, constant, ones, 1.0 if name in family.shapes else _CONSTANT_VARIANCE, True))
        if candidates.parents:  # the graph says that each matters, so each has a line, on the scale that suits the link
            lines = terms.lines(np.flatnonzero(terms.is_plain if family.is_linear else terms.is_even), go_on=True)
            least = min(_LINE_VARIANCE * len(values) / len(lines.basis), _ENOUGH_VARIANCE)
            blocks += [Block(at, lines, candidates.features(lines), least_variance=least) for at in self.main]
        self.posterior = LaplacePosterior(family, values, blocks, offsets)
        self.posterior.settle(_ROUGH)
        self.has_choices = bool(candidates.parents) and len(self.main) <= _MOST_SEARCHED
        # What the main predictors have yet to explain would look like spread or skew, so they go first.
        self._advance(self.main, is_joint=False)
        if shapes:
            self.posterior.offsets = 0 * offsets
            self.posterior.arrange(self.posterior.blocks + shapes)
            self.posterior.settle(_ROUGH)
        self._advance(self.main + self.minor, is_joint=False)
        self._drop_idle(keeps_shapes=True)

    def _advance(self, parameters: list[int], is_joint: bool) -> bool:
        """One round. Whether anything was added."""
        added = self._best_offers(parameters, is_joint) if self.has_choices else []
        if added:
            self.posterior.arrange(self.posterior.blocks + added)
            self.posterior.settle(_ROUGH)
        return bool(added)

    def finish(self) -> None:
        """Go on, with joint terms too, for as long as the evidence rises."""
        for _ in range(_MOST_ROUNDS):
            before = self.posterior.evidence()
            if not self._advance(self.main + self.minor, is_joint=True):
                break
            self._drop_idle(keeps_shapes=True)
            if self.posterior.evidence() < before + _ROUGH:
                break
        self.posterior.settle(_FINE)
        self._drop_idle(keeps_shapes=False)

    def _best_offers(self, parameters: list[int], is_joint: bool) -> list[Block]:
        """The best, and good ones that concern other parents or predictors."""
        posterior, candidates, offers = self.posterior, self.candidates, list[Offer]()
        slopes = {at: candidates.slopes(posterior, at) for at in self.main if is_joint}
        for at in parameters:
            ladders = candidates.simple(posterior, at, at in self.main)
            ladders += candidates.joint(slopes.get(at, slopes[0]), at in self.main) if is_joint else []
            offers += self._offers(at, ladders)
        offers.sort(key=lambda offer: -offer.gain)
        added: list[Block] = []
        room = _MOST_FEATURES - len(posterior.weights)
        for offer in offers:
            block, gain = offer.block, offer.gain
            rivals = (other for other in added if other.parameter == block.parameter)
            is_apart = all(other.term.parents.isdisjoint(block.term.parents) for other in rivals)
            if gain > max(_TOGETHER * offers[0].gain, 0) and is_apart and len(block.features) <= room:
                added.append(block)
                room -= len(block.features)
        return added

    def _offers(self, parameter: int, ladders: list[Ladder]) -> Iterator[Offer]:
        """Score tests, each with what the present terms can explain taken out."""
        posterior, candidates = self.posterior, self.candidates
        information, scores = posterior.information[parameter], posterior.scores[parameter]
        weighted = np.vstack(
            [posterior.features[own] * each for own, each in zip(posterior.owned, information, strict=True)]
        )
        rooted, leftover = np.sqrt(information[parameter]), posterior.root @ posterior.gradient()
        # Where the scores vary more than the family says, a few wild rows could otherwise pay for any term.
        excess = max((scores**2).sum() / information[parameter].sum(), 1.0) if parameter in self.minor else 1.0
        present = {block.term for block in posterior.blocks if block.parameter == parameter}
        for terms, eager in ladders:
            for step, term in enumerate(terms, start=1):
                if term in present:
                    continue
                features = candidates.features(term)
                shared, own = posterior.root @ (weighted @ features.T), features * rooted
                gram = own @ own.T
                curvatures, axes = np.linalg.eigh(gram - shared.T @ shared)
                pulls = (features @ scores - leftover @ shared) @ axes
                variances = _VARIANCES / max(gram.trace(), 1e-2)
                shrunk = 1 + variances[:, None] * curvatures.clip(min=0)
                gains = 0.5 * (variances[:, None] * pulls**2 / excess / shrunk - np.log(shrunk)).sum(axis=1)
                block = Block(parameter, term, features, variances[gains.argmax()], cost=candidates.cost(term))
                yield Offer(block, variances, gains)
                if step >= eager and gains.max() < _PROMISING:
                    break

    def _drop_idle(self, keeps_shapes: bool) -> None:
        posterior, count = self.posterior, len(self.posterior.blocks)
        while optional := [block for block in posterior.blocks if block.cost and not (block.is_fixed and keeps_shapes)]:
            idlest = min(optional, key=posterior.worth)
            if posterior.worth(idlest) > 0:
                break
            posterior.drop(idlest)
        if len(posterior.blocks) < count:
            posterior.settle(_ROUGH if keeps_shapes else _FINE)

    def with_network(self, rng: np.random.Generator) -> "TermSearch | None":
        """A rival in which a network takes the place of the first predictor's curves and products."""
        posterior, candidates = self.posterior, self.candidates
        if len(self.main) > 1 or not candidates.curved or not (term := candidates.network(posterior, 0, rng)):
            return None
        kept = [replace(block) for block in posterior.blocks if block.parameter or not block.cost]
        rival = copy.copy(self)
        rival.posterior = posterior.refitted(
            [*kept, Block(0, term, candidates.features(term), cost=candidates.cost(term))]
        )
        rival.posterior.settle(_ROUGH)
        rival._drop_idle(keeps_shapes=True)
        return rival

    def doubts(self) -> list[Block]:
        """For each predictor, a term that the data neither call for nor rule out, with no weight but some variance."""
        if not self.has_choices:
            return []
        posterior, doubts = self.posterior, []
        rich = {block.parameter for block in posterior.blocks if block.cost and not block.is_fixed}
        has_fitted_warp = isinstance(posterior.family, Warped) and not is_natural(posterior.family.warp)
        for at in self.main + self.minor:
            (offer,) = self._offers(at, [Ladder([self.candidates.surfaces[bool(rich)]])])
            variance = offer.largest_variance(_DOUBT_IF_RICH if at in rich or has_fitted_warp else _DOUBT)
            doubts.append(replace(offer.block, variance=variance, is_fixed=True))
        if "skew" in posterior.family.predictors and any(block.is_fixed and block.cost for block in posterior.blocks):
            # Where the noise is not normal, a parent may move its mean through a tail, which the fit discounts.
            lines = self.candidates.terms.lines(np.flatnonzero(self.candidates.terms.is_even))
            (offer,) = self._offers(posterior.family.predictors.index("skew"), [Ladder([lines])])
            doubts.append(replace(offer.block, variance=offer.largest_variance(_DOUBT_IF_RICH), is_fixed=True))
        return doubts
