"""Distributions beside PyTorch's: densities, moments, divergences, transforms and samples."""

import importlib
import pkgutil
from functools import partial

import numpy as np
import pytest
import torch
from modes import python_runs, replayed
from oracle import as_numpy, assert_close, type_name

import gradloom as gl
from gradloom import distributions as D

REAL, POSITIVE, UNIT = [-0.7, 0.3, 1.4], [0.6, 1.7, 4.5], [0.2, 0.5, 0.9]
OTHER, LARGE, ROWS = [2.3, 0.8, 1.2], [9.0, 12.5, 30], [[0.5, 1.5, 2.0], [3.0, 0.7, 1.1]]
COVARIANCE = [[2.0, 0.3, -0.4], [0.3, 1.0, 0.2], [-0.4, 0.2, 1.5]]


def named(name, *args, **options):
    """Lists become tensors."""

    def make(D, t):
        given = {key: t(value) for key, value in options.items()}
        return getattr(D, name)(*[t(x) if isinstance(x, list) else x for x in args], **given)

    return make


def squashed(D, t):
    steps = [D.AffineTransform(t(ROWS), t(OTHER) * -0.1, event_dim=1), D.TanhTransform()]
    return D.TransformedDistribution(D.Normal(t(REAL), t(POSITIVE)), steps)


def mixture(D, t):
    components = D.Independent(D.Normal(t(ROWS), t(POSITIVE)), 1)
    return D.MixtureSameFamily(D.Categorical(logits=t([0.2, -0.5])), components)


FAMILIES = {
    **{name: named(name, REAL, POSITIVE) for name in ("Normal", "Laplace", "Cauchy", "Gumbel")},
    **{name: named(name, POSITIVE, OTHER) for name in ("Gamma", "Beta", "Kumaraswamy")},
    **{name: named(name, OTHER, LARGE) for name in ("Weibull", "Pareto")},
    **{name: named(name, POSITIVE) for name in ("Exponential", "Chi2", "Poisson")},
    **{name: named(name, POSITIVE) for name in ("HalfNormal", "HalfCauchy")},
    **{name: named(name, REAL, UNIT) for name in ("LogNormal", "LogisticNormal")},
    "Dirichlet": named("Dirichlet", ROWS),
    "OneHotCategorical": named("OneHotCategorical", logits=ROWS),
    "Bernoulli": named("Bernoulli", logits=REAL),
    "Geometric": named("Geometric", UNIT),
    "ContinuousBernoulli": named("ContinuousBernoulli", [0.1, 0.48, 0.7]),
    "Categorical": named("Categorical", logits=ROWS),
    "OneHotCategoricalStraightThrough": named("OneHotCategoricalStraightThrough", ROWS),
    "Uniform": named("Uniform", [0.1, 0.2, -1.0], [0.7, 3.0, 0.9]),
    "StudentT": named("StudentT", LARGE, REAL, POSITIVE),
    "VonMises": named("VonMises", REAL, POSITIVE),
    "FisherSnedecor": named("FisherSnedecor", POSITIVE, LARGE),
    "InverseGamma": named("InverseGamma", LARGE, POSITIVE),
    "GeneralizedPareto": named("GeneralizedPareto", REAL, POSITIVE, [-0.4, 0.05, 0.1]),
    "Binomial": named("Binomial", 40, UNIT),
    "NegativeBinomial": named("NegativeBinomial", POSITIVE, logits=REAL),
    "Multinomial": named("Multinomial", 7, ROWS),
    "RelaxedBernoulli": named("RelaxedBernoulli", [0.8], UNIT),
    "RelaxedOneHotCategorical": named("RelaxedOneHotCategorical", [0.8], logits=ROWS),
    "MultivariateNormal": named("MultivariateNormal", ROWS, COVARIANCE),
    "by-precision": named("MultivariateNormal", REAL, precision_matrix=COVARIANCE),
    "LowRankMultivariateNormal": named("LowRankMultivariateNormal", ROWS, COVARIANCE, POSITIVE),
    "Wishart": named("Wishart", [4.5, 8.0], COVARIANCE),
    # PyTorch's divergence is wrong for a batch of them.
    "one-Wishart": named("Wishart", 6.0, COVARIANCE),
    "LKJCholesky": named("LKJCholesky", 4, [0.8, 3.0]),
    "Independent": lambda D, t: D.Independent(D.Normal(t(ROWS), t(POSITIVE)), 1),
    "TransformedDistribution": squashed,
    "MixtureSameFamily": mixture,
}
COMMON = "Normal", "Categorical", "Beta", "MultivariateNormal", "TransformedDistribution"


def families(quick=FAMILIES):
    marked = [pytest.param(x, marks=[pytest.mark.full] * (x not in quick)) for x in FAMILIES]
    return pytest.mark.parametrize("name", marked)


def built(make, lib, dtype="float64", scale=1, grad=True):
    """A distribution, and the tensors that it was given."""
    leaves = []

    def tensor(values):
        leaves.append(lib.tensor(np.array(values, dtype) * scale, requires_grad=grad))
        return leaves[-1]

    return make(lib.distributions, tensor), leaves


def facts(distribution, lib, value):
    value, levels = lib.tensor(value), lib.tensor(np.array([0.1, 0.55, 0.98]))
    questions = {
        **{name: partial(getattr, distribution, name) for name in ("mean", "mode", "stddev")},
        **{name: getattr(distribution, name) for name in ("entropy", "enumerate_support")},
        **{name: partial(getattr(distribution, name), value) for name in ("log_prob", "cdf")},
        "icdf": partial(distribution.icdf, levels),
        "expanded": lambda: distribution.expand((5, *distribution.batch_shape)).log_prob(value),
    }
    found = {}
    for name, ask in questions.items():
        try:
            found[name] = ask()
        except NotImplementedError:
            continue
    return found


@families()
def test_densities_and_moments(name, request):
    # Some of PyTorch's families make constants of the default type.
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(partial(torch.set_default_dtype, torch.float32))
    (ours, leaves), (theirs, their_leaves) = (built(FAMILIES[name], lib) for lib in (gl, torch))
    assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
    assert (ours.has_rsample, repr(ours.support)[:9]) == (
        theirs.has_rsample,
        repr(theirs.support)[:9],
    )
    value = theirs.sample((5,)).numpy()
    found, expected = facts(ours, gl, value), facts(theirs, torch, value)
    if name in ("Kumaraswamy", "Weibull"):
        # PyTorch's are NaN or wrong, in places.
        del expected["mode"]
    # PyTorch's Bessel functions here are short fits.
    tolerance = 1e-6 if name == "VonMises" else None
    for key, wanted in expected.items():
        assert type_name(found[key]) == type_name(wanted), key
        assert_close(found[key], wanted, tolerance, key)
    grads = gl.autograd.grad(found["log_prob"].sum(), leaves)
    for a, b in zip(grads, torch.autograd.grad(expected["log_prob"].sum(), their_leaves)):
        assert_close(a, b, tolerance and 1e-5)


@families(COMMON)
@pytest.mark.everywhere
def test_samples(name):
    """Kolmogorov's test of each element against PyTorch's samples, at a level of about 1e-5."""
    count = 20_000
    ours, theirs = (built(FAMILIES[name], lib, "float32")[0] for lib in (gl, torch))
    found, expected = ours.sample((count,)), theirs.sample((count,))
    assert (found.shape, type_name(found)) == (expected.shape, type_name(expected))
    assert not found.requires_grad and ours.support.check(found).all()
    assert ours.expand((2, *ours.batch_shape)).sample().shape == (2, *found.shape[1:])
    if name == "LKJCholesky":
        # PyTorch's samples do not follow its density. Every correlation has this variance.
        variances = (found @ found.mT).square().mean(0)[:, [1, 2, 3], [0, 1, 2]]
        assert_close(variances, [[1 / (2 * 0.8 + 3)] * 3, [1 / (2 * 3 + 3)] * 3], 0.03)
        return
    for a, b in zip(*(np.sort(as_numpy(x).reshape(count, -1).T) for x in (found, expected))):
        gaps = np.searchsorted(a, b, "right") - np.searchsorted(b, b, "right")
        assert np.abs(gaps).max() < 3.5 * np.sqrt(count)


@pytest.mark.parametrize("name", ["Gamma", "Dirichlet", "Wishart"])
def test_samples_have_the_gradient_of_their_mean(name):
    distribution, leaves = built(FAMILIES[name], gl, "float32")
    weights = gl.rand(distribution.mean.shape)
    means = distribution.rsample((40_000,)).mean(0), distribution.mean
    found, expected = (gl.autograd.grad(mean, leaves[0], weights)[0] for mean in means)
    assert_close(found, expected, 0.03)


def test_small_concentrations_reach_the_corners():
    shares = D.Beta(1e-3, 1e-3).sample((2000,))
    assert ((shares - 0.5).abs() > 0.49).float().mean() > 0.98


def divergence_pairs():
    pairs = {(p.__name__, q.__name__) for p, q in torch.distributions.kl._KL_REGISTRY}
    pairs = {pair for pair in pairs if pair[0] in FAMILIES} | {
        (x, x) for x in ("one-Wishart", "LogNormal")
    }
    quick = {("Normal", "Laplace"), ("Uniform", "Gamma"), ("Gamma", "Beta")}
    quick |= {(name, name) for name in (*COMMON[:4], "Bernoulli", "Independent")}
    pairs.remove(("TransformedDistribution",) * 2)
    return [pytest.param(*x, marks=[pytest.mark.full] * (x not in quick)) for x in sorted(pairs)]


@pytest.mark.parametrize(("p", "q"), divergence_pairs())
def test_divergences(p, q):
    def divergence(lib):
        first, second = built(FAMILIES[p], lib)[0], built(FAMILIES[q], lib, scale=0.9)[0]
        return lib.distributions.kl_divergence(first, second)

    assert_close(divergence(gl), divergence(torch))


def test_masked_classes():
    def results(lib):
        logits = lib.tensor([[0.3, -np.inf, 1.0], [0.0, 2, -1]], requires_grad=True)
        p, q = (lib.distributions.Categorical(logits=x) for x in (logits, logits.flip(0)))
        p.entropy().sum().backward()
        return p.entropy(), lib.distributions.kl_divergence(p, q), logits.grad

    for found, expected in zip(results(gl), results(torch)):
        assert_close(found, expected)


TRANSFORMS = {
    "interval": lambda D: D.biject_to(D.constraints.interval(-1.0, 3.0)),
    "simplex": lambda D: D.biject_to(D.constraints.simplex),
    "correlation": lambda D: D.biject_to(D.constraints.corr_cholesky),
    "vectors": lambda D: D.biject_to(D.constraints.independent(D.constraints.less_than(2.0), 1)),
    "definite": lambda D: D.transform_to(D.constraints.positive_definite),
    "softmax": lambda D: D.transform_to(D.constraints.simplex),
    "stack": lambda D: D.StackTransform([D.ExpTransform(), D.SoftplusTransform()], 0),
    "cat": lambda D: D.CatTransform([D.ExpTransform(), D.TanhTransform()], -1, [2, 4]),
    "cdf": lambda D: D.CumulativeDistributionTransform(D.Laplace(0.0, 1.0), cache_size=1),
    "chain": lambda D: D.ComposeTransform(
        [D.ExpTransform(), D.PowerTransform(2.0), D.ReshapeTransform((6,), (2, 3))], cache_size=1
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    def results(lib):
        transform = TRANSFORMS[name](lib.distributions)
        y = transform(x := lib.tensor(np.random.default_rng(0).normal(size=(2, 6, 6))))
        assert transform.forward_shape(x.shape) == y.shape and transform.codomain.check(y).all()
        assert transform.inverse_shape(y.shape) == x.shape and transform.inv.inv == transform
        stretch = [transform.log_abs_det_jacobian(x, y)] if transform.bijective else []
        return y, transform.inv(y.clone()), *stretch

    for found, expected in zip(results(gl), results(torch), strict=True):
        assert_close(found, expected)


def test_a_cache_makes_the_inverse_exact():
    transform, x = D.TanhTransform().with_cache(), gl.tensor([30.0])
    assert transform.inv(transform(x)) is x


def test_subclasses():
    class Waiting(D.ExponentialFamily):
        arg_constraints, _mean_carrier_measure = {"rate": D.constraints.positive}, 0
        _natural_params = property(lambda self: (-self.rate,))

        def __init__(self, rate):
            self.rate = rate
            super().__init__(rate.shape)

        def _log_normalizer(self, x):
            return -(-x).log()

    class Narrow(D.Normal):
        pass

    a, b = gl.tensor(POSITIVE, requires_grad=True), gl.tensor(OTHER)
    assert_close(gl.autograd.grad(Waiting(a).entropy().sum(), a)[0], -1 / a)
    exact = D.kl_divergence(D.Exponential(a), D.Exponential(b))
    assert_close(D.kl_divergence(Waiting(a), Waiting(b)), exact)
    with pytest.raises(ValueError, match="Waiting: expected the parameter rate"):
        Waiting(-a)
    D.register_kl(Narrow, D.Normal)(lambda p, q: "own rule")
    assert D.kl_divergence(Narrow(0, 1).expand((2,)), D.Normal(0, 1)) == "own rule"


def test_a_validated_step_replays():
    prior = D.Normal(gl.zeros(3), 1.0)

    @replayed
    def step(loc, scale):
        posterior, policy = D.Normal(loc, scale), D.Categorical(logits=loc)
        chance = policy.log_prob(policy.sample()) + posterior.log_prob(posterior.rsample()).sum()
        return D.kl_divergence(posterior, prior).sum(), chance

    results = [step(gl.zeros(3), gl.ones(3)) for _ in range(4)]
    assert python_runs(step) < 3 and len({chance.item() for _, chance in results}) == 4
    prior.loc.fill_(1)
    assert step(gl.zeros(3), gl.ones(3))[0].item() == 1.5
    with pytest.raises(ValueError, match="scale"):
        step(gl.zeros(3), -gl.ones(3))


def test_pytorchs_import_paths():
    assert set(torch.distributions.__all__) <= set(D.__all__)
    for found in pkgutil.iter_modules(torch.distributions.__path__):
        ours = importlib.import_module(f"gradloom.distributions.{found.name}")
        assert ours is getattr(D, found.name)
        assert set(getattr(torch.distributions, found.name).__all__) <= set(vars(ours))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: D.Normal(0, -1), ValueError, r"scale .* GreaterThan\(lower_bound=0.0\)"),
        (lambda: D.Normal(gl.nan, 1), ValueError, "loc"),
        (lambda: D.Normal([0], 1), ValueError, "Tensor or a number, got list"),
        (lambda: D.Uniform(1, 1), ValueError, "low"),
        (lambda: D.Bernoulli(0.3).log_prob(gl.tensor(0.5)), ValueError, "the value"),
        (lambda: D.Bernoulli(), ValueError, "either probs or logits"),
        (lambda: D.Categorical(gl.tensor(1.0)), ValueError, "at least 1 dimension"),
        (lambda: D.Categorical(gl.tensor([-0.2, 0.8])), ValueError, "Simplex"),
        (
            lambda: D.Dirichlet(gl.ones(3)).log_prob(gl.ones(2)),
            ValueError,
            r"events of shape \[3\]",
        ),
        (lambda: D.MultivariateNormal(gl.ones(2), gl.ones(2, 2)), ValueError, "PositiveDefinite"),
        (lambda: D.Poisson(1).rsample(), NotImplementedError, "Poisson has no rsample"),
        (lambda: D.kl_divergence(D.Normal(0, 1), D.StudentT(1)), NotImplementedError, "StudentT"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
