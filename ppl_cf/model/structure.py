"""Everything that has been read from a model, kept until the model changes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch

from ppl_cf.errors import Error, ModelError
from ppl_cf.isolation import run_isolated
from ppl_cf.model.branches import paths, run_by_path
from ppl_cf.model.distributions import scoring
from ppl_cf.model.distributions.finite import count_categories, is_customised, probabilities
from ppl_cf.model.distributions.quantiles import quantiles
from ppl_cf.model.program import Arrays, ModelFailure, Program, Tensors, blame_model, run_as_batch, run_one_by_one
from ppl_cf.model.reader import Reader, Site, stray_randomness
from ppl_cf.model.statements import Intercept, Statement, has_valid_parameters
from ppl_cf.model.tabulation.tables import Tables, tabulate

EXPLORING_RUNS = 48
MAX_SLOW_SITE_VISITS = 400_000  # some tens of seconds, for a model that cannot be batched
_FEW_PATHS = 24  # among the exploring runs: past this, nearly every unit goes its own way
_PROBING_RUNS = 400
_CELLS_PER_CHUNK = 2**22


class Responses(NamedTuple):
    mechanisms: Tensors  # what each gives, or its distribution
    observations: Tensors


class Structure:
    """A model's sites and dependencies. Its methods run the model, so call them inside `isolated`."""

    def __init__(self, program: Program, draws: Mapping[str, np.ndarray], fallback_dtype: torch.dtype) -> None:
        self.program, self.dtype = program, torch.float64
        try:
            run_isolated(self._read, dtype=self.dtype)
        except ModelFailure:
            # The model may hold float32 weights that float64 values cannot be multiplied with.
            self.dtype = torch.float32 if fallback_dtype == torch.float64 else fallback_dtype
            run_isolated(self._read, dtype=self.dtype)
        self.draws = {
            name: _shaped(values, self.sites[name])
            for name, values in draws.items()
            if _is_latent(self.sites.get(name))
        }
        self.domains: dict[str, list[float]] = {}
        self.plans: dict[tuple, Any] = {}  # compiled questions, which last as long as this reading
        self.trials: dict[tuple, Any] = {}  # what trial runs have shown of some sites
        self.findings: dict[Any, Any] = {}  # of the checks
        self._tables: dict[tuple[frozenset, int], Tables] = {}

    def _read(self) -> None:
        self.reader = Reader(self.program)
        self.sites = self.reader.sites
        remedy = "Check that it runs on its own, and pass its arguments as model_args or model_kwargs."
        with blame_model("when it was run", remedy):
            callers_params = set(pyro.get_param_store())
            self._runs = [self.reader.run()]
            if self.reader.untraced and self._untraced_tensors_vary():
                self.reader.is_blind = True
                self._runs = [self.reader.run()]
            if self.opaque:
                self._runs += [self.reader.run(_any_possible_value) for _ in range(EXPLORING_RUNS)]
            self.reader.settle_masks()
            # Parameters that the model made for itself leave the store with us, and cannot be made inside a batch.
            self.program = self.reader.program = self.program.with_stored_params(leave_out=callers_params)
        if not self.sites:
            raise ModelError("The model has no sites. Name its variables with pyro.sample and pyro.deterministic.")

    def _untraced_tensors_vary(self) -> bool:
        """Whether tensors that appear from nowhere are functions of the sites, and not just constants."""
        seen = set()
        for _ in range(min(max(4000 // len(self.sites), 6), 24)):
            self.reader.run(_any_possible_value)
            seen.add(tuple(np.asarray(contents).tobytes() for contents in self.reader.untraced))
            if len(seen) > 1:
                return True
        return False

    def read_path(self, values: Tensors) -> None:
        """Read the run that starts with some values."""
        with blame_model("on a rare branch", "Check the mechanisms there."):
            cast = {name: self.sites[name].cast(value) for name, value in values.items()}
            self._runs.insert(0, self.reader.run(lambda statement: cast.get(statement.name)))
        self.reader.settle_masks()
        for cache in (self._tables, self.plans, self.trials, self.findings, self.domains):
            cache.clear()
        vars(self).pop("_effective_controls", None)

    def observing(self, values: Arrays) -> "Structure | None":
        """A reading of the same model, conditioned on some sites. None if values are masked, or read yet missing."""
        data = {name: self.sites[name].cast(torch.tensor(value)) for name, value in values.items()}
        if any(value.isnan().any() and self.children()[name] for name, value in data.items()):
            return None
        program = replace(self.program, model=pyro.condition(self.program.model, data=data))
        conditioned = Structure(program, self.draws, self.dtype)
        seen = ((conditioned.sites[name].observation, np.isnan(value)) for name, value in values.items())
        return None if any(own is None or (np.isnan(own) != gaps).any() for own, gaps in seen) else conditioned

    def check_repeatable(self) -> None:
        """Raise if the mechanisms respond differently to the same values."""
        repeats = min(max(2000 // len(self.sites), 1), 30)
        with blame_model("when it was run again", "Make it depend on its sites and arguments alone."):
            for held in islice(cycle(self._runs), repeats):
                if _differences(self._respond_to(held), self._respond_to(held)):
                    raise stray_randomness("The model")

    @property
    def example_run(self) -> Tensors:
        """The values of one run that was read."""
        return self._runs[0]

    @property
    def opaque(self) -> bool:
        """Whether values pass through plain Python, where a path not yet taken may do anything."""
        return bool(self.reader.escaped)

    @property
    def draw_count(self) -> int:
        """The number of posterior draws; 1 if there are none."""
        return len(next(iter(self.draws.values()))) if self.draws else 1

    def children(self) -> Mapping[str, set[str]]:
        """The sites that may depend on each site."""
        return self.reader.children

    @property
    def slow_runs(self) -> int:
        """How many runs we will wait for, one by one."""
        return MAX_SLOW_SITE_VISITS // max(len(self.sites), 10)

    @cached_property
    def batched(self) -> bool:
        """Whether many units can be run at once: as one batch, or as one for each of a few paths."""
        examples = {name: site.example for name, site in self.sites.items()}
        runs = [examples | run for run in self._runs[:EXPLORING_RUNS]] * 2
        if self.reader.is_blind or any(run[name].shape != examples[name].shape for run in runs for name in run):
            return False
        held = {name: np.stack([run[name].numpy() for run in runs]) for name in self.sites}

        def takes_few_batches() -> bool:
            if not self.opaque:
                return bool(run_as_batch(self._respond_to, held, len(runs), len(runs)))
            found = list(islice(paths(self._respond_to, held, len(runs), len(runs), fewest=1), _FEW_PATHS + 1))
            return len(found) <= _FEW_PATHS and all(outputs is not None for _, outputs in found)

        try:
            return run_isolated(takes_few_batches, dtype=self.dtype)  # since callers look this up like any attribute
        except Exception:  # whatever the cause, the slow path will meet it or do without
            return False

    def run_units(self, unit: Callable[[Tensors], Tensors], inputs: Arrays, count: int) -> Arrays:
        """Run `unit` on each row of the inputs, in as few batches as the model allows."""
        if self.reader.is_blind or not (self.opaque or self.batched):
            return run_one_by_one(unit, inputs, count)
        widest = max(prod(site.shape) * max(site.categories, site.cells) for site in self.sites.values())
        chunk = min(max(_CELLS_PER_CHUNK // max(widest, 1), 1), 2**17)
        return (run_by_path if self.opaque else run_as_batch)(unit, inputs, count, chunk)

    def tables(self, extra: Mapping[str, Collection[float]] | None = None, patient: bool = True) -> Tables:
        """The mechanisms as tables. Unless `patient`, slow runs are not spent where enumerating takes fewer."""
        key = frozenset((name, frozenset(values)) for name, values in (extra or {}).items())
        settings = prod(site.categories or 1 for site in self.sites.values()) if self.opaque else self.slow_runs
        limit = self.slow_runs if patient else min(self.slow_runs, max(128, settings))
        if (key, limit) not in self._tables:
            if len(self._tables) >= 16:
                self._tables.pop(next(iter(self._tables)))
            self._tables[key, limit] = tabulate(self.reader, extra or {}, self.draws, limit)
        return self._tables[key, limit]

    def causes(self, name: str) -> frozenset[str]:
        """The parents that a site was seen to read or to respond to."""
        site = self.sites[name]
        return site.inputs | self._effective_controls.get(name, frozenset())

    @cached_property
    def _effective_controls(self) -> dict[str, frozenset[str]]:
        """Change one escaped site at a time, with all others held, and see which mechanisms respond."""
        found: dict[str, set[str]] = {}
        escaped = [name for name in self.sites if name in self.reader.escaped]
        for at, run in enumerate(
            self._runs[: max(min(self.slow_runs // 8, _PROBING_RUNS) // len(escaped), 4)] if escaped else []
        ):
            held = {name: site.example for name, site in self.sites.items()} | run
            usual = self._respond_to(held)
            for cause in escaped:
                others = (other[cause] for other in (*self._runs[at + 1 :], *self._runs[:at]) if cause in other)
                value = next((value for value in others if not torch.equal(value, held[cause])), held[cause])
                try:
                    changed = _differences(usual, self._respond_to(held | {cause: value}))
                except Error:
                    raise
                except Exception:  # these values never occur together
                    continue
                for name in changed:
                    found.setdefault(name, set()).add(cause)
        return {name: frozenset(causes) & self.sites[name].controls for name, causes in found.items()}

    def _respond_to(self, held: Tensors) -> Tensors:
        return self.responses(held).mechanisms

    def responses(self, held: Tensors, program: Program | None = None) -> Responses:
        """Run the program, or a variant of it, with every site held at a value."""
        responses, observations = {}, {}

        def hold(statement: Statement) -> torch.Tensor:
            name, fn, site = statement.name, statement.fn, self.sites.get(statement.name)
            if site is None:
                raise KeyError(name)
            if site.observed:
                observations[name] = statement.fixed
            if statement.kind != "random":
                responses[name] = statement.computed if statement.kind == "deterministic" else statement.log_factor
            elif site.categories:
                responses[name] = probabilities(fn, site.categories)
            else:
                responses[name] = _response(site, statement, held[name], is_drawn=name not in self.draws)
            return held[name].clone()

        with torch.no_grad(), Intercept(hold):
            (program or self.program)()
        return Responses(responses, observations)


def _response(site: Site, statement: Statement, value: torch.Tensor, is_drawn: bool) -> torch.Tensor:
    """The density at a value. It also takes the steps that a run would, since not all of them can be batched."""
    fn = statement.fn
    if is_drawn and not (site.has_quantiles or site.observed):
        statement.message["fn"].sample()
    elif site.has_quantiles and (law := quantiles(fn)) and (law.is_guess or is_customised(fn)):
        law.value(torch.zeros_like(value, dtype=torch.float64))
    try:
        return scoring.log_prob(fn, value if site.event_dim else 1.0 * value) * has_valid_parameters(fn)
    except (NotImplementedError, KeyError, ModelError):  # it has no density, which only evidence on it would need
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return fn.sample()


def reach(start: Iterable[str], neighbours: Callable[[str], Iterable[str]], avoid: Collection[str] = ()) -> set[str]:
    """The start, and all that can be reached from it without touching `avoid`."""
    found = {name for name in start if name not in avoid}
    stack = list(found)
    while stack:
        new = [name for name in neighbours(stack.pop()) if name not in found and name not in avoid]
        found.update(new)
        stack += new
    return found


def _is_latent(site: Site | None) -> bool:
    return site is not None and site.kind == "random" and not site.observed


def _shaped(draws: np.ndarray, site: Site) -> np.ndarray:
    """Draws in the site's shape. `Predictive` and plates can leave axes of length 1 in them."""
    if [size for size in draws.shape[1:] if size != 1] != [size for size in site.shape if size != 1] or not np.isfinite(
        draws
    ).all():
        raise ModelError(
            f"posterior_samples[{site.name!r}] must be finite, with one axis of draws and then the site's shape "
            f"{site.shape}; "
            f"its shape is {draws.shape}. An axis of chains may come first, in every site's draws."
        )
    return draws.reshape(len(draws), *site.shape)


def _any_possible_value(statement: Statement) -> torch.Tensor | None:
    """Give rare values the same chance as common ones, so that rare branches are found."""
    fn, message = statement.fn, statement.message
    if statement.kind != "random" or fn.event_shape or not (categories := count_categories(fn)):
        return None
    possible = (probabilities(fn, categories) > 0).expand(*message["fn"].shape(), categories)
    usual = message["fn"].sample() if message["value"] is None else torch.as_tensor(message["value"])
    return (torch.rand(possible.shape) * possible).argmax(-1).to(usual.dtype).expand(usual.shape)


def _differences(first: Tensors, second: Tensors) -> list[str]:
    shared = first.keys() & second.keys()
    return [name for name in shared if not np.array_equal(first[name], second[name], equal_nan=True)]
