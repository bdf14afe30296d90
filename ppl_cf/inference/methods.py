"""The table of methods, which `query`, `plan`, `compare` and the command line all read.

A method is a module with one function, `plan(task)`, that returns a `Plan` or the error that says why it has none.
The modules are named and not imported, so that `ppl-cf --help` does not wait for torch.
"""

from typing import NamedTuple


class Method(NamedTuple):
    name: str
    module: str  # in ppl_cf.inference
    is_exact: bool = False
    runs_model: bool = True  # if so, it takes only rows that observe the same sites
    in_auto: bool = True
    is_for_large: bool = False  # if so, "auto" and `compare` use it only where the other samplers would struggle


# In the order in which "auto" tries them: exact before sampled, and cheap before thorough.
METHODS = (
    Method("twin", "exact.twin", is_exact=True, runs_model=False),
    Method("twin", "exact.twin_by_row", is_exact=True, runs_model=False),
    Method("enumerate", "exact.enumeration", is_exact=True),
    Method("twin", "exact.measurements", is_exact=True),
    Method("hmc", "taped.hmc", is_for_large=True),
    Method("smc", "taped.smc", is_for_large=True),
    Method("importance", "sampling.importance"),
    Method("svi", "sampling.variational", in_auto=False),
    Method("mcmc", "sampling.mcmc"),
)
NAMES = tuple(dict.fromkeys(method.name for method in METHODS))
EXACT = frozenset(method.name for method in METHODS if method.is_exact)
FOR_LARGE = frozenset(method.name for method in METHODS if method.is_for_large)


def methods_for(name: str) -> list[Method]:
    """What to try when a method is asked for by name. Any exact method may stand in for the twin network."""
    if name == "auto":
        return [method for method in METHODS if method.in_auto]
    return [method for method in METHODS if method.name == name or (name == "twin" and method.is_exact)]
