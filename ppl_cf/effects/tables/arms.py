"""The treatment's arms, and which two a contrast compares."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.data import cells
from ppl_cf.data.columns import labels, positions
from ppl_cf.errors import DataError, QueryError, listing, suggestion

MAX_ARMS, MIN_ROWS = 50, 5
_CONTROLS = {"0", "-1", "no", "off", "none", "control", "ctrl", "placebo", "sham", "holdout", "usual care"}
_CONTROL_PHRASE = re.compile(r"^(no|not)[ _]|^un(treated|exposed)$|^(control|placebo)[ _](group|arm)$")
_TREATED = {"yes", "treated", "treatment", "treat", "exposed", "intervention"}


@dataclass
class Arms:
    """The arms' labels. Where the labels say which arm is the control, it comes first."""

    labels: list[Any]
    has_control: bool

    @classmethod
    def of(cls, column: pd.Series, name: str) -> "Arms":
        codes, spellings = labels(column, name)
        check_present(codes < 0, column, name)
        keys, counts = list(spellings), np.bincount(codes)
        if len(keys) == 1:
            raise DataError(f"The treatment {name!r} is {spellings[keys[0]]!r} in every row. An effect needs two arms.")
        if len(keys) > MAX_ARMS:
            raise DataError(f"The treatment {name!r} has {len(keys):,} arms, and the limit is {MAX_ARMS}. Merge some.")
        if counts.min() < MIN_ROWS:
            raise DataError(
                f"The treatment {name!r} is {spellings[keys[counts.argmin()]]!r} in only {counts.min()} of the rows, "
                f"and an arm needs {MIN_ROWS}. Correct the label if it is a slip; else merge or remove that arm."
            )
        controls = [key for key in keys if key in _CONTROLS or _CONTROL_PHRASE.search(key)]
        if counts_as := cells.truths(keys):
            controls = [keys[counts_as.index(0)]]
        if not controls and len(keys) == 2:
            controls = [key for key in keys if key not in _TREATED]
        keys.sort(key=lambda key: controls != [key])
        return cls([spellings[key] for key in keys], len(controls) == 1)

    def __len__(self) -> int:
        return len(self.labels)

    def encode(self, column: pd.Series, name: str) -> np.ndarray:
        """Each row's arm, by number."""
        arms = positions(column, name, self.labels)
        check_present(arms < 0, column, name)
        for new in column[arms == len(self)].head(1).tolist():
            raise DataError(f"The treatment {name!r} has no arm {new!r}. {suggestion(new, self.labels)}")
        return arms

    def contrast(self, treated: Any, control: Any) -> tuple[int, int]:
        """The numbers of the treated and the control arm."""
        first, second = self.number(treated), self.number(control)
        if len(self) == 2 and first is None and (second is not None or self.has_control):
            first = 1 - (second or 0)
        if first is not None and second is None and (len(self) == 2 or self.has_control):
            second = 1 - first if len(self) == 2 else 0
        if first is None or second is None:
            raise QueryError(
                f"The arms are {listing(self.labels, 12)}: say which to compare, as in "
                f"treated={self.labels[1]!r}, control={self.labels[0]!r}."
            )
        if first == second:
            raise QueryError(f"treated and control are both {self.labels[first]!r}. Name two different arms.")
        return first, second

    def control(self, label: Any) -> int:
        """The number of the arm that stands for no treatment."""
        if label is None and not self.has_control:
            raise QueryError(
                f"The arms are {listing(self.labels, 12)}: say which stands for no treatment, as in "
                f"control={self.labels[0]!r}."
            )
        return self.number(label) or 0

    def contrasts(self, treated: Any = None, control: Any = None) -> list[tuple[int, int]]:
        """The contrast that is named, or else every pair."""
        if treated is None and control is None:
            return [(first, second) for second in range(len(self)) for first in range(second + 1, len(self))]
        return [self.contrast(treated, control)]

    def describe(self, contrast: tuple[int, int]) -> str:
        return "{} vs {}".format(*(self.labels[arm] for arm in contrast))

    def number(self, label: Any) -> int | None:
        number = cells.find(label, self.labels)
        if label is not None and number is None:
            raise QueryError(f"There is no arm {label!r}. {suggestion(label, self.labels)}")
        return None if label is None else number


def check_present(missing: np.ndarray, column: pd.Series, name: str) -> None:
    """Refuse a treatment or outcome with gaps, since dropping their rows can bias the effect."""
    if missing.any():
        raise DataError(
            f"Column {name!r} is missing in {missing.sum():,} of {len(missing):,} rows, such as "
            f"{listing(column.index[missing][:3].tolist())}. Every row needs a treatment and an outcome: fill them "
            "in, or drop those rows if they are missing for reasons unrelated to the outcome."
        )
