"""Turn covariates of any type and unit into bounded numbers of about unit spread."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ppl_cf.data.columns import holds_dates, labels, numbers, numbers_if_any, positions
from ppl_cf.errors import DataError, TooLargeError, listing, suggestion

MAX_LEVELS, MAX_WIDTH = 300, 1000
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uid|uuid|index|idx|key|row|seqn|serial|identifier)($|[\W_])|^unnamed|^$)|[a-z]I[dD]$"
)
# Rounding to this grid makes the same table in other units give the very same numbers.
_GRID = 2.0**14
_MARGIN, _SQUEEZE = 0.75, 0.1


def on_grid(values: np.ndarray) -> np.ndarray:
    """Round standardised values; the odd offset keeps simple fractions away from ties."""
    return np.floor(values * _GRID + 0.4871) / _GRID


@dataclass
class Numeric:
    """A number. Values beyond the fences are drawn in, and gaps get the median and an indicator."""

    name: str
    fences: np.ndarray
    median: float
    centre: float
    spread: float
    limits: np.ndarray
    gap_share: float
    dates: bool = False

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> "Numeric":
        present = values[~np.isnan(values)]
        low, median, high = np.quantile(present, [0.05, 0.5, 0.95], method="nearest")
        reach = 2 * (high - low) or 2 * np.median(np.abs(present[present != median] - median)) if np.ptp(present) else 1
        fences = np.array([-_fence(-present, -low, reach), _fence(present, high, reach)])
        column = cls(name, fences, float(median), 0, 1, np.zeros(2), 0)
        drawn_in = column._drawn_in(present)
        column.centre = float(drawn_in.mean())
        # A rare flag would otherwise stand dozens of standard deviations high.
        spread = np.std((drawn_in - median) / reach) * reach
        column.spread = float(max(spread, min(0.3 * np.ptp(drawn_in), 0.15 * reach)) or 1)
        column.limits = (np.array([drawn_in.min(), drawn_in.max()]) - column.centre) / column.spread
        column.gap_share = 1 - len(present) / len(values)
        return column

    @property
    def width(self) -> int:
        return 2 if self.gap_share else 1

    def encoded_names(self) -> list[str]:
        return [self.name, f"{self.name}: missing"][: self.width]

    def encode(self, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """The encoded values as (width, rows), and how far each lies from anything seen, from 0 to 1."""
        values = numbers(column, self.name)
        gaps = np.isnan(values)
        if not gaps.all() and holds_dates(column[~gaps]) != self.dates:
            was, now = ("dates", "numbers") if self.dates else ("numbers", "dates")
            raise DataError(f"Column {self.name!r} holds {now}, but held {was} in training. Convert it to {was}.")
        scaled = self.standardised(np.where(gaps, self.median, values))
        held = np.clip(scaled, self.limits[0] - _MARGIN, self.limits[1] + _MARGIN)
        novelty = np.tanh(np.abs(scaled - held))
        if self.gap_share:
            return np.array([held, _indicator(gaps, self.gap_share)]), novelty
        return held[None], np.maximum(novelty, gaps)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return (self._drawn_in(values) - self.centre) / self.spread

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        drawn_in = encoded[0].astype(float) * self.spread + self.centre
        inside, unit = np.clip(drawn_in, *self.fences), _SQUEEZE * np.ptp(self.fences)
        values = inside + np.sign(drawn_in - inside) * unit * np.expm1(np.abs(drawn_in - inside) / unit)
        values = np.where(encoded[1] > 0, np.nan, values) if self.gap_share else values
        return (values * 86_400).astype("datetime64[s]") if self.dates else values

    def _drawn_in(self, values: np.ndarray) -> np.ndarray:
        inside, unit = np.clip(values, *self.fences), _SQUEEZE * np.ptp(self.fences)
        return inside + np.sign(values - inside) * unit * np.minimum(np.log1p(np.abs(values - inside) / unit), 2)


@dataclass
class Categorical:
    """Labels, with an indicator for each; "" stands for missing. A label never seen counts as the average."""

    name: str
    levels: list[str]
    spellings: list[str]
    shares: np.ndarray

    @classmethod
    def of(cls, name: str, codes: np.ndarray, spellings: dict[str, object]) -> "Categorical":
        shares = np.bincount(codes + 1) / len(codes)
        first = 0 if shares[0] else 1
        return cls(name, ["", *spellings][first:], ["missing", *map(str, spellings.values())][first:], shares[first:])

    @property
    def width(self) -> int:
        return 1 if len(self.levels) == 2 else len(self.levels)

    def encoded_names(self) -> list[str]:
        return [f"{self.name}: {level}" for level in self.spellings[-self.width :]]

    def encode(self, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """The encoded values as (width, rows), and whether each label is new."""
        gap = int(self.levels[0] == "")
        level = positions(column, self.name, self.levels[gap:]) + gap
        level[level == len(self.levels)] = -1
        shown = np.arange(len(self.levels))[-self.width :, None]
        return _indicator(level == shown, self.shares[shown]) * (level >= 0), (level < 0) * 1.0

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        return np.array(self.spellings)[(encoded[0] > 0) * 1 if self.width == 1 else encoded.argmax(0)]


@dataclass
class Covariates:
    """How each column is encoded. `offered` lists all that were given, and `left_out` says why some are unused."""

    offered: list[str]
    columns: list[Numeric | Categorical]
    left_out: dict[str, str]

    @classmethod
    def of(cls, frame: pd.DataFrame, chosen: bool) -> "Covariates":
        """Learn the encoding. Numeric columns that the user has `chosen` are never taken for identifiers."""
        read = {name: _read(frame[name], name, chosen) for name in frame.columns}
        columns = [column for column in read.values() if not isinstance(column, str)]
        width = sum(column.width for column in columns)
        if width > MAX_WIDTH:
            raise TooLargeError(
                f"The covariates make {width:,} columns, counting each category as one, and the limit is "
                f"{MAX_WIDTH:,}. Pass fewer in covariates=, or merge rare categories."
            )
        return cls(list(read), columns, {name: why for name, why in read.items() if isinstance(why, str)})

    @property
    def width(self) -> int:
        """Of the encoded table, which has a column of zeros if it has no other."""
        return max(sum(column.width for column in self.columns), 1)

    def spans(self) -> dict[str, slice]:
        """Where each column lies among the encoded ones."""
        ends = np.cumsum([column.width for column in self.columns]).tolist()
        return {column.name: slice(end - column.width, end) for column, end in zip(self.columns, ends, strict=True)}

    def encode(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The encoded table as (columns, rows), and how far each row lies from anything seen, from 0 to 1."""
        spans = self.spans()
        for name in spans:
            if name not in frame.columns:
                raise DataError(f"The table lacks the covariate {name!r}. The model needs {listing(spans)}.")
        x = np.zeros((self.width, len(frame)), dtype=np.float32)
        novelty = np.zeros(len(frame))
        for column in self.columns:
            values, new = column.encode(frame[column.name])
            x[spans[column.name]] = on_grid(values)
            novelty = np.maximum(novelty, new)
        return x, novelty

    def span(self, name: object) -> slice:
        if str(name) not in self.spans():
            raise DataError(f"The model has no covariate {name!r}. {suggestion(name, self.spans())}")
        return self.spans()[str(name)]

    def decode(self, name: object, x: np.ndarray) -> np.ndarray:
        """One covariate of encoded rows, back in its own units or labels, to the digits that the encoding keeps."""
        encoded, (column,) = x[self.span(name)], [column for column in self.columns if column.name == str(name)]
        values = column.decode(encoded)
        if isinstance(column, Categorical) or column.dates:
            return values
        return values.round(int(np.floor(np.log10(_GRID / column.spread)))) + 0.0


def _read(column: pd.Series, name: str, chosen: bool) -> Numeric | Categorical | str:
    """The column's encoding, or the reason to leave it out."""
    named_as_id = bool(_ID_NAME.search(name)) and not chosen
    values = numbers_if_any(column, name)
    if values is not None:
        distinct = np.unique(values)
        if len(distinct) == 1:
            return "empty" if np.isnan(distinct[0]) else "constant"
        dates = holds_dates(column[~np.isnan(values)])
        if len(distinct) == len(values) and (distinct == distinct.round()).all() and not (chosen or dates):
            if named_as_id:
                return "an identifier"
            if len(values) >= 50 and np.ptp(distinct) < 1.5 * len(values):
                raise DataError(
                    f"Column {name!r} numbers the rows, so it looks like an identifier. Drop it; or, if it is a "
                    "real measurement, list it with the others in covariates=."
                )
        return replace(Numeric.of(name, values), dates=dates)
    codes, spellings = labels(column, name)
    if np.ptp(codes) == 0:
        return "constant"
    if named_as_id and len(spellings) > 0.9 * len(codes):
        return "an identifier"
    if len(spellings) > min(MAX_LEVELS, max(len(codes) / 2, 12)):
        raise DataError(
            f"Column {name!r} has {len(spellings):,} different labels in {len(codes):,} rows, such as "
            f"{listing(list(spellings.values())[:2])}, so it looks like an identifier or free text. Drop it, turn it "
            f"into numbers or dates, or merge its labels into at most {min(MAX_LEVELS, len(codes) // 2)} groups."
        )
    return Categorical.of(name, codes, spellings)


def _fence(values: np.ndarray, edge: float, reach: float) -> float:
    """Where the upper tail ends: at its first wide gap beyond `edge`, and within five times `reach` of it."""
    tail = np.append(np.sort(values[(values >= edge) & (values <= edge + 4.5 * reach)]), np.inf)
    return float(tail[np.argmax(np.diff(tail) > np.maximum(reach, tail[:-1] - edge))] + reach / 2)


def _indicator(flags: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    return (flags - share) / np.maximum(np.sqrt(share * (1 - share)), 0.3)
