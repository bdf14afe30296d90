"""The formula that identifies an answer."""

from dataclasses import dataclass
from html import escape

from ppl_cf.results.report import Block, Report


@dataclass(frozen=True, repr=False)
class Formula(Report):
    """An answer in terms of probabilities that the tables show.

    Attributes
    ----------
    query : str
        What was asked.
    text, latex : str
        The formula. A sum reaches to the end of its product.
    """

    query: str
    text: str
    latex: str

    def __str__(self) -> str:
        return self.text

    def _report(self) -> tuple[str, list[Block]]:
        return f"Formula for {self.query}", [self.text]

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<div>{escape(self._repr_latex_())}</div>"

    def _repr_latex_(self) -> str:
        return f"$${self.latex}$$"
