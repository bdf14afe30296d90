"""Responses: what a unit would do at some values of its parents. Their probabilities are the unknowns."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ppl_cf.errors import TooLargeError, listing
from ppl_cf.graphs.diagram import Diagram

MAX_RESPONSES = 30_000


class Cell(NamedTuple):
    """One entry of a response function."""

    name: str
    context: tuple[int, ...]  # the codes of the variable's parents


class Reply(NamedTuple):
    """The event that a cell holds a code."""

    cell: Cell
    code: int


# Replies within one district, sorted by cell: "Y responds to X=0 with 1, and to X=1 with 0".
Response = tuple[Reply, ...]


def names_in(*responses: Response) -> frozenset[str]:
    """The variables that respond."""
    return frozenset(reply.cell.name for response in responses for reply in response)


def response_of(diagram: Diagram, names: Iterable[str], codes: Mapping[str, int]) -> Response:
    """What a row of codes shows of some variables' response functions."""
    cells = [Cell(name, tuple(codes[parent] for parent in diagram.parents[name])) for name in sorted(names)]
    return tuple(Reply(cell, codes[cell.name]) for cell in cells)


def too_large(names: Iterable[str]) -> TooLargeError:
    """The error for variables with more joint responses than can be listed."""
    return TooLargeError(
        f"There are too many joint responses of {listing(names)} to list. Merge values, use fewer worlds, "
        "or leave out variables: marking one [latent] keeps the bounds valid."
    )
