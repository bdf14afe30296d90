"""A normal approximation to a cloud of points, as a change of coordinates."""

from copy import copy

import numpy as np

_FULL_COVARIANCE = 256


class NormalFit:
    """Fitted along the last two axes, which hold the points and their dimensions."""

    def __init__(self, points: np.ndarray) -> None:
        count, dimension = points.shape[-2:]
        self.centre = points.mean(axis=-2, keepdims=True)
        centred, self.axes = points - self.centre, None
        if dimension > min(_FULL_COVARIANCE, count // 3):
            variances = (centred**2).mean(axis=-2)
        else:
            variances, self.axes = np.linalg.eigh(centred.mT @ centred / count)
            # Evidence leaves most directions as they were. Variances that chance alone explains are set back to 1.
            chance = np.sqrt(1.5 * dimension / count)
            variances = np.where(((1 - chance) ** 2 < variances) & (variances < (1 + chance) ** 2), 1.0, variances)
        largest = variances.max(axis=-1, keepdims=True, initial=0)
        self.scales = np.sqrt(np.where(largest < 1e-24, 1e-2, np.maximum(variances, 1e-15 * largest)))[..., None, :]

    def with_precision(self, precision: np.ndarray) -> "NormalFit":
        """The same centre, with the shape of a precision matrix. No direction is made much wider than the prior."""
        other = copy(self)
        precisions, other.axes = np.linalg.eigh(precision)
        other.scales = np.abs(precisions).clip(min=0.5)[..., None, :] ** -0.5
        return other

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """To the coordinates in which the cloud is standard normal."""
        centred = points - self.centre
        return (centred if self.axes is None else centred @ self.axes) / self.scales

    def colour(self, whitened: np.ndarray) -> np.ndarray:
        """The inverse of `whiten`."""
        scaled = whitened * self.scales
        return self.centre + (scaled if self.axes is None else scaled @ self.axes.mT)
