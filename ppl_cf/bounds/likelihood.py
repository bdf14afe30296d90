"""The likelihood of counted responses, and its maximum over a polytope by a primal-dual barrier method."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from ppl_cf.errors import ConvergenceError

_DENSE_ENTRIES = 40_000
_MAX_STEPS = 200


class ConcaveLikelihood:
    """`counts @ log(rows @ q)`, for the vectors `q >= 0` with `equalities @ q == totals`."""

    def __init__(
        self, equalities: sparse.csr_array, totals: np.ndarray, rows: sparse.csr_array, counts: np.ndarray
    ) -> None:
        self.equalities, self.rows, self.counts = equalities, rows, counts
        # With the rows' probabilities as further coordinates, the likelihood is just a heavier barrier.
        self._system = sparse.block_array([[equalities, None], [rows, -sparse.eye_array(len(counts))]]).tocsr()
        self._totals = np.concatenate([totals, np.zeros(len(counts))])
        if np.prod(self._system.shape) <= _DENSE_ENTRIES:
            self._system = self._system.toarray()

    def __call__(self, point: np.ndarray) -> float:
        return float(self.counts @ np.log(self.rows @ point))

    def maximise(
        self, gain: np.ndarray | float = 0.0, prior: float = 0.0, accuracy: float = 1e-12
    ) -> tuple[np.ndarray, np.ndarray]:
        """The maximum of the likelihood plus `gain @ q + prior * sum(log(q))`, and a mask of its support."""
        system, size = self._system, self.rows.shape[1]
        scale = max(self.counts.max(initial=1.0), np.abs(gain).max())
        weights = np.concatenate([np.full(size, prior), self.counts]) / scale
        cost = np.concatenate([np.broadcast_to(-gain, size), np.zeros(len(self.counts))]) / scale
        floor = max(accuracy / scale, 1e-13)

        point, dual, barrier = np.ones(len(weights)), np.zeros(len(self._totals)), 1.0
        slack = weights + barrier
        for _ in range(_MAX_STEPS):
            primal_gap, dual_gap = self._totals - system @ point, cost - system.T @ dual - slack
            centring = weights + barrier - point * slack
            if barrier <= floor and (np.abs(centring) <= 0.5 * barrier + 1e-9 * weights).all():
                break
            stretch, drift = point / slack, (centring - point * dual_gap) / slack
            dual_step = self._solve(stretch, primal_gap - system @ drift)
            push = system.T @ dual_step
            point_step, slack_step = drift + stretch * push, dual_gap - push
            length = 0.99 / max(0.99, (-point_step / point).max(), (-slack_step / slack).max())
            point, slack = point + length * point_step, slack + length * slack_step
            dual = dual + length * dual_step
            if length > 0.5:
                barrier = max(floor, barrier * (0.1 if length > 0.9 else 0.4))
        if not (barrier <= 100 * floor and np.abs(self._totals - system @ point).max() < 1e-7):
            raise ConvergenceError("The likelihood's maximum was not found. Merge rare values and try again.")
        return point[:size], (point > slack * scale / self.counts.max(initial=1.0))[:size]

    def dimension(self, support: np.ndarray) -> int:
        """In how many directions the rows' probabilities can move while the point stays on a face."""
        columns = np.flatnonzero(support)
        return _rank(sparse.vstack([self.equalities, self.rows]).tocsr()[:, columns]) - _rank(
            self.equalities[:, columns]
        )

    def _solve(self, stretch: np.ndarray, right: np.ndarray) -> np.ndarray:
        normal = (self._system * stretch) @ self._system.T
        ridge = 1e-14 * normal.diagonal()
        if sparse.issparse(normal):
            return _factorise(normal + sparse.diags_array(ridge)).solve(right)
        return np.linalg.solve(normal + np.diag(ridge), right)


def _factorise(matrix: sparse.csr_array) -> SuperLU:
    """A positive definite matrix needs no pivoting, so this is its Cholesky factorisation in all but name."""
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})


def _rank(matrix: sparse.csr_array) -> int:
    """The rank of a matrix of small whole numbers: a row that depends on earlier ones has no pivot."""
    gram = matrix @ matrix.T + 1e-10 * sparse.eye_array(matrix.shape[0])
    return int((_factorise(gram).U.diagonal() > 1e-5).sum())
