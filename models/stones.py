"""Halpern's two stones: a cause with a backup."""

import pyro
import pyro.distributions as dist
import torch


def stones() -> None:
    """Suzy and Billy may each throw a stone (ST, BT). A hit breaks the bottle (Y).

    Her stone arrives first (SH), so his hits (BH) only if hers did not.

    Examples
    --------
    >>> from ppl_cf.models.stones import stones
    >>> cf.SCM(stones).query("Y(ST=0, BH=BH)", given={"ST": 1, "BT": 1}).mean
    0.0
    """
    suzy_throws = pyro.sample("ST", dist.Bernoulli(0.5))
    billy_throws = pyro.sample("BT", dist.Bernoulli(0.5))
    suzy_hits = pyro.deterministic("SH", suzy_throws)
    billy_hits = pyro.deterministic("BH", billy_throws * (1 - suzy_hits))
    pyro.deterministic("Y", torch.maximum(suzy_hits, billy_hits))
