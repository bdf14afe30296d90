"""Models as people write them. Most tell one story, A or B, so that each has the same known answer."""

import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.nn import PyroModule, PyroParam

import ppl_cf as cf


@pytest.fixture(params=["twin", "enumerate"])
def method(request):
    return request.param


def coin(name, p=0.5, **kwargs):
    return pyro.sample(name, dist.Bernoulli(p), **kwargs)


def in_place(a, b):
    total = torch.tensor(0.0)
    total += a
    total += b
    return total.clamp_(max=1)


def through_a_buffer(a, b):
    buffer = torch.zeros(2)
    view = buffer[:]
    buffer[0], buffer[1] = a, b
    return view.max()


def changes_its_input(a, b):
    a += b
    return a > 0


MECHANISMS = {
    "if": lambda a, b: torch.tensor(1.0) if a else b,
    "or": lambda a, b: a or b,
    "int": lambda a, b: torch.tensor(int(a) | int(b)),
    "item": lambda a, b: torch.tensor(max(a.item(), b.item())),
    "math": lambda a, b: torch.tensor(math.ceil((a + b) / 2)),
    "numpy": lambda a, b: torch.as_tensor(np.maximum(a.numpy(), b.numpy())),
    "numpy index": lambda a, b: torch.tensor(np.array([[0, 1], [1, 1]])[a.long(), b.long()]),
    "list index": lambda a, b: [b, a][a.long()],
    "sum of a stack": lambda a, b: (torch.stack([a, b]).sum() > 0).float(),
    "any": lambda a, b: torch.stack([a, b]).any(),
    "tensor of tensors": lambda a, b: torch.tensor([a, b]).max(),
    "bool": lambda a, b: a.bool() | b.bool(),
    "long": lambda a, b: a.long() | b.long(),
    "mask length": lambda a, b: torch.tensor(len(torch.ones(2)[torch.stack([a, b]) > 0]) > 0),
    "float32 weights": lambda a, b: (torch.ones(2, dtype=torch.float32) @ torch.stack([a, b])).clamp(max=1),
    "in place": in_place,
    "buffer": through_a_buffer,
    "changes its input": changes_its_input,
}


@pytest.mark.parametrize("any_method", ["twin", "enumerate", "importance"])
@pytest.mark.parametrize("style", MECHANISMS)
def test_styles_of_mechanism(style, any_method):
    def story():
        pyro.deterministic("Y", MECHANISMS[style](coin("A", 0.3), coin("B", 0.2)))

    answer = cf.SCM(story).query("Y(A=0)", given={"Y": True}, method=any_method, num_samples=300, seed=0)
    assert abs(answer.mean - 0.2 / 0.44) <= 4 * answer.mcse + 1e-7


def test_a_bool_intervention_does_not_act_as_a_mask(method):
    def story():
        pyro.deterministic("Y", torch.tensor([3.0, 5.0])[pyro.sample("X", dist.Categorical(torch.ones(2)))])

    for value in (True, np.True_, torch.tensor(True), torch.tensor(1.0), np.int8(1)):
        assert cf.SCM(story).query("Y", do={"X": value}, method=method).mean == 5


def test_scoped_names(method):
    def story():
        with scope(prefix="ward 1"):
            pyro.deterministic("Y", torch.maximum(coin("A", 0.3), coin("B", 0.2)))

    answer = cf.SCM(story).query("`ward 1/Y`(`ward 1/A`=0)", given={"ward 1/Y": 1}, method=method)
    assert answer.mean == pytest.approx(0.2 / 0.44)


def branching():
    pyro.deterministic("Y", coin("heads", 0.9) if coin("X", 0.3) else coin("tails", 0.2))


def test_sites_in_one_branch_only(method):
    scm = cf.SCM(branching)
    assert scm.query("Y(X=1)", given={"X": 0, "Y": 1}, method=method).mean == pytest.approx(0.9)
    assert scm.query("Y(X=1)", given={"Y": 1}, method=method).mean == pytest.approx((0.27 + 0.14 * 0.9) / 0.41)
    assert scm.query("X", given={"heads": 0}, method=method).mean == 1
    assert scm.query("Y(heads=0)", method=method).mean == pytest.approx(0.14)
    with pytest.raises(cf.QueryError, match="only some runs"):
        scm.query("heads", method=method)


def test_a_branch_that_reading_is_unlikely_to_take(method):
    def story():
        bonus = coin("bonus", 0.25) if all([coin(f"X{at}") for at in range(8)]) else torch.tensor(0.0)  # noqa: C419
        pyro.deterministic("Y", bonus)

    assert cf.SCM(story).query("Y", method=method).mean == pytest.approx(0.25 / 256)


def test_a_distribution_chosen_by_if_hides_its_noise(method):
    def story():
        x = coin("X")
        y = coin("Y", 0.7 if x else 0.4)
        pyro.deterministic("Z", y * coin("U", 0.5))

    with pytest.raises(cf.UndeterminedError, match="on how 'Y' would"):
        cf.SCM(story).query("Z(X=1)", given={"X": 0, "Y": 0}, method=method)
    answer = cf.SCM(story, noise="monotone").query("Z(X=1)", given={"X": 0, "Y": 0}, method=method)
    assert answer.mean == pytest.approx(0.25)
    assert cf.SCM(story).query("Z(Y=1)", given={"Y": 1, "Z": 1}, method=method).mean == 1
    assert set(cf.SCM(story).graph.edges) == {("X", "Y"), ("Y", "Z"), ("U", "Z")}


def test_a_site_that_is_random_in_one_branch_and_computed_in_another(method):
    def story():
        coin("Y", 0.4) if coin("X") else pyro.deterministic("Y", torch.tensor(0.0))

    assert cf.SCM(story).query("Y(X=1)", given={"Y": 0}, method=method).mean == pytest.approx(0.2 / 0.8)


def test_one_if_in_a_long_story_stays_cheap():
    def story():
        x = coin("switch")
        rate = 0.1 if x else 0.2
        for at in range(40):
            x = pyro.deterministic(f"X{at}", (x + coin(f"U{at}", 0.05)) % 2)
        pyro.deterministic("Y", x * rate)

    answer = cf.SCM(story).query("Y", given={"switch": 1}, method="twin")
    assert answer.mean == pytest.approx(0.1 * (1 + 0.9**40) / 2)


def test_observations_and_factors_are_factual_evidence(method):
    def story():
        x = coin("X")
        coin("seen", 0.2 + 0.6 * x, obs=torch.tensor(1.0))
        pyro.sample("measured", dist.Normal(x, 1.0), obs=torch.tensor([0.5, 1.5]))
        pyro.factor("tilt", -x)
        pyro.deterministic("Y", x + coin("U"))

    assert cf.SCM(story).query("Y(U=0)", method=method).mean == pytest.approx(0.8)
    assert cf.SCM(story).query("measured(X=3)", method=method).mean == pytest.approx(np.array([2.7, 3.7]))
    assert cf.SCM(story, noise="monotone").query("seen(X=0)", method=method).mean == pytest.approx(0.4)
    with pytest.raises(cf.ImpossibleEvidenceError, match="itself observes"):
        cf.SCM(story).query("X", given={"seen": 0})


def test_masked_and_scaled_observations(method):
    def story():
        x = coin("X")
        with poutine.scale(scale=2.0):
            coin("twice", 0.2 + 0.6 * x, obs=torch.tensor(1.0))
        with pyro.plate("visits", 2), poutine.mask(mask=torch.tensor([False, True])):
            coin("visit", 0.2 + 0.6 * x, obs=torch.tensor([1.0, 0.0]))

    assert cf.SCM(story).query("X", method=method).mean == pytest.approx(0.8)


@pytest.mark.parametrize("delta", [False, True])
def test_a_model_that_was_conditioned_beforehand(delta, method):
    def story():
        either = torch.maximum(coin("A", 0.3), coin("B", 0.2))
        pyro.sample("Y", dist.Delta(either)) if delta else pyro.deterministic("Y", either)

    scm = cf.SCM(pyro.condition(story, data={"Y": torch.tensor(1.0)}))
    assert scm.query("Y(A=0)", method=method).mean == pytest.approx(0.2 / 0.44)


def test_other_finite_distributions(method):
    def story():
        heads = pyro.sample("heads", dist.Binomial(3, 0.5))
        side = pyro.sample("side", dist.OneHotCategorical(logits=torch.tensor([0.0, -math.inf, 0.0])))
        never = pyro.sample("never", dist.Bernoulli(logits=-math.inf))
        pyro.deterministic("Y", heads + side @ torch.tensor([0.0, 1.0, 2.0]) + never)

    assert cf.SCM(story).query("Y(heads=0)", given={"Y": 3}, method=method).mean == pytest.approx(1.5)


def test_values_that_differ_by_rounding_are_one(method):
    def story():
        pyro.deterministic("Y", 0.1 * coin("A") + 0.2 * coin("B") + 0.3 * coin("C"))

    assert cf.SCM(story).query("C", given={"Y": 0.3}, method=method).mean == pytest.approx(0.5)
    assert cf.SCM(story).query("Y", method=method).probs[0.3] == pytest.approx(0.25)


def test_a_counter_whose_values_keep_growing():
    def story():
        total = torch.tensor(0.0)
        for at in range(120):
            total = pyro.deterministic(f"S{at}", total + coin(f"U{at}"))

    assert cf.SCM(story).query("S119(U0=1)", given={"S119": 30}, method="twin").mean == pytest.approx(30.75)


def test_a_pyro_module(method):
    class Story(PyroModule):
        def __init__(self):
            super().__init__()
            self.rate = PyroParam(torch.tensor(0.25), constraint=dist.constraints.unit_interval)

        def forward(self):
            pyro.deterministic("Y", 1 - coin("X", self.rate))

    assert cf.SCM(Story()).query("Y", method=method).mean == pytest.approx(0.75)
    assert not list(pyro.get_param_store())


own_generator = np.random.default_rng(0)
STRAY = {
    "torch": lambda: torch.rand(()),
    "numpy": lambda: np.random.rand(),
    "random": lambda: random.random(),
    "generator": lambda: own_generator.random(),
    "new generator": lambda: np.random.default_rng().random(),
    "distribution": lambda: dist.Normal(0.0, 1.0).sample(),
}


@pytest.mark.parametrize("source", STRAY)
def test_randomness_outside_a_site_is_refused(source):
    draw = STRAY[source]
    with pytest.raises(cf.ModelError, match=r"pyro\.sample"):
        cf.SCM(lambda: pyro.deterministic("Y", coin("X") + draw())).query("Y")


def twice():
    coin("X"), coin("X")


def subsampled():
    with pyro.plate("units", 10, subsample_size=3):
        coin("X")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (twice, "two sites named"),
        (subsampled, "subsamples"),
        (lambda: None, "no sites"),
        (lambda rate: coin("X", rate), "model_args"),
        (lambda: coin("X", 1.2), "'X'.*invalid"),
        (lambda: coin("X", 0.6 + 0.6 * coin("Z")), "'X'.*invalid"),
        (lambda: pyro.sample("X", dist.Normal(0.0, -1.0)), "'X'.*invalid"),
        (lambda: pyro.deterministic("X", (coin("Z") - 0.5).log()), "'X'.*not a number"),
        (lambda: pyro.sample("X", torch.distributions.Normal(0.0, 1.0)), "pyro.distributions"),
    ],
)
def test_a_faulty_model_gets_an_error_that_names_the_fault(model, message):
    with pytest.raises(cf.ModelError, match=message):
        cf.SCM(model).query("X")


def test_an_intervention_that_the_model_cannot_take(method):
    def story():
        pyro.deterministic("Y", torch.tensor([3.0, 5.0])[coin("X").long()])

    with pytest.raises(cf.ModelError, match="with 'X' set"):
        cf.SCM(story).query("Y(X=2)", method=method)
    assert cf.SCM(story).query("Y(X=X + 1)", given={"X": 0}, method=method).mean == 5


def test_a_binomial_with_a_fixed_number_of_trials_is_exact():
    def story():
        x = pyro.sample("X", dist.Bernoulli(0.5))
        pyro.sample("Y", dist.Binomial(3, 0.2 + 0.5 * x))

    answer = cf.SCM(story).query("Y(X=1)")
    assert (answer.method, answer.mean) == ("twin", pytest.approx(2.1))


def _scripted_doubling():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(2)
    return torch.jit.trace(layer, torch.ones(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        _scripted_doubling,
        lambda: lambda x: 2 * torch.Tensor(x),
        lambda: lambda x: torch.tensor([2.0 * len(torch.ones(1).repeat(x[0].long()))]),
    ],
    ids=["TorchScript", "legacy constructor", "shape"],
)
def test_an_edge_that_tracing_cannot_see(make):
    double = make()

    def story():
        pyro.sample("Y", dist.Normal(double(pyro.sample("X", dist.Bernoulli(0.5))[None])[0], 1.0))

    assert cf.SCM(story).query("Y(X=1)", given={"X": 0, "Y": 0.3}).mean == pytest.approx(2.3)


def test_constants_from_numpy_keep_a_model_batched():
    chances = np.array([0.2, 0.7])

    def story():
        x = pyro.sample("X", dist.Bernoulli(0.5))
        pyro.sample("Y", dist.Bernoulli(torch.from_numpy(chances)[x.long()] * torch.Tensor([1.0])[0]))

    assert cf.SCM(story).query("Y", method="importance", seed=0).diagnostics["num_samples"] > 1000


def test_whole_numbers_observed_at_a_continuous_site():
    def story():
        x = pyro.sample("X", dist.Bernoulli(0.5))
        pyro.sample("pressure", dist.Normal(120 - 0.4 * x, 10.0), obs=torch.tensor(131))

    assert cf.SCM(story).query("pressure(X=1)", given={"X": 0}).mean == pytest.approx(130.6)


def test_adding_in_place_to_a_value_that_is_set():
    def story():
        y = 2 * pyro.sample("X", dist.Bernoulli(0.5))
        y += pyro.sample("U", dist.Bernoulli(0.5))
        pyro.deterministic("Y", y)

    assert cf.SCM(story).query("Y(X=1)", method="enumerate").mean == 2.5
    assert set(cf.SCM(story).sample(50, do={"X": 1}, seed=0)["Y"]) == {2, 3}
