"""A solve that was interrupted or left undecided proves nothing."""

import pyscipopt
import pytest
from scipy.optimize import OptimizeResult
from study.true_models import GRAPHS, TrueModel

import ppl_cf as cf

PNS = cf.queries.pns("X", "Y")


def study_of(graph):
    model = TrueModel(*GRAPHS[graph], seed=1)
    return cf.Study(model.graph, model.table(), weights="n")


def report(monkeypatch, status):
    class Model(pyscipopt.Model):
        def getStatus(self):
            return status

        def getDualbound(self):
            return 1e20

    monkeypatch.setattr(pyscipopt, "Model", Model)


@pytest.mark.parametrize("status", ["unknown", "infeasible", "unbounded", "inforunbd"])
def test_an_undecided_global_solve_leaves_the_widest_bounds(monkeypatch, status):
    report(monkeypatch, status)
    bounds = study_of("mediation").bounds(PNS)
    assert (bounds.lower, bounds.upper, bounds.sharp) == (0, 1, False)


def test_ctrl_c_in_the_global_solver_stops_the_query(monkeypatch):
    report(monkeypatch, "userinterrupt")
    with pytest.raises(KeyboardInterrupt):
        study_of("mediation").bounds(PNS)


@pytest.mark.parametrize("status", [1, 2, 3, 4])
def test_a_failed_linear_programme_refutes_nothing(monkeypatch, status):
    failure = OptimizeResult(status=status, x=None, message="(HiGHS Status 2: Model error)")
    monkeypatch.setattr("ppl_cf.bounds.linear.linprog", lambda *_, **__: failure)
    with pytest.raises(cf.ConvergenceError, match="Model error"):
        study_of("instrument").bounds(PNS)
