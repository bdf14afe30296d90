"""Learn a model's sites, and what each may depend on, by running it."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch

from ppl_cf.errors import ModelError
from ppl_cf.model.distributions import scoring
from ppl_cf.model.distributions.finite import count_categories, edges, is_customised, probabilities
from ppl_cf.model.distributions.quantiles import checked_quantiles
from ppl_cf.model.program import Program
from ppl_cf.model.provenance import NONE, STRAY_RANDOMNESS, Provenance, Sources
from ppl_cf.model.statements import Intercept, Kind, Statement, has_valid_parameters

_REPLAYS = 8
_MANY_CELLS = 1000
HOLD_ONLY_TENSORS = (dist.Bernoulli, dist.Categorical, dist.Normal)


@dataclass(eq=False)
class Site:
    """What the runs so far have shown about one site."""

    name: str
    kind: Kind
    example: torch.Tensor  # a value that it took
    shape: tuple[int, ...]
    observation: np.ndarray | None = None  # what the model itself observes here, with NaN where that is missing
    is_masked: bool = False  # whether a mask may drop some of its density
    has_placeholders: bool = False  # whether its masked values only stand in for missing ones
    categories: int = 0  # the number of values of a random site that lists them
    possible_values: int = 0  # how many of them have a chance, in the last run that reached it
    discrete: bool = False
    point_masses: tuple[float, ...] = ()  # the values that have a probability, beside its density
    has_quantiles: bool = False
    cells: int = 1  # roughly how many numbers its mechanism holds for each element
    make_ups: frozenset[tuple] = frozenset()  # of the distributions seen here, which may differ between branches
    event_dim: int = 0
    in_plate: bool = False
    is_mixed: bool = False  # random in one branch, and computed in another
    inputs: Sources = NONE  # sites whose values flow into it as tensors
    controls: Sources = NONE  # sites whose values had escaped into Python when it was reached
    probs: np.ndarray | None = None  # of a site that lists its values and depends on nothing

    @property
    def observed(self) -> bool:
        return self.observation is not None

    @property
    def parents(self) -> Sources:
        """Every site that it may depend on."""
        return self.inputs | self.controls

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.event_dim]

    @cached_property
    def edges(self) -> torch.Tensor:
        """The edges of its `probs`, worked out once."""
        return edges(torch.tensor(self.probs))

    @property
    def has_slow_quantiles(self) -> bool:
        """Whether each unit needs a sum or an integral of its own, which a plain draw does without."""
        return self.cells >= _MANY_CELLS and bool(self.parents)

    def is_news(self, fn: Any) -> bool:
        """Whether reading has yet to see such a distribution here."""
        return scoring.make_up(fn) not in self.make_ups or 0 < self.categories < count_categories(fn)

    def fixed(self, statement: Statement) -> torch.Tensor:
        """The value observed or replayed here, in float64, with NaN wherever there is none."""
        value = statement.fixed.expand(self.shape)
        return (
            statement.masked(value, torch.nan) if self.has_placeholders and statement.message["is_observed"] else value
        )

    def cast(self, value: torch.Tensor) -> torch.Tensor:
        """Values in the dtype that the model uses here, unless that would change them."""
        converted = value.to(self.example.dtype)
        return (
            converted
            if converted.is_floating_point() or bool((converted == value).all())
            else value.to(torch.get_default_dtype())
        )

    def encode(self, index: np.ndarray) -> np.ndarray:
        """The values at some positions in its list. NaN stays NaN."""
        return (
            (index[..., None] == np.arange(self.categories)) + 0.0 * index[..., None] if self.event_dim else 1.0 * index
        )


class Reader:
    """Runs a model with provenance tracked, and accumulates what it sees."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.sites: dict[str, Site] = {}
        self.escaped: Sources = NONE
        self._masked: dict[str, Statement] = {}
        self.kinked: set[str] = set()
        self.turned: set[str] = set()
        self.uses_float32 = self.writes_in_place = False
        self.is_blind = False  # whether values pass through code that shows no trace of them, such as TorchScript
        self.untraced: list[np.ndarray | None] = []  # what such code may have made in the last run

    @cached_property
    def children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {name: set() for name in self.sites}
        for name, site in self.sites.items():
            for parent in site.parents:
                children[parent].add(name)
        return children

    def run(self, choose: Callable[[Statement], torch.Tensor | None] = lambda _: None) -> dict[str, torch.Tensor]:
        """Run once and return the values. Where `choose` gives None, a site takes a value of its own."""
        tracker, values = Provenance(keeps_copies=bool(self.untraced)), {}
        vars(self).pop("children", None)  # the run may show more of them

        def visit(statement: Statement) -> torch.Tensor:
            if statement.name in values:
                raise ModelError(f"The model has two sites named {statement.name!r}. Give each its own name.")
            tracker.pause()
            try:
                is_new = statement.name not in self.sites
                site = self._note(statement, tracker)
                value = choose(statement)
                if value is None:
                    value = site.example if is_new else _own_value(statement)
                values[site.name] = value
                value = value.clone()  # the model may change it in place, or pass it on as another site
            finally:
                tracker.resume()
            tracker.mark(value, frozenset([site.name]))
            if self.is_blind:
                tracker.escaped |= {site.name}
            return value

        python_state, numpy_state, drew = random.getstate(), np.random.get_state(), True
        try:
            with torch.no_grad(), tracker, Intercept(visit):
                self.program()
            # Other threads, such as a Dask worker's, share these generators. Only the model moves them every time.
            drew = _has_moved(python_state, numpy_state) and all(self._draws_again(values) for _ in range(_REPLAYS))
        finally:
            if drew:
                random.setstate(python_state)
                np.random.set_state(numpy_state)
        if drew or STRAY_RANDOMNESS in tracker.escaped:
            raise stray_randomness("The model")
        self.escaped |= tracker.escaped
        self.writes_in_place |= tracker.saw_writes
        self.untraced = tracker.made_out_of_sight()
        self.kinked |= tracker.kinked
        self.turned |= tracker.turned
        self.uses_float32 |= tracker.saw_float32 or any(value.dtype == torch.float32 for value in values.values())
        return values

    def settle_masks(self) -> None:
        """Once the sites are known, tell the masked observations that are values from those that fill gaps.

        A mask drops a density and keeps the value. But where a tensor masks values that no other site reads, as
        with padding or `obs_mask=`, they mean nothing, and questions about them are about what is missing.
        """
        read = NONE.union(*(site.parents for site in self.sites.values()))
        while self._masked:
            name, statement = self._masked.popitem()
            site = self.sites[name]
            if site.observation is None or not site.is_masked:
                continue
            is_switched_off = any(mask is False for mask, _ in statement.masks)
            is_obs_mask = name.endswith("_observed") and name.replace("_observed", "_unobserved") in self.sites
            site.has_placeholders = is_obs_mask or not (is_switched_off or name in read)
            if site.has_placeholders:
                site.observation = np.where(statement.unmasked(site.shape), site.observation, np.nan)
            values = np.nan_to_num(site.observation)
            if site.categories and not np.isin(values, np.arange(site.categories)).all():
                raise ModelError(f"The site {name!r} observes a value that it cannot take. Mask a valid one instead.")

    def _draws_again(self, values: dict[str, torch.Tensor]) -> bool:
        """Whether Python's or NumPy's generator moves during another run along the same path."""

        def replay(statement: Statement) -> torch.Tensor:
            return (values[statement.name] if statement.name in values else _own_value(statement)).clone()

        before = random.getstate(), np.random.get_state()
        with torch.no_grad(), Intercept(replay):
            self.program()
        return _has_moved(*before)

    def _note(self, statement: Statement, tracker: Provenance) -> Site:
        site = self.sites.get(statement.name) or self.sites.setdefault(statement.name, _describe(statement))
        if site.kind != statement.kind:
            site = self.sites[site.name] = site if site.kind == "random" else _merged(_describe(statement), site)
            site.is_mixed = True
        fn, message = statement.fn, statement.message
        if "_intervener_id" in message or (message["value"] is not None and not message["is_observed"]):
            raise ModelError(
                f"The site {site.name!r} is already set by pyro.do or a replay. Pass the model without that handler, "
                "and put the action in the query."
            )
        site.controls |= tracker.escaped
        if statement.kind != "random":
            tracker.watch([statement.fn.v if statement.kind == "deterministic" else statement.fn.log_factor])
        if statement.kind != "random" or type(fn) in HOLD_ONLY_TENSORS:
            site.inputs |= tracker.sources(vars(fn).values())
        else:
            site.inputs |= _sources_of_density(statement, site, tracker)
        if site.kind == "factor":
            site.inputs |= tracker.sources((message["scale"], statement.masks))
        elif site.observed and tracker.sources((message["value"], message["scale"], statement.masks)):
            raise ModelError(
                f"What the model observes at {site.name!r} depends on other sites. "
                "State that evidence with pyro.factor, or as an event in given=."
            )
        if STRAY_RANDOMNESS in site.inputs:
            raise stray_randomness(f"The site {site.name!r}")

        if statement.kind == "random":
            if scoring.make_up(fn) not in site.make_ups:
                _note_distribution(site, fn)
            if site.categories and tracker.sources([getattr(fn, "total_count", None)]):
                site.categories = 0  # how many values it has depends on other sites
            if site.categories:
                site.categories = max(site.categories, count_categories(fn))
            if statement.masks:
                site.is_masked |= bool(tracker.sources(statement.masks)) or not statement.unmasked(site.shape).all()
                self._masked.setdefault(site.name, statement)
            if site.point_masses:
                self.kinked.add(site.name)  # its value is flat in its noise there
            site.probs = None
            if site.categories and not site.inputs:
                probs = probabilities(fn, site.categories).numpy()
                site.possible_values = int(np.count_nonzero(probs.reshape(-1, site.categories).any(axis=0)))
                site.probs = None if site.controls else probs
            # Runs check the parameters that other sites can change. These they take on trust.
            if not site.parents and not (
                has_valid_parameters(fn).all() if site.probs is None else site.probs.min() >= 0
            ):
                raise _invalid_parameters(statement)
        return site


def _has_moved(python_state: Any, numpy_state: Any) -> bool:
    return random.getstate() != python_state or not all(map(np.array_equal, np.random.get_state(), numpy_state))


def stray_randomness(subject: str) -> ModelError:
    return ModelError(
        f"{subject} uses random numbers from outside pyro.sample (such as torch.rand, NumPy, `random` or dropout), "
        "which cannot be carried into another world. Draw them with pyro.sample."
    )


def _invalid_parameters(statement: Statement) -> ModelError:
    return ModelError(f"The site {statement.name!r} has invalid parameters: {statement.fn}. Correct them.")


def _merged(site: Site, earlier: Site) -> Site:
    site.inputs, site.controls = earlier.inputs, earlier.controls
    return site


def _own_value(statement: Statement) -> torch.Tensor:
    if statement.kind == "deterministic":
        return statement.computed
    message = statement.message
    value = None if message["value"] is None else torch.as_tensor(message["value"])
    if value is not None and not value.isnan().any():
        return value
    if value is None and type(fn := message["fn"]) is dist.Categorical and "probs" in vars(fn):
        return (fn.probs / torch.empty_like(fn.probs).exponential_()).argmax(-1)  # quicker than torch's own sampler
    try:
        drawn = message["fn"].sample()
    except RuntimeError:
        if has_valid_parameters(statement.fn).all():
            raise
        raise _invalid_parameters(statement) from None
    return drawn if value is None else torch.where(value.isnan(), drawn, value)


def _describe(statement: Statement) -> Site:
    fn, message, name = statement.fn, statement.message, statement.name
    example = _own_value(statement).detach().clone()
    site = Site(name, statement.kind, example, tuple(example.shape))
    if statement.kind == "deterministic":
        if not statement.masks and fn.log_density.any():
            raise ModelError(f"The Delta site {name!r} has a log_density. Put that in a pyro.factor of its own.")
        # pyro.deterministic "observes" its own value. Any other value is evidence.
        if message["is_observed"] and torch.as_tensor(message["value"]).data_ptr() != fn.v.data_ptr():
            site.observation = statement.fixed.expand(site.shape).numpy()
    elif statement.kind == "random":
        if message["is_observed"]:
            site.shape = tuple(torch.broadcast_shapes(site.shape, message["fn"].shape()))
            site.observation = statement.fixed.expand(site.shape).numpy()
        if not site.observed and np.any(np.asarray(message["scale"]) != 1):
            raise ModelError(f"The unobserved site {name!r} is under poutine.scale. Scale only the observations.")
        site.categories, site.event_dim = count_categories(fn), len(fn.event_shape)
        site.discrete = bool(site.categories) or scoring.is_discrete(fn)
        if not site.discrete and not example.is_floating_point():  # whole numbers were observed, but any can occur
            site.example = example.to(torch.get_default_dtype())
        site.has_quantiles, site.point_masses = True, () if site.discrete else scoring.point_masses(fn)
        site.in_plate = bool(message["cond_indep_stack"])
    return site


def _note_distribution(site: Site, fn: Any) -> None:
    """Keep what holds of every distribution that the site has had."""
    categories = count_categories(fn)
    is_discrete = bool(categories) or scoring.is_discrete(fn)
    if (site.discrete, bool(site.point_masses)) != (is_discrete, not is_discrete and scoring.has_point_mass(fn)):
        raise ModelError(
            f"The site {site.name!r} has probabilities in one branch and a density in another, which cannot be "
            "compared. Give each branch a site of its own."
        )
    site.make_ups |= {scoring.make_up(fn)}
    site.categories = site.categories if categories else 0
    if type(fn) not in HOLD_ONLY_TENSORS:
        law = checked_quantiles(fn)
        site.has_quantiles &= law is not None
        site.cells = max(site.cells, law.cells if law and not site.categories else 1)


def _sources_of_density(statement: Statement, site: Site, tracker: Provenance) -> Sources:
    """The sites behind a distribution that may keep its parameters anywhere: those that it reads."""
    fn = statement.fn
    before = tracker.escaped, tracker.kinked, tracker.strangers
    tracker.escaped, tracker.kinked, tracker.strangers = NONE, set(), []
    tracker.resume()
    try:
        density = drawn = None
        with suppress(NotImplementedError, KeyError):  # the second is from a flow without an inverse
            density = fn.log_prob(site.example)
        sources = tracker.sources([density, *vars(fn).values()]) | tracker.escaped
        if density is None or is_customised(fn):
            with suppress(NotImplementedError):
                drawn = fn.sample()
            sources |= (tracker.sources([drawn]) | tracker.escaped) - {STRAY_RANDOMNESS}
    finally:
        tracker.pause()
    tracker.escaped, tracker.kinked, tracker.strangers = before
    return sources
