"""Figures of bounds, and the posterior's export."""

import arviz as az
import pytest
from study.true_models import counts

import ppl_cf as cf

PNS = cf.queries.pns("X", "Y")
STUDY = cf.Study("X -> Y", counts("XY", [80, 20, 40, 60]), weights="n")


@pytest.fixture(scope="module")
def answer():
    return STUDY.posterior(seed=0).query(PNS)


def legend(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_posterior_inside_the_bounds(answer):
    ax = STUDY.bounds(PNS).plot(posterior=answer)
    interval = "90% confidence interval: {:.3g} to {:.3g}".format(*STUDY.bounds(PNS).interval())
    assert legend(ax) == ["sharp bounds: 0.4 to 0.6", interval, "posterior"]
    assert ax.get_xlim()[0] < answer.draws.min() < answer.draws.max() < ax.get_xlim()[1]


def test_a_point_from_shares_with_a_dollar_in_its_name():
    table = counts(["$X_{", "$Y"], [0.4, 0.1, 0.2, 0.3])
    bounds = cf.Study('"$X_{" -> "$Y"', table, weights="n").bounds(cf.queries.ate("$X_{", "$Y"))
    assert legend(bounds.plot()) == ["identified: 0.4"]


def test_arviz_agrees_that_the_chains_converged(answer):
    assert float(az.rhat(answer.to_arviz())["theta_Y"].max()) < 1.01
