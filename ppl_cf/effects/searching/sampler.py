"""Average over what the last layer holds: which products, which smooth blocks, and how much noise."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_softmax

from ppl_cf.effects.priors import PRIORS
from ppl_cf.effects.searching.blocks import HeadBlock
from ppl_cf.effects.searching.gram import SHARED, Columns, Gram, Layer
from ppl_cf.effects.searching.selection import HeadTerm, Pool, Slots, term_scales

AMPLITUDES = np.geomspace(*PRIORS.amplitudes, 14)
_LOG_FAINT = log_softmax(-(np.log(AMPLITUDES / PRIORS.faint_amplitude) ** 2) / 3)  # for an expected block
TILT_SCALES = np.array(PRIORS.tilt_scales)
# Most blocks stay off, and weighing them is most of a sweep. So one with such log odds is seldom weighed again.
_HOPELESS, _SECOND_LOOK = -8.0, 0.15
# How often a block tries another head, by whether it is small: a large one is dear to weigh, and seldom moves.
_SMALL_BLOCK, _SMALL_MOVE_RATE, _LARGE_MOVE_RATE = 30, 2.0, 0.3

Placement = tuple[Hashable, int]  # a block's name, and a head


@dataclass
class State:
    """Where the chain is. `on` gives the profile and amplitude of each (block, head) in the model.

    `tilts` gives the index of the prior scale of each entry of each direction that is free to turn.
    """

    noise: np.ndarray
    terms: list[HeadTerm] = field(default_factory=list)
    on: dict[Placement, tuple[int, float]] = field(default_factory=dict)
    tilts: list[np.ndarray] = field(default_factory=list)


class Sampler:
    """Gibbs steps on one Gram matrix. They change `state` in place."""

    def __init__(
        self,
        gram: Gram,
        loadings: np.ndarray,
        fixed: Columns,
        blocks: list[HeadBlock],
        pool: Pool,
        state: State,
        rng: np.random.Generator,
    ):
        self.gram, self.loadings, self.fixed, self.pool = gram, loadings, fixed, pool
        self.blocks = {block.name: block for block in blocks}
        self.state, self.rng, self.thinness = state, rng, gram.thinness(loadings)
        self.hopeless: set[Placement] = set()
        state.on = {key: choice for key, choice in state.on.items() if key[0] in self.blocks}

    def layer(self, with_terms: bool = True) -> Layer:
        """The posterior of the weights now in the model: tilts, fixed ones, blocks, then terms."""
        sizes = np.concatenate([np.zeros(0, dtype=int), *self.state.tilts])
        parts = [Columns(np.arange(len(sizes)), np.full(len(sizes), SHARED), TILT_SCALES[sizes]), self.fixed]
        for (name, head), (profile, amplitude) in self.state.on.items():
            block = self.blocks[name]
            parts.append(
                Columns(block.features, np.full(len(block.features), head), amplitude * block.profiles[profile])
            )
        if with_terms and self.state.terms:
            first = self.gram.xy.shape[1] - len(self.pool.products)
            products, heads, classes = zip(*self.state.terms, strict=True)
            places = np.array([first + self.pool.place[product] for product in products])
            parts.append(Columns(places, np.array(heads), term_scales(self.state.noise)[list(classes)]))
        return Layer(self.gram, self.loadings, self.state.noise, Columns.join(parts))

    def log_posterior(self) -> float:
        """Of the present state, up to a constant."""
        on = [(self.blocks[name], head) for name, head in self.state.on]
        prices = {block.source: block.price for block, _ in on}
        costs = sum(self._cost(block, head) + 1 for block, head in on) + sum(prices.values())
        return self.layer().log_evidence() + self.pool.log_prior(self.state.terms) - costs

    def sweep_terms(self, sweeps: int, spare: int) -> None:
        if self.pool.products:
            slots = Slots(self.layer(with_terms=False), self.pool, self.state.terms, spare)
            for _ in range(sweeps):
                slots.sweep(self.rng)
            self.state.terms = slots.terms()

    def sweep_blocks(self, share: float = 1.0, move: bool = True) -> Layer:
        """Resample the amplitude, zero included, of a random `share` of the blocks in every head."""
        if move:
            self._move_blocks(share)
        layer, on = self.layer(), self.state.on
        first = sum(map(len, self.state.tilts)) + len(self.fixed.feature)
        keys = [(name, head) for name, block in self.blocks.items() for head in self._heads(block)]
        for index in self.rng.permutation(len(keys))[: int(np.ceil(share * len(keys)))]:
            key = keys[index]
            block, before = self.blocks[key[0]], on.get(key)
            if before is None:
                if key in self.hopeless and self.rng.random() > _SECOND_LOOK:
                    continue
                after = self._choose(block, key, *self._evidence_if_off(layer, block, key[1]))
            else:
                earlier = list(on)[: list(on).index(key)]
                start = first + sum(len(self.blocks[name].features) for name, _ in earlier)
                span = slice(start, start + len(block.features))
                after = self._choose(block, key, *self._evidence_if_on(layer, span))
            if after == before:
                continue
            if after is None:
                del on[key]
            else:
                on[key] = after
            if before is None or after is None:
                layer = self.layer()
            else:
                scale = layer.columns.scale.copy()
                scale[span] = after[1] * block.profiles[after[0]]
                layer.rescale(scale)
        return layer

    def sweep_tilts(self) -> None:
        """Resample the prior scale of each entry of the directions."""
        if not self.state.tilts:
            return
        layer, count = self.layer(), sum(map(len, self.state.tilts))
        known = layer.whiten(np.eye(len(layer.mean), count))
        covariance, mean = known.T @ known, layer.mean[:count].copy()
        entries = [(sizes, entry) for sizes in self.state.tilts for entry in range(len(sizes))]
        precisions = TILT_SCALES**-2
        for j, (sizes, entry) in enumerate(entries):
            before, through = sizes[entry], covariance[j].copy()
            total = max(1 / through[j] - precisions[before], 0) + precisions
            counts = np.bincount(np.delete(sizes, entry), minlength=len(total)) + PRIORS.tilt_counts
            log_odds = ((mean[j] / through[j]) ** 2 / total - np.log(total / precisions)) / 2 + np.log(counts)
            sizes[entry] = (log_odds + self.rng.gumbel(size=len(total))).argmax()
            if change := precisions[sizes[entry]] - precisions[before]:
                step = through * (change / (1 + change * through[j]))
                mean -= step * mean[j]
                covariance -= np.outer(step, through)

    def _evidence_if_off(self, layer: Layer, block: HeadBlock, head: int) -> tuple[np.ndarray, np.ndarray]:
        """The information and shift that the data give a block's weights, with the rest integrated out."""
        load, span = self.loadings[head], slice(block.features[0], block.features[-1] + 1)
        arms = np.flatnonzero(load)
        cross = np.einsum("a,aij->ij", load[arms], layer.cross(span, arms))
        known = layer.whiten(cross)
        own = np.einsum("a,aij->ij", (load**2 / layer.noise)[arms], self.gram.xx[arms, span, span])
        return own - known.T @ known, (load / layer.noise) @ self.gram.xy[:, span] - layer.mean @ cross

    def _evidence_if_on(self, layer: Layer, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """The same for weights that are in `layer`: their posterior with their prior divided out."""
        scale = layer.columns.scale[span]
        known = layer.whiten(np.eye(len(layer.mean), len(scale), -span.start)) / scale
        precision = np.linalg.inv(known.T @ known)
        information = (precision - np.eye(len(scale))) / np.outer(scale, scale)
        return information, precision @ (layer.mean[span] / scale) / scale

    def _move_blocks(self, share: float) -> None:
        """Let blocks change head. Switching one off and another on would pass through a far worse fit."""
        on = self.state.on
        for name, head in list(on) if len(self.loadings) > 1 else []:
            block = self.blocks[name]
            if self.rng.random() < share * (
                _SMALL_MOVE_RATE if len(block.features) < _SMALL_BLOCK else _LARGE_MOVE_RATE
            ):
                del on[name, head]
                layer, free = self.layer(), [other for other in self._heads(block) if (name, other) not in on]
                log_odds = np.array([self._log_odds(block, h, *self._evidence_if_off(layer, block, h)) for h in free])
                choice = (log_odds + self.rng.gumbel(size=log_odds.shape)).argmax()
                place, profile, amplitude = map(int, np.unravel_index(choice, log_odds.shape))
                on[name, free[place]] = profile, float(AMPLITUDES[amplitude])

    def _choose(
        self, block: HeadBlock, key: Placement, information: np.ndarray, shift: np.ndarray
    ) -> tuple[int, float] | None:
        log_odds = self._log_odds(block, key[1], information, shift)
        if not any(self.blocks[other[0]].source == block.source for other in self.state.on if other != key):
            log_odds -= block.price
        (self.hopeless.add if log_odds.max() < _HOPELESS else self.hopeless.discard)(key)
        choice = int((np.append(log_odds, 0) + self.rng.gumbel(size=log_odds.size + 1)).argmax())
        profile, amplitude = divmod(choice, len(AMPLITUDES))
        return (profile, float(AMPLITUDES[amplitude])) if choice < log_odds.size else None

    def _log_odds(self, block: HeadBlock, head: int, information: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """Of the block being on against off, as (profiles, amplitudes)."""
        profiles = block.profiles
        strength, axes = np.linalg.eigh(information * profiles[:, :, None] * profiles[:, None, :])
        match = ((shift * profiles)[:, None, :] @ axes) ** 2
        variance = AMPLITUDES[:, None] ** 2
        growth = 1 + variance * np.maximum(strength, 0)[:, None, :]
        log_evidence = (variance * match / growth - np.log(growth)).sum(2) / 2
        log_prior = _LOG_FAINT if self._is_expected(block, head) else -np.log(len(AMPLITUDES))
        return log_evidence + log_prior - np.log(len(profiles)) - self._cost(block, head)

    def _is_expected(self, block: HeadBlock, head: int) -> bool:
        """Whether the block would be the effect's only variation: in the contrast head, or without one in an arm's."""
        if not block.expected or head == SHARED or self.loadings[head].min() > self.loadings.min():
            return False
        others = [other for name, other in self.state.on if not self.blocks[name].expected]
        return all(other == SHARED for other in others + [term.head for term in self.state.terms])

    def _cost(self, block: HeadBlock, head: int) -> float:
        """The arms' heads split one share of the prior."""
        if self._is_expected(block, head):
            return 0.0
        thin = self.thinness[head, block.features[0]] if len(block.features) <= 2 else 0.0
        return block.cost + thin + (np.log(len(self.loadings) - 1) if head else 0.0)

    def _heads(self, block: HeadBlock) -> list[int]:
        return [head for head, load in enumerate(self.loadings) if block.in_contrast or load.min() >= 0]
