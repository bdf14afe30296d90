"""A fitted distribution of one column given others, by posterior draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_cf.regression.bases import Basis
from ppl_cf.regression.families import Family
from ppl_cf.regression.inputs import Inputs

_FEATURES_AT_ONCE = 2**16  # they stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Regression:
    """The family's parameters are the features of the parents times a draw's weights, held within limits."""

    family: Family
    inputs: Inputs
    bases: tuple[Basis, ...]
    weights: Tensor  # by draw, feature and parameter
    lowest: Tensor  # by parameter
    highest: Tensor

    def _coordinates(self, parents: Tensor) -> Tensor:
        return self.inputs(parents, gently=not self.family.is_linear)

    def features(self, parents: Tensor) -> Tensor:
        coordinates = self._coordinates(parents)
        return torch.cat([basis(coordinates) for basis in self.bases], dim=-1)

    def _times(self, coordinates: Tensor, weights: Tensor) -> Tensor:
        """By anything and row, given the weights by that and feature."""
        result, ends = np.zeros((len(weights), len(coordinates))), np.cumsum([len(basis) for basis in self.bases])
        for basis, own in zip(self.bases, np.split(weights.numpy(), ends[:-1], axis=1), strict=True):
            used, step = np.flatnonzero(own.any(axis=1)), _FEATURES_AT_ONCE // own.shape[1]  # most weights are zero
            for start in range(0, len(coordinates) if len(used) else 0, step):
                result[used, start : start + step] += own[used] @ basis(coordinates[start : start + step]).numpy().T
        return torch.from_numpy(result)

    def _limited(self, parameters: Tensor) -> Tensor:
        """For parameters along the first axis."""
        return parameters.movedim(0, -1).clamp(self.lowest, self.highest).movedim(-1, 0)

    def central(self, parents: Tensor) -> list[Tensor]:
        """The posterior mean of each parameter, by row."""
        return list(self._limited(self._times(self._coordinates(parents), self.weights.mean(0).T)))

    def by_draw(self, parents: Tensor) -> Tensor:
        """By parameter, row and draw."""
        draws, features, parameters = self.weights.shape
        result = self._times(self._coordinates(parents), self.weights.permute(2, 0, 1).reshape(-1, features))
        return self._limited(result.reshape(parameters, draws, len(parents))).transpose(1, 2)

    def distribution(self, parents: Tensor, draw: Tensor) -> Any:
        """The Pyro distribution under one draw, for parents along a last axis."""
        if torch.is_grad_enabled():
            return self.family.distribution(self._directly(parents, draw).unbind(-1))
        return self.family.distribution(_InBulk.apply(self, parents, draw).unbind(-1))

    def _directly(self, parents: Tensor, draw: Tensor) -> Tensor:
        parameters = (self.features(parents)[..., None, :] @ self.weights[draw])[..., 0, :]
        return parameters.clamp(self.lowest, self.highest)

    def _in_bulk(self, parents: Tensor, draw: Tensor) -> Tensor:
        """The same as `_directly` for a long batch, with no copy of the weights for each row. Parameters come first."""
        draws, _, parameters = self.weights.shape
        is_new = torch.ones(len(parents), dtype=torch.bool)
        is_new[1:] = (parents[1:] != parents[:-1]).any(-1)
        if int(is_new.sum()) * draws <= 4 * len(parents):  # a table's row comes once for each draw
            place = (is_new.cumsum(0) - 1) * draws + draw
            return self.by_draw(parents[is_new]).reshape(parameters, -1).index_select(1, place)
        order = torch.from_numpy(np.argsort(draw.numpy().astype(np.int16), kind="stable"))
        groups = self._coordinates(parents.index_select(0, order)).split(draw.bincount().tolist())
        found = torch.cat([self._times(rows, self.weights[at].T) for at, rows in enumerate(groups)], dim=1)
        return torch.empty_like(found).index_copy_(1, order, self._limited(found))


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
