"""Add up the log densities of one run."""

from collections.abc import Mapping

import torch

from ppl_cf.inference.particles import Run
from ppl_cf.inference.problem import Problem
from ppl_cf.model.program import is_all_finite


def add_score(run: Run, problem: Problem, log_probs: Mapping[str, torch.Tensor]) -> None:
    """Record the log weight by part of the plate, how many values were impossible, and whose density was broken."""
    scores = [_by_part(problem, name, log_prob) for name, log_prob in log_probs.items()]
    zeros = torch.zeros(problem.parts, dtype=torch.float64)
    total = sum((score.sum(1) if score.shape[1] > 1 else score[:, 0] for score in scores), zeros)
    if is_all_finite(total):  # nothing is ruled out and nothing is broken
        run.log_weight, run.violation, run.culprit = total, zeros, torch.tensor(0)
        return
    table = torch.cat([zeros[:, None], *scores], dim=1)
    ruled_out = table == -torch.inf
    run.log_weight, run.violation = torch.where(ruled_out, 0.0, table).sum(1), ruled_out.sum(1).double()
    owners = torch.tensor([0, *map(problem.order.__getitem__, log_probs)])
    widths = torch.tensor([1, *(score.shape[1] for score in scores)])
    run.culprit = owners.repeat_interleave(widths)[(~(table < torch.inf)).any(0).byte().argmax()]


def _by_part(problem: Problem, name: str, log_prob: torch.Tensor) -> torch.Tensor:
    if problem.parts == 1 or name in problem.per_part:
        return log_prob.reshape(problem.parts, -1)
    # Shared out among the parts of the plate, so that it counts once.
    return (log_prob / problem.parts).reshape(1, -1).expand(problem.parts, -1)
