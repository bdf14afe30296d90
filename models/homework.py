"""The linear homework example of Pearl, Glymour and Jewell's primer."""

import pyro
import pyro.distributions as dist


def homework() -> None:
    """Encouragement (X) leads to homework (H), and both raise the exam score (Y).

    Examples
    --------
    >>> from ppl_cf.models.homework import homework
    >>> round(cf.SCM(homework).query("Y(H=2)", given={"X": 0.5, "H": 1, "Y": 1.5}).mean, 2)
    1.9
    """
    u_x, u_h, u_y = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("Ux", "Uh", "Uy"))
    encouragement = pyro.deterministic("X", u_x)
    hours = pyro.deterministic("H", 0.5 * encouragement + u_h)
    pyro.deterministic("Y", 0.7 * encouragement + 0.4 * hours + u_y)
