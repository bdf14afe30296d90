"""The alternatives for a dose, at their default settings on one thread.

Each takes a `DoseProblem` and returns the curve of each test row.
"""

import warnings

import numpy as np


def _curves(predict, problem):
    x = problem.test_x
    return np.array([predict(np.column_stack([x, np.full(len(x), dose)])) for dose in problem.grid]).T


def gaussian_process(problem):
    """A kernel in the covariates times one in the dose, with a length scale for each."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    width = problem.x.shape[1]
    kernel = ConstantKernel() * RBF(np.append(np.full(width, np.sqrt(width)), 1.0)) + WhiteKernel(0.1)
    fit = make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # length scales of unused covariates reach their bound
        fit.fit(np.column_stack([problem.x, problem.dose]), problem.y)
    return _curves(fit.predict, problem)


def bart(problem):
    from stochtree import BARTModel

    fit, settings = BARTModel(), {"random_seed": 0, "num_threads": 1}
    fit.sample(np.column_stack([problem.x, problem.dose]), problem.y, general_params=settings)
    return _curves(lambda inputs: fit.predict(inputs, terms="y_hat").mean(1), problem)


def causal_forest(problem):
    """It gives differences between doses, here from a cubic. A forest's fit of the outcome supplies the level."""
    from econml.dml import CausalForestDML
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.preprocessing import PolynomialFeatures

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cubic, dose = PolynomialFeatures(3, include_bias=False), problem.dose[:, None]
        middle = float(np.median(dose))
        fit = CausalForestDML(treatment_featurizer=cubic, random_state=0, n_jobs=1)
        fit.fit(problem.y, dose, X=problem.x)
        at_middle = problem.y - fit.effect(problem.x, T0=middle, T1=dose)
        level = RandomForestRegressor(min_samples_leaf=3, random_state=0).fit(problem.x, at_middle)
        effects = np.array([fit.effect(problem.test_x, T0=middle, T1=float(to)) for to in problem.grid]).T
    return level.predict(problem.test_x)[:, None] + effects


DOSE_PEERS = {"Gaussian process": gaussian_process, "BART": bart, "causal forest": causal_forest}
