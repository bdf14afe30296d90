"""Several targets from one abduction, and targets that tie together the parts of a plate.

The parts of a plate are often separate, small problems. A sum over them would make one large problem, so the parts
are answered first, and the sum is built from their distributions.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ppl_cf.errors import Error, QueryError, TooLargeError
from ppl_cf.inference.asking.engine import estimate, first_plan
from ppl_cf.inference.asking.rows import rows_by_pattern
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.evidence import undefined_target
from ppl_cf.inference.methods import EXACT
from ppl_cf.inference.task import Request, Task
from ppl_cf.language.question import Question
from ppl_cf.language.shapes import Shapes, by_element, mixtures, shape_of, with_index_outermost
from ppl_cf.language.terms import (
    Constant,
    Index,
    Operation,
    Term,
    Variable,
    end_to_end,
    evaluate,
    rewritten,
    side_by_side,
    without_indices,
)
from ppl_cf.model.structure import Structure

_KEPT_CELLS = 2**24  # of the parts' draws, from which a sum's are made
_FEWEST_DRAWS, _MOST_DRAWS = 64, 16_384
_MAX_EXACT_CASES = 2**27  # a second or two of combining the parts' values
_PAIRWISE = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "any": np.maximum, "all": np.minimum}


def estimate_all(
    structure: Structure, question: Question, targets: Sequence[Term], request: Request
) -> tuple[list[Estimate], np.ndarray]:
    """An estimate for each target in place of the question's own, and for each row the number of its distinct row."""
    shapes = {name: site.shape for name, site in structure.sites.items()}
    whole = replace(question, target=targets[0] if len(targets) == 1 else Operation(end_to_end, tuple(targets)))
    if any(mixtures(whole.target)):
        plate = _Plate([with_index_outermost(target, shapes) for target in targets], shapes)
        if plate.splits(structure, question, request) and (
            plate.stays_exact or not (request.method in EXACT or has_exact_plan(structure, whole, request))
        ):
            with suppress(QueryError):  # a piece may be undefined in elements that no target picks
                return plate.estimate(structure, question, request)
    found, row_of = estimate(structure, whole, request)
    if len(targets) == 1:
        return [found], row_of
    estimates, start = [], 0
    for shape in (shape_of(target, shapes) for target in targets):
        estimates.append(_picked(found, start + np.arange(math.prod(shape)).reshape(shape)))
        start += math.prod(shape)
    return estimates, row_of


def has_exact_plan(structure: Structure, question: Question, request: Request) -> bool:
    """Whether the request would be met by an exact method."""
    with suppress(Error):
        return first_plan(structure, question, replace(request, also=()))[0].is_exact
    return False


class _Plate:
    """Some targets, and the *pieces* that they are built from: terms with a value for each part of the plate."""

    def __init__(self, targets: list[Term], shapes: Shapes) -> None:
        self.targets, self.shapes = targets, shapes
        self.pieces = list(dict.fromkeys(piece for target in targets for piece in by_element(target)))
        self.piece_shapes = {shape_of(piece, shapes) for piece in self.pieces} - {()}
        self.size = max(map(math.prod, self.piece_shapes), default=1)
        self.stacked = Operation(side_by_side, tuple(self.pieces))

    def splits(self, structure: Structure, question: Question, request: Request) -> bool:
        if self.piece_shapes != {(self.size,)} or not question.rows:
            return False
        rows = rows_by_pattern(question.observed.values(), question.rows)[0]
        with suppress(Error):
            alike = replace(question.take(rows), target=self.stacked)
            return Task(structure, alike, replace(request, also=())).problem.parts > 1
        return False

    @property
    def stays_exact(self) -> bool:
        return all(self._places(target) is not None or self._reduction(target) for target in self.targets)

    def estimate(self, structure: Structure, question: Question, request: Request) -> tuple[list[Estimate], np.ndarray]:
        cells = question.rows * structure.draw_count * self.size * len(self.pieces)
        draws = int(np.clip(_KEPT_CELLS // cells, _FEWEST_DRAWS, request.num_samples or _MOST_DRAWS))
        only_picks = all(self._places(target) is not None for target in self.targets)
        request = replace(request, also=(), keep=None if only_picks else draws)
        parts, row_of = estimate(structure, replace(question, target=self.stacked), request)
        estimates = [self._without_draws(target, parts) for target in self.targets]
        if None in estimates:
            if request.method in EXACT:
                raise TooLargeError(f"{question.target_text} has too many values to list. Use method='auto'.")
            drawn = parts.resampled(draws, np.random.default_rng([request.seed, 2]))
            estimates = [
                found or self._from_draws(target, drawn) for found, target in zip(estimates, self.targets, strict=True)
            ]
        if not all(np.isfinite(found.mean).all() for found in estimates if found):
            raise undefined_target(question.target_text)
        return [found for found in estimates if found], row_of

    def _places(self, term: Term) -> np.ndarray | None:
        """Where a term's elements stand among those of the pieces, if it only picks some."""
        if without_indices(term) not in self.pieces:
            return None
        if isinstance(term, Operation) and isinstance(term.operator, Index):
            return term.operator(np.asarray(self._places(term.operands[0])))
        parts = np.arange(self.size) if shape_of(term, self.shapes) else np.array(0)
        return parts * len(self.pieces) + self.pieces.index(term)

    def _reduction(self, target: Term) -> Operation | None:
        """The one reduction of a piece that a target is a function of, if that is so."""
        found = {mixture for mixture in mixtures(target) if mixture.operator in _PAIRWISE}
        if len(found) != 1 or self._places((reduction := found.pop()).operands[0]) is None:
            return None
        rest = rewritten(target, lambda part: Constant(0.0) if part == reduction else None)
        return None if any(by_element(rest)) else reduction

    def _without_draws(self, target: Term, parts: Estimate) -> Estimate | None:
        if (places := self._places(target)) is not None:
            return _picked(parts, places)
        if parts.method not in EXACT or not (reduction := self._reduction(target)):
            return None
        elements = _picked(parts, np.asarray(self._places(reduction.operands[0])))
        if (listed := _listed(str(reduction.operator), elements)) is None:
            return None
        outer = rewritten(target, lambda part: Variable("") if part == reduction else None)
        return _like(parts, Estimate.weighted(parts.method, evaluate(outer, lambda _: listed[0])[None], listed[1]))

    def _from_draws(self, target: Term, drawn: Estimate) -> Estimate:
        groups, count = drawn.values.shape[:2]
        columns = drawn.values.reshape(groups * count, -1).T
        named = rewritten(target, lambda part: Variable(str(self.pieces.index(part))) if part in self.pieces else None)
        values = evaluate(named, lambda piece: columns[self._places(self.pieces[int(piece.name)])])
        values = np.moveaxis(np.broadcast_to(values, (*values.shape[:-1], groups * count)), -1, 0)
        method = "importance" if drawn.method in EXACT else drawn.method
        found = Estimate.weighted(method, values.reshape(groups, count, *values.shape[1:]), np.ones((groups, count)))
        if target == self._reduction(target) and target.operator in ("sum", "mean"):
            # The moments of a sum need no draws of it.
            elements = _picked(drawn, np.asarray(self._places(target.operands[0])))
            share = 1 / elements.mean.shape[1] if target.operator == "mean" else 1
            return replace(
                _like(drawn, found),
                mean=share * elements.mean.sum(axis=1),
                variance=share**2 * elements.variance.sum(axis=1),
                mcse=share * np.sqrt((elements.mcse**2).sum(axis=1)),
            )
        # The errors of the parts' own draws and of choosing among them add up.
        ess = 1 / (1 / count + np.nan_to_num(1 / drawn.per_group.get("ess", np.full(groups, np.inf))))
        found = replace(_like(drawn, found), mcse=np.sqrt(found.variance.T / ess).T)
        return _with_least_error(replace(found, per_group=found.per_group | {"ess": ess}))


def _picked(found: Estimate, places: np.ndarray) -> Estimate:
    """The estimate of some elements, by their places in the flattened target."""

    def pick(array: np.ndarray, axes: int) -> np.ndarray:
        return array.reshape(*array.shape[:axes], -1)[..., places]

    if math.prod(found.weights.shape[2:]) == 1:
        weights = found.weights.reshape(found.weights.shape[:2] + (1,) * places.ndim)
    else:
        weights = pick(np.broadcast_to(found.weights, found.values.shape), 2)
    mean, variance, mcse = (pick(array, 1) for array in (found.mean, found.variance, found.mcse))
    values = pick(found.values, 2)
    return _with_least_error(
        replace(found, values=values, weights=weights, mean=mean, variance=variance, mcse=mcse, joint={})
    )


def _with_least_error(found: Estimate) -> Estimate:
    """Draws of a discrete target that all agree still leave room for a rarer value."""
    if "ess" not in found.per_group or (found.values != found.values.round()).any():
        return found
    return replace(found, mcse=np.fmax(found.mcse.T, 1 / np.maximum(found.per_group["ess"], 1)).T)


def _like(parts: Estimate, found: Estimate) -> Estimate:
    """With the diagnostics and assumptions of the parts that it was built from."""
    return replace(
        found, per_group=parts.per_group, details=parts.details, failures=parts.failures, assumptions=parts.assumptions
    )


def _listed(reduction: str, elements: Estimate) -> tuple[np.ndarray, np.ndarray] | None:
    """Every value of a reduction of independent elements, and its chance in each group. None if there are too many."""
    from scipy import sparse  # slow to load

    groups, _, size = elements.values.shape
    values = np.abs(np.sign(elements.values)) if reduction in ("any", "all") else elements.values
    weights = np.broadcast_to(elements.weights, values.shape)
    support, chances = np.zeros(0), np.zeros((groups, 0))
    for element in range(size):
        own, place = np.unique(values[..., element], return_inverse=True)
        if groups * len(own) * max(len(support), 1) * size > _MAX_EXACT_CASES:
            return None
        own_chances = np.zeros((groups, len(own)))
        np.add.at(own_chances, (np.arange(groups)[:, None], place), weights[..., element])
        if not element:
            support, chances = own, own_chances
            continue
        pairs = _PAIRWISE[reduction].outer(support, own).ravel()
        # Sums that differ only by the order of adding are one value.
        _, firsts, place = np.unique(
            (pairs / (np.abs(pairs).max() or 1)).round(13), return_index=True, return_inverse=True
        )
        merging = sparse.csr_array((np.ones(len(pairs)), (np.arange(len(pairs)), place)))
        support, chances = pairs[firsts], (chances[:, :, None] * own_chances[:, None]).reshape(groups, -1) @ merging
    return support / size if reduction == "mean" else support, chances
