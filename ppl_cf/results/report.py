"""One layout for results, as text and as HTML."""

from html import escape
from numbers import Integral
from typing import TypeAlias

import pandas as pd

Block: TypeAlias = str | pd.DataFrame
MAX_ROWS = 20


class Report:
    """Gives a result both reprs from its title and blocks: lines of text, and tables."""

    def _report(self) -> tuple[str, list[Block]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        title, blocks = self._report()
        parts = [
            block if isinstance(block, str) else block.to_string(max_rows=MAX_ROWS, float_format=_number)
            for block in blocks
        ]
        return "\n".join([title, *(f"  {line}".rstrip() for part in parts for line in part.split("\n"))])

    def _repr_html_(self) -> str:
        title, blocks = self._report()
        parts = [
            f"<div>{escape(block) or '<br>'}</div>"
            if isinstance(block, str)
            else block.to_html(max_rows=MAX_ROWS, float_format=_number, border=0)
            for block in blocks
        ]
        # The classes stop notebooks from typesetting a name that holds dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>{"".join(parts)}</div>'


def rounded(value: float) -> float:
    """To three digits, which are all that draws or scores support. Whole numbers are counts, and stay."""
    return value if isinstance(value, Integral) else float(f"{value:.3g}")


def _number(value: float) -> str:
    return f"{value:.5g}"
