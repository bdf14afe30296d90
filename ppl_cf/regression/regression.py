"""A fitted distribution of one column given others, by posterior draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_cf.regression.bases import Basis
from ppl_cf.regression.families import Family
from ppl_cf.regression.inputs import Inputs

_FEATURES_AT_ONCE = 2**15  # they stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Regression:
    """The family's parameters are the features of the parents times a draw's weights, held within limits."""

    family: Family
    inputs: Inputs
    bases: tuple[Basis, ...]
    weights: Tensor  # by draw, feature and parameter
    lowest: Tensor  # by parameter
    highest: Tensor

    def features(self, parents: Tensor) -> Tensor:
        coordinates = self.inputs(parents, gently=not self.family.is_linear)
        return torch.cat([basis(coordinates) for basis in self.bases], dim=-1)

    def _times(self, parents: Tensor, weights: Tensor) -> Tensor:
        """For many rows, and weights by feature and anything."""
        coordinates = self.inputs(parents, gently=not self.family.is_linear)
        result = torch.zeros(len(parents), weights.shape[1], dtype=weights.dtype)
        for basis, own in zip(self.bases, weights.split([len(basis) for basis in self.bases]), strict=True):
            step = _FEATURES_AT_ONCE // len(basis)
            for start in range(0, len(parents), step):
                result[start : start + step].addmm_(basis(coordinates[start : start + step]), own)
        return result

    def _limited(self, parameters: Tensor) -> Tensor:
        return parameters.clamp(self.lowest, self.highest)

    def central(self, parents: Tensor) -> list[Tensor]:
        """The posterior mean of each parameter, by row."""
        return list(self._limited(self._times(parents, self.weights.mean(0))).T)

    def by_draw(self, parents: Tensor) -> list[Tensor]:
        """Each parameter, by row and draw."""
        draws, features, parameters = self.weights.shape
        result = self._times(parents, self.weights.transpose(0, 1).reshape(features, -1))
        return list(self._limited(result.reshape(len(parents), draws, parameters)).unbind(-1))

    def distribution(self, parents: Tensor, draw: Tensor) -> Any:
        """The Pyro distribution under one draw, for parents along a last axis."""
        if torch.is_grad_enabled():
            return self.family.distribution(self._directly(parents, draw).unbind(-1))
        return self.family.distribution(_InBulk.apply(self, parents, draw).unbind(-1))

    def _directly(self, parents: Tensor, draw: Tensor) -> Tensor:
        return self._limited((self.features(parents)[..., None, :] @ self.weights[draw])[..., 0, :])

    def _in_bulk(self, parents: Tensor, draw: Tensor) -> Tensor:
        """The same as `_directly` for a long batch, with no copy of the weights for each row. Parameters come first."""
        is_new = torch.ones(len(parents), dtype=torch.bool)
        is_new[1:] = (parents[1:] != parents[:-1]).any(-1)
        if int(is_new.sum()) * len(self.weights) <= 4 * len(parents):  # a table's row comes once for each draw
            place = (is_new.cumsum(0) - 1) * len(self.weights) + draw
            return torch.stack([parameter.reshape(-1)[place] for parameter in self.by_draw(parents[is_new])])
        order = torch.from_numpy(np.argsort(draw.numpy().astype(np.int16), kind="stable"))
        groups = parents[order].split(draw.bincount().tolist())
        result = torch.empty(self.weights.shape[-1], len(parents), dtype=parents.dtype)
        result[:, order] = self._limited(
            torch.cat([self._times(rows, self.weights[at]) for at, rows in enumerate(groups)])
        ).T
        return result


class _InBulk(torch.autograd.Function):
    """Lets a regression see a whole batch of units under `torch.vmap`."""

    @staticmethod
    def forward(regression: Regression, parents: Tensor, draw: Tensor) -> Tensor:
        return regression._directly(parents, draw)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """No gradient is taken, so nothing is saved."""

    @staticmethod
    def vmap(info: Any, axes: Any, regression: Regression, parents: Tensor, draw: Tensor) -> tuple[Tensor, int]:  # type: ignore[override]
        parents, draw = (
            tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip((parents, draw), axes[1:], strict=True)
        )
        if parents.dim() != 2 or draw.dim() != 1:
            return regression._directly(parents, draw.reshape(draw.shape + (1,) * (parents.dim() - 1 - draw.dim()))), 0
        return regression._in_bulk(parents, draw), 1
