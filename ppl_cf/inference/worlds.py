"""What goes into a run of one world: the values that its action sets, and those that are replayed."""

import numpy as np
import torch

from ppl_cf.errors import QueryError
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.language.terms import Constant, Variable, World
from ppl_cf.model.program import Arrays


def exogenous_values(problem: Problem, units: Particles, world: World) -> Arrays:
    """The random sites to replay: those that the action cannot reach, and any whose response has been chosen."""
    values = {name: array for (name, where), array in units.chosen.items() if where == world}
    for name in problem.scope.needed[world] - problem.scope.varying[world]:
        if problem.sites[name].kind == "random":
            values[name] = units.value(Variable(name))
    return values


def action_values(problem: Problem, units: Particles, world: World) -> Arrays:
    """The value that each unit's intervened sites are set to, in the sites' shapes."""
    action = {}
    for name, term in world:
        values = np.array([term.value], dtype=float) if isinstance(term, Constant) else units.evaluate(term)
        action[name] = fit_shape(values, name, problem.sites[name].shape, len(units))
        if not np.isfinite(action[name][units.alive]).all():
            raise QueryError(
                f"The value set for {name!r} is sometimes undefined: it divides by zero, or reads a site that the "
                "run does not reach. Rule those cases out with given=."
            )
    return action


def cast_action(problem: Problem, action: Arrays) -> Arrays:
    """In each site's own dtype: a bool where the model expects a number would index as a mask."""
    return {
        name: problem.sites[name].cast(torch.tensor(np.nan_to_num(values))).numpy() for name, values in action.items()
    }


def fit_shape(values: np.ndarray, name: str, shape: tuple[int, ...], rows: int) -> np.ndarray:
    """Broadcast rows of values to a site's shape."""
    given = values.shape[1:]
    try:
        return np.broadcast_to(values.reshape(len(values), *(1,) * (len(shape) - len(given)), *given), (rows, *shape))
    except ValueError:
        raise QueryError(
            f"The site {name!r} has shape {shape}, but its value has shape {given}. Give one of its shape. For an "
            "action that differs by row, write it in terms of the row, as in Y(X=2 * X + 1)."
        ) from None
