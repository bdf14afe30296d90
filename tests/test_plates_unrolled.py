"""A random story in a plate must answer as the same story written out with one site for each element."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf

SIZE = 2


def random_story(rng):
    """Both forms of a story. Sites are noise, hide their noise, or are computed; the model may observe part of one."""
    kinds = ["noise", *rng.choice(["noise", "hidden", "hidden", "computed"], 3)]
    tables = torch.tensor(rng.dirichlet([1, 1, 1], (4, 3, 3, 2)))
    parents = [rng.integers(max(at, 1), size=2) for at in range(4)]
    is_shared, is_summed, masked = rng.random() < 0.4, rng.random() < 0.4, rng.integers(10)
    masked = masked if masked < 4 and kinds[masked] != "computed" else None

    def chain(suffix, shared, keep):
        values = []
        for at, kind in enumerate(kinds):
            first, second = (values[parent] for parent in parents[at]) if kind != "noise" else (0, 0)
            if kind == "computed":
                values.append(pyro.deterministic(f"v{at}{suffix}", (first + 2 * second + shared) % 3, event_dim=0))
                continue
            law = dist.Categorical(tables[at][first, second, shared if kind == "hidden" else 0])
            if at != masked or keep is False:
                values.append(pyro.sample(f"v{at}{suffix}", law))
            elif keep is True:
                values.append(pyro.sample(f"v{at}{suffix}", law, obs=torch.tensor(1)))
            else:
                seen = torch.where(keep, 1.0, torch.nan)
                values.append(pyro.sample(f"v{at}{suffix}", law.expand([SIZE]).mask(keep), obs=seen).long())
        return values[-1]

    def model(plated):
        shared = pyro.sample("shared", dist.Bernoulli(0.4)).long() if is_shared else 0
        if plated:
            with pyro.plate("plate", SIZE):
                last = chain("", shared, torch.arange(SIZE) == 0)
        else:
            last = torch.stack([chain(f"_{element}", shared, element == 0) for element in range(SIZE)])
        pyro.deterministic("total", last.sum())

    return model, is_summed


@pytest.mark.parametrize("seed", range(100, 160))
def test_a_plate_answers_as_its_elements_do(seed):
    rng = np.random.default_rng(seed)
    (model, is_summed), noise = random_story(rng), ["monotone", "gumbel", "independent"][seed % 3]
    plated, unrolled = (cf.SCM(model, model_args=(form,), noise=noise) for form in (True, False))
    row, cause, setting = unrolled.sample(1, seed=seed).iloc[0], rng.integers(3), rng.integers(3, size=SIZE)
    seen = {name: row[name] for name in row.index if name[0] == "v" and rng.random() < 0.35}
    given = {name[:2]: [seen.get(f"{name[:2]}_{element}", np.nan) for element in range(SIZE)] for name in seen}
    action = {f"v{cause}_{element}": value for element, value in enumerate(setting)}
    targets = ["total"] if is_summed else [f"v3_{element}" for element in range(SIZE)]

    def ask(method):
        return plated.query(
            "total" if is_summed else "v3", do={f"v{cause}": setting}, given=given, method=method, seed=0
        )

    try:
        expected = [unrolled.query(target, do=action, given=seen) for target in targets]
    except cf.ImpossibleEvidenceError:  # the row contradicts what the model itself observes
        with pytest.raises(cf.ImpossibleEvidenceError):
            ask("enumerate")
        return
    exact, sampled, means = ask("enumerate"), ask("importance"), [answer.mean for answer in expected]
    np.testing.assert_allclose(np.ravel(exact.mean), means, atol=1e-9)
    assert exact.diagnostics["log_evidence"] == pytest.approx(expected[0].diagnostics["log_evidence"], abs=1e-9)
    assert np.all(np.abs(sampled.mean - np.squeeze(means)) <= 4 * sampled.mcse)
