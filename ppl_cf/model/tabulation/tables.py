"""Read each mechanism of a discrete model into a table, by running the model on chosen values of its sites."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import numpy as np
import torch

from ppl_cf.errors import Error
from ppl_cf.model.mechanism import mechanism_of
from ppl_cf.model.program import Arrays, Tensors, of_every_unit, run_as_batch, run_one_by_one
from ppl_cf.model.reader import Reader, Site
from ppl_cf.model.statements import Intercept, Statement
from ppl_cf.model.tabulation.colouring import Design, design
from ppl_cf.model.tabulation.elements import element_tables

DRAW = "<posterior draw>"  # stands in for all the sites that posterior_samples fixes
MAX_VALUES = 2048
MAX_BATCH_RUNS = 2**21
COMFORTABLE_RUNS = 2**12


@dataclass(frozen=True)
class Table:
    """A site's mechanism. Each array has one axis per parent, along that parent's `values`."""

    parents: tuple[str, ...]
    values: np.ndarray  # ascending; a last NaN stands for runs that never reach the site
    outcome: np.ndarray | None = None  # deterministic sites: a position in `values`
    probs: np.ndarray | None = None  # random sites: with a last axis along `values`
    log_weight: np.ndarray | None = None  # factors, and observed sites without a list of values
    observed: float | None = None  # the value at which the model itself observes the site


@dataclass
class Tables:
    """The tables of a model, parents first, and the reason for each site that has none."""

    by_site: dict[str, Table] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    fixed_by_draw: set[str] = field(default_factory=set)
    pieces: dict[str, list[str]] = field(default_factory=dict)  # the tables that weigh an observed vector, by element


class SelfTabulating:
    """A model that knows its own tables, so that they need not be found by running it."""

    def tables(self, extra: Mapping[str, Collection[float]], draws: Mapping[str, np.ndarray]) -> Tables:
        raise NotImplementedError


def tabulate(
    reader: Reader, extra: Mapping[str, Collection[float]], draws: Mapping[str, np.ndarray], slow_runs: int
) -> Tables:
    """Tabulate what can be. `extra` holds values that only interventions give; `slow_runs` caps unbatched runs."""
    if isinstance(reader.program.model, SelfTabulating):
        return reader.program.model.tables(extra, draws)
    if not reader.escaped:
        try:
            return _Tabulation(reader, extra, draws, MAX_BATCH_RUNS, batched=True).complete()
        except _Untabulable:
            pass
    try:
        return _Tabulation(reader, extra, draws, slow_runs, batched=False).complete()
    except _Untabulable as reason:
        return Tables(missing=dict.fromkeys(reader.sites, str(reason)))


class _Untabulable(Exception):
    pass


class _Tabulation:
    """Values and parents are discovered by the same runs that fill the tables, so runs repeat until all is settled."""

    def __init__(
        self,
        reader: Reader,
        extra: Mapping[str, Collection[float]],
        draws: Mapping[str, np.ndarray],
        limit: int,
        batched: bool,
    ) -> None:
        self.reader, self.extra, self.limit, self.batched = reader, extra, limit, batched
        self.draws = {name: torch.tensor(values) for name, values in draws.items()}
        self.result = Tables()
        self.values: dict[str, tuple[float, ...]] = {}
        self.room: dict[str, int] = {}  # for values yet to be seen
        self.parents: dict[str, tuple[str, ...]] = {}
        self.found: dict[str, tuple[tuple, np.ndarray, np.ndarray | None]] = {}
        self.observed: dict[str, float] = {}
        if draws:
            self.values[DRAW] = tuple(range(len(next(iter(draws.values())))))

    def complete(self) -> Tables:
        for attempt in range(200):
            self.classify()
            for name in self.parents:  # reading has already seen all that an exogenous site has to show
                site = self.reader.sites[name]
                if site.probs is not None and not site.observed:
                    self.found[name] = (), site.probs, None
            pending = [name for name in self.parents if self.found.get(name, [None])[0] != self.signature(name)]
            if not pending:
                for name in self.parents:
                    self.finish(self.reader.sites[name])
                for name in self.result.missing if self.batched else ():
                    self.split(self.reader.sites[name])
                return self.result
            before = {name: len(values) for name, values in self.values.items()}
            self.cover(list(self.parents) if self.reader.escaped else pending)
            for name, values in self.values.items():
                if attempt and len(values) > before.get(name, 0):
                    self.room.update(dict.fromkeys([name, *pending], min(2 * len(values), MAX_VALUES)))
        raise _Untabulable("its sites keep taking new values")

    def classify(self) -> None:
        """Sort the sites into those to tabulate, those that a posterior draw fixes, and the rest."""
        fixed, missing = self.result.fixed_by_draw, self.result.missing
        self.parents, order = {}, {name: at for at, name in enumerate(_in_order(self.reader.sites))}
        for name in order:
            site = self.reader.sites[name]
            if name in self.draws or (
                self.draws
                and site.parents <= fixed
                and (_is_weight(site) or (site.kind == "deterministic" and site.parents))
            ):
                fixed.add(name)
                continue
            if name not in self.values:
                own = [0.0] if _is_weight(site) else range(site.categories) or site.example.flatten()[:1].tolist()
                self.values[name] = tuple(sorted({*map(float, own), *self.extra.get(name, ())}))
            elif site.categories > len(self.values[name]) and not _is_weight(site):
                self.note(name, range(site.categories))
            parents = sorted(site.parents - fixed, key=order.__getitem__)
            parents = [DRAW, *parents] if len(parents) < len(site.parents) else parents
            if reason := missing.get(name) or self.obstacle(site, parents):
                missing[name] = reason
            else:
                self.parents[name] = tuple(parents)
        for name in self.reader.escaped & missing.keys():
            raise _Untabulable(missing[name])

    def obstacle(self, site: Site, parents: list[str]) -> str | None:
        for parent in parents:
            if parent in self.result.missing:
                return self.result.missing[parent]
        if site.is_mixed:
            return f"{site.name!r} is drawn in one branch and computed in another"
        if not _is_weight(site):
            if site.shape:
                return f"{site.name!r} is a vector"
            if site.kind == "random" and not site.categories:
                return f"{site.name!r} has no finite list of values"
            if len(self.values[site.name]) > MAX_VALUES:
                return f"{site.name!r} takes more than {MAX_VALUES:,} values"
        cells = math.prod(max(len(self.values[parent]), 2) for parent in parents)  # more values may yet be seen
        if cells > self.limit or cells * len(self.values[site.name]) > 16 * MAX_BATCH_RUNS:
            return f"the parents of {site.name!r} have {cells:.3g} settings"
        return None

    def signature(self, name: str) -> tuple:
        return tuple((parent, self.values[parent]) for parent in self.parents[name])

    def note(self, name: str, values: Collection[float]) -> None:
        known = self.values[name]
        if new := {float(value) for value in values if value == value}.difference(known):
            self.values[name] = tuple(sorted([*known, *new]))

    def cover(self, names: list[str]) -> None:
        """Run enough rows to fill the tables of some sites, in several batches if one would be too big."""
        families = [self.parents[name] for name in names]
        if self.reader.escaped:  # every path through the Python code must be taken
            families.append(
                tuple(sorted({DRAW if name in self.result.fixed_by_draw else name for name in self.reader.escaped}))
            )
        sizes = {name: max(len(self.values[name]), 2) for family in families for name in family}
        plan = design(
            families,
            {name: max(size, self.room.get(name, 0)) if self.may_grow(name) else size for name, size in sizes.items()},
        )
        if plan.runs > min(COMFORTABLE_RUNS, self.limit):
            plan = design(families, sizes)
        largest = max(math.prod(sizes[name] for name in family) for family in families)
        if plan.runs > max(largest, COMFORTABLE_RUNS) and len(names) > 1 and not self.reader.escaped:
            self.cover(names[: len(names) // 2])
            self.cover(names[len(names) // 2 :])
        elif plan.runs > self.limit:
            raise _Untabulable(f"it cannot be batched, and its tables would take {plan.runs:.3g} runs")
        else:
            self.fill(names, plan)

    def may_grow(self, name: str) -> bool:
        return name != DRAW and self.reader.sites[name].kind == "deterministic"

    def fill(self, names: list[str], plan: Design) -> None:
        handed: dict[str, tuple[float, ...]] = {DRAW: self.values.get(DRAW, ())}
        before, wanted = dict(self.values), set(names)

        def unit(digits: Tensors) -> Tensors:
            record: Tensors = {}
            picked: dict[tuple, torch.Tensor] = {}

            def choose(statement: Statement) -> torch.Tensor:
                site = self.reader.sites[statement.name]
                if site.name in wanted:
                    self.record(site, statement, record)
                if site.name in self.draws:
                    return self.draws[site.name][digits.get(plan.colours.get(DRAW), 0)].to(
                        site.example.dtype, copy=True
                    )
                if site.name in self.result.fixed_by_draw and statement.kind == "deterministic":
                    return statement.computed
                if site.name not in plan.colours or _is_weight(site):
                    return site.example.clone()
                key = (
                    plan.colours[site.name],
                    handed.setdefault(site.name, self.values[site.name]),
                    site.example.dtype,
                )
                if key not in picked:
                    picked[key] = site.cast(torch.tensor(key[1], dtype=torch.float64))[digits[key[0]] % len(key[1])]
                return picked[key].clone()

            if self.reader.escaped:
                self.reader.run(choose)
            else:
                with Intercept(choose):
                    self.reader.program()
            return record

        try:
            if self.batched:
                results = run_as_batch(unit, plan.digits(), plan.runs, chunk=2**16)
            else:
                results = run_one_by_one(unit, plan.digits(), plan.runs)
        except Error:
            raise
        except Exception as error:
            raise _Untabulable(f"it raises {type(error).__name__} on some settings of its sites") from error
        self.store(names, plan, results, before | handed)

    def record(self, site: Site, statement: Statement, record: Tensors) -> None:
        name, mechanism = site.name, mechanism_of(site, statement)
        if _is_weight(site):
            record[name] = mechanism.log_prob().sum()
        elif mechanism.table is not None:
            record[name] = mechanism.table
        elif site.kind == "random" or statement.computed.shape:
            raise _Untabulable(f"{name!r} changes its kind or shape between runs")
        else:
            record[name] = statement.computed
            # A look at the whole batch, so that the sites downstream get every value in this same run.
            self.note(name, set(of_every_unit(record[name]).flatten().tolist()))
        if not self.batched:
            record[name, "reached"] = torch.ones(())
        if site.observed and not _is_weight(site):
            record[name, "observed"] = torch.where(
                (torch.as_tensor(statement.message["scale"]) == 1) & statement.unmasked(()), statement.fixed, torch.nan
            )

    def store(self, names: list[str], plan: Design, results: Arrays, handed: Mapping[str, tuple[float, ...]]) -> None:
        for name in names:
            parents = self.parents[name]
            sizes = [len(handed[parent]) for parent in parents]
            if any(size > plan.radices[plan.colours[parent]] for parent, size in zip(parents, sizes, strict=True)):
                continue
            site = self.reader.sites[name]
            if name not in results:  # no run reached it
                results[name] = np.full((plan.runs, *_own_axes(site)), np.nan)
            table = plan.table(results[name], parents, sizes)
            reached = None
            if not self.batched:
                reached = plan.table(results.get((name, "reached"), np.zeros(plan.runs)), parents, sizes) == 1
            self.found[name] = (tuple((parent, handed[parent]) for parent in parents), table, reached)
            if (observed := results.get((name, "observed"))) is not None:
                if not (observed == observed[0]).all():
                    self.result.missing[name] = f"the observation at {name!r} is masked, scaled or variable"
                self.observed[name] = float(observed[0])

    def split(self, site: Site) -> None:
        """An observed vector with too many parents for one table may still have one for each element."""
        tables = self.result.by_site
        if not (
            site.observed and site.batch_shape and _is_weight(site) and site.parents and site.parents <= tables.keys()
        ):
            return
        parents = [name for name in tables if name in site.parents and tables[name].log_weight is None]
        found = parents and element_tables(self.reader, site, {name: tables[name].values for name in parents})
        if found and not any(np.isnan(log_weight).any() for _, log_weight in found):
            self.result.pieces[site.name] = [f"{site.name}[{at}]" for at in range(len(found))]
            for piece, (own, log_weight) in zip(self.result.pieces[site.name], found, strict=True):
                tables[piece] = Table(own, np.zeros(1), log_weight=log_weight)

    def finish(self, site: Site) -> None:
        """Turn a site's raw results into its Table."""
        name, parents, tables = site.name, self.parents[site.name], self.result.by_site
        _, raw, reached = self.found[name]
        for parent in parents:
            if parent in self.result.missing:
                self.result.missing[name] = self.result.missing[parent]
                return
        values, absent = (
            np.array(self.values[name], dtype=float),
            None if reached is None or reached.all() else ~reached,
        )
        present = raw if absent is None else raw[reached]
        if np.isnan(present).any() or (_own_axes(site) and (present < 0).any()):
            self.result.missing[name] = f"{name!r} is not a number, or has invalid probabilities, on some settings"
            return

        if _is_weight(site):
            arrays = {"log_weight": raw if absent is None else np.where(absent, 0.0, raw)}
        elif site.kind == "deterministic":
            arrays = {"outcome": values.searchsorted(raw)}  # NaN sorts last, which is the place for absence
        else:
            probs = np.zeros((*raw.shape[:-1], len(values) + (absent is not None)))
            probs[..., values.searchsorted(np.arange(site.categories))] = raw
            if absent is not None:
                probs[absent] = np.eye(probs.shape[-1])[-1]
            arrays = {"probs": probs}
        if absent is not None and not _is_weight(site):
            values = np.append(values, np.nan)
        for axis, parent in enumerate(parents):
            if parent != DRAW and len(tables[parent].values) > len(self.values[parent]):
                # A parent that was not reached was not read either, so any of its values will do.
                arrays = {key: np.concatenate([array, array.take([0], axis)], axis) for key, array in arrays.items()}
        tables[name] = Table(parents, values, observed=self.observed.get(name), **arrays)


def _own_axes(site: Site) -> tuple[int, ...]:
    return (site.categories,) if site.categories and not _is_weight(site) else ()


def _is_weight(site: Site) -> bool:
    return site.kind == "factor" or (
        site.kind == "random" and site.observed and bool(site.shape or not site.categories)
    )


def _in_order(sites: Mapping[str, Site]) -> list[str]:
    """Parents first. Only a model that takes different paths needs sorting."""
    seen: set[str] = set()
    for name, site in sites.items():
        if not site.parents <= seen:
            break
        seen.add(name)
    else:
        return list(sites)
    try:
        return list(TopologicalSorter({name: sorted(site.parents) for name, site in sites.items()}).static_order())
    except CycleError:
        raise _Untabulable("the order of its sites differs from branch to branch") from None
