"""The bird feeder with no window: the door is the only way out."""

import pyro
import pyro.distributions as dist
import torch


def feeder_no_window(p: float = 0.5) -> None:
    """On a warm day (T) the door is open (D), so Oscar (O) and Bastet (B) go out. Either scares the birds off (L).

    Examples
    --------
    >>> from ppl_cf.models.feeder_no_window import feeder_no_window
    >>> cf.SCM(feeder_no_window).query("L(B=0)", given="L == 1").mean
    1.0
    """
    warm = pyro.sample("T", dist.Bernoulli(p))
    door = pyro.deterministic("D", warm)
    oscar = pyro.deterministic("O", door)
    bastet = pyro.deterministic("B", door)
    pyro.deterministic("L", torch.maximum(oscar, bastet))
