"""Outcome families in torch: log density, mean, and the maps between a value and standard normal noise."""

from ppl_cf.regression.families.amount import Amount
from ppl_cf.regression.families.discrete import Binary, Count, Ordered, Unordered
from ppl_cf.regression.families.family import Family, Parameters
from ppl_cf.regression.families.hurdle import Hurdle
from ppl_cf.regression.families.normal import Normal
from ppl_cf.regression.families.warped import Warp, Warped

__all__ = [
    "Amount",
    "Binary",
    "Count",
    "Family",
    "Hurdle",
    "Normal",
    "Ordered",
    "Parameters",
    "Unordered",
    "Warp",
    "Warped",
]

# By the tags that saved files know them by, which must never change.
FAMILIES: dict[str, type] = {
    "normal family": Normal,
    "amount family": Amount,
    "warped family": Warped,
    "warp": Warp,
    "hurdle family": Hurdle,
    "count family": Count,
    "binary family": Binary,
    "ordered family": Ordered,
    "unordered family": Unordered,
}
