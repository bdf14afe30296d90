"""Sites that are drawn once and matter throughout, such as an infection rate.

Resampling only ever thins their values out. So the values of a discrete one are kept alive as strata, and a continuous
one is proposed near where an earlier filter found it.
"""

import numpy as np
import torch

from ppl_cf.data.rows import number_rows
from ppl_cf.inference.taped.filtering import Filter, Start
from ppl_cf.inference.taped.tape import Latent

_MOST_NUMBERS = 8  # a normal fit in more dimensions proposes no better than the prior
_MOST_STRATA = 256
_INFLATION = 1.5  # the proposal must have wider tails than the posterior
_PRIOR_SHARE = 0.2  # of the proposal, for what the earlier filter missed


class Statics:
    def __init__(self, filter: Filter) -> None:
        tape = self.tape = filter.tape
        lasting = (slot for slot, at in filter.last_read.items() if at - filter.made[slot] >= len(filter.stages) / 2)
        behind = set(tape.leading_to(lasting))
        self.discrete: list[Latent] = []
        self.continuous: list[Latent] = []
        self.size, strata = 0, 1
        for latent in tape.latents.values():
            if latent.value not in behind or not latent.has_noise or tape.has_unknown_parents(latent):
                continue
            site, size = latent.site, tape.examples[latent.noise].numel()
            if site.categories and size <= _MOST_NUMBERS and strata * site.categories**size <= _MOST_STRATA:
                self.discrete.append(latent)
                strata *= site.categories**size
            elif self.size + size <= _MOST_NUMBERS:
                self.continuous.append(latent)
                self.size += size
        self.mean, self.root = np.zeros(self.size), np.eye(self.size)

    def propose(self, shape: tuple[int, int], rng: np.random.Generator) -> tuple[Start, np.ndarray]:
        """A start for the filter, and its continuous noise as one row for each particle."""
        count = shape[0] * shape[1]
        points = rng.standard_normal((count, self.size))
        fitted = rng.random(count) >= _PRIOR_SHARE
        points[fitted] = self.mean + points[fitted] @ self.root.T
        whitened = (points - self.mean) @ np.linalg.inv(self.root).T
        log_odds = (
            0.5 * (np.vecdot(points, points) - np.vecdot(whitened, whitened)) - np.log(self.root.diagonal()).sum()
        )
        log_ratio = -np.logaddexp(np.log(_PRIOR_SHARE), np.log1p(-_PRIOR_SHARE) + log_odds)

        ends = np.cumsum([self.tape.examples[latent.noise].numel() for latent in self.continuous], dtype=int)
        noise = dict(zip((latent.noise for latent in self.continuous), np.split(points, ends, axis=1), strict=False))
        values = []
        for latent in self.discrete:
            noise[latent.noise] = rng.standard_normal((count, *self.tape.examples[latent.noise].shape))
            parameters = [self.tape.constants[slot] for slot in latent.parameters]
            draw = torch.vmap(latent.law.draw, (0, *[None] * len(parameters)))
            values.append(draw(torch.from_numpy(noise[latent.noise]), *parameters).reshape(count, -1).double().numpy())
        strata = number_rows([*np.hstack(values).T], count) if values else None
        return Start(noise, log_ratio, strata), points

    def fit(self, points: np.ndarray) -> None:
        """Centre the proposal on draws from the posterior."""
        if self.size:
            self.mean = points.mean(axis=0)
            covariance = np.cov(points.T).reshape(self.size, self.size) + 1e-4 * self.root @ self.root.T
            self.root = _INFLATION * np.linalg.cholesky(covariance)
