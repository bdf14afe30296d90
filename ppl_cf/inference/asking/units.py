"""Units whose noise is all fixed, so that each can take any number of actions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from ppl_cf.errors import ModelError
from ppl_cf.inference.evidence import check_particles
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import predict
from ppl_cf.language.shapes import fit_shape
from ppl_cf.language.terms import Term, World
from ppl_cf.model.program import Arrays

_CELLS_PER_BATCH = 2**24

# From the number of a unit and of a case, for each of some runs, to the action and the redraw for `Units.predict`.
Change = Callable[[np.ndarray, np.ndarray], tuple[Arrays, Arrays]]


@dataclass(frozen=True)
class Units:
    """Particles that fit the evidence. The methods run the model, as `Structure`'s do."""

    problem: Problem
    world: World  # every site that may be set or redrawn, with its value left open
    particles: Particles
    weights: np.ndarray  # of listed units, their probabilities; of drawn ones, 1
    steady: tuple[str, ...] = ()  # discrete sites whose noise was not listed, since nothing was seen to affect them

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def factual(self) -> Arrays:
        return self.particles.runs[FACTUAL].value

    @property
    def noise(self) -> Arrays:
        """Each site's own noise. For a site with a fixed value, only if the problem `recovers_noise` there."""
        return self.particles.runs[FACTUAL].noise

    @property
    def rows(self) -> np.ndarray:
        return self.particles.group // self.problem.draw_count

    def take(self, units: np.ndarray) -> "Units":
        """Some of the units, perhaps many times over, so that one run can try many actions."""
        return replace(self, particles=self.particles.take(units), weights=self.weights[units])

    def evaluate(self, term: Term, values: Arrays | None = None) -> np.ndarray:
        """A term that names no world, at the factual values or at predicted ones."""
        return self._with(value=values or self.factual).evaluate(term)

    def predict(self, action: Mapping[str, np.ndarray], redraw: Mapping[str, np.ndarray] | None = None) -> Arrays:
        """The sites' values under an action, and with new noise for the sites in `redraw`.

        Both have a value for each unit, or NaN to leave that unit as it is.
        """
        problem, world = self.problem, self.world
        if not world:
            return self.factual
        units = self._redrawn(redraw or {})
        action = {name: fit_shape(rows, name, problem.sites[name].shape, len(self)) for name, rows in action.items()}
        rerun = problem.scope.varying[world]
        independent = [name for name in problem.hidden if name in rerun and problem.kind(name) == "independent"]
        noise, before = units.noise, units.particles
        # Independent noise belongs to a setting of the parents, which only a run shows. Each round settles a layer.
        for _ in range(len(independent) + 1):
            after = predict(problem, before, world, action)
            settings = after.runs[world].setting
            keyed = {name: _noise_for(units.noise[name], settings[name]) for name in independent if name in settings}
            if all(np.array_equal(keyed[name], noise[name]) for name in keyed):
                break
            noise = noise | keyed
            before = units._with(noise=noise)
        check_particles(problem, after)
        for name in self.steady:
            if (np.abs(settings.get(name, np.nan) - units.particles.runs[FACTUAL].setting[name]) > 0).any():
                raise ModelError(
                    f"The site {name!r} depends on others in a way that reading the model's Python missed. Write its "
                    "mechanism with tensors."
                )
        return self.factual | after.runs[world].value

    def outcomes(self, measure: Callable[[Particles], np.ndarray], cases: int, change: Change) -> np.ndarray:
        """By unit and case, a number that is measured after each of many changes, as if they had been factual."""
        parts = []
        for runs in self.batches(len(self) * cases):
            unit, case = np.divmod(runs, cases)
            units = self.take(unit)
            parts.append(measure(units._with(value=units.predict(*change(unit, case)))))
        return np.concatenate(parts).reshape(len(self), cases)

    def batches(self, runs: int) -> Iterator[np.ndarray]:
        """The numbers up to `runs`, as many at a time as fit in memory."""
        step = max(_CELLS_PER_BATCH // self.problem.cells, 1)
        return (np.arange(start, min(start + step, runs)) for start in range(0, runs, step))

    def _with(self, **parts: Arrays) -> Particles:
        return self.particles.with_run(FACTUAL, replace(self.particles.runs[FACTUAL], **parts))

    def _redrawn(self, redraw: Mapping[str, np.ndarray]) -> "Units":
        noise, setting, replayed = dict(self.noise), dict(self.particles.runs[FACTUAL].setting), {}
        for name, new in redraw.items():
            kept = np.isnan(new.reshape(len(self), -1)[:, 0])
            noise[name] = by_unit(kept, noise[name], new)
            if name not in self.problem.scope.varying[self.world]:  # it is replayed, except where there is a gap
                replayed[name, self.world] = by_unit(kept, self.factual[name], np.nan)
            elif name in setting:  # new noise is not bound by the factual response
                setting[name] = by_unit(kept, setting[name], np.nan)
        return replace(self, particles=replace(self._with(noise=noise, setting=setting), chosen=replayed))


def by_unit(condition: np.ndarray, values: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
    """`np.where`, with a condition for each unit."""
    return np.where(condition.reshape(-1, *(1,) * (values.ndim - 1)), values, otherwise)


def _noise_for(own: np.ndarray, setting: np.ndarray) -> np.ndarray:
    """Noise that is the same whenever one unit meets one setting, and otherwise unrelated."""
    keys = np.concatenate([own.reshape(-1, 1), setting.reshape(own.size, -1).astype(np.float32)], axis=1)
    hashes = pd.util.hash_pandas_object(pd.DataFrame(keys), index=False).to_numpy()
    return normal_quantile(((hashes >> 12) + 0.5) / 2**52).reshape(own.shape)


def normal_quantile(levels: np.ndarray) -> np.ndarray:
    """By torch, since SciPy is slow to load."""
    return torch.special.ndtri(torch.as_tensor(levels)).numpy()
