"""The bird feeder: two cats, a door that opens in warm weather, and a window."""

import pyro
import pyro.distributions as dist
import torch


def feeder(p: float = 0.5, q: float = 0.5) -> None:
    """On a warm day (T) the door is open (D), so Oscar (O) and Bastet (B) go out. Either scares the birds off (L).

    Bastet may also sneak out of the window (W). The day is warm with probability `p`; she sneaks with probability `q`.

    Examples
    --------
    >>> from ppl_cf.models.feeder import feeder
    >>> round(cf.SCM(feeder).query("L(B=0) == 0", given="L == 1").mean, 4)
    0.3333
    """
    warm = pyro.sample("T", dist.Bernoulli(p))
    sneaks = pyro.sample("W", dist.Bernoulli(q))
    door = pyro.deterministic("D", warm)
    oscar = pyro.deterministic("O", door)
    bastet = pyro.deterministic("B", torch.maximum(door, sneaks))
    pyro.deterministic("L", torch.maximum(oscar, bastet))
