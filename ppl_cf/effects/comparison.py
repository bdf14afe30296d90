"""Two treatments to compare on some rows, whether they are arms or doses."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.effects.tables.arms import Arms
from ppl_cf.effects.tables.doses import Doses
from ppl_cf.effects.tables.table import Profiles


class Contrast(NamedTuple):
    """Rows as a posterior takes them. `pair` holds the mixture of the treatment, and then that of the control."""

    x: np.ndarray
    novelty: np.ndarray
    weight: np.ndarray
    pair: np.ndarray
    text: str

    @classmethod
    def of_arms(cls, arms: Arms, rows: Profiles, treated: object, control: object) -> "Contrast":
        contrast = arms.contrast(treated, control)
        return cls(*rows, np.eye(len(arms))[list(contrast)], arms.describe(contrast))

    @classmethod
    def of_doses(
        cls, doses: Doses, rows: Profiles, frame: pd.DataFrame, treated: object, control: object
    ) -> "Contrast":
        """Doses that differ by row are looked up in, or matched to, the rows' `frame`."""
        pair, text = doses.read_pair(frame, treated, control)
        return cls(np.vstack([rows.x, *pair]), rows.novelty, rows.weight, np.eye(2), text)

    @property
    def contrast(self) -> np.ndarray:
        return self.pair[0] - self.pair[1]
