"""Line sampling, for a thin ridge that bends away from every straight patch.

All of the noise but one direction is drawn from the prior. Along that direction the posterior is sliced, and the draw
is made from its own slice, so it lands on the ridge wherever its line crosses it.
"""

from typing import NamedTuple

import numpy as np

from ppl_cf.inference.sampling.noise_space import NoiseSpace, log_prior
from ppl_cf.inference.sampling.scouting.patches import Slices
from ppl_cf.inference.sampling.scouting.survey import Survey, is_missed

LINES = 4096
_MOST_CASES, _MOST_DIMENSIONS = 4, 12  # each line takes some hundreds of runs


class Lines(NamedTuple):
    space: NoiseSpace
    direction: np.ndarray  # by case

    @classmethod
    def across(cls, survey: Survey) -> "Lines | None":
        """In the direction in which the scouts' finds are narrowest, on the whole. None if that would take long."""
        space, finds, problem = survey.space, survey.finds, survey.space.problem
        is_small = space.cases <= _MOST_CASES and 1 < space.dimension <= _MOST_DIMENSIONS
        if not (is_small and problem.structure.batched) or problem.solving.is_piecewise:
            return None
        shares = np.nan_to_num(np.exp(finds.log_mass - finds.log_mass.max(axis=1, keepdims=True)))
        normals = finds.axes[:, :, 0]
        return cls(space, np.linalg.eigh((shares[..., None] * normals).mT @ normals)[1][..., -1])

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points, and the logarithm of the prior's density over the proposal's."""
        feet, slices = self._through(self.space.prior(count))
        offsets, log_density = (each[..., 0] for each in slices.draw_one(self.space.rng))
        return feet + offsets[..., None] * self.direction[:, None], log_prior(offsets[..., None]) - log_density

    def missed(self, survey: Survey, log_evidence: np.ndarray, count: int) -> np.ndarray:
        """Which of the scouts' patches lie on lines too rare to be drawn, as those in a rare branch do."""
        feet, slices = self._through(survey.patches.peaks)
        log_weight = slices.log_area[..., 0] - log_prior(feet) + log_prior(np.zeros(1))
        return is_missed(survey.patches.log_mass, log_weight, log_evidence, count)

    def _through(self, points: np.ndarray) -> tuple[np.ndarray, Slices]:
        direction = self.direction[:, None]
        feet = points - (points * direction).sum(axis=-1, keepdims=True) * direction
        return feet, Slices.of(self.space, feet, np.broadcast_to(direction, feet.shape)[:, :, None])
