"""Stories with published answers, and the kinds of fault that other libraries have had."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf
from ppl_cf.models.crow import crow
from ppl_cf.models.feeder import feeder
from ppl_cf.models.feeder_no_window import feeder_no_window
from ppl_cf.models.mediation import mediation
from ppl_cf.models.stones import stones
from ppl_cf.queries import ate, ett, nde, nie, pn, pns, ps


@pytest.fixture(params=["twin", "enumerate"])
def method(request):
    return request.param


def coin(name, p=0.5):
    return pyro.sample(name, dist.Bernoulli(p))


def network(**nodes):
    """Binary sites that hide their noise, from (parents, P(1) by their values)."""

    def model():
        values = {}
        for name, (parents, table) in nodes.items():
            values[name] = coin(name, torch.tensor(table)[tuple(values[parent].long() for parent in parents)])

    return model


def matching_coins():
    pyro.deterministic("Y", coin("X") == coin("U"))


def idle_cause():
    coin("X")
    pyro.deterministic("Y", coin("U"))


def eye_doctor():
    treated, rare = coin("T"), coin("N", 0.01)
    pyro.deterministic("B", treated * rare + (1 - treated) * (1 - rare))


def either():
    pyro.deterministic("Y", torch.maximum(coin("A", 0.3), coin("B", 0.2)))


def shared_parent():
    x, w = coin("X"), coin("W")
    pyro.deterministic("Y", pyro.deterministic("M", x * w) * w)


def bastet_and_crow():
    cf.response_function("B", [cf.response_function("C", [], [0.4, 0.6])], [0.2, 0.5, 0.2, 0.1])


def three_values():
    pyro.sample("Y", dist.Categorical(torch.tensor([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])[coin("X").long()]))


ness = network(C=("", 0.5), X=("C", [0.2, 0.8]), Y=("XC", [[0.7, 0.1], [0.3, 0.4]]))
proxy = network(C=("", 0.5), X=("C", [0.2, 0.7]), R=("C", [0.1, 0.6]), Y=("XR", [[0.1, 0.4], [0.5, 0.9]]))
pair = network(A=("", 0.3), B=("A", [0.2, 0.9]))

CASES = [
    (feeder_no_window, "L == 0", "B == 0", 1),
    (feeder_no_window, "D == 0", "L == 0", 1),
    (feeder_no_window, "B == 1", "O == 1", 1),
    (feeder_no_window, "L(B=1) and not O(B=1)", "D == 0", 1),
    (feeder_no_window, "L(B=0)", "L", 1),
    (feeder, "L(O=0)", {"L": 1}, 1),
    (bastet_and_crow, "B(C=1)", {"C": 0, "B": 0}, 0.5 / 0.7),
    (crow, "C == 0", {"B": 0}, 0.86607143),
    (crow, "O(B=1)", {"B": 0}, 0.83616071),
    (crow, "W(B=1)", {"B": 0}, 0.79435268),
    (crow, "B == 0", None, 0.448),
    (crow, "W", {"B": 1}, (0.54 * 0.1 + 0.012 * 0.95) * 0.95 / 0.552),
    (matching_coins, pn("X", "Y"), None, 1),
    (matching_coins, ps("X", "Y"), None, 1),
    (matching_coins, pns("X", "Y"), None, 0.5),
    (idle_cause, pn("X", "Y"), None, 0),
    (idle_cause, ps("X", "Y"), None, 0),
    (idle_cause, pns("X", "Y"), None, 0),
    (eye_doctor, "B(T=0)", {"T": 1, "B": 1}, 0),
    (eye_doctor, "B(T=0)", None, 0.99),
    (mediation, nde("X", "M", "Y"), None, 0.32),
    (mediation, nie("X", "M", "Y"), None, 0.035),
    (mediation, ate("X", "Y"), None, 0.46),
    (stones, "Y(ST=0)", {"ST": 1, "BT": 1}, 1),
    (stones, "Y(ST=0, BH=BH)", {"ST": 1, "BT": 1}, 0),
    (ness, "Y(X=0)", None, 0.40),
    (ness, "Y(X=1)", None, 0.35),
    (ness, "Y", {"X": 0}, 0.58),
    (ness, "Y", {"X": 1}, 0.38),
    (ness, ett("X", "Y"), None, 0.38 - (0.2 * 0.7 + 0.8 * 0.1)),
    (ness, "Y(X=1)", {"X": 1, "Y": 1}, 1),
    (either, "A", {"Y": 1}, 0.3 / 0.44),
    (either, "Y(A=0)", {"Y": 1}, 0.2 / 0.44),
    (shared_parent, ate("X", "Y"), None, 0.5),
    (proxy, "Y(X=1)", {"R": 1}, 0.9),
    (pair, "A(B=1)", None, 0.3),
    (pair, "A(B=0)", {"B": 1}, 27 / 41),
]


@pytest.mark.parametrize(("model", "target", "given", "expected"), CASES)
def test_known_answer(model, target, given, expected, method):
    answer = cf.SCM(model).query(target, given=given, method=method)
    assert answer.mean == pytest.approx(expected, abs=1e-8)
    assert (answer.method, answer.mcse, answer.assumptions) == (method, 0, [])


@pytest.mark.parametrize(("p", "q"), [(0.5, 0.5), (0.1, 0.8), (0.99, 1e-6), (0, 0.3), (1e-12, 1e-12)])
def test_feeder_formula(p, q, method):
    answer = cf.SCM(feeder, model_kwargs={"p": float(p), "q": q}).query("L(B=0) == 0", given="L == 1", method=method)
    assert answer.mean == pytest.approx(q * (1 - p) / (p + q - p * q), rel=1e-9)
    assert answer.diagnostics["evidence_probability"] == pytest.approx(p + q - p * q, rel=1e-9)


@pytest.mark.parametrize("any_method", ["auto", "twin", "enumerate", "importance", "mcmc", "svi"])
def test_impossible_evidence_raises(any_method):
    with pytest.raises(cf.ImpossibleEvidenceError):
        cf.SCM(feeder, model_args=(0.0, 0.0)).query("L(B=0)", given={"L": 1}, method=any_method, num_samples=100)


@pytest.mark.parametrize(
    "given", [{"B": 7}, {"B": 0.5}, "B == 0 and B == 1", "W > 1", {"r_B": 3}, {"r_B": 9}, "B(B=1) == 0"]
)
def test_values_that_never_occur_are_impossible(given, method):
    with pytest.raises(cf.ImpossibleEvidenceError):
        cf.SCM(crow).query("W", given=given, method=method)


@pytest.mark.parametrize(
    "arguments", [{"target": "Dose"}, {"target": "dose", "do": {"Dose": 1}}, {"target": "dose", "given": {"Dose": 1}}]
)
def test_unknown_name_gets_a_suggestion(arguments):
    with pytest.raises(cf.QueryError, match="Did you mean 'dose'"):
        cf.SCM(lambda: coin("dose")).query(**arguments)


@pytest.mark.parametrize("any_method", ["twin", "enumerate", "importance", "mcmc"])
def test_no_assumption_is_made_in_silence(any_method):
    with pytest.raises(cf.UndeterminedError, match=r"'Y'.*noise=.*\.bounds"):
        cf.SCM(three_values).query("Y(X=1)", given={"X": 0, "Y": 0}, method=any_method, num_samples=200)


def test_an_assumption_is_listed(method):
    answer = cf.SCM(three_values, noise={"Y": "monotone"}).query("Y(X=1)", given={"X": 0, "Y": 0}, method=method)
    assert answer.probs.tolist() == pytest.approx([0.4, 0.6, 0])
    assert "monotone" in answer.assumptions[0]
    assert answer.assumptions[0] in repr(answer)


@pytest.mark.parametrize("noise", [None, "monotone", "gumbel", "independent"])
def test_consistency_under_any_noise(noise, method):
    assert cf.SCM(three_values, noise=noise).query("Y(X=1)", given={"X": 1, "Y": 1}, method=method).probs[1] == 1


def test_equal_probabilities_do_not_mean_equal_responses(method):
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(network(X=("", 0.5), Y=("X", [0.5, 0.5]))).query(pns("X", "Y"), method=method)


def test_a_certain_response_needs_no_assumption(method):
    scm = cf.SCM(network(X=("", 0.5), Y=("X", [0.0, 0.6])))
    assert scm.query("Y(X=1)", given={"X": 0, "Y": 0}, method=method).mean == pytest.approx(0.6)


def test_a_response_that_cannot_matter_needs_no_assumption(method):
    scm = cf.SCM(network(X=("", 0.5), A=("", 0.5), M=("X", [0.3, 0.6]), Y=("AM", [[0.0, 0.0], [0.0, 1.0]])))
    assert scm.query("Y(X=1)", given={"X": 0, "M": 1, "A": 0}, method=method).mean == 0


def test_a_difference_has_a_mean_but_no_distribution(method):
    answer = cf.SCM(mediation).query("Y(X=1) - Y(X=0)", method=method)
    assert "only the mean" in repr(answer)
    for part in (lambda: answer.probs, lambda: answer.std, answer.interval):
        with pytest.raises(cf.UndeterminedError):
            part()


def test_shifts_policies_and_values_beyond_the_natural(method):
    def story():
        x = pyro.deterministic("X", coin("U", 0.25) + coin("Z"))
        pyro.deterministic("Y", x**2)

    scm = cf.SCM(story)
    assert scm.query("Y(X=X + 1)", method=method).mean == pytest.approx(0.375 * 1 + 0.5 * 4 + 0.125 * 9)
    assert scm.query("Y(X=Z > 0)", method=method).mean == pytest.approx(0.5)
    assert scm.query("Y", do={"X": 2.5}, method=method).mean == 6.25
    assert scm.query("Y(U=-3)", given={"Z": 1}, method=method).mean == 4


def test_factors_that_would_underflow(method):
    def story():
        x = coin("X", 0.25)
        pyro.factor("for", -2000 * x)
        pyro.factor("against", -2000 * (1 - x) + math.log(2) * x)

    assert cf.SCM(story).query("X", method=method).mean == pytest.approx(0.4)
