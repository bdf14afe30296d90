"""Send out scouts, mix what they find into a proposal, and say whether a proposal reaches all that they found."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppl_cf.inference.sampling.noise_space import NoiseSpace, log_prior
from ppl_cf.inference.sampling.prior import StretchedPrior
from ppl_cf.inference.sampling.scouting.descent import Finds, descend
from ppl_cf.inference.sampling.scouting.patches import EDGES, Patches
from ppl_cf.inference.sampling.scouting.sight import look
from ppl_cf.model.program import ModelFailure

MISSED = "a search from the evidence's side finds a narrow part of the posterior that the draws do not cover"
_MOST_DIMENSIONS = 128
_FEWEST_SCOUTS, _MOST_SCOUTS = 16, 256
_RUNS, _SLOW_RUNS = 2**16, 2**11  # for the slices of all cases together
_FAR = 7.0  # a value rarer than this many standard deviations has a chance of 1e-12
_PRIOR_SHARE = 0.25  # of the proposal, which bounds every weight by that of plain importance sampling
_SAME_PLACE = 20.0  # a patch adds nothing where the proposal is already within this factor of it
_MATTERS = 1e-4  # a smaller share of the posterior is lost in the error bar
_ENTROPY = 0.5 * np.log(2 * np.pi * np.e)  # the log density of a usual standard normal draw, negated


def may_hide_mass(space: NoiseSpace, log_evidence: np.ndarray, draws: int) -> np.ndarray:
    """By case: whether a region too small for draws of the prior to visit could fit well enough to count."""
    if not _can_scout(space):
        return np.zeros(space.cases, dtype=bool)
    try:
        ceiling = look(space, _starts(space, _scouts(space))).ceiling.max(axis=1)
    except ModelFailure:  # it cannot run far out, which is where scouts go
        return np.zeros(space.cases, dtype=bool)
    return ~(ceiling - log_evidence < np.log(draws / 300))


def scout(space: NoiseSpace) -> "Survey | None":
    """None where there is no noise to move, or far too much of it."""
    if not _can_scout(space):
        return None
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            finds = descend(space, _starts(space, _scouts(space)))
        return Survey(space, finds, Patches.around(space, finds.points, finds.axes))
    except ModelFailure:
        return None


def _can_scout(space: NoiseSpace) -> bool:
    problem = space.problem
    most = _MOST_DIMENSIONS if problem.structure.batched else 0 if problem.solving.is_piecewise else 8
    return bool(space.active) and not space.immovable and space.dimension <= most


def _scouts(space: NoiseSpace) -> int:
    problem = space.problem
    is_quick = problem.structure.batched and not (problem.solving.is_piecewise and space.dimension > 1)
    count = (_RUNS if is_quick else _SLOW_RUNS) // (space.cases * space.dimension * len(EDGES))
    return int(np.clip(count, _FEWEST_SCOUTS if is_quick else _FEWEST_SCOUTS // 2, _MOST_SCOUTS))


def _starts(space: NoiseSpace, count: int) -> np.ndarray:
    """Draws of the prior. In a third of them one noise is anywhere in its range, so that rare values get a turn."""
    starts = space.prior(count)
    discrete = np.flatnonzero(np.repeat([space.problem.sites[name].discrete for name, _ in space.active], space.sizes))
    far = np.arange(2, count, 3)
    axes = space.rng.choice(discrete if len(discrete) else space.dimension, len(far))
    starts[:, far, axes] = space.rng.permutation(np.linspace(-_FAR, _FAR, len(far)))
    return starts


@dataclass(frozen=True)
class Survey:
    """What the scouts found. It is also a proposal: the prior, mixed with a patch for each place that it lacks."""

    space: NoiseSpace
    finds: Finds
    patches: Patches

    def misses(self, log_ratio: np.ndarray, log_evidence: np.ndarray, draws: int) -> np.ndarray:
        """By case and find: it holds a share of the posterior, and one draw there would upset an estimate.

        `log_ratio` is that of the prior's density to the proposal's at the finds.
        """
        finds, log_evidence = self.finds, log_evidence[:, None]
        # A bent ridge soon leaves the straight slices through it, so its slopes tell its mass better.
        by_slopes = finds.log_likelihood + finds.log_width + log_prior(finds.points) + self.space.dimension * _ENTROPY
        matters = np.maximum(self.patches.log_mass, by_slopes) > log_evidence + np.log(_MATTERS)
        return matters & (finds.log_likelihood + log_ratio > log_evidence + np.log(max(draws, 2000) / 20))

    @cached_property
    def _prior(self) -> StretchedPrior:
        return self.space.stretched(self.space.active)

    @cached_property
    def _mixture(self) -> tuple[Patches, np.ndarray]:
        """The heaviest patches that are not in one place, and the shares of the prior and of each of them."""
        patches, points = self.patches, self.finds.points
        covered, picks, is_used = log_prior(points), [], []
        for _ in range(max(points.shape[1] // 4, 6)):
            is_new = patches.log_density_at_centre > covered + np.log(_SAME_PLACE)
            mass = np.where(
                is_new & (patches.log_mass > patches.log_mass.max(1, keepdims=True) - 25), patches.log_mass, -np.inf
            )
            if picks and not (mass > -np.inf).any():
                break
            picks.append(mass.argmax(axis=1))
            is_used.append(mass.max(axis=1) > -np.inf)
            latest = patches.take(picks[-1][:, None]).log_density(0, points)
            covered = np.where(is_used[-1][:, None], np.logaddexp(covered, latest), covered)
        chosen = patches.take(np.stack(picks, axis=1))
        # The masses are rough, so their square roots share out the draws.
        log_mass = np.where(np.stack(is_used, axis=1), chosen.log_mass, -np.inf)
        shares = np.exp((log_mass - np.nan_to_num(log_mass.max(axis=1, keepdims=True), neginf=0.0)) / 2)
        shares = (1 - _PRIOR_SHARE) * shares / np.maximum(shares.sum(axis=1, keepdims=True), 1)
        return chosen, np.concatenate([1 - shares.sum(axis=1, keepdims=True), shares], axis=1)

    def draw(self, count: int) -> np.ndarray:
        (patches, shares), rng = self._mixture, self.space.rng
        points = self._prior.draw(self.space.cases, count, rng)
        parts = (rng.random((len(shares), count, 1)) > shares.cumsum(axis=1)[:, None, :-1]).sum(axis=-1)
        for patch in range(shares.shape[1] - 1):
            cases, draws = np.nonzero(parts == patch + 1)
            points[cases, draws] = patches.draw(patch, cases, rng)
        return points

    def log_ratio(self, points: np.ndarray) -> np.ndarray:
        """The logarithm of the prior's density over the proposal's."""
        (patches, shares), prior = self._mixture, log_prior(points)
        with np.errstate(divide="ignore"):
            log_shares = np.log(shares)[..., None]
        density = log_shares[:, 0] + prior - self._prior.log_ratio(points)
        for patch in range(shares.shape[1] - 1):
            density = np.logaddexp(density, log_shares[:, patch + 1] + patches.log_density(patch, points))
        return prior - density
