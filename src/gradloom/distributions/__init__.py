"""Probability distributions, under the names of `torch.distributions`."""

import sys as _sys

from gradloom.distributions import constraints, kl, transforms, utils
from gradloom.distributions.composite import Independent, MixtureSameFamily, TransformedDistribution
from gradloom.distributions.constraint_registry import biject_to, transform_to
from gradloom.distributions.continuous import (
    Beta,
    Cauchy,
    Chi2,
    Exponential,
    FisherSnedecor,
    Gamma,
    Laplace,
    Normal,
    StudentT,
    Uniform,
    VonMises,
)
from gradloom.distributions.derived import (
    GeneralizedPareto,
    Gumbel,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    Kumaraswamy,
    LogisticNormal,
    LogNormal,
    Pareto,
    Weibull,
)
from gradloom.distributions.discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    Poisson,
)
from gradloom.distributions.distribution import Distribution, ExponentialFamily
from gradloom.distributions.kl import kl_divergence, register_kl
from gradloom.distributions.multivariate import (
    Dirichlet,
    LKJCholesky,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Wishart,
)
from gradloom.distributions.relaxed import (
    ContinuousBernoulli,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
)
from gradloom.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    CatTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    CumulativeDistributionTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StackTransform,
    StickBreakingTransform,
    TanhTransform,
    Transform,
    identity_transform,
)

__all__ = [
    "AbsTransform", "AffineTransform", "Bernoulli", "Beta", "Binomial", "CatTransform",
    "Categorical", "Cauchy", "Chi2", "ComposeTransform", "ContinuousBernoulli",
    "CorrCholeskyTransform", "CumulativeDistributionTransform", "Dirichlet", "Distribution",
    "ExpTransform", "Exponential", "ExponentialFamily", "FisherSnedecor", "Gamma",
    "GeneralizedPareto", "Geometric", "Gumbel", "HalfCauchy", "HalfNormal", "Independent",
    "IndependentTransform", "InverseGamma", "Kumaraswamy", "LKJCholesky", "Laplace", "LogNormal",
    "LogisticNormal", "LowRankMultivariateNormal", "LowerCholeskyTransform", "MixtureSameFamily",
    "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical",
    "OneHotCategoricalStraightThrough", "Pareto", "Poisson", "PositiveDefiniteTransform",
    "PowerTransform", "RelaxedBernoulli", "RelaxedOneHotCategorical", "ReshapeTransform",
    "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "StackTransform",
    "StickBreakingTransform", "StudentT", "TanhTransform", "Transform", "TransformedDistribution",
    "Uniform", "VonMises", "Weibull", "Wishart", "biject_to", "constraints", "identity_transform",
    "kl", "kl_divergence", "register_kl", "transform_to", "transforms", "utils",
]  # fmt: skip

# PyTorch has a module for each family. Each of its names stands for our module with that family.
_FAMILY_MODULES = {
    "composite": "independent mixture_same_family transformed_distribution",
    "continuous": "beta cauchy chi2 exponential fishersnedecor gamma laplace normal studentT "
    "uniform von_mises",
    "derived": "generalized_pareto gumbel half_cauchy half_normal inverse_gamma kumaraswamy "
    "log_normal logistic_normal pareto weibull",
    "discrete": "bernoulli binomial categorical geometric multinomial negative_binomial "
    "one_hot_categorical poisson",
    "distribution": "exp_family",
    "multivariate": "dirichlet lkj_cholesky lowrank_multivariate_normal multivariate_normal "
    "wishart",
    "relaxed": "continuous_bernoulli relaxed_bernoulli relaxed_categorical",
}
for _home, _names in _FAMILY_MODULES.items():
    for _name in _names.split():
        globals()[_name] = _sys.modules[f"{__name__}.{_name}"] = globals()[_home]
