"""The exact joint distribution of a target and some variables, from a method that answers one target at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ppl_cf.errors import TooLargeError
from ppl_cf.inference.estimate import Estimate
from ppl_cf.language.equality import merge_same
from ppl_cf.language.question import show
from ppl_cf.language.terms import Constant, Operation, Term, Variable, evaluate

_MAX_CELLS = 2**12


def with_variables(target: Term, wanted: Sequence[Variable], answer: Callable[[Term], Estimate]) -> Estimate:
    """Ask for one number whose digits are the variables' values. `wanted` includes all that the target reads."""
    supports = []
    for variable in wanted:
        marginal = answer(variable)
        supports.append(merge_same(np.unique(marginal.values[0][marginal.weights[0] > 0])))
        if math.prod(map(len, supports)) > _MAX_CELLS:
            raise TooLargeError(f"The variables have more than {_MAX_CELLS:,} joint values. Ask about fewer.")
    shape = [len(support) for support in supports]
    digits = [
        Operation(
            "*", (Constant(float(at * math.prod(shape[axis + 1 :]))), Operation("==", (variable, Constant(value))))
        )
        for axis, (variable, support) in enumerate(zip(wanted, supports, strict=True))
        for at, value in enumerate(support.tolist())
    ]
    coded = answer(Operation("+", (Constant(0.0), *digits)))
    places = np.unravel_index(np.where(coded.weights > 0, coded.values, 0).astype(int), shape)
    values = {variable: support[at] for variable, support, at in zip(wanted, supports, places, strict=True)}
    estimate = Estimate.weighted(coded.method, evaluate(target, values.__getitem__), coded.weights)
    return replace(estimate, joint={show(variable): column for variable, column in values.items()})
