"""What may be assumed of a discrete site that hides its noise, and the joint law of its values in several worlds."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ppl_cf.errors import ModelError, TooLargeError, UndeterminedError, listing, suggestion
from ppl_cf.model.reader import Site

KINDS = ("monotone", "gumbel", "independent")
Noise = str | Mapping[str, str] | None
_MEANINGS = {
    "monotone": "monotone noise: one uniform draw through the inverse CDF",
    "gumbel": "Gumbel-max noise",
    "independent": "independent noise for each setting of the parents",
}


def check_noise(noise: Noise, sites: Mapping[str, Site]) -> None:
    """Refuse a `noise=` argument that names an unknown kind or site."""
    for name, kind in noise.items() if isinstance(noise, Mapping) else [] if noise is None else [(None, noise)]:
        if not isinstance(kind, str) or kind not in KINDS:
            raise ModelError(f"There is no kind of noise {kind!r}. {suggestion(kind, KINDS)}")
        if name is not None and name not in sites:
            raise ModelError(f"noise names {name!r}, which is no site. {suggestion(name, sites)}")
        if name is not None and not sites[name].discrete and kind != "monotone":
            raise ModelError(f"noise={kind!r} applies to discrete random sites, and {name!r} is not one. Leave it out.")


def kind_of(noise: Noise, name: str) -> str | None:
    return noise.get(name) if isinstance(noise, Mapping) else noise


def assumptions(noise: Noise, sites: Iterable[Site]) -> tuple[str, ...]:
    """What is assumed by carrying the hidden noise of some sites from one world to another."""
    by_meaning: dict[str, list[str]] = {}
    for site in sites:
        meaning = (
            _MEANINGS.get(kind_of(noise, site.name) or "") if site.discrete else "the same quantile in every world"
        )
        if meaning:
            by_meaning.setdefault(meaning, []).append(site.name)
    return tuple(f"{listing(names, most=50)}: {meaning}" for meaning, names in by_meaning.items())


def undetermined(names: Iterable[str]) -> UndeterminedError:
    return UndeterminedError(
        f"The answer depends on how {listing(names)} would have responded to other values of its parents, which the "
        "model does not say. Assume it with noise='monotone', 'gumbel' or 'independent', or use .bounds() for the "
        "range of answers that needs no assumption."
    )


def same_setting(first: Any, second: Any) -> Any:
    """Whether two descriptions of a site's situation agree along their last axis, up to rounding."""
    return (abs(first - second) <= 2.5e-7 * abs(second)).all(-1)


def joint_probability(
    kind: str | None, probs: Sequence[np.ndarray], picks: Sequence[np.ndarray], settings: Sequence[np.ndarray]
) -> np.ndarray:
    """The probability that a site takes the value `picks[w]` in each world w.

    `probs[w]` and `settings[w]` describe it there along their last axis; all other axes broadcast. With no kind,
    independence is used: it allows whatever any other kind allows.
    """
    chances = [_at(p, pick) for p, pick in zip(probs, picks, strict=True)]
    if len(probs) == 1:
        return chances[0]
    if kind == "monotone" or (kind == "gumbel" and probs[0].shape[-1] == 2):
        return _monotone(probs, picks, chances)
    if kind == "gumbel":
        return _gumbel(probs, picks, chances)
    joint = chances[0]
    for world in range(1, len(probs)):
        factor = chances[world]
        for earlier in range(world):
            factor = np.where(same_setting(settings[world], settings[earlier]), picks[world] == picks[earlier], factor)
        joint = joint * factor
    return joint


def is_ambiguous(uncertain: Sequence[np.ndarray], settings: Sequence[np.ndarray]) -> np.ndarray:
    """Where the kind of noise matters: the site meets two different settings, and is left to chance in both."""
    pairs = (
        uncertain[world] & uncertain[earlier] & ~same_setting(settings[world], settings[earlier])
        for world in range(len(settings))
        for earlier in range(world)
    )
    return reduce(np.logical_or, pairs, np.array(False))


def _at(probs: np.ndarray, pick: np.ndarray) -> np.ndarray:
    return np.einsum("...k,...k->...", probs, pick[..., None] == np.arange(probs.shape[-1]))


def _monotone(probs: Sequence[np.ndarray], picks: Sequence[np.ndarray], chances: Sequence[np.ndarray]) -> np.ndarray:
    """The overlap of the values' stretches of [0, 1], measured from the nearer end so that tiny ones survive."""
    below = [_at(_before(p), pick) for p, pick in zip(probs, picks, strict=True)]
    above = [_at(_before(p[..., ::-1])[..., ::-1], pick) for p, pick in zip(probs, picks, strict=True)]
    overlap = reduce(np.minimum, chances)
    for ends in range(len(probs)):
        for starts in range(len(probs)):
            if ends != starts:
                from_below = below[starts] < 0.5
                upper = np.where(from_below, below[ends] + chances[ends], above[starts] + chances[starts])
                lower = np.where(from_below, below[starts], above[ends])
                # Stretches that only touch can overlap by a rounding error.
                overlap = np.minimum(overlap, np.where(upper - lower > 1e-14 * upper, upper - lower, 0))
    return overlap


def _before(probs: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(probs[..., :1]), probs.cumsum(-1)[..., :-1]], axis=-1)


def _gumbel(probs: Sequence[np.ndarray], picks: Sequence[np.ndarray], chances: Sequence[np.ndarray]) -> np.ndarray:
    """Gumbel-max is a race between exponential clocks, and has a closed form for up to two different winners.

    Let the winners' clocks show 1 - t and t. Every clock k must exceed both a[k] (1 - t) and b[k] t, where a and b
    are the largest odds of k against each winner. The probability is the integral over t of their sum to the power
    -2, which is piecewise linear.
    """
    possible = reduce(np.minimum, chances) > 0
    if possible.size * probs[0].shape[-1] > 2**26:
        raise TooLargeError(f"Gumbel-max noise needs a table of {possible.size:,} cells here. Use a sampling method.")
    first = second = np.full(possible.shape, -1)
    a = b = np.zeros((*possible.shape, probs[0].shape[-1]))
    for p, pick, chance in zip(probs, picks, chances, strict=True):
        racing = possible & ((p > 0).sum(-1) > 1)
        first = np.where(racing & (first < 0), pick, first)
        second = np.where(racing & (second < 0) & (pick != first), pick, second)
        if (racing & (pick != first) & (pick != second)).any():
            raise TooLargeError(
                "Gumbel-max noise has no closed form for three values in three worlds. Use a sampling method."
            )
        odds = p / np.where(chance > 0, chance, 1)[..., None]
        a = np.where((racing & (pick == first))[..., None], np.maximum(a, odds), a)
        b = np.where((racing & (pick == second))[..., None], np.maximum(b, odds), b)

    start = (_at(a, second) / (1 + _at(a, second)))[..., None]
    stop = np.maximum(1 / (1 + _at(b, first))[..., None], start)
    with np.errstate(all="ignore"):
        knots = np.sort(np.concatenate([start, np.nan_to_num(a / (a + b)).clip(start, stop), stop], axis=-1))
        sums = np.stack(
            [np.maximum(a * (1 - t[..., None]), b * t[..., None]).sum(-1) for t in np.moveaxis(knots, -1, 0)], -1
        )
        widths = np.diff(knots)
        two_winners = np.where(widths > 1e-14 * knots[..., 1:], widths / (sums[..., 1:] * sums[..., :-1]), 0).sum(-1)
        return np.where(second >= 0, two_winners, np.where(first >= 0, 1 / a.sum(-1), 1)) * possible
