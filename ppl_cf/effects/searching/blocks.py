"""The smooth features that a chain may switch on, in blocks, and what each costs."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch

from ppl_cf.effects.features import smooth
from ppl_cf.effects.features.representation import BUMPS, WAVES, Additive, Representation
from ppl_cf.effects.priors import PRIORS

_PROVEN_KERNEL_PRICE = 6.0  # nats that SVI spends on a kernel's metric only where the surface needs one


class Kind(Enum):
    LINEAR = auto()  # a line in every covariate
    DIRECTION = auto()  # a curve along a learned direction
    AXIS = auto()  # a curve along one covariate
    SHARED_KERNEL = auto()  # a kernel with the metric that SVI learned for the shared head
    ARM_KERNEL = auto()  # and for the arms' heads
    DIFFUSE_KERNEL = auto()  # a kernel over all the covariates that matter
    ADDITIVE = auto()  # a curve in every covariate


LEARNED_KERNELS = (Kind.SHARED_KERNEL, Kind.ARM_KERNEL)


class Source(NamedTuple):
    """One curve or kernel. Its blocks rest on the same learned parameters."""

    kind: Kind
    number: int = 0


class HeadBlock(NamedTuple):
    """Features that enter a head together, under one amplitude.

    `profiles` lists the choices of relative prior scales, as (choices, features). `cost` is minus the log
    prior odds of being on. Blocks of one `source` pay its `price` in nats once; without it, features that were
    fitted to noise would look like a discovery. A steep curve stays out of the contrast head, where it would bend
    one arm to mirror the other. A block that is `expected` in the effect has even odds there while nothing else
    is: few effects are exactly constant, and intervals must allow for variation too faint to prove.
    """

    name: Hashable
    features: np.ndarray
    profiles: np.ndarray
    cost: float
    source: Source = Source(Kind.LINEAR)
    price: float = 0.0
    in_contrast: bool = True
    expected: bool = False


@dataclass(frozen=True)
class Origins:
    """Where a representation's curves and kernels came from, in its order.

    `emphases` lists ways to share a variance among the covariates, and `direction_scales` holds the prior scales of
    the entries of each learned direction.
    """

    emphases: np.ndarray
    curves: list[Source] = field(default_factory=list)
    kernels: list[Source] = field(default_factory=list)
    prices: dict[Source, float] = field(default_factory=dict)
    direction_scales: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    def blocks(self, phi: Representation) -> list[HeadBlock]:
        blocks: list[HeadBlock] = []
        start = phi.tilt_count + 1 + phi.extra

        def add(source: Source, profiles: np.ndarray, cost: float, price: float, in_contrast: bool = True) -> None:
            nonlocal start
            features, name = start + np.arange(profiles.shape[1]), (source, sum(b.source == source for b in blocks))
            expected = source.kind in (Kind.LINEAR, Kind.DIFFUSE_KERNEL)
            blocks.append(HeadBlock(name, features, profiles, cost, source, price, in_contrast, expected))
            start += profiles.shape[1]

        # Where the surface has needed a learned kernel, weak and diffuse patterns are no surprise either.
        proven = any(self.prices[source] > _PROVEN_KERNEL_PRICE for source in self.kernels)
        diffuse_cost = 0.0 if proven else PRIORS.diffuse_cost
        if len(phi.linear):
            add(Source(Kind.LINEAR), np.sqrt(self.emphases @ phi.linear.T**2), diffuse_cost, 0.0)
        spectra = smooth.log_spectrum(torch.tensor(PRIORS.wave_lengths, dtype=torch.float64), WAVES).exp().numpy()
        for source, curve in zip(self.curves, phi.curves, strict=True):
            price = 0.0 if len(curve.tilted) else self.prices[source]  # tilts pay through the evidence
            if source.kind is Kind.DIRECTION:
                add(source, np.ones((1, 1)), PRIORS.line_cost, price)
                add(source, np.ones((1, 2)), PRIORS.bend_cost, price, in_contrast=False)
            else:
                start += 3  # the products already offer a line and a bend
            add(source, spectra, PRIORS.waves_cost, price, in_contrast=source.kind is Kind.AXIS)
        for source, kernel in zip(self.kernels, phi.kernels, strict=True):
            if isinstance(kernel, Additive):
                profiles = np.sqrt(self.emphases[:, kernel.columns]).repeat(len(BUMPS), 1)
            else:
                profiles = np.ones((1, len(kernel)))
            add(source, profiles, diffuse_cost, self.prices[source])
        return blocks
