"""An answer's draws, packed for ArviZ."""

from typing import Any

import numpy as np

from ppl_cf.language.question import Question, show
from ppl_cf.results.arviz_bridge import to_arviz


def answer_to_arviz(draws: dict[str, np.ndarray], chains: int, question: Question) -> Any:
    """`draws` have their chains laid end to end along the first axis. The evidence goes in as observed data."""
    posterior = {name: values.reshape(chains, -1, *values.shape[1:]) for name, values in draws.items()}
    if question.index is None:
        observed = {show(variable): np.atleast_1d(rows[0]) for variable, rows in question.observed.items()}
        return to_arviz({"posterior": posterior, "observed_data": observed})
    observed = {show(variable): rows for variable, rows in question.observed.items()}
    target = question.target_text
    dims = {name: ["row"] for name in observed} | {
        target: ["row", *(f"element_{axis}" for axis in range(draws[target].ndim - 2))]
    }
    return to_arviz(
        {"posterior": posterior, "observed_data": observed}, dims, {"row": question.index.to_flat_index().to_numpy()}
    )
