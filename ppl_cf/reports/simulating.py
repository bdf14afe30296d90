"""Draw units from a model, into a table."""

import numpy as np
import pandas as pd
import pyro
import torch

from ppl_cf.errors import ModelError, QueryError, TooLargeError, listing
from ppl_cf.inference.running.handlers import UnreadPath
from ppl_cf.inference.running.worlds import fit_shape
from ppl_cf.language.terms import Constant, World
from ppl_cf.model.checks.bypass import check_action
from ppl_cf.model.mechanism import mechanism_of
from ppl_cf.model.program import Arrays, Tensors, blame_model, for_every_unit
from ppl_cf.model.statements import Intercept, Statement
from ppl_cf.model.structure import reach
from ppl_cf.session import Session

MAX_CELLS = 10**9


def simulate(session: Session, count: int, world: World, seed: int) -> pd.DataFrame:
    structure = session.structure
    sites = {name: site for name, site in structure.sites.items() if site.kind != "factor"}
    if (cells := count * sum(int(np.prod(site.shape)) for site in sites.values())) > MAX_CELLS:
        raise TooLargeError(f"The table would have {cells:.3g} cells; the limit is {MAX_CELLS:.0g}. Draw it in parts.")
    action = {
        name: sites[name].cast(torch.tensor(fit_shape(np.array([term.value]), name, sites[name].shape, 1)[0]))
        for name, term in world
        if isinstance(term, Constant)
    }
    children = structure.children()
    if held := sorted((reach(action, children.__getitem__) - action.keys()) & structure.draws.keys()):
        raise QueryError(
            f"The action would change {listing(held)}, which posterior_samples fixes. Use .query(), or leave those "
            "draws out."
        )
    picks = np.random.default_rng(seed).integers(structure.draw_count, size=max(count, 1))
    draws = {name: values[picks] for name, values in structure.draws.items()}

    def unit(fixed: Tensors) -> Tensors:
        values: Tensors = {}

        def draw(statement: Statement) -> torch.Tensor:
            site = structure.sites.get(statement.name)
            if site is None:
                raise UnreadPath(values)
            if statement.kind == "factor":
                return site.example
            if site.name in fixed:
                value = fixed[site.name]
            else:  # through normal noise: many of torch's own samplers cannot be batched
                mechanism = mechanism_of(site, statement)
                value = mechanism.forward(torch.randn(mechanism.noise_shape(site), dtype=torch.float64))
            is_broken = value.isnan() & (statement.kind == "random")
            values[site.name] = (
                action[site.name].double() if site.name in action else torch.where(is_broken, torch.inf, value)
            )
            like = statement.computed if statement.kind == "deterministic" else site.example
            return for_every_unit(torch.where(is_broken, 0.0, value).to(like.dtype))

        pyro.do(
            Intercept(draw)(structure.program), data={name: for_every_unit(value) for name, value in action.items()}
        )()
        return values

    def work() -> Arrays:
        if action:
            check_action(structure, action, sites, action)
        with blame_model(
            "while it was sampled",
            f"Check that its mechanisms accept {'the values in do' if world else 'every value'}.",
        ):
            return structure.run_units(unit, draws, max(count, 1))

    record, columns = session.run(work, seed), {}
    for name in (name for name in structure.sites if name in record or name in sites):
        values = record.get(name, np.full((count, *structure.sites[name].shape), np.nan))[:count]
        if structure.sites[name].kind == "random" and np.isinf(values).any():
            raise ModelError(
                f"The site {name!r} sometimes has invalid parameters. Keep its mechanism within its domain."
            )
        for element in np.ndindex(values.shape[1:]):
            label = f"{name}[{', '.join(map(str, element))}]" if element else name
            columns[label] = _column(values[:, *element], list(session.states.get(name, [])))
    return pd.DataFrame(columns)


def _column(values: np.ndarray, states: list[str]) -> np.ndarray | pd.Categorical:
    if states and np.isin(values[~np.isnan(values)], np.arange(len(states))).all():
        return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), pd.Index(states))
    return values.astype(int) if ((values == values.round()) & (np.abs(values) < 2**53)).all() else values
