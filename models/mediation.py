"""Mediation, with the figures of Pearl, Glymour and Jewell's primer. Its sites hide their noise."""

import pyro
import pyro.distributions as dist
import torch


def mediation() -> None:
    """A programme (X) raises the chance of passing (Y), directly and by encouraging homework (M).

    Examples
    --------
    >>> from ppl_cf.models.mediation import mediation
    >>> round(cf.SCM(mediation).query(cf.queries.nde("X", "M", "Y")).mean, 3)
    0.32
    """
    does_homework = torch.tensor([0.40, 0.75])
    passes = torch.tensor([[0.2, 0.3], [0.4, 0.8]])
    programme = pyro.sample("X", dist.Bernoulli(0.5)).long()
    homework = pyro.sample("M", dist.Bernoulli(does_homework[programme])).long()
    pyro.sample("Y", dist.Bernoulli(passes[programme, homework]))
