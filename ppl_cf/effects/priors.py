"""What the effect model believes before it sees a row.

Scales are for an outcome and covariates of about unit spread. A cost is minus the log prior odds, in nats.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Priors:
    # Weights that are never shrunk away. Log odds beyond a few units mean certainty, so theirs is tighter.
    level: float = 10.0
    log_odds_level: float = 2.5
    propensity_weight: float = 2.0

    # Products. A weight is either small beside the noise or large beside the outcome.
    small_term: float = 0.25
    large_term: float = 0.7
    depth_odds: tuple[float, ...] = (0.6, 0.3, 0.1)  # of one, two and three factors
    term_rate: float = 1.6  # expected terms, beyond those that a head already holds
    arms_term_share: float = 0.5  # effects are simpler than baselines
    fresh_covariates: float = 6.0  # pseudo-counts for covariates that no term uses yet
    thin_feature_cost: float = 40.0  # divided by the rows that a feature rests on

    # Smooth blocks: the more a block can bend, the more it costs.
    line_cost: float = 0.5
    bend_cost: float = 1.0
    waves_cost: float = 2.5
    diffuse_cost: float = 2.0
    amplitudes: tuple[float, float] = (0.01, 5.0)
    faint_amplitude: float = 0.15  # of variation in an effect, where none has been proved
    wave_lengths: tuple[float, ...] = (0.4, 0.8, 1.6)

    # A direction may be sparse or dense: scales for its entries, and pseudo-counts of each.
    tilt_scales: tuple[float, ...] = (0.002, 0.06, 0.14, 0.3, 0.7)
    tilt_counts: tuple[float, ...] = (1.5, 0.3, 0.3, 0.5, 0.5)
    growth_rate: float = 0.5
    # Most covariates matter little to a kernel, and a few may matter a lot: their sum, and a logistic scale.
    total_relevance: float = 0.4
    log_relevance_scale: float = 0.8

    # The noise is much alike in every arm: rows' worth of pull towards the pooled variance, and how far
    # the family's other parameters may differ between arms.
    pooled_noise_rows: int = 6
    shape_level: float = 2.0
    shape_slope: float = 0.5
    shape_between_arms: float = 0.2

    # Effects on amounts and counts multiply more often than they add.
    linear_link_cost: float = 3.0

    # Where an arm has no rows, its predictor may be off by this much. The data do not bound it.
    ignorance: float = 0.6
    log_odds_ignorance: float = 1.5


PRIORS = Priors()
