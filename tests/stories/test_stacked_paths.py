"""A site that only collects the steps of a series cannot take an action for them."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf


def walk():
    levels = [torch.tensor(0.0)]
    for step in range(3):
        levels.append(pyro.sample(f"level_{step}", dist.Normal(levels[-1], 1.0)))
    pyro.deterministic("path", torch.stack(levels[1:], -1))


@pytest.mark.parametrize("target", ["level_2", "path", "sum(path)"])
def test_an_action_on_the_stack_is_refused(target):
    with pytest.raises(cf.ModelError, match="only collects 'level_0', 'level_1', 'level_2'"):
        cf.SCM(walk).query(target, do={"path[0]": 5.0})


def test_samples_refuse_it_too():
    with pytest.raises(cf.ModelError, match="only collects"):
        cf.SCM(walk).sample(5, do={"path[0]": 5.0})


def test_an_action_on_a_step_moves_the_rest_of_the_path():
    given = {"level_0": 1.0, "level_1": 2.0, "level_2": 0.0}
    assert cf.SCM(walk).query("path(level_0=5)", given=given).mean.tolist() == pytest.approx([5, 6, 4])
