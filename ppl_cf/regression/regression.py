"""A fitted distribution of one column given others, by posterior draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_cf.regression.families import Family
from ppl_cf.regression.inputs import Inputs
from ppl_cf.regression.terms import Basis

_ROWS_AT_ONCE = 512  # their features stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Regression:
    """The family's parameters are `basis(inputs(parents, gently)) @ weights[draw]`."""

    family: Family
    inputs: Inputs
    gently: bool
    basis: Basis
    weights: Tensor  # by draw, feature and parameter

    def _times(self, parents: Tensor, weights: Tensor) -> Tensor:
        """For many rows, and weights by feature and anything."""
        products, coordinates = len(self.basis.left), self.inputs(parents, self.gently)
        result = self.basis.products(coordinates) @ weights[:products]
        if len(self.basis.phases):
            for rows, part in zip(coordinates.split(_ROWS_AT_ONCE), result.split(_ROWS_AT_ONCE), strict=True):
                part.addmm_(self.basis.waves(rows), weights[products:])
        return result

    def central(self, parents: Tensor) -> list[Tensor]:
        """The posterior mean of each parameter, by row."""
        return list(self._times(parents, self.weights.mean(0)).T)

    def by_draw(self, parents: Tensor) -> list[Tensor]:
        """Each parameter, by row and draw."""
        draws, features, parameters = self.weights.shape
        weights = self.weights.permute(1, 2, 0).reshape(features, -1)
        return list(self._times(parents, weights).reshape(len(parents), parameters, draws).unbind(1))

    def distribution(self, parents: Tensor, draw: Tensor) -> Any:
        """The Pyro distribution under one draw, for parents along a last axis."""
        if torch.is_grad_enabled():
            return self.family.distribution(self._directly(parents, draw).unbind(-1))
        return self.family.distribution(_InBulk.apply(self, parents, draw).unbind(-1))

    def _directly(self, parents: Tensor, draw: Tensor) -> Tensor:
        return (self.basis(self.inputs(parents, self.gently))[..., None, :] @ self.weights[draw])[..., 0, :]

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
        result[:, order] = torch.cat([self._times(rows, self.weights[at]) for at, rows in enumerate(groups)]).T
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
