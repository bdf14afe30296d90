"""Draws of a fitted model's parameters, in the forms that Pyro and ArviZ hand them over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine

from ppl_cf.errors import ModelError, listing
from ppl_cf.isolation import callers_dtype, isolated
from ppl_cf.model.program import Arrays, Program, blame_model
from ppl_cf.model.structure import Structure

GUIDE_DRAWS = 512  # they are independent, so the error of a mean is under a twentieth of the spread


@dataclass(frozen=True)
class PosteriorDraws:
    """Draws by site, with their chains laid end to end; or a guide to draw them from."""

    draws: Arrays
    chains: int = 1
    guide: Callable[..., Any] | None = None

    def drawn(self, program: Program) -> "PosteriorDraws":
        """With draws from the guide as it is now, if there is one."""
        return self if self.guide is None else PosteriorDraws(_from_guide(replace(program, model=self.guide)))


def read_posterior(program: Program, samples: Any, guide: Callable[..., Any] | None, chains: int) -> PosteriorDraws:
    """A private copy of the draws, checked to be of one length."""
    if not isinstance(chains, Integral) or chains < 1:
        raise ModelError(f"num_chains must be a whole number from 1; got {chains!r}.")
    if guide is not None and (samples is not None or not callable(guide)):
        raise ModelError("guide must be a fitted Pyro guide, such as AutoNormal(model), without posterior_samples.")
    if samples is None:
        return PosteriorDraws({}, guide=guide)
    by_site, has_chains = _by_site(samples)
    draws = {name: _as_array(name, values) for name, values in by_site.items()}
    if has_chains or _has_chain_axis(program, draws, chains):
        found = len(next(iter(draws.values())))
        if chains not in (1, found):
            raise ModelError(f"posterior_samples has {found} chains, but num_chains={chains}. Leave num_chains out.")
        draws, chains = {name: np.concatenate(values) for name, values in draws.items()}, found
    lengths = {name: len(values) if values.ndim else 0 for name, values in draws.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        raise ModelError(
            f"posterior_samples must have the same number of draws along the first axis of each site; got {lengths}. "
            "For a point estimate, give each value[None]."
        )
    if next(iter(lengths.values())) % chains:
        raise ModelError(f"num_chains={chains} does not divide the number of draws. Lay whole chains end to end.")
    return PosteriorDraws(draws, int(chains))


def _by_site(samples: Any) -> tuple[Mapping[str, Any], bool]:
    """The arrays, and whether they are known to start with axes for the chain and the draw."""
    has_chains = True
    if hasattr(samples, "get_samples"):
        if not (samples := samples.get_samples(group_by_chain=True)):
            raise ModelError("The MCMC in posterior_samples has no draws yet. Call its .run() first.")
    elif hasattr(dataset := getattr(samples, "posterior", samples), "data_vars"):
        has_chains = "sample" not in dataset.dims  # as `arviz.extract` leaves them
        axes = ("chain", "draw") if has_chains else ("sample",)
        samples = {
            name: values.transpose(*axes, ...)
            for name, values in dataset.data_vars.items()
            if set(axes) <= set(values.dims)
        }
    else:
        has_chains = False
    if not isinstance(samples, Mapping) or not samples or hasattr(samples, "groups"):
        raise ModelError(
            "posterior_samples must be a dict of draws by site, an MCMC that has been run, or ArviZ data with a "
            "posterior group. Give a fitted guide as guide=."
        )
    return samples, has_chains


def _as_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values.numpy(force=True) if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ModelError(f"posterior_samples[{name!r}] must be a tensor or an array of numbers, with a row for a draw.")
    return array.astype(float)


def _has_chain_axis(program: Program, draws: Arrays, chains: int) -> bool:
    """Whether each array has two axes before its site's shape, and the first can be that of the chains."""
    leading = {values.shape[:2] for values in draws.values()}
    if len(leading) > 1 or len(first := leading.pop()) < 2 or first[1] < 2 or chains != first[0] > first[1]:
        return False
    with isolated():
        sites = Structure(program, {}, callers_dtype()).sites
    fits = [values[0, 0].size == np.prod(sites[name].shape) for name, values in draws.items() if name in sites]
    return bool(fits) and all(fits)


def _from_guide(guide: Program) -> Arrays:
    draws: dict[str, list[np.ndarray]] = {}
    with isolated(dtype=callers_dtype()), torch.no_grad(), blame_model("in its guide", "Check the guide's arguments."):
        fitted = set(pyro.get_param_store())
        if getattr(guide.model, "prototype_trace", True) is None and not fitted:
            raise ModelError("The guide has not been fitted. Train it with SVI first.")
        for _ in range(GUIDE_DRAWS):
            trace = poutine.util.prune_subsample_sites(poutine.trace(guide).get_trace())
            sites: dict[str, Any] = dict(trace.iter_stochastic_nodes())
            for name, site in sites.items():
                if not site["infer"].get("is_auxiliary"):
                    draws.setdefault(name, []).append(site["value"].numpy(force=True).astype(float))
            if new := set(pyro.get_param_store()) - fitted:
                raise ModelError(
                    f"The guide has not been fitted: Pyro's parameter store lacks {listing(sorted(new))}. Train it "
                    "with SVI, and do not clear the store."
                )
    if not draws or any(len(values) < GUIDE_DRAWS for values in draws.values()):
        raise ModelError("The guide must draw the same sites in every run, and at least one. Use posterior_samples.")
    arrays = {name: np.stack(values) for name, values in draws.items()}
    is_point = all((values == values[0]).all() for values in arrays.values())
    return {name: values[:1] for name, values in arrays.items()} if is_point else arrays
