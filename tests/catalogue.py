"""Every distribution class in torch and Pyro, and things made from them, each as a function of a parent."""

import math

import pyro.distributions as dist
import torch
from pyro.distributions import constraints, transforms
from torch import distributions as td
from torch.distributions.relaxed_bernoulli import LogitRelaxedBernoulli


def mixture(components, weights=(0.3, 0.7)):
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor(weights)), components, validate_args=False)


def pair(first, second):
    return torch.stack(torch.broadcast_tensors(torch.as_tensor(first), torch.as_tensor(second)), -1)


def through(base, *steps):
    return dist.TransformedDistribution(base, list(steps))


class Rayleigh(dist.TorchDistribution):
    """A user's class with a density and draws, and nothing else."""

    arg_constraints, support = {"scale": constraints.positive}, constraints.positive

    def __init__(self, scale):
        self.scale = scale
        super().__init__(scale.shape, validate_args=False)

    def sample(self, sample_shape=()):
        return self.scale * (-2 * torch.rand(self._extended_shape(sample_shape)).log()).sqrt()

    def log_prob(self, value):
        return (value / self.scale**2).log() - (value / self.scale) ** 2 / 2


class TwoBumps(dist.TorchDistribution):
    """Far from 0, in small units, and with neither a support nor constraints declared."""

    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape, validate_args=False)

    def sample(self, sample_shape=()):
        shape = self._extended_shape(sample_shape)
        return self.loc + torch.where(
            torch.rand(shape) < 0.6, 0.01 * torch.randn(shape), 0.05 + 0.002 * torch.randn(shape)
        )

    def log_prob(self, value):
        wide, narrow = dist.Normal(self.loc, 0.01), dist.Normal(self.loc + 0.05, 0.002)
        return torch.logaddexp(math.log(0.6) + wide.log_prob(value), math.log(0.4) + narrow.log_prob(value))


class PositiveNormal(dist.Normal):
    """Truncated at 0. It inherits a `cdf` and a support that no longer hold."""

    def rsample(self, sample_shape=()):
        cut = super().cdf(torch.zeros(()))
        return super().icdf(cut + (1 - cut) * torch.rand(self._extended_shape(sample_shape)))

    sample = rsample

    def log_prob(self, value):
        return torch.where(value >= 0, super().log_prob(value) - (-super().cdf(torch.zeros(()))).log1p(), -torch.inf)


CONTINUOUS = {
    "AffineBeta": lambda x: dist.AffineBeta(2 + x, 3.0, 1.0, 4.0),
    "AsymmetricLaplace": lambda x: dist.AsymmetricLaplace(x, 2.0, 0.5 + x),
    "Beta": lambda x: dist.Beta(0.7 + x, 3.0),
    "Cauchy": lambda x: dist.Cauchy(x, 1 + x),
    "Chi2": lambda x: dist.Chi2(3 + x),
    "ContinuousBernoulli": lambda x: dist.ContinuousBernoulli(0.2 + 0.5 * x),
    "Exponential": lambda x: dist.Exponential(1 + x),
    "FisherSnedecor": lambda x: dist.FisherSnedecor(3 + x, 9.0),
    "FoldedDistribution": lambda x: dist.FoldedDistribution(dist.Normal(-1 + 3 * x, 2.0)),
    "Gamma": lambda x: dist.Gamma(0.5 + 2 * x, 3.0),
    "GeneralizedPareto": lambda x: dist.GeneralizedPareto(0 * x, 1 + x, 0.1 + 0 * x),
    "Gumbel": lambda x: dist.Gumbel(x, 2.0),
    "HalfCauchy": lambda x: dist.HalfCauchy(1 + x),
    "HalfNormal": lambda x: dist.HalfNormal(1 + x),
    "InverseGamma": lambda x: dist.InverseGamma(5 + x, 2.0),
    "Kumaraswamy": lambda x: dist.Kumaraswamy(2 + x, 3.0),
    "Laplace": lambda x: dist.Laplace(x, 1 + x),
    "LogNormal": lambda x: dist.LogNormal(x, 0.5),
    "Logistic": lambda x: dist.Logistic(x, 1 + x),
    "MaskedMixture": lambda x: dist.MaskedMixture(x > 0.5, dist.Normal(0.0, 1.0), dist.Laplace(1.0, 2.0)),
    "MixtureSameFamily": lambda x: mixture(dist.Normal(pair(x, 3.0), pair(1.0, 0.5))),
    "NanMaskedNormal": lambda x: dist.NanMaskedNormal(x, 1 + x),
    "Normal": lambda x: dist.Normal(x, 1 + x),
    "Pareto": lambda x: dist.Pareto(1 + x, 5.0),
    "Rejector": lambda x: dist.Rejector(dist.Exponential(1 + x), lambda y: -y, ((1 + x) / (2 + x)).log()),
    "RelaxedBernoulli": lambda x: dist.RelaxedBernoulli(torch.tensor(2.0), logits=x),
    "SkewLogistic": lambda x: dist.SkewLogistic(x, 1.0, 0.5 + x),
    "SoftAsymmetricLaplace": lambda x: dist.SoftAsymmetricLaplace(x, 1.0, 0.5 + x),
    "SoftLaplace": lambda x: dist.SoftLaplace(x, 1 + x),
    "Stable": lambda x: dist.Stable(1.7, 0.3, 1 + x, x, coords="S"),
    "StableWithLogProb": lambda x: dist.StableWithLogProb(1.7, 0.3, 1 + x, x),
    "StudentT": lambda x: dist.StudentT(4 + x, x, 2.0),
    "TransformedDistribution": lambda x: through(dist.Gamma(2.0, 1.0), transforms.AffineTransform(x, -1 - x)),
    "TruncatedPolyaGamma": lambda x: dist.TruncatedPolyaGamma(torch.ones(())),
    "Uniform": lambda x: dist.Uniform(-x, 2 + x),
    "VonMises": lambda x: dist.VonMises(x, 1 + x),
    "Weibull": lambda x: dist.Weibull(1 + x, 1.5),
    "logit-relaxed": lambda x: through(LogitRelaxedBernoulli(torch.tensor(0.5), logits=x)),
    "mixed gammas": lambda x: mixture(dist.Gamma(pair(0.3, 5 + x), 2.0)),
    "mixed betas": lambda x: mixture(dist.Beta(pair(1 + x, 5.0), 2.0)),
    "mixed log-normals": lambda x: mixture(dist.LogNormal(pair(x, 1.0), 0.5)),
    "mixed Paretos": lambda x: mixture(dist.Pareto(pair(1.0, 2 + x), 5.0)),
    "mixed uniforms": lambda x: mixture(dist.Uniform(pair(0.0, 0.0), pair(1 + x, 3.0))),
    "folded t": lambda x: dist.FoldedDistribution(dist.StudentT(5.0, 1 + x, 1.0)),
    "folded uniform": lambda x: dist.FoldedDistribution(dist.Uniform(-1.0, 2 + x)),
    "log of a mixture": lambda x: through(mixture(dist.Gamma(pair(2.0, 5 + x), 2.0)), transforms.ExpTransform().inv),
    "reciprocal": lambda x: through(dist.Gamma(6 + x, 1.0), transforms.PowerTransform(-torch.ones(()))),
    "own class": lambda x: Rayleigh(1 + x),
    "own class with two modes": lambda x: TwoBumps(1000 + x),
    "own subclass": lambda x: PositiveNormal(x, 1.0),
}

WITH_PROBABILITIES = {
    "Bernoulli": lambda x: dist.Bernoulli(0.2 + 0.5 * x),
    "BetaBinomial": lambda x: dist.BetaBinomial(2 + x, 30.0, 300),
    "Binomial": lambda x: dist.Binomial(500 + 500 * x, 0.02),
    "Categorical": lambda x: dist.Categorical(pair(1.0, 1 + x)),
    "ExtendedBetaBinomial": lambda x: dist.ExtendedBetaBinomial(2 + x, 3.0, 10),
    "ExtendedBinomial": lambda x: dist.ExtendedBinomial(10, 0.2 + 0.5 * x),
    "GammaPoisson": lambda x: dist.GammaPoisson(2 + x, 0.3),
    "Geometric": lambda x: dist.Geometric(logits=x - 2),
    "NegativeBinomial": lambda x: dist.NegativeBinomial(0.5 + x, 0.9),
    "OrderedLogistic": lambda x: dist.OrderedLogistic(x, torch.tensor([-1.0, 1.0])),
    "Poisson": lambda x: dist.Poisson(0.5 + 40 * x),
    "ZeroInflatedDistribution": lambda x: dist.ZeroInflatedDistribution(dist.Gamma(2 + x, 1.0), gate=0.5 - 0.3 * x),
    "ZeroInflatedNegativeBinomial": lambda x: dist.ZeroInflatedNegativeBinomial(2 + x, probs=0.6, gate=0.3 + 0 * x),
    "ZeroInflatedPoisson": lambda x: dist.ZeroInflatedPoisson(2 + x, gate_logits=-x),
    "zero-inflated normal": lambda x: dist.ZeroInflatedDistribution(dist.Normal(x, 1.0), gate=0.5 - 0.3 * x),
    "mixed counts": lambda x: mixture(dist.Poisson(pair(1.0, 9 + x))),
    "scaled count": lambda x: through(dist.Poisson(2 + x), transforms.AffineTransform(1.0, 0.1 + 0.1 * x)),
    "sign": lambda x: through(dist.Bernoulli(0.2 + 0.5 * x), transforms.AffineTransform(1.0, -2.0)),
}


def _vector(x):
    return pair(x, 1.0)


def _normals(x, size=1):
    return dist.MultivariateNormal(x * torch.ones(size), torch.eye(size))


def _linear_gaussian(x):
    return _normals(x), torch.eye(1), _normals(x), torch.eye(1), _normals(x)


OTHERS = {
    "AVFMultivariateNormal": lambda x: dist.AVFMultivariateNormal(_vector(x), torch.eye(2), torch.zeros(2, 1, 2)),
    "CoalescentTimes": lambda x: dist.CoalescentTimes(torch.zeros(3), 1 + x),
    "CoalescentTimesWithRate": lambda x: dist.CoalescentTimesWithRate(torch.zeros(3), 1 + _vector(x)),
    "Delta": lambda x: dist.Delta(1 + x),
    "Dirichlet": lambda x: dist.Dirichlet(0.01 + _vector(x)),
    "DirichletMultinomial": lambda x: dist.DirichletMultinomial(1 + _vector(x), 5),
    "DiscreteHMM": lambda x: dist.DiscreteHMM(_vector(x), torch.eye(2), dist.Normal(_vector(x), 1.0), duration=2),
    "Empirical": lambda x: dist.Empirical(_vector(x), torch.zeros(2)),
    "ExpandedDistribution": lambda x: Rayleigh(1 + x).expand([2]),
    "GammaGaussianHMM": lambda x: dist.GammaGaussianHMM(dist.Gamma(3.0, 3.0), *_linear_gaussian(x), duration=2),
    "GaussianHMM": lambda x: dist.GaussianHMM(*_linear_gaussian(x), duration=2),
    "GaussianMRF": lambda x: dist.GaussianMRF(_normals(x), _normals(x, 2), _normals(x, 2)),
    "GaussianScaleMixture": lambda x: dist.GaussianScaleMixture(1 + _vector(x), torch.zeros(2), pair(1.0, 2.0)),
    "GroupedNormalNormal": lambda x: dist.GroupedNormalNormal(
        _vector(x), torch.ones(()), torch.ones(()), torch.tensor([0, 1])
    ),
    "ImproperUniform": lambda x: dist.ImproperUniform(constraints.real, (), ()),
    "Independent": lambda x: dist.Gamma(1 + _vector(x), 1.0).to_event(1),
    "IndependentHMM": lambda x: dist.IndependentHMM(dist.GaussianHMM(*_linear_gaussian(x), duration=2).expand([2])),
    "LKJ": lambda x: dist.LKJ(2, 1 + x),
    "LKJCholesky": lambda x: dist.LKJCholesky(2, 1 + x),
    "LKJCorrCholesky": lambda x: dist.LKJCorrCholesky(2, 1 + x),
    "LinearHMM": lambda x: dist.LinearHMM(*_linear_gaussian(x), duration=2),
    "LogNormalNegativeBinomial": lambda x: dist.LogNormalNegativeBinomial(2 + x, 0 * x, 0.3 + 0 * x),
    "LogisticNormal": lambda x: dist.LogisticNormal(_vector(x), 1.0),
    "LowRankMultivariateNormal": lambda x: dist.LowRankMultivariateNormal(_vector(x), torch.ones(2, 1), torch.ones(2)),
    "MaskedDistribution": lambda x: dist.Normal(x, 1.0).mask(torch.tensor(True)),
    "MixtureOfDiagNormals": lambda x: dist.MixtureOfDiagNormals(x + torch.eye(2), torch.ones(2, 2), torch.zeros(2)),
    "MixtureOfDiagNormalsSharedCovariance": lambda x: dist.MixtureOfDiagNormalsSharedCovariance(
        x + torch.eye(2), torch.ones(2), torch.zeros(2)
    ),
    "Multinomial": lambda x: dist.Multinomial(5, 1 + _vector(x)),
    "MultivariateNormal": lambda x: _normals(x, 2),
    "MultivariateStudentT": lambda x: dist.MultivariateStudentT(8.0, _vector(x), torch.eye(2)),
    "NanMaskedMultivariateNormal": lambda x: dist.NanMaskedMultivariateNormal(_vector(x), torch.eye(2)),
    "OMTMultivariateNormal": lambda x: dist.OMTMultivariateNormal(_vector(x), torch.eye(2)),
    "OneHotCategorical": lambda x: dist.OneHotCategorical(1 + _vector(x)),
    "OneHotCategoricalStraightThrough": lambda x: dist.OneHotCategoricalStraightThrough(1 + _vector(x)),
    "OneOneMatching": lambda x: dist.OneOneMatching(x * torch.eye(2)),
    "OneTwoMatching": lambda x: dist.OneTwoMatching(x * torch.eye(4, 2)),
    "ProjectedNormal": lambda x: dist.ProjectedNormal(_vector(x)),
    "RelaxedBernoulliStraightThrough": lambda x: dist.RelaxedBernoulliStraightThrough(torch.tensor(2.0), logits=1 + x),
    "RelaxedOneHotCategorical": lambda x: dist.RelaxedOneHotCategorical(torch.tensor(2.0), logits=_vector(x)),
    "RelaxedOneHotCategoricalStraightThrough": lambda x: dist.RelaxedOneHotCategoricalStraightThrough(
        torch.tensor(2.0), logits=_vector(x)
    ),
    "SineBivariateVonMises": lambda x: dist.SineBivariateVonMises(x, x, 2.0, 2.0, 0.5),
    "SineSkewed": lambda x: dist.SineSkewed(dist.VonMises(x[None], 1.0).to_event(1), torch.tensor([0.5])),
    "SpanningTree": lambda x: dist.SpanningTree(x * torch.arange(3.0)),
    "VonMises3D": lambda x: dist.VonMises3D(x + torch.ones(3)),
    "Wishart": lambda x: dist.Wishart(4 + x, torch.eye(2)),
    "squared normal": lambda x: through(dist.Normal(x, 1.0), transforms.PowerTransform(torch.tensor(2.0))),
    "absolute value": lambda x: through(dist.Normal(x, 1.0), transforms.AbsTransform()),
    "mixed points": lambda x: mixture(dist.Delta(pair(x, 3.0))),
}

EVERY = CONTINUOUS | WITH_PROBABILITIES | OTHERS


def library_classes():
    members = (*vars(dist).items(), *vars(td).items())
    names = {name for name, each in members if isinstance(each, type) and issubclass(each, td.Distribution)}
    return names - {"Distribution", "ExponentialFamily", "TorchDistribution", "Unit"}
