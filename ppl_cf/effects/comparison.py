"""Two treatments to compare on some rows, whether they are arms or doses."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.effects.tables.arms import Arms
from ppl_cf.effects.tables.doses import Doses
from ppl_cf.effects.tables.table import Profiles


class Comparison(NamedTuple):
    """Rows as a posterior takes them. `pair` holds the mixture of the treatment, and then that of the control."""

    x: np.ndarray
    novelty: np.ndarray
    weight: np.ndarray
    pair: np.ndarray
    text: str

    @classmethod
    def of(cls, arms: Arms, rows: Profiles, frame: pd.DataFrame, treated: object, control: object) -> "Comparison":
        """Doses that differ by row are looked up in, or matched to, the rows' `frame`."""
        if isinstance(arms, Doses):
            doses, text = arms.read_pair(frame, treated, control)
            return cls(np.vstack([rows.x, *doses]), rows.novelty, rows.weight, np.eye(2), text)
        contrast = arms.contrast(treated, control)
        return cls(*rows, np.eye(len(arms))[list(contrast)], arms.describe(contrast))

    @property
    def contrast(self) -> np.ndarray:
        return self.pair[0] - self.pair[1]
