"""Balke and Pearl's response functions: a variable's noise is the choice of how it answers its parents."""

import math
from collections.abc import Mapping, Sequence

import pyro
import pyro.distributions as dist
import torch

from ppl_cf.errors import ModelError, TooLargeError

MAX_FUNCTIONS = 2**16


def response_table(parent_sizes: Sequence[int], size: int = 2) -> torch.Tensor:
    """Every function from parents to a variable: entry ``[r, a, b]`` is what function r gives at parents a, b.

    With one parent, a function's number is its answers read as digits, first setting first: 0 is never, 1 the same
    as the parent, 2 the opposite and 3 always. With more parents the last setting comes first, as in Balke and Pearl's
    story: 8 is "both", 9 "equal" and 14 "either".

    Parameters
    ----------
    parent_sizes : sequence of int
        How many values each parent takes.
    size : int
        How many values the variable takes.

    Examples
    --------
    >>> cf.response_table([2, 2])[8].tolist()
    [[0, 0], [0, 1]]
    """
    settings = math.prod(parent_sizes)
    if settings * math.log(size) > math.log(MAX_FUNCTIONS) + 1e-9:
        raise TooLargeError(
            f"There are {size}^{settings} response functions; the limit is {MAX_FUNCTIONS:,}. "
            "Write the mechanism as a function of its parents and a smaller noise."
        )
    digits = torch.arange(size**settings)[:, None] // size ** torch.arange(settings) % size
    return (digits.flip(1) if len(parent_sizes) == 1 else digits).reshape(-1, *parent_sizes)


def response_function(
    name: str,
    parents: Sequence[torch.Tensor],
    prior: Mapping[int, float] | Sequence[float] | torch.Tensor,
    *,
    size: int = 2,
    parent_sizes: Sequence[int] | None = None,
) -> torch.Tensor:
    """Declare a variable inside a model, from its parents and a prior over its response functions.

    This adds two sites: the noise ``r_<name>``, numbered as in `response_table`, and the variable itself.

    Parameters
    ----------
    name : str
        The variable's name.
    parents : sequence of tensors
        The parents' values, each one of 0, 1, 2 and so on.
    prior : dict, sequence or tensor
        The probability of each function, or of those that can occur, by number.
    size, parent_sizes : int and sequence of int
        How many values the variable and each parent take; 2 unless given.

    Examples
    --------
    >>> def story():
    ...     crow = cf.response_function("C", [], [0.4, 0.6])
    ...     cf.response_function("B", [crow], {0: 0.1, 1: 0.9})
    >>> round(cf.SCM(story).query("B(C=1)", given={"C": 0}).mean, 3)
    0.9
    """
    sizes = [2] * len(parents) if parent_sizes is None else list(parent_sizes)
    if len(sizes) != len(parents):
        raise ModelError(f"{name!r} has {len(parents)} parents but {len(sizes)} parent_sizes. Give one for each.")
    table = response_table(sizes, size)
    function = pyro.sample(f"r_{name}", dist.Categorical(_probabilities(name, prior, len(table))))
    answer = table[function, *(torch.as_tensor(parent).long() for parent in parents)]
    return pyro.deterministic(name, answer, event_dim=0)


def _probabilities(name: str, prior: Mapping[int, float] | Sequence[float] | torch.Tensor, count: int) -> torch.Tensor:
    if isinstance(prior, Mapping):
        if strangers := set(prior) - set(range(count)):
            raise ModelError(f"{name!r} has response functions 0 to {count - 1}, not {strangers.pop()!r}.")
        prior = [prior.get(number, 0.0) for number in range(count)]
    probs = prior if isinstance(prior, torch.Tensor) else torch.tensor(prior, dtype=torch.float64)
    if probs.shape[-1:] != (count,):
        raise ModelError(
            f"{name!r} has {count} response functions, but its prior has shape {tuple(probs.shape)}. Give one "
            "probability for each."
        )
    # A tensor may come from another site, whose value must not be read into Python.
    if not isinstance(prior, torch.Tensor) and (probs.min() < 0 or abs(probs.sum() - 1) > 1e-6):
        raise ModelError(f"The prior of {name!r} must be probabilities that sum to 1; its sum is {probs.sum():.6g}.")
    return probs
