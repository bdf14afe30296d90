"""What all samplers share: how many draws to take, how many must count, and chunks of groups that fit in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import TooLargeError
from ppl_cf.inference.estimate import Estimate, merge
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.solving.preparation import with_own_noise_summed_out
from ppl_cf.inference.task import Plan, Request, Task
from ppl_cf.progress import expect

ENOUGH_ESS = 400  # the error of a mean is then a twentieth of the spread
MAX_POINTS = 2**26  # half a gigabyte, of which weighing makes several copies
_POINTS_PER_CHUNK = 2**23
_USUAL_NOISE = 2**23  # numbers for one case: where nothing is weighed, a large model gets fewer draws
_MANY_DRAWS = 16  # of the posterior, whose answers are then pooled
_MANY_CASES = 64  # past this, rows are seldom read one by one, so each gets fewer draws


@dataclass(frozen=True)
class Budget:
    """The draws for one task."""

    problem: Problem
    request: Request
    rng: np.random.Generator

    @classmethod
    def of(cls, task: Task) -> "Budget":
        problem = with_own_noise_summed_out(task.problem_with_also)
        return cls(problem, task.request, np.random.default_rng(task.request.seed))

    @cached_property
    def whole(self) -> NoiseSpace:
        return NoiseSpace(self.problem, np.arange(self.problem.groups), self.rng)

    @property
    def draws(self) -> int:
        if self.request.num_samples:
            return self.request.num_samples
        if self.whole.cases > _MANY_CASES**2 and not self.whole.active:
            return 512 // self._pooled  # each of them counts in full
        if not self.problem.structure.batched:
            return 1_000
        # A search for roots takes hundreds of runs for each draw, unless all the draws share it.
        is_dear = self.problem.solving.is_piecewise and self.whole.dimension > 1
        is_many = self.whole.cases > _MANY_CASES or self.problem.draw_count > _MANY_DRAWS
        usual = 16_384 if not (is_many or is_dear) else 2_048 // self._pooled
        if self.whole.active:
            return usual
        noises = sum(math.prod(self.problem.noise_shape(name)) for name, _ in self.whole.passive) // self.problem.parts
        return min(usual, max(_USUAL_NOISE // max(noises, 1), 1_000))

    @property
    def _pooled(self) -> int:
        """A row's answer pools its posterior draws, so in a table each needs fewer. Weighing too few would bias it."""
        if self.problem.question.rows == 1 or self.request.num_samples or not self.problem.structure.batched:
            return 1
        return min(self.problem.draw_count, 4 if self.whole.active else 32) if self.whole.cases > _MANY_CASES else 1

    @property
    def least_ess(self) -> float:
        """Whoever names both the method and the number of draws is shown a rougher answer."""
        count = self.request.num_samples
        return ENOUGH_ESS / self._pooled if self.request.method == "auto" or count is None else min(50, count / 10)

    @property
    def width(self) -> int:
        """The numbers in one draw of one group."""
        return self.problem.parts * (self.whole.dimension + 4)

    def plan(self, run: Callable[[np.ndarray, tqdm], Estimate]) -> Plan:
        summary = f"{self.draws:,} draws, or more if its diagnostics ask, of {sum(self.whole.sizes):,} noises"
        return Plan(run, summary, self.draws, self.draws * self.width)

    def in_chunks(
        self, groups: np.ndarray, draws: int, sampler: Callable[[NoiseSpace, int], Estimate], bar: tqdm
    ) -> Estimate:
        """Run a sampler for some groups."""
        if draws * self.width > MAX_POINTS:
            raise TooLargeError(
                f"{draws:,} draws of {self.width:,} numbers each would not fit in memory. Ask for fewer with "
                "num_samples."
            )
        step, parts = max(_POINTS_PER_CHUNK // (draws * self.width), 1), []
        expect(bar, -(-len(groups) // step))
        for start in range(0, len(groups), step):
            places = np.arange(start, min(start + step, len(groups)))
            estimate = sampler(NoiseSpace(self.problem, groups[places], self.rng), draws)
            if self.request.keep:
                estimate = estimate.resampled(self.request.keep, self.rng)
            elif self.whole.cases > _MANY_CASES:
                estimate = estimate.compact()
            parts.append((places, estimate))
            bar.update()
        return replace(merge(parts, len(groups)), assumptions=self.problem.assumptions())
