"""Find targets whose tails are too heavy for draws to give a mean, in any row, element or posterior draw."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ppl_cf.errors import Error
from ppl_cf.inference.convergence import has_power_tail, pareto_k
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.methods import EXACT
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.results.answer.summary import Result
from ppl_cf.session import Session

_HEAVIEST = 0.75  # of Pareto k: from here on, the error of a mean hardly falls with more draws
_SUSPECT_SHARE = 0.03  # of the variance, in one outcome; under such a tail it is nearly always ten times this
_WORRYING_HILL, _WORRYING_SHARE = 0.6, 0.3  # a log-normal stays below both, and is spared a second look
_SUSPECTS, _TAIL = 32, 0.03
_FEWEST_DRAWS, _AMPLE_DRAWS = 1000, 16_384  # to fit a tail at all, and within about 0.1
_FEW_VALUES = 8  # have no tail
_SECOND_LOOK_CELLS = 2**22


def why_no_mean(session: Session, question: Question, request: Request, result: Result) -> str | None:
    """Many rows get few draws each, too few to judge. So the most suspect row is drawn again, as if asked alone."""
    estimate, draws = result.estimate, session.structure.draw_count
    if (estimate.method in EXACT and draws < _FEWEST_DRAWS) or not estimate.mean.size or estimate.failures:
        return None
    values, weights = _by_row(estimate, draws)
    shares = _largest_shares(values, weights)
    row = int(shares.max(axis=1).argmax())
    if shares[row].max() < _SUSPECT_SHARE or len(np.unique(values[row])) <= _FEW_VALUES:
        return None
    suspects, values, weights = np.argsort(-shares[row]), values[row], weights[row]
    is_alone = estimate.mean.size == 1 and len(values) >= _FEWEST_DRAWS
    if not (is_alone or estimate.method in EXACT or len(values) >= _AMPLE_DRAWS):
        hill = max(_hill(values[:, at], weights[:, at]) for at in suspects[:_SUSPECTS])
        if hill < _WORRYING_HILL and shares[row].max() < _WORRYING_SHARE:
            return None
        ample = _AMPLE_DRAWS if session.structure.batched else _FEWEST_DRAWS
        count = max(min(ample, _SECOND_LOOK_CELLS // len(suspects)) // draws, 32)
        first = int((result.row_of == row).argmax())
        again = replace(request, method="auto", num_samples=count, keep=count, also=(), seed=request.seed + 1)
        with suppress(Error):
            found, _ = session.estimate(question.take(slice(first, first + 1)), again)
            values, weights = (array[0] for array in _by_row(found, draws))
    pooled = suspects[: math.ceil(_AMPLE_DRAWS / len(values))]
    deviations = np.concatenate([_deviations(values[:, at], weights[:, at]) for at in pooled])
    if len(deviations) < _FEWEST_DRAWS or (shape := pareto_k(deviations)) < _HEAVIEST or not has_power_tail(deviations):
        return None
    return (
        f"{question.target_text} has so heavy a tail (Pareto k is {shape:.2f}) that draws cannot give its mean. Use "
        ".interval(of='unit'), or ask for the probability of an event."
    )


def _by_row(estimate: Estimate, draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Values and weights by row, outcome of any posterior draw, and element."""
    shape = (len(estimate.mean) // draws, draws * estimate.values.shape[1], -1)
    return estimate.values.reshape(shape), np.broadcast_to(estimate.weights, estimate.values.shape).reshape(shape)


def _largest_shares(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By row and element: the largest share of the variance that one outcome holds."""
    mean = (weights * values).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    with np.errstate(invalid="ignore", over="ignore"):
        terms = weights * (values - mean) ** 2
        return np.nan_to_num(terms.max(axis=1) / terms.sum(axis=1))


def _hill(values: np.ndarray, weights: np.ndarray) -> float:
    """Hill's estimate of the tail's shape. It overstates a light one, but needs only a few weighted quantiles."""
    distances = np.abs(values - np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
    start = np.quantile(distances, 1 - _TAIL, weights=weights, method="inverted_cdf")
    beyond = (distances > start) & (weights > 0)
    if not (start and beyond.any()):  # nearly all are one value, and the largest share has to tell
        return 0.0
    return float(np.average(np.log(distances[beyond] / start), weights=weights[beyond]))


def _deviations(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Distances from the median, of draws that count about equally, in units of a large one."""
    chances = weights / weights.sum() * len(weights)
    drawn = values[np.random.default_rng(0).random(len(values)) < chances + 1e-9]
    distances = np.abs(drawn - np.median(drawn))
    return distances / (np.quantile(distances, 0.95) or distances.max() or 1.0)
