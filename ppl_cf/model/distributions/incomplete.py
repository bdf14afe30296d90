"""Incomplete gamma and beta functions and their inverses. SciPy is imported on first use: most models need none."""

import numpy as np

_UPPER_TAIL = 3.0  # the noise beyond which a probability is measured from above, to keep 13 digits
# SciPy's series for the lower tail of a gamma stops too soon for a larger shape, farther out than this noise.
_LARGE_SHAPE, _SERIES_STARTS = 5e4, -4.0


def lower_gamma(shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    from scipy.special import gammainc, ndtr

    found = gammainc(shape, value)
    far = np.flatnonzero((shape > _LARGE_SHAPE) & (value < shape + _SERIES_STARTS * np.sqrt(shape)) & (value > 0))
    found[far] = ndtr(_saddlepoint_noise(shape[far], value[far]))
    return found


def _saddlepoint_noise(shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Barndorff-Nielsen's r*, whose error falls as `shape ** -1.5`."""
    excess = value / shape - 1
    root = -np.sqrt(2 * shape * (excess - np.log1p(excess)))
    return root + np.log(excess * np.sqrt(shape) / root) / root


def gamma_noise(value: np.ndarray, shape: np.ndarray) -> np.ndarray:
    from scipy.special import gammaincc, ndtri

    noise = ndtri(lower_gamma(shape, value.clip(min=0)))
    far = np.flatnonzero(noise > _UPPER_TAIL)
    noise[far] = -ndtri(gammaincc(shape[far], value[far]))
    return noise


def gamma_quantile(noise: np.ndarray, shape: np.ndarray) -> np.ndarray:
    from scipy.special import gammainccinv, gammaincinv, ndtr

    value = gammaincinv(shape, ndtr(noise))
    far = np.flatnonzero(noise > _UPPER_TAIL)
    value[far] = gammainccinv(shape[far], ndtr(-noise[far]))
    far = np.flatnonzero((shape > _LARGE_SHAPE) & (noise < _SERIES_STARTS))
    for _ in range(4 if len(far) else 0):  # Newton's steps, from a start that is already near
        slope = (1 - shape[far] / value[far]) / noise[far]
        value[far] -= (_saddlepoint_noise(shape[far], value[far]) - noise[far]) / slope
    return value


def beta_noise(value: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    from scipy.special import betainc, betaincc, ndtri

    value = value.clip(0, 1)
    noise = ndtri(betainc(a, b, value))
    far = np.flatnonzero(noise > _UPPER_TAIL)
    noise[far] = -ndtri(betaincc(a[far], b[far], value[far]))
    return noise


def beta_quantile(noise: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    from scipy.special import betainccinv, betaincinv, ndtr

    value = betaincinv(a, b, ndtr(noise))
    far = np.flatnonzero(noise > _UPPER_TAIL)
    value[far] = betainccinv(a[far], b[far], ndtr(-noise[far]))
    return value


def t_noise(value: np.ndarray, df: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri, stdtr

    return np.copysign(ndtri(stdtr(df, -np.abs(value))), value)


def t_quantile(noise: np.ndarray, df: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr, stdtrit

    return np.copysign(stdtrit(df, ndtr(-np.abs(noise))), noise)
