"""The coordinates that a column's parents are turned into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_MARGIN = 0.25  # curves are followed this far beyond the data, as a share of their range; then only lines go on
_LONG_TAIL = 0.2  # in nats a row: how much more normal a parent must look on a log scale to get that scale too


@dataclass(frozen=True)
class Inputs:
    """For each coordinate: the `parent` that it reads, and how.

    It marks one `label` of the parent, if that is not NaN. Otherwise it is the parent itself or, if `softness` is
    positive, `asinh((parent - origin) / softness)`, which is close to a logarithm. It is then standardised.
    """

    parent: Tensor
    label: Tensor
    origin: Tensor
    softness: Tensor
    centre: Tensor
    scale: Tensor
    lowest: Tensor
    highest: Tensor

    def __len__(self) -> int:
        return len(self.parent)

    def standardised(self, parents: Tensor) -> Tensor:
        values = parents[..., self.parent]
        is_tamed = self.softness > 0
        if is_tamed.any():
            tamed = ((values - self.origin) / torch.where(is_tamed, self.softness, 1.0)).asinh()
            values = torch.where(is_tamed, tamed, values)
        if not self.label.isnan().all():
            values = torch.where(self.label.isnan(), values, (values == self.label).to(values.dtype))
        return (values - self.centre) / self.scale

    def __call__(self, parents: Tensor, gently: bool = False) -> Tensor:
        """A one; the coordinates held within their margins; the same, going on beyond them; and the part beyond.

        Under a link such as the logarithm they must go on `gently`, as a power law does, or values would overflow.
        """
        standard = self.standardised(parents)
        held = standard.clamp(self.lowest, self.highest)
        beyond = standard - held
        if gently:
            reach = (held + self.centre / self.scale).abs().clamp(min=1)
            beyond = torch.where(self.softness > 0, beyond, reach * (beyond.abs() / reach).log1p().copysign(beyond))
        return torch.cat([torch.ones((*held.shape[:-1], 1), dtype=held.dtype), held, held + beyond, beyond], dim=-1)


def read_inputs(parents: np.ndarray, labels: Sequence[int]) -> Inputs:
    """Coordinates for the columns of `parents`. `labels` says how many labels each has, or 0 for a number."""
    coordinates: list[tuple[float, ...]] = []
    for parent, (values, count) in enumerate(zip(parents.T, labels, strict=True)):
        if count > 2:
            # All labels share a scale, so that the rare ones are the most shrunk.
            coordinates += [(parent, label, 0, 0, (values == label).mean(), 0.5, -2, 2) for label in range(count)]
            continue
        coordinates.append((parent, np.nan, 0, 0, *_standards(values)))
        if taming := _taming(values):
            coordinates.append((parent, np.nan, *taming, *_standards(np.arcsinh((values - taming[0]) / taming[1]))))
    parent, *rest = torch.tensor(coordinates, dtype=torch.float64).reshape(-1, 8).T.contiguous()
    return Inputs(parent.long(), *rest)


def _standards(values: np.ndarray) -> tuple[float, float, float, float]:
    """The centre and scale, and the margins in their terms, rounded so that they give no row's value away."""
    if values.min() == values.max():
        return values[0], max(abs(values[0]), 1.0), 0, 0
    lowest, highest = (np.array([values.min(), values.max()]) - values.mean()) / values.std()
    margin = _MARGIN * (highest - lowest)
    return values.mean(), values.std(), np.floor(4 * (lowest - margin)) / 4, np.ceil(4 * (highest + margin)) / 4


def _taming(values: np.ndarray) -> tuple[float, float] | None:
    """The origin and softness of a log scale for a parent with a long tail."""
    if len(np.unique(values)) < 5:
        return None
    if values.min() > 0:
        origin, softness = 0.0, rounded(values.min() / 10, digits=1)
    elif values.min() == 0:
        origin, softness = 0.0, rounded(np.quantile(values[values > 0], 0.1), digits=1)
    else:
        origin = float(np.sort(values)[len(values) // 4 : -len(values) // 4].mean())
        softness = rounded(np.median(np.abs(values - origin)[values != origin]), digits=1)
    tamed = np.arcsinh((values - origin) / softness)
    gain = np.log(values.std() / tamed.std()) - np.log(np.hypot(values - origin, softness)).mean()
    # A positive parent may well act through its logarithm even if it is only a little skewed.
    return (origin, softness) if gain > (_LONG_TAIL / 10 if values.min() > 0 else _LONG_TAIL) else None


def rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")
