"""The file that holds an `EffectModel`, and how files of earlier versions are brought up to it."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl_cf.effects.diagnostics.summary import Digest
from ppl_cf.effects.doses.overlap import DoseOverlap
from ppl_cf.effects.doses.posterior import DosePosterior
from ppl_cf.effects.doses.shapes import Shapes
from ppl_cf.effects.features.representation import Additive, Curve, Ensemble, Kernel, Representation, Surface
from ppl_cf.effects.features.terms import ShapedCovariate
from ppl_cf.effects.fitted.noise import CONTEXT, Noise
from ppl_cf.effects.fitted.outcome import Outcome
from ppl_cf.effects.fitted.overlap import Overlap
from ppl_cf.effects.fitted.population import CovariateMixture
from ppl_cf.effects.fitted.posterior import Correction, History, Posterior
from ppl_cf.effects.tables.arms import Arms
from ppl_cf.effects.tables.covariates import Categorical, Covariates, Numeric
from ppl_cf.effects.tables.doses import Doses
from ppl_cf.effects.tables.fingerprint import Fingerprint
from ppl_cf.effects.tables.roles import SamplingDesign
from ppl_cf.effects.tables.table import Schema, TrainingRows
from ppl_cf.regression.families import FAMILIES, Binary, Normal
from ppl_cf.storage import Fields, FileFormat


class Saved(NamedTuple):
    """The training rows are there only if they were asked for. Version 1 has them, and no digest or fingerprint."""

    settings: dict[str, Any]
    schema: Schema
    posterior: Posterior
    units: TrainingRows | None = None
    digest: Digest | None = None
    fingerprint: Fingerprint | None = None


class _Posterior1(NamedTuple):
    """As version 1 wrote it: the outcome was binary, or had Gaussian noise."""

    binary: bool
    ensemble: Ensemble
    spread: Surface | None
    overlap: Overlap
    noise: np.ndarray
    ignorance: np.ndarray
    elbo: np.ndarray
    converged: bool

    def upgraded(self, schema: Schema) -> Posterior:
        outcome = Outcome(Binary() if self.binary else Normal(), schema.origin, schema.unit)
        noise, (arms, draws) = Noise(self.noise, self.spread), self.noise.shape
        if not self.binary:
            noise.shape = np.zeros((1 + len(Normal.shapes), arms, CONTEXT, draws))
            noise.shape[0, :, 0], noise.shape[0, :, 1] = np.log(self.noise), 1
        history = History("auto", self.elbo, self.converged)
        return Posterior(
            outcome, self.ensemble, self.overlap, noise, Correction.none(arms, draws), self.ignorance, history
        )


def _unpack_products(fields: Fields) -> Fields:
    if not isinstance(packed := fields["products"], np.ndarray):
        return fields
    rows = packed.tolist()
    return fields | {
        "products": [tuple(ShapedCovariate(int(j), int(s), knot) for j, s, knot in row if j >= 0) for row in rows]
    }


FORMAT = FileFormat(
    "ppl_cf.EffectModel",
    writer="EffectModel.save",
    version=2,
    records={
        "Additive": Additive,
        "Arms": Arms,
        "Categorical": Categorical,
        "Correction": Correction,
        "Covariates": Covariates,
        "Curve": Curve,
        "Design": SamplingDesign,
        "Digest": Digest,
        "DoseOverlap": DoseOverlap,
        "DosePosterior": DosePosterior,
        "Doses": Doses,
        "Ensemble": Ensemble,
        "Factor": ShapedCovariate,
        "Fingerprint": Fingerprint,
        "History": History,
        "Kernel": Kernel,
        "Noise": Noise,
        "Numeric": Numeric,
        "Outcome": Outcome,
        "Overlap": Overlap,
        "Population": CovariateMixture,
        "Posterior": _Posterior1,
        "Posterior 2": Posterior,
        "Representation": Representation,
        "Schema": Schema,
        "Shapes": Shapes,
        "Surface": Surface,
        "Units": TrainingRows,
        **FAMILIES,
    },
    upgrades={
        "Kernel": lambda fields: {"centres_are_rows": True} | fields,
        "Representation": _unpack_products,
    },
)


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    FORMAT.write(path, saved._asdict())


def read(path: str | os.PathLike[str]) -> Saved:
    content = FORMAT.read(path)
    try:
        if isinstance(content["posterior"], _Posterior1):
            content["schema"].rows = len(content["units"].y)
            content["posterior"] = content["posterior"].upgraded(content["schema"])
        saved = Saved(**content)
        # The parts must fit together.
        x = np.zeros((saved.schema.covariates.width, 1)) if saved.units is None else saved.units.x[:, :1]
        if isinstance(saved.schema.arms, Doses):
            x = np.vstack([x, 0, 0])
        saved.posterior.distribution(x, np.zeros(1), np.array([len(saved.schema.arms) - 1]))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FORMAT.damaged(path) from error
    return saved


def without_rows(posterior: Posterior, x: np.ndarray) -> Posterior:
    """Version 1 took training rows as its kernels' centres. Express those kernels by made-up centres."""
    rng, surfaces = np.random.default_rng(0), []
    for surface in posterior.ensemble.surfaces:
        kernels = surface.representation.kernels
        kernels = [k.recentred(x, rng) if isinstance(k, Kernel) and k.centres_are_rows else k for k in kernels]
        surfaces.append(replace(surface, representation=replace(surface.representation, kernels=kernels)))
    return replace(posterior, ensemble=Ensemble(surfaces))
