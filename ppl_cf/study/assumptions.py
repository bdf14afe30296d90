"""Events that hold for every unit, as responses that never occur.

An assumption fails on some paths through the graph. A path's probability is a product over districts, so one
of its responses must be impossible. Usually only one can be; where there is a choice, each choice is a case
of its own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ppl_cf.bounds.expansion import DiscreteModel, expand
from ppl_cf.bounds.responses import Response
from ppl_cf.errors import RefutedError
from ppl_cf.language.terms import Constant, Operation, Term, conjuncts

MAX_CASES = 64


@dataclass(frozen=True)
class Cases:
    """Sets of forbidden responses. The assumptions hold if those of any one set never occur."""

    forbidden: list[frozenset[Response]]
    complete: bool = True  # False if some paths were let through, to keep the cases few


def cases_of(model: DiscreteModel, assumptions: Mapping[str, Term], seen: Callable[[Response], bool | None]) -> Cases:
    """`seen` says whether the data show a response, show it never to occur, or (None) leave it open."""
    clauses: set[frozenset[Response]] = set()
    for text, assumption in assumptions.items():
        for event in conjuncts(assumption):
            positions: dict[Response, int] = {}
            failures, _ = expand(model, Constant(1.0), [Operation("not", (event,))], positions)
            responses = list(positions)
            status = [seen(response) for response in responses]
            for path in failures.factors.tolist():
                suspects = [at for at in path if at >= 0 and not status[at]]
                if not suspects:
                    raise RefutedError(
                        f"The assumption {text!r} cannot hold for every unit: the graph and the data show "
                        "units that break it. Drop it, or check those rows."
                    )
                if len(suspects) == 1 or all(status[at] is None for at in suspects):
                    clauses.add(frozenset(responses[at] for at in suspects))

    certain = frozenset(response for clause in clauses if len(clause) == 1 for response in clause)
    choices: list[frozenset[Response]] = [frozenset()]
    for clause in sorted((clause for clause in clauses if certain.isdisjoint(clause)), key=sorted):
        met = [choice for choice in choices if choice & clause]
        grown = [choice | {response} for choice in choices if not choice & clause for response in sorted(clause)]
        grown = met + [choice for choice in dict.fromkeys(grown) if not any(other <= choice for other in met)]
        if len(grown) > MAX_CASES:
            return Cases([certain | choice for choice in choices], complete=False)
        choices = grown
    return Cases([certain | choice for choice in choices])
