"""Counterfactuals on Pyro models: a number is right, or there is an error that says why there is none."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl_cf.errors import (
    ConvergenceError,
    DataError,
    Error,
    ImpossibleEvidenceError,
    ModelError,
    QueryError,
    RefutedError,
    TooLargeError,
    UndeterminedError,
)

if TYPE_CHECKING:
    from ppl_cf import queries
    from ppl_cf.effects.balancing import BalancingLinear, BalancingNet
    from ppl_cf.effects.model import EffectModel
    from ppl_cf.language.policies import policy
    from ppl_cf.response_functions import response_function, response_table
    from ppl_cf.results.answer import Answer
    from ppl_cf.results.bounds import Bounds
    from ppl_cf.results.comparison import Comparison
    from ppl_cf.results.explanation import Explanation
    from ppl_cf.scm import SCM
    from ppl_cf.study.study import Study

__version__ = "0.2.0"

__all__ = [
    "SCM",
    "Answer",
    "BalancingLinear",
    "BalancingNet",
    "Bounds",
    "Comparison",
    "ConvergenceError",
    "DataError",
    "EffectModel",
    "Error",
    "Explanation",
    "ImpossibleEvidenceError",
    "ModelError",
    "QueryError",
    "RefutedError",
    "Study",
    "TooLargeError",
    "UndeterminedError",
    "policy",
    "queries",
    "response_function",
    "response_table",
]

# Loaded on first use, so that `ppl-cf --help` does not wait for torch.
_HOMES = {
    "SCM": "scm",
    "Answer": "results.answer",
    "BalancingLinear": "effects.balancing",
    "BalancingNet": "effects.balancing",
    "Bounds": "results.bounds",
    "Comparison": "results.comparison",
    "EffectModel": "effects.model",
    "Explanation": "results.explanation",
    "Study": "study.study",
    "policy": "language.policies",
    "response_function": "response_functions",
    "response_table": "response_functions",
}


def __getattr__(name: str) -> Any:
    if name in ("queries", "models"):
        return import_module(f"ppl_cf.{name}")
    if name in _HOMES:
        return getattr(import_module(f"ppl_cf.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ppl_cf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
