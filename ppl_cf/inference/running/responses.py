"""A discrete site that hides its noise must give the same response to the same setting, in every world."""

from collections.abc import Iterable, Mapping

import torch

from ppl_cf.inference.hidden_noise import same_setting
from ppl_cf.model.distributions.scoring import count_summary
from ppl_cf.model.mechanism import Mechanism
from ppl_cf.model.reader import Site


def setting_of(mechanism: Mechanism, causes: Iterable[Site], values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """What the site responds to, by element: its probabilities, then its parents' values."""
    shape, probs = mechanism.site.batch_shape, mechanism.table
    if probs is None:
        probs = count_summary(mechanism.statement.fn)
    parts = [probs.expand(*shape, -1)]
    for cause in causes:
        value = values.get(cause.name, torch.zeros(cause.shape)).double().nan_to_num(0.0)
        if cause.shape[: len(shape)] == shape:
            parts.append(value.reshape(*shape, -1))
        elif not cause.shape:
            parts.append(value.expand(*shape, 1))
    return torch.cat(parts, dim=-1)


def as_before(
    site: Site, value: torch.Tensor, setting: torch.Tensor, settings: torch.Tensor, responses: torch.Tensor
) -> torch.Tensor:
    """The value, except where one of the earlier settings, along the first axis, is met again."""
    for earlier, response in zip(settings, responses, strict=True):
        again = same_setting(setting, earlier)
        if site.categories and site.event_dim:
            again, response = again[..., None], (response[..., None] == torch.arange(site.categories)).double()
        value = torch.where(again, response, value)
    return value
