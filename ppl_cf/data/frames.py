"""Tables and columns of any library, as pandas ones whose columns are found by name."""

import os
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.errors import DataError, listing


def name_key(name: object) -> str:
    """What two spellings of a column's name have in common. Case counts, since X and x may both be variables."""
    # NFKC, because Python's parser rewrites some letters of a query's names that way, such as the micro sign.
    return unicodedata.normalize("NFKC", str(name)).lstrip("\N{BYTE ORDER MARK}").strip()


def is_table(data: Any) -> bool:
    """Whether this is some library's table, with named columns."""
    return hasattr(type(data), "columns") or bool(isinstance(data, np.ndarray) and data.dtype.names)


def as_frame(
    data: Any, names: Iterable[str] = (), title: str = "the table", ignore_others: bool = False
) -> pd.DataFrame:
    """A table, or a dict of columns, as a DataFrame whose column names are text. A lazy table is computed.

    A column that spells one of `names` gets that name. No name may repeat; with `ignore_others`, none of `names`.
    """
    frame = _to_pandas(data, title)
    wanted, written = set(names), [str(name) for name in frame.columns]
    lacking = {name_key(name): name for name in wanted.difference(written)}
    frame = frame.set_axis([name if name in wanted else lacking.get(name_key(name), name) for name in written], axis=1)
    repeated = frame.columns[frame.columns.duplicated()].unique()
    if repeated := [name for name in repeated if name in wanted or not ignore_others]:
        raise DataError(
            f"More than one column is named {listing(repeated)} in {title}. Rename or drop the copies, so that no "
            "two columns share a name."
        )
    return frame


def as_series(values: Any) -> Any:
    """Another library's column as a pandas Series, and a tensor as an array. Anything else is left as it is."""
    values = _computed(values)
    if isinstance(values, pd.Series | np.ndarray | list | tuple):
        return values
    if hasattr(values, "detach"):
        return values.numpy(force=True)
    import narwhals.stable.v2 as nw  # slow to load, and only other libraries' data need it

    column = nw.from_native(values, series_only=True, pass_through=True)
    return column.to_pandas() if isinstance(column, nw.Series) else values


def read_csv(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A comma-separated file in UTF-8, with a header. Cells stay text, for the reader of columns to interpret."""
    try:
        # With the header as a row, pandas neither renames repeated columns nor takes surplus ones for an index.
        rows = pd.read_csv(path, header=None, dtype=str, keep_default_na=False, skipinitialspace=True)
    except OSError as error:
        raise DataError(f"Cannot open the table {str(path)!r}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise DataError(
            f"Cannot read the table {str(path)!r} ({str(error).strip()}). Save it as CSV in UTF-8, with a header and "
            "commas between the columns."
        ) from None
    header = rows.iloc[0].tolist()
    if len(header) == 1 and set(header[0]) & set(";\t"):
        raise DataError(f"The table {str(path)!r} has the one column {header[0]!r}. Separate its columns with commas.")
    if header.count("") > 1:
        raise DataError(f"The first line of {str(path)!r} leaves columns unnamed. Put the header on that line.")
    return as_frame(rows.iloc[1:].set_axis(header, axis=1).reset_index(drop=True), title=repr(str(path)))


def _computed(data: Any) -> Any:
    return data.compute() if hasattr(type(data), "__dask_graph__") else data


def _to_pandas(data: Any, title: str) -> pd.DataFrame:
    data = _computed(data)
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, str | os.PathLike):
        raise DataError(f"Expected a table; got {str(data)!r}. If that is a file, read it with pandas.read_csv.")
    if isinstance(data, Mapping):
        try:
            return pd.DataFrame({name: as_series(column) for name, column in data.items()})
        except ValueError as error:
            raise DataError(f"Cannot make a table of {title}: {error}. Give columns of equal length.") from None
    if isinstance(data, np.ndarray) and data.dtype.names:
        return pd.DataFrame(data)
    import narwhals.stable.v2 as nw

    table = nw.from_native(data, pass_through=True)
    try:
        if isinstance(table, nw.LazyFrame):
            table = table.collect()
        if isinstance(table, nw.DataFrame):
            return table.to_pandas()
    except ImportError as error:
        raise DataError(f"Reading {title} needs pyarrow. Install it with: pip install pyarrow") from error
    raise DataError(f"Give {title} as a pandas or Polars DataFrame, or an Arrow Table; got {type(data).__name__}.")
