"""A machine that wears out, and a keeper who sometimes repairs it: a Markov decision process."""

import pyro
import pyro.distributions as dist
import torch

# The wear goes from 0, as new, to 3, broken. By decision and this week's wear: the chances of next week's.
WEAR = torch.tensor(
    [
        [[0.7, 0.3, 0.0, 0.0], [0.0, 0.6, 0.3, 0.1], [0.0, 0.0, 0.6, 0.4], [0.0, 0.0, 0.0, 1.0]],
        [[1.0, 0.0, 0.0, 0.0], [0.9, 0.1, 0.0, 0.0], [0.7, 0.2, 0.1, 0.0], [0.3, 0.3, 0.2, 0.2]],
    ]
)
REPAIR = torch.tensor([0.0, 0.1, 0.3, 0.9])  # the keeper's habit, by wear


def repairs(weeks: int = 8) -> None:
    """Each week the keeper sees the wear and decides on a repair, which makes next week's wear likely to be less.

    Examples
    --------
    >>> from ppl_cf.models.repairs import repairs
    >>> log = {f"wear_{week + 1}": wear for week, wear in enumerate([1, 2, 2, 3])}
    >>> log |= {f"repair_{week}": 0 for week in range(4)}
    >>> answer = cf.SCM(repairs, noise="gumbel").query("wear_4(repair_2=1) == 3", given=log)
    >>> answer.is_exact, round(answer.mean, 1)
    (True, 0.2)
    """
    wear = torch.tensor(0)
    for week in range(weeks):
        repair = pyro.sample(f"repair_{week}", dist.Bernoulli(REPAIR[wear]))
        wear = pyro.sample(f"wear_{week + 1}", dist.Categorical(WEAR[repair.long(), wear]))
