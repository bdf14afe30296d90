"""A fever and a pill: a nonlinear story with discrete and continuous variables."""

import pyro
import pyro.distributions as dist
import torch


def fever() -> None:
    """An infection raises the morning's temperature. A hot patient tends to take a pill, which eases the evening's.

    Examples
    --------
    >>> from ppl_cf.models.fever import fever
    >>> answer = cf.SCM(fever).query("evening(pill=1)", given={"pill": 0, "evening": 39.0}, seed=0)
    >>> round(answer.mean)
    38
    """
    bacterial = pyro.sample("bacterial", dist.Bernoulli(0.3))
    severity = pyro.sample("severity", dist.LogNormal(0.0, 0.5))
    excess = 3.0 * torch.tanh(0.4 * severity * (1 + bacterial))
    morning = pyro.sample("morning", dist.Normal(36.8 + excess, 0.3))

    reluctance = pyro.sample("reluctance", dist.Normal(38.3, 0.7))
    pill = pyro.deterministic("pill", (morning > reluctance).to(morning.dtype))

    course = pyro.sample("course", dist.LogNormal(0.0, 0.25))
    relief = pill * (0.8 - 0.4 * bacterial) / (1 + 0.2 * severity**2)
    pyro.deterministic("evening", 36.8 + excess * (1 - relief) * course)
