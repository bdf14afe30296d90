"""What every outcome family offers, and how one becomes a Pyro distribution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.special import ndtri

from ppl_cf.model.distributions.noise import normal_cdf

Parameters = Sequence[Tensor]

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


class Family(ABC):
    """A distribution for a column, as a function of unconstrained parameters that broadcast together.

    The parameters are the `predictors`, which are meant to vary by row, and then the `shapes`. A family holds the
    column's centre and unit, so that zeros are a fair start and a standard normal is a fair prior for each.
    """

    is_discrete: ClassVar[bool] = False

    @property
    @abstractmethod
    def predictors(self) -> tuple[str, ...]: ...

    @property
    def shapes(self) -> tuple[str, ...]:
        return ()

    @property
    def support(self) -> Any:
        return constraints.real

    @property
    def point_masses(self) -> tuple[float, ...]:
        """The values of a continuous family that have a probability of their own."""
        return ()

    @property
    def is_linear(self) -> bool:
        """Whether values grow no faster than in proportion to the first predictor."""
        return getattr(self, "link", None) != "log"

    @abstractmethod
    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        """The log density, or at a value that has a probability of its own, the log of that."""

    @abstractmethod
    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        """The quantile at which standard normal noise lies."""

    @abstractmethod
    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        """The noise that gives a value. Where a stretch of noise does, `spare` noise picks the place in it."""

    def mean(self, parameters: Parameters) -> Tensor:
        return expectation(self.value([parameter[..., None] for parameter in parameters], nodes(parameters[0])))

    def rank(self, parameters: Parameters, value: Tensor) -> tuple[Tensor, Tensor]:
        """P(Y < value) and P(Y <= value)."""
        below, up_to = (normal_cdf(self.noise(parameters, value, torch.tensor(end))) for end in (-torch.inf, torch.inf))
        return below, up_to

    def quantile(self, parameters: Parameters, level: Tensor) -> Tensor:
        return self.value(parameters, ndtri(level))

    def distribution(self, parameters: Parameters) -> Any:
        """The Pyro distribution."""
        return FamilyDistribution(self, parameters)

    def score(self, parameters: Parameters, value: Tensor) -> Tensor:
        """The gradient of each value's log density, by parameter along a first axis."""
        with torch.enable_grad():
            each = [part.detach().requires_grad_() for part in torch.broadcast_tensors(*parameters, value)[:-1]]
            return torch.stack(torch.autograd.grad(self.log_prob(each, value).sum(), each))

    def information(self, parameters: Parameters) -> Tensor:
        """Fisher's information, by parameter, parameter and row. It only steers a fit, so it may be approximate."""
        raise NotImplementedError


class FamilyDistribution(TorchDistribution):
    """A family at some parameters."""

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]
    has_rsample = True

    def __init__(self, family: Family, parameters: Parameters, batch_shape: Sequence[int] = ()) -> None:
        self.family, self.parameters = family, tuple(parameters)
        shape = np.broadcast_shapes(tuple(batch_shape), *(parameter.shape for parameter in parameters))
        super().__init__(torch.Size(shape), validate_args=False)

    @property
    def support(self) -> Any:
        return self.family.support

    @property
    def has_point_mass(self) -> bool:
        return bool(self.point_masses)

    @property
    def point_masses(self) -> tuple[float, ...]:
        return self.family.point_masses

    @property
    def mean(self) -> Tensor:
        return self.family.mean(self.parameters).expand(self.batch_shape)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "FamilyDistribution":
        return FamilyDistribution(self.family, self.parameters, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.from_noise(torch.randn((*sample_shape, *self.batch_shape), dtype=self.parameters[0].dtype))

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.family.log_prob(self.parameters, value)
        return log_prob.expand(np.broadcast_shapes(log_prob.shape, self.batch_shape))

    def cdf(self, value: Tensor) -> Tensor:
        return self.family.rank(self.parameters, value)[1]

    def icdf(self, value: Tensor) -> Tensor:
        return self.family.quantile(self.parameters, value)

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.family.value(self.parameters, noise)

    def to_noise(self, value: Tensor, spare: Tensor) -> Tensor:
        return self.family.noise(self.parameters, value, spare)


def nodes(like: Tensor) -> Tensor:
    """The values of standard normal noise at which `expectation` wants a function, along a last axis."""
    return torch.as_tensor(_NODES, dtype=like.dtype)


def expectation(at_nodes: Tensor) -> Tensor:
    """Gauss-Hermite quadrature."""
    return at_nodes @ torch.as_tensor(_WEIGHTS / _WEIGHTS.sum(), dtype=at_nodes.dtype)
