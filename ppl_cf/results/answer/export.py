"""An answer's draws, packed for ArviZ."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_cf.language.question import Question, show
from ppl_cf.language.terms import all_variables
from ppl_cf.results.arviz_bridge import to_arviz


def answer_to_arviz(
    draws: dict[str, np.ndarray], chains: int, question: Question, quantities: Callable[[str, np.ndarray], np.ndarray]
) -> Any:
    """`draws` have their chains laid end to end along the first axis. The evidence goes in as observed data.

    `quantities` turns a site's values into the numbers that its states count as. The target's already are.
    """
    target, posterior = question.target_text, {}
    sites = {show(variable): variable.name for variable in all_variables(question.target)}
    for name, values in draws.items():
        numbers = values if name == target else quantities(sites.get(name, name), values)
        posterior[name] = numbers.reshape(chains, -1, *values.shape[1:])
    observed = {show(variable): quantities(variable.name, rows) for variable, rows in question.observed.items()}
    if question.index is None:
        observed = {name: np.atleast_1d(rows[0]) for name, rows in observed.items()}
        return to_arviz({"posterior": posterior, "observed_data": observed})
    dims = {name: ["row"] for name in observed} | {
        target: ["row", *(f"element_{axis}" for axis in range(draws[target].ndim - 2))]
    }
    return to_arviz(
        {"posterior": posterior, "observed_data": observed}, dims, {"row": question.index.to_flat_index().to_numpy()}
    )
