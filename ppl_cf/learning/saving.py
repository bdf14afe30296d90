"""The file of a learned SCM. It holds weights and summaries, and no row of the table."""

import os

from ppl_cf.inference.hidden_noise import Noise
from ppl_cf.learning.check import Check, Dependence, Score
from ppl_cf.learning.model import LearnedColumn, LearnedModel
from ppl_cf.regression.bases import NetworkBasis, Products, Waves
from ppl_cf.regression.families import FAMILIES
from ppl_cf.regression.inputs import Inputs
from ppl_cf.regression.regression import Regression
from ppl_cf.storage import FileFormat

_RECORDS = {
    "model": LearnedModel,
    "variable": LearnedColumn,
    "check": Check,
    "score": Score,
    "dependence": Dependence,
    "regression": Regression,
    "inputs": Inputs,
    "products": Products,
    "waves": Waves,
    "network": NetworkBasis,
}
_FORMAT = FileFormat("ppl_cf.SCM", writer="SCM.save", version=1, records=_RECORDS | FAMILIES)


def save(path: str | os.PathLike[str], model: LearnedModel, noise: Noise) -> None:
    _FORMAT.write(path, {"model": model, "noise": noise})


def load(path: str | os.PathLike[str]) -> tuple[LearnedModel, Noise]:
    match _FORMAT.read(path):
        case {"model": LearnedModel() as model, "noise": noise}:
            return model, noise
    raise _FORMAT.damaged(path)
