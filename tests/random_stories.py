"""Random discrete stories, each as a Pyro model and as plain Python that shares no code with the library."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch


@dataclass
class Story:
    """Noises with their probabilities, and variables as (inputs, table of values)."""

    noises: dict
    variables: dict
    sizes: dict

    def model(self):
        values = {name: pyro.sample(name, dist.Categorical(torch.tensor(probs))) for name, probs in self.noises.items()}
        for name, (inputs, table) in self.variables.items():
            values[name] = pyro.deterministic(name, torch.tensor(table)[tuple(values[each] for each in inputs)])

    def python_model(self):
        values = {
            name: int(pyro.sample(name, dist.Categorical(torch.tensor(probs)))) for name, probs in self.noises.items()
        }
        for name, (inputs, table) in self.variables.items():
            values[name] = int(pyro.deterministic(name, torch.tensor(table[tuple(values[each] for each in inputs)])))

    def units(self):
        for setting in itertools.product(*(range(len(probs)) for probs in self.noises.values())):
            noise = dict(zip(self.noises, setting, strict=True))
            yield math.prod(self.noises[name][value] for name, value in noise.items()), noise

    def solve(self, noise, action):
        values = dict(noise)
        for name, (inputs, table) in self.variables.items():
            values[name] = action[name] if name in action else int(table[tuple(values[each] for each in inputs)])
        return values


@dataclass
class HiddenStory:
    """Variables as (parents, table of probabilities), with the noise that `kind` implies written out by hand."""

    variables: dict
    sizes: dict
    kind: str

    def model(self):
        values = {}
        for name, (parents, table) in self.variables.items():
            values[name] = pyro.sample(
                name, dist.Categorical(torch.tensor(table)[tuple(values[each] for each in parents)])
            )

    def python_model(self):
        values = {}
        for name, (parents, table) in self.variables.items():
            values[name] = int(
                pyro.sample(name, dist.Categorical(torch.tensor(table[tuple(values[each] for each in parents)])))
            )

    def responses(self, table):
        """Each response function, as a table of values, with its probability."""
        rows = table.reshape(-1, table.shape[-1])
        if self.kind == "monotone":
            cuts = np.unique(np.append(rows.cumsum(axis=1).round(14), 0))
            options = [
                (high - low, (rows.cumsum(axis=1) < (low + high) / 2).sum(axis=1))
                for low, high in itertools.pairwise(cuts)
            ]
        else:
            functions = itertools.product(range(rows.shape[1]), repeat=len(rows))
            options = [(rows[np.arange(len(rows)), function].prod(), np.array(function)) for function in functions]
        return [(chance, function.reshape(table.shape[:-1])) for chance, function in options if chance > 0]

    def units(self):
        for picks in itertools.product(*(self.responses(table) for _, table in self.variables.values())):
            yield (
                math.prod(chance for chance, _ in picks),
                dict(zip(self.variables, (function for _, function in picks), strict=True)),
            )

    def solve(self, noise, action):
        values = {}
        for name, (parents, _) in self.variables.items():
            values[name] = action[name] if name in action else int(noise[name][tuple(values[each] for each in parents)])
        return values


def random_story(rng, variables=5, noises=4):
    sizes = {f"U{at}": int(rng.integers(2, 5)) for at in range(noises)}
    story = Story({name: _probabilities(rng, (size,)) for name, size in sizes.items()}, {}, sizes)
    for at in range(variables):
        inputs = _some(rng, list(story.variables), 0, 3) + _some(rng, list(story.noises), 1, 2)
        sizes[f"V{at}"] = size = int(rng.integers(2, 5))
        story.variables[f"V{at}"] = inputs, rng.integers(size, size=[sizes[each] for each in inputs])
    return story


def random_hidden_story(rng, kind):
    story = HiddenStory({}, {}, kind)
    for at in range(4 if kind == "monotone" else 3):
        parents = _some(rng, list(story.variables), 1, 2)
        story.sizes[f"V{at}"] = size = int(rng.integers(2, 4)) if kind == "monotone" or at == 2 else 2
        story.variables[f"V{at}"] = parents, _probabilities(rng, (*(story.sizes[each] for each in parents), size))
    return story


def _probabilities(rng, shape):
    weights = rng.uniform(0.2, 1, shape) * (rng.random(shape) > 0.1)
    weights[..., 0] += weights.sum(axis=-1) == 0
    return weights / weights.sum(axis=-1, keepdims=True)


def _some(rng, names, least, most):
    count = min(int(rng.integers(least, most + 1)), len(names))
    return [names[at] for at in sorted(rng.choice(len(names), count, replace=False))]


def random_term(rng, story, depth=2):
    """A variable in a random, perhaps nested, world: its text, and its value as a function of the noise."""
    names = list(story.variables)
    name = names[max(rng.integers(len(names), size=2))]
    action = {}
    for cause in _some(rng, names, 0, 2) if depth else []:
        value = int(rng.integers(story.sizes[cause]))
        action[cause] = str(value), lambda _, value=value: value
        if rng.random() < 0.3:
            other = names[rng.integers(len(names))]
            inner = {other: int(rng.integers(story.sizes[other]))} if rng.random() < 0.7 else {}
            text = f"{cause}({other}={inner[other]})" if inner else cause
            action[cause] = text, lambda noise, cause=cause, inner=inner: story.solve(noise, inner)[cause]
    text = f"{name}({', '.join(f'{cause}={text}' for cause, (text, _) in action.items())})" if action else name
    return text, lambda noise: story.solve(noise, {cause: value(noise) for cause, (_, value) in action.items()})[name]


def random_question(rng, story):
    """A target, possible evidence from several worlds, and the target's distribution by brute force."""
    units = list(story.units())
    chances = np.array([chance for chance, _ in units])
    witness = units[rng.choice(len(units), p=chances / chances.sum())][1]
    evidence = [random_term(rng, story, depth=int(rng.random() < 0.3)) for _ in range(rng.integers(4))]
    facts = [(value, value(witness)) for _, value in evidence]
    given = " and ".join(f"{text} == {value(witness)}" for text, value in evidence) or None

    (first, first_value), (second, second_value) = random_term(rng, story), random_term(rng, story)
    target, value = [
        (first, first_value),
        (f"{first} - 2 * {second}", lambda noise: first_value(noise) - 2 * second_value(noise)),
        (
            f"{first} > {second} or not {first} != 0",
            lambda noise: first_value(noise) > second_value(noise) or first_value(noise) == 0,
        ),
    ][rng.choice(3, p=[0.6, 0.2, 0.2])]
    probs = {}
    for chance, noise in units:
        if all(fact(noise) == seen for fact, seen in facts):
            probs[int(value(noise))] = probs.get(int(value(noise)), 0) + chance
    return target, given, {key: chance / sum(probs.values()) for key, chance in probs.items()}


def mean_of(probs):
    return sum(value * chance for value, chance in probs.items())
