"""List every setting of a problem's discrete noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import ModelError, TooLargeError
from ppl_cf.inference.hidden_noise import joint_probability, same_setting
from ppl_cf.inference.particles import Particles, Run
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.running.worlds import earlier_runs
from ppl_cf.language.terms import World
from ppl_cf.progress import expect

MAX_UNITS = 2**24
_CELLS_PER_BATCH = 2**24


def unlisted_noise(problem: Problem) -> list[str]:
    """The free noise that has no finite list of values."""
    return list(dict.fromkeys(name for name, _ in problem.free_noise() if not problem.sites[name].categories))


def log2_settings(problem: Problem) -> float:
    """The base-2 logarithm of the number of settings for one group. Hidden noise may come to fewer."""
    bits = sum(math.log2(len(options)) for _, _, options in _exogenous_digits(problem))
    for name, worlds in problem.hidden.items():
        site = problem.sites[name]
        copies = (len(worlds) if problem.structure.causes(name) else 1) - (name in problem.known)
        options = site.categories if problem.structure.causes(name) else site.possible_values
        bits += copies * _elements(problem, name) * math.log2(max(options, 1))
    return bits


def every_setting(problem: Problem, bar: tqdm) -> Iterator[Particles]:
    """Each group with each setting of the exogenous sites, in batches."""
    digits = _exogenous_digits(problem)
    radices = [problem.groups, *(len(options) for _, _, options in digits)]
    total = math.prod(radices)
    growth = 2 ** log2_settings(problem) * problem.groups / total
    batch = max(int(_CELLS_PER_BATCH / problem.cells / growth), 1)
    expect(bar, total)
    for start in range(0, total, batch):
        rest, index = np.arange(start, min(start + batch, total)), {}
        for name, element, options in digits:
            if name not in index:
                index[name] = np.full((len(rest), problem.parts, _elements(problem, name)), np.nan)
            rest, digit = np.divmod(rest, len(options))
            index[name][:, :, element] = options[digit, None]
        sites = problem.sites
        chosen = {
            (name, ()): sites[name].encode(at.reshape(len(at), *sites[name].batch_shape)) for name, at in index.items()
        }
        yield Particles(rest, chosen=chosen, log_weight=np.zeros((len(rest), problem.parts)))
        bar.update(len(rest))


def _elements(problem: Problem, name: str) -> int:
    """How many of the site's elements have to be enumerated together."""
    return math.prod(problem.sites[name].batch_shape) // problem.parts


def _exogenous_digits(problem: Problem) -> list[tuple[str, int, np.ndarray]]:
    digits = []
    for name in dict.fromkeys(name for name, _ in problem.free_noise()):
        site = problem.sites[name]
        if site.probs is not None:
            probs = np.broadcast_to(site.probs, (*site.batch_shape, site.categories))
            possible = (probs != 0).reshape(problem.parts, -1, site.categories).any(axis=0)
            seen = problem.evidence.get(
                name, np.full(site.shape, np.nan) if site.observation is None else site.observation
            )
            is_open = (
                np.isnan(seen).reshape(-1, len(possible), site.categories if site.event_dim else 1).any(axis=(0, 2))
            )
            digits += [
                (name, element, np.flatnonzero(possible[element])) for element in np.flatnonzero(is_open).tolist()
            ]
    return digits


def every_response(
    problem: Problem, particles: Particles, world: World, run: Callable[[Particles], Particles]
) -> Particles:
    """Run the units, split until every site that hides its noise has a chosen response in this world.

    Each round runs the world, and splits each unit at the first site that met a new setting.
    """
    names = [name for name, worlds in problem.hidden.items() if world in worlds and problem.sites[name].categories]
    names = [name for name in names if world or name not in problem.known]
    while True:
        outcome = run(particles)
        record = outcome.runs[world]
        waiting = {name: _waiting(problem, particles, record, name, world) for name in names if name in record.setting}
        waiting = {name: elements for name, elements in waiting.items() if elements.any()}
        if not waiting:
            return outcome
        turns = [
            np.where(elements.any(axis=1), record.reached.get(name, at), np.inf)
            for at, (name, elements) in enumerate(waiting.items())
        ]
        first = np.where(np.min(turns, axis=0) < np.inf, np.argmin(turns, axis=0), -1)
        particles = _split(problem, particles, record, world, waiting, first)
        if len(particles) > (MAX_UNITS if problem.structure.batched else 4 * problem.structure.slow_runs):
            raise TooLargeError(f"Enumeration has passed {len(particles):,} settings of the noise. Use method='auto'.")


def _waiting(problem: Problem, particles: Particles, record: Run, name: str, world: World) -> np.ndarray:
    """By unit and element: the site was reached, in a setting that it has not met, and nothing is chosen yet."""
    site, setting = problem.sites[name], record.setting[name]
    waiting = ~np.isnan(setting[..., 0])
    for run in earlier_runs(problem, particles, name, world):
        waiting &= ~same_setting(setting, run.setting[name])
    decided = [particles.chosen.get((name, world))]
    if not world:
        decided += [
            problem.evidence_of(particles.group).get(name),
            None if site.observation is None else site.observation[None],
        ]
    for values in decided:
        if values is not None:
            waiting &= np.isnan(values[..., 0] if site.event_dim else values)
    return waiting.reshape(len(particles), problem.parts, -1).any(axis=1)


def _split(
    problem: Problem, particles: Particles, record: Run, world: World, waiting: dict[str, np.ndarray], first: np.ndarray
) -> Particles:
    sources, changes = [np.flatnonzero(first < 0)], []
    for at, (name, elements) in enumerate(waiting.items()):
        rows = np.flatnonzero(first == at)
        element = elements[rows].argmax(axis=1)
        chances = _chances(problem, particles, record, name, world, rows, element)
        # While noise is still to be solved for, a chance of 0 may not be final.
        kept, value = np.nonzero((chances != 0).any(axis=1) | (bool(problem.solving.stages) and not world))
        changes.append(
            (name, sum(map(len, sources)) + np.arange(len(kept)), element[kept], value, chances[kept, :, value])
        )
        sources.append(rows[kept])

    particles = particles.take(np.concatenate(sources))
    chosen, log_chance = dict(particles.chosen), np.zeros((len(particles), problem.parts))
    for name, rows, element, value, chance in changes:
        site = problem.sites[name]
        values = chosen.setdefault((name, world), np.full((len(particles), *site.shape), np.nan))
        by_element = values.reshape(
            len(particles), problem.parts, _elements(problem, name), *site.shape[len(site.batch_shape) :]
        )
        by_element[rows, :, element] = site.encode(value)[:, None]
        if world:  # in the factual world, conditioning does the scoring
            if not (chance >= 0).all(where=particles.final_log_weight[rows] > -np.inf):
                raise ModelError(
                    f"The site {name!r} has invalid probabilities under the intervention. Set milder values."
                )
            with np.errstate(divide="ignore", invalid="ignore"):
                log_chance[rows] = np.log(chance)
    return replace(particles, chosen=chosen).weighed(log_chance)


def _chances(
    problem: Problem, particles: Particles, record: Run, name: str, world: World, rows: np.ndarray, element: np.ndarray
) -> np.ndarray:
    """By unit, part of the plate and value: the chance of that response, given the site's responses so far."""
    site = problem.sites[name]
    size = site.categories

    def pick(array: np.ndarray) -> np.ndarray:
        trailing = array.shape[1 + len(site.batch_shape) :]
        return array.reshape(len(array), problem.parts, -1, *trailing)[rows, :, element][:, :, None]

    earlier = earlier_runs(problem, particles, name, world)
    settings = [pick(run.setting[name]) for run in (*earlier, record)]
    # A run that did not reach the site says nothing of its noise, just as a certain response does not.
    probs = [np.where(np.isnan(setting[..., :1]), np.eye(size)[0], setting[..., :size]) for setting in settings]
    picks = [np.nan_to_num(pick(run.response[name])) for run in earlier]
    kind = problem.kind(name)
    joint = joint_probability(kind, probs, [*picks, np.arange(size)], settings)
    total = joint.sum(axis=-1, keepdims=True)
    return joint / np.where(total > 0, total, 1)
