"""The format of a saved `EffectModel`, and how files of earlier versions are brought up to it."""

from ppl_cf.effects import terms
from ppl_cf.effects.arms import Arms
from ppl_cf.effects.covariates import Categorical, Covariates, Numeric
from ppl_cf.effects.overlap import Overlap
from ppl_cf.effects.posterior import Posterior
from ppl_cf.effects.representation import Additive, Curve, Ensemble, Kernel, Representation, Surface
from ppl_cf.effects.table import Schema, Units
from ppl_cf.storage import Fields, FileFormat


def _upgrade_representation(fields: Fields) -> Fields:
    packed = fields["products"].tolist()
    products = [
        tuple(terms.Factor(int(column), int(shape), knot) for column, shape, knot in row if column >= 0)
        for row in packed
    ]
    return fields | {"products": products}


FORMAT = FileFormat(
    "ppl_cf.EffectModel",
    writer="EffectModel.save",
    version=2,
    records={
        "Additive": Additive,
        "Arms": Arms,
        "Categorical": Categorical,
        "Covariates": Covariates,
        "Curve": Curve,
        "Ensemble": Ensemble,
        "Factor": terms.Factor,
        "Kernel": Kernel,
        "Numeric": Numeric,
        "Overlap": Overlap,
        "Posterior": Posterior,
        "Representation": Representation,
        "Schema": Schema,
        "Surface": Surface,
        "Units": Units,
    },
    upgrades={"Representation": _upgrade_representation},
)
