"""An outbreak in a small town: a chain-binomial epidemic, of which only some cases are reported."""

import pyro
import pyro.distributions as dist
import torch

PEOPLE = 2000
RECOVERY, REPORTING = torch.tensor([0.2, 0.5], dtype=torch.float64)  # the chances


def epidemic(days: int = 30) -> None:
    """Each day, the ill infect some of the susceptible, and some recover. From the day `closure`, people meet less.

    Nobody knows the rate of `contact`. Half of each day's `infections` show up in `reports`.

    Examples
    --------
    >>> from ppl_cf.models.epidemic import epidemic
    >>> town = cf.SCM(epidemic, model_args=(8,), noise="monotone")
    >>> reports = {"reports": [1, 2, 1, 3, 4, 4, 7, 8]}
    >>> town.query("sum(infections(closure=2)) < sum(infections)", given=reports, seed=0).mean > 0.99
    True
    """
    contact = pyro.sample("contact", dist.LogNormal(-0.8, 0.3))
    closure = pyro.deterministic("closure", torch.tensor(18.0))
    susceptible, ill = torch.tensor(PEOPLE - 5.0), torch.tensor(5.0)
    infections, reports = [], []
    for day in range(days):
        rate = torch.where(day < closure, contact, 0.3 * contact)
        infected = pyro.sample(f"infected_{day}", dist.Binomial(susceptible, -torch.expm1(-rate * ill / PEOPLE)))
        recovered = pyro.sample(f"recovered_{day}", dist.Binomial(ill, RECOVERY))
        susceptible, ill = susceptible - infected, ill + infected - recovered
        infections.append(infected)
        reports.append(pyro.sample(f"reported_{day}", dist.Binomial(infected, REPORTING)))
    pyro.deterministic("infections", torch.stack(infections))
    pyro.deterministic("reports", torch.stack(reports))
