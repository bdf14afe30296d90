"""On random stories, a policy is the nested world that it stands for, and a column is its rows asked one by one."""

import numpy as np
import pandas as pd
import pytest
from random_stories import random_hidden_story

import ppl_cf as cf


@pytest.mark.parametrize("noise", ["monotone", "gumbel", "independent"])
@pytest.mark.parametrize("seed", range(4))
def test_policies_and_columns(seed, noise):
    scm = cf.SCM(random_hidden_story(np.random.default_rng(seed), noise).model, noise=noise)
    unit = scm.sample(1, seed=seed).iloc[0]
    *_, read, acted, last = unit.index
    given, earlier = {last: unit[last]}, "" if read == "V0" else "(V0=1)"
    truth = scm.query(f"{last}({acted}={read}{earlier} > 0{', V0=1' * bool(earlier)})", given=given).mean
    do = {acted: cf.policy(lambda v: v > 0, read)} | ({"V0": 1} if earlier else {})
    for method in ("twin", "enumerate"):
        assert scm.query(last, do=do, given=given, method=method).mean == pytest.approx(truth)
    drawn = scm.sample(4000, do, seed, given=given)[last]
    assert abs(drawn.mean() - truth) < 4 * drawn.sem() + 4 / len(drawn)

    by_row = scm.query(last, do={"V1": [0, 1]}, given=pd.DataFrame([given] * 2)).mean
    one_by_one = scm.query([f"{last}(V1=0)", f"{last}(V1=1)"], given=given)
    assert by_row.tolist() == pytest.approx([answer.mean for answer in one_by_one])
