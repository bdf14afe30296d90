"""The smooth part of the representation: curves along learned directions, and Gaussian-process features."""

import math

import torch

_REACH, _BOX = 4.0, 5.0


def bends(z: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
    """exp(rate z) less its tangent at zero: a parabola at rate 0, and compound growth away from it."""
    rate = torch.where(rate.abs() < 0.02, 0.02, rate)[:, None]
    return (torch.expm1(rate * z) - rate * z) / (rate**2 * torch.exp(rate**2))


def waves(z: torch.Tensor, count: int) -> torch.Tensor:
    """The sine basis of a Gaussian process on each row of `z`, as (directions, count, rows)."""
    bounded = _REACH * torch.tanh(z / _REACH)
    return torch.sin(_frequencies(count, z.dtype)[:, None] * (bounded[:, None, :] + _BOX))


def log_spectrum(length: torch.Tensor, count: int) -> torch.Tensor:
    """Log prior scales of the waves that make a squared-exponential process of unit variance."""
    length = length[..., None]
    log_density = (
        torch.log(length * math.sqrt(2 * math.pi) / _BOX) - (length * _frequencies(count, length.dtype)) ** 2 / 2
    )
    return (log_density / 2).clamp(min=-9.0)


def kernel(centres: torch.Tensor, x: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
    """The squared-exponential kernel as (centres, rows), from points as (columns, points)."""
    weights = relevance**2
    exponent = torch.addmm(-0.5 * (weights @ x**2), centres.T * weights, x) - 0.5 * (weights @ centres**2)[:, None]
    return exponent.clamp(min=-30.0).exp()


def whitener(centres: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
    """The matrix that turns the kernel at some centres into features with independent weights, in float64."""
    inner = kernel(centres.double(), centres.double(), relevance.double())
    identity = torch.eye(len(inner), dtype=inner.dtype)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(inner + 1e-4 * identity), identity, upper=False)


def _frequencies(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(1, count + 1, dtype=dtype) * (math.pi / (2 * _BOX))
