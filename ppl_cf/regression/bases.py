"""Features of the coordinates, along a last axis. A predictor is a weighted sum of them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Products:
    """Products of a `left` and a `right` coordinate. The first coordinate is one, so they include lines."""

    left: Tensor
    right: Tensor

    def __len__(self) -> int:
        return self.left.numel()

    def __call__(self, coordinates: Tensor) -> Tensor:
        return coordinates[..., self.left] * coordinates[..., self.right]


@dataclass(frozen=True, eq=False)
class Waves:
    """Fourier features: with standard normal weights, their sum is close to a Gaussian process."""

    frequencies: Tensor  # by coordinate and wave. The first coordinate is one, so its row holds the phases
    amplitudes: Tensor

    def __len__(self) -> int:
        return self.amplitudes.numel()

    def __call__(self, coordinates: Tensor) -> Tensor:
        return (coordinates[..., : self.frequencies.shape[0]] @ self.frequencies).cos_().mul_(self.amplitudes)


@dataclass(frozen=True, eq=False)
class NetworkBasis:
    """A fitted hidden layer, and its derivatives by its own weights, which carry the doubt about those."""

    inputs: Products
    weights: Tensor  # by input and unit

    def __len__(self) -> int:
        return self.weights.numel() + self.weights.shape[1]

    def __call__(self, coordinates: Tensor) -> Tensor:
        inputs = self.inputs(coordinates)
        units = (inputs @ self.weights).tanh()
        return torch.cat([units, ((1 - units.square())[..., None] * inputs[..., None, :]).flatten(-2)], dim=-1)


Basis = Products | Waves | NetworkBasis
