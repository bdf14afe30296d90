"""The alternatives, at their default settings on one thread.

Each takes the training rows and returns a function from covariates to the effect and its 90% interval.
"""

import warnings

import numpy as np


def _from_draws(draws):
    return draws.mean(1), *np.quantile(draws, [0.05, 0.95], axis=1)


def gaussian_process(x, t, y):
    """One process for each arm, with a length scale for each covariate."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

    centre, spread = x.mean(0), x.std(0) + 1e-12
    kernel = ConstantKernel() * RBF(np.full(x.shape[1], np.sqrt(x.shape[1]))) + WhiteKernel(0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # length scales of unused covariates reach their bound
        fits = [
            GaussianProcessRegressor(kernel, normalize_y=True).fit((x[t == arm] - centre) / spread, y[t == arm])
            for arm in (0, 1)
        ]

    def predict(new):
        means, variance = [], 0
        for arm, fit in enumerate(fits):
            mean, sd = fit.predict((new - centre) / spread, return_std=True)
            means.append(mean)
            variance += np.maximum(sd**2 - fit.kernel_.k2.noise_level * y[t == arm].var(), 0)
        effect, margin = means[1] - means[0], 1.645 * np.sqrt(variance)
        return effect, effect - margin, effect + margin

    return predict


def bart(x, t, y):
    """One BART for each arm."""
    from stochtree import BARTModel

    fits = [BARTModel(), BARTModel()]
    for arm, fit in enumerate(fits):
        fit.sample(x[t == arm], y[t == arm], general_params={"random_seed": arm, "num_threads": 1})
    return lambda new: _from_draws(fits[1].predict(new, terms="y_hat") - fits[0].predict(new, terms="y_hat"))


def bcf(x, t, y):
    from stochtree import BCFModel

    fit = BCFModel()
    fit.sample(x, t.astype(float), y, general_params={"random_seed": 0, "num_threads": 1})
    return lambda new: _from_draws(fit.predict(new, np.ones(len(new)), terms="cate"))


def causal_forest(x, t, y):
    from econml.dml import CausalForestDML

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = CausalForestDML(discrete_treatment=True, random_state=0, n_jobs=1).fit(y, t, X=x)
    return lambda new: (fit.effect(new), *fit.effect_interval(new, alpha=0.1))


def x_learner(x, t, y):
    from econml.metalearners import XLearner
    from lightgbm import LGBMRegressor

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = XLearner(models=LGBMRegressor(verbose=-1, n_jobs=1, random_state=0)).fit(y, t, X=x)
    return lambda new: _without_interval(fit.effect(new))


def _boosted(y):
    """LightGBM with the loss that suits the outcome, and trees small enough for noisy ones."""
    from lightgbm import LGBMRegressor

    loss = "l2" if y.min() < 0 else "poisson" if (y % 1 == 0).all() else "tweedie"
    settings = {"num_leaves": 8, "learning_rate": 0.05, "min_child_samples": 40}
    return LGBMRegressor(objective=loss, verbose=-1, n_jobs=1, random_state=0, **settings)


def _without_interval(effect):
    return effect, *np.full((2, len(effect)), np.nan)


def tweedie_together(x, t, y):
    """One model, with the treatment as a column."""
    fit = _boosted(y).fit(np.column_stack([x, t]), y)

    def mean(new, arm):
        return fit.predict(np.column_stack([new, np.full(len(new), arm)]))

    return lambda new: _without_interval(mean(new, 1) - mean(new, 0))


def tweedie_by_arm(x, t, y):
    fits = [_boosted(y).fit(x[t == arm], y[t == arm]) for arm in (0, 1)]
    return lambda new: _without_interval(fits[1].predict(new) - fits[0].predict(new))


PEERS = {
    "Gaussian process": gaussian_process,
    "BART": bart,
    "BCF": bcf,
    "causal forest": causal_forest,
    "X-learner": x_learner,
}
AMOUNT_PEERS = {"LightGBM, one model": tweedie_together, "LightGBM by arm": tweedie_by_arm}
