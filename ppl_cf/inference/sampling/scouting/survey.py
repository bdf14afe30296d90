"""Send out scouts, mix what they find into a proposal, and say whether a proposal reaches all that they found."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppl_cf.inference.sampling.noise_space import NoiseSpace, log_prior
from ppl_cf.inference.sampling.prior import StretchedPrior
from ppl_cf.inference.sampling.scouting.descent import Finds, descend
from ppl_cf.inference.sampling.scouting.patches import RUNS_PER_SLICE, Patches
from ppl_cf.inference.sampling.scouting.sight import look
from ppl_cf.inference.solving.roots import TooManyRoots
from ppl_cf.model.program import ModelFailure

MISSED = "a search from the evidence's side finds a narrow part of the posterior that the draws do not cover"
_MOST_DIMENSIONS, _MOST_SLOW_DIMENSIONS = 128, 6
_FEWEST_SCOUTS, _MOST_SCOUTS = 16, 128
_RUNS = 2**17  # for the slices of all cases together, unless that leaves too few scouts
_RUNS_PER_ROUND = 2**10  # of the scouts' descent
_PRIOR_SHARE = 0.25  # of the proposal, which bounds every weight by that of plain importance sampling
_SAME_PLACE = 20.0  # a patch adds nothing where the proposal is already within this factor of it
FEW_VISITS = 5
_SMALL_SHARE = 0.01
_MATTERS = 1e-4  # a smaller share of the posterior is lost in the error bar


def may_hide_mass(space: NoiseSpace, log_evidence: np.ndarray, draws: int, harmless: np.ndarray | float) -> np.ndarray:
    """By case: whether a region too small for draws of the prior to visit could hold more than a `harmless` share."""
    if can_scout(space):
        try:
            ceiling = look(space, _starts(space)).ceiling.max(axis=1)
            return ~(ceiling - log_evidence - np.log(draws) < np.log(harmless))
        except ModelFailure:  # it cannot run far out, which is where scouts go
            pass
    return np.zeros(space.cases, dtype=bool)


def scout(space: NoiseSpace, is_enough: Callable[[Finds], bool] = lambda _: False) -> "Survey | None":
    """None where there is no noise to move, or far too much of it, or the scouts' first report `is_enough`."""
    if not can_scout(space):
        return None
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            finds = descend(space, _starts(space))
        if is_enough(finds):
            return None
        # Slices are dear, so they are cut through the best finds, and through some of the others by chance.
        count = int(np.clip(_RUNS // (space.cases * space.dimension * RUNS_PER_SLICE), 6, _MOST_SCOUTS))
        count = count if _is_quick(space) else 3
        lots = space.rng.random(finds.log_mass.shape) + (-finds.log_mass).argsort(axis=1).argsort(axis=1).clip(
            max=count // 3
        )
        own = np.arange(space.cases)[:, None], lots.argsort(axis=1)[:, :count]
        return Survey(space, finds, Patches.around(space, finds.points[own], finds.axes[own]))
    except (ModelFailure, TooManyRoots):
        return None


def is_missed(log_mass: np.ndarray, log_weight: np.ndarray, log_evidence: np.ndarray, draws: int) -> np.ndarray:
    """By case and point: it holds a share of the posterior, and draws there are too few or would weigh too much."""
    with np.errstate(invalid="ignore"):
        share, weight = (each - log_evidence[:, None] for each in (log_mass, log_weight))
        is_seldom = (log_mass - log_weight + np.log(draws) < np.log(FEW_VISITS)) & (weight > np.log(FEW_VISITS))
    return (share > np.log(_MATTERS)) & (is_seldom | (weight > np.log(max(draws, 2000) / 20)))


def can_scout(space: NoiseSpace) -> bool:
    problem = space.problem
    most = (
        _MOST_DIMENSIONS if problem.structure.batched else 0 if problem.solving.is_piecewise else _MOST_SLOW_DIMENSIONS
    )
    if problem.solving.is_piecewise and problem.scored <= problem.solving.targets.keys() and not problem.events:
        return False  # the search for roots has looked from the side of all the evidence that there is
    return bool(space.active) and not space.immovable and space.dimension <= most


def _is_quick(space: NoiseSpace) -> bool:
    return space.problem.structure.batched and not (space.problem.solving.is_piecewise and space.dimension > 1)


def _starts(space: NoiseSpace) -> np.ndarray:
    """Half of them are draws of the prior. In the rest, rare values of discrete sites are as likely as any."""
    count = _RUNS_PER_ROUND // (space.cases * (2 * space.dimension + 1)) if _is_quick(space) else 0
    count = int(np.clip(count, _FEWEST_SCOUTS, _MOST_SCOUTS))
    starts = space.prior(count)
    for axis, cells in enumerate(space.cells_of(space.active)):
        if cells is not None:
            starts[:, count // 2 :, axis] = cells.draw_evenly((space.cases, count - count // 2), space.rng)
    return starts


@dataclass(frozen=True)
class Survey:
    """What the scouts found. It is also a proposal: the prior, mixed with a patch for each place that it lacks."""

    space: NoiseSpace
    finds: Finds
    patches: Patches

    @cached_property
    def log_likelihood(self) -> np.ndarray:
        """At the finds, and then at the patches' peaks."""
        return np.concatenate([self.finds.log_likelihood, self.patches.log_likelihood], axis=1)

    def missed(self, log_evidence: np.ndarray, draws: int, by_prior: bool = False) -> np.ndarray:
        """Which of those places draws of this proposal miss, or those of the prior."""
        points = np.concatenate([self.finds.points, self.patches.peaks], axis=1)
        at_finds = np.where(self.finds.is_beside_guard, -np.inf, self.finds.log_mass)
        log_weight = self.log_likelihood + (0 if by_prior else self.log_ratio(points))
        return is_missed(np.concatenate([at_finds, self.patches.log_mass], axis=1), log_weight, log_evidence, draws)

    @cached_property
    def _prior(self) -> StretchedPrior:
        return self.space.stretched(self.space.active)

    @cached_property
    def _mixture(self) -> tuple[Patches, np.ndarray]:
        """The heaviest patches in different places, centred ones first; and the shares of the prior and of each."""
        patches = self.patches
        # A patch through a rare region may peak in the bulk, so a centre that fits well stands for it.
        peaks = np.where(patches.is_centred[..., None], patches.centres, patches.peaks)
        densities = np.stack([patches.log_density(patch, peaks) for patch in range(peaks.shape[1])], axis=1)
        own, covered = np.einsum("cpp->cp", densities), log_prior(peaks)
        picks: list[np.ndarray] = []
        masses: list[np.ndarray] = []
        is_heavy = patches.log_mass > patches.log_mass.max(axis=1, keepdims=True) + 2 * np.log(_MATTERS)
        for _ in range(peaks.shape[1]):
            mass = np.where(is_heavy & (own > covered + np.log(_SAME_PLACE)), patches.log_mass, -np.inf)
            if not picks and self.space.problem.parts > 1:
                mass = patches.log_mass  # a plate fails with its worst part, so the prior alone is not enough
            if picks and not (mass > -np.inf).any():
                break
            picks.append((mass + np.where(patches.is_centred, 0, 2 * np.log(_MATTERS))).argmax(axis=1))
            masses.append(mass[np.arange(len(mass)), picks[-1]])
            latest = densities[np.arange(len(mass)), picks[-1]]
            covered = np.where(masses[-1][:, None] > -np.inf, np.logaddexp(covered, latest), covered)
        # The masses are rough, so their square roots share out the draws.
        shares = np.exp((np.stack(masses, axis=1) - np.nan_to_num(np.max(masses, axis=0), neginf=0.0)[:, None]) / 2)
        shares = (1 - _PRIOR_SHARE) * shares / np.maximum(shares.sum(axis=1, keepdims=True), 1)
        return patches.take(np.stack(picks, axis=1)), np.column_stack([1 - shares.sum(axis=1), shares])

    @property
    def may_be_bent(self) -> bool:
        """Whether it takes several patches, as a ridge that bends does."""
        return bool(((self._mixture[1][:, 1:] > _SMALL_SHARE).sum(axis=1) > 2).any())

    def draw(self, count: int) -> np.ndarray:
        (patches, shares), rng = self._mixture, self.space.rng
        points = self._prior.draw(self.space.cases, count, rng)
        parts = (rng.random((len(shares), count, 1)) > shares.cumsum(axis=1)[:, None, :-1]).sum(axis=-1)
        for patch in range(shares.shape[1] - 1):
            wanted = (parts == patch + 1).sum(axis=1, keepdims=True)
            points[parts == patch + 1] = patches.draw(patch, wanted.max(), rng)[np.arange(wanted.max()) < wanted]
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
