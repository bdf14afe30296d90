"""How different the arms look in a representation (Johansson, Shalit and Sontag, 2016)."""

import torch


def discrepancy(phi: torch.Tensor, treated: torch.Tensor) -> torch.Tensor:
    """The discrepancy of linear hypotheses, for `phi` as (rows, features) and a 0/1 treatment.

    It is the spectral norm of the difference between the factual and counterfactual second moments of
    [phi, t], in closed form. The paper omits the absolute value, which matters when under half are treated.
    """
    excess = treated.mean() - 0.5
    gap = (2 * treated - 1) @ phi / len(treated)
    return excess.abs() + torch.linalg.vector_norm(torch.cat([excess[None], gap]))


def imbalance(phi: torch.Tensor, arm: torch.Tensor, arms: int) -> torch.Tensor:
    """The mean discrepancy between each arm and the rest. Centring `phi` leaves only their difference."""
    centred = phi - phi.mean(0)
    return torch.stack([discrepancy(centred, (arm == one).to(phi.dtype)) for one in range(1, arms)]).mean()
