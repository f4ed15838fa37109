"""Special functions across their ranges, and the samplers that are built on them."""

from math import inf, nan

import numpy as np
import pytest
import torch
from modes import replayed
from oracle import as_numpy, assert_close

import gradloom as gl
from gradloom.tensor.ops.rejection import standard_gamma

SIZES = np.geomspace(1e-6, 1e6, 400)
LINE = np.concatenate([SIZES, -SIZES[SIZES < 50], np.linspace(-9.03, 9.03, 401)])
UNIT = np.concatenate([np.geomspace(1e-30, 0.5, 200), 1 - np.geomspace(1e-6, 0.5, 100)])
RELATIVE = {"float32": 1e-5, "float64": 1e-12}
# The points, and the size below which errors are absolute, because there is a root among them.
RANGES = {
    "gammaln": (LINE, 0.1),
    "digamma": (LINE, 1),
    "erfc": (LINE, 0),
    "erfcx": (LINE[LINE > -9], 0),
    "log_ndtr": (LINE, 0),
    "ndtri": (UNIT, 0),
    "i0": (LINE[LINE < 80], 0),
    "i1": (LINE[LINE < 80], 0),
    "i0e": (LINE, 0),
    "i1e": (LINE, 0),
    "sinc": (LINE, 0.1),
}
both_types = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.full)]
)


def agree(call, dtype, *points, floor=0, tolerance=None):
    """Element by element, relative to PyTorch's float64."""
    points = [np.asarray(each, dtype) for each in points]
    expected = call(torch, *[torch.tensor(each).double() for each in points]).numpy()
    tolerance = tolerance or RELATIVE[dtype]
    found = call(gl, *map(gl.tensor, points)).numpy()
    np.testing.assert_allclose(found, expected, tolerance, tolerance * floor + 1e-36)


@both_types
@pytest.mark.parametrize("name", RANGES)
def test_accuracy(name, dtype):
    points, floor = RANGES[name]
    agree(lambda lib, a: getattr(lib.special, name)(a), dtype, points, floor=floor)


@pytest.mark.parametrize("name", ["gammaln", "digamma", "erfc", "erfcx", "ndtri", "entr", "i1e"])
def test_poles_and_ends(name):
    points = [0.0, -0.0, 1, 2, -1, -2, 0.5, inf, -inf, nan]
    agree(lambda lib, a: getattr(lib.special, name)(a), "float32", points)


@both_types
def test_zeta_and_polygamma(dtype):
    points = np.concatenate([SIZES[100:], [-0.3, -4.75]])
    agree(lambda lib, a: lib.polygamma(2, a), dtype, points)
    powers = np.array([[0.5], [1], [1.5], [3], [6]])
    agree(lambda lib, a, b: lib.special.zeta(a, b), dtype, powers, [*points, 0, -2])


@both_types
def test_incomplete_gamma(dtype):
    # PyTorch's own is good to about 1e-9 for large shapes.
    options = {"floor": 1e-2, "tolerance": {"float32": 1e-4, "float64": 1e-7}[dtype]}
    shapes = np.geomspace(0.01, 1e4, 60)[:, None]
    points = np.abs(shapes + np.sqrt(shapes) * np.linspace(-6, 12, 41))
    ends = np.array([0, 1, inf, -1])
    for name in ("igamma", "igammac"):
        for pair in ((shapes, points), (ends[:, None], ends)):
            agree(lambda lib, a, b, name=name: getattr(lib, name)(a, b), dtype, *pair, **options)


def test_integers_and_methods():
    counts = gl.tensor([1, 2, 5])
    assert counts.lgamma().tolist() == pytest.approx([0, 0, np.log(24)], abs=0, rel=1e-6)
    assert_close(counts.float().polygamma_(1), torch.polygamma(1, torch.tensor([1.0, 2, 5])))
    with pytest.raises(ValueError, match="order"):
        gl.polygamma(-1, counts)


def assert_follows(draws, cdf):
    """Kolmogorov's test, at a level of about 1e-4."""
    values, counts = np.unique(as_numpy(draws), return_counts=True)
    gap = np.cumsum(counts) / counts.sum() - as_numpy(cdf(torch.tensor(values).double()))
    assert np.abs(gap).max() < 2.2 / np.sqrt(counts.sum())


def full(value, count=100_000):
    return gl.full((count,), float(value))


@pytest.mark.everywhere
def test_gamma_and_poisson_numbers():
    for mean in (0.2, 1, 4, 9.9, 10, 37, 1e6):
        exact = torch.tensor(mean).double()
        assert_follows(standard_gamma(full(mean)), lambda x, a=exact: torch.igamma(a, x))
        assert_follows(gl.poisson(full(mean)), lambda k, a=exact: torch.igammac(k + 1, a))
    assert not gl.poisson(full(0)).any()
    with pytest.raises(ValueError, match="rates"):
        gl.poisson(full(-1)).tolist()


@pytest.mark.everywhere
def test_binomial_numbers():
    for n, p in ((1, 0.3), (19, 0.5), (20, 0.5), (100, 0.97), (1000, 0.3), (10**6, 0.9)):
        exact = torch.distributions.Binomial(n, torch.tensor(p).double())
        cdf = exact.log_prob(torch.arange(n + 1).double()).exp().cumsum(0)
        assert_follows(gl.binomial(full(n), full(p)), lambda k, cdf=cdf: cdf[k.long()])
    assert gl.binomial(gl.tensor([5.0, 5, 0]), gl.tensor([0, 1, 0.5])).tolist() == [0, 5, 0]


def test_gamma_numbers_move_with_their_quantiles():
    shapes = gl.tensor(np.geomspace(0.1, 1000, 500), dtype=gl.float32, requires_grad=True)
    (draws := standard_gamma(shapes)).sum().backward()
    a, x = (torch.tensor(each.numpy()).double() for each in (shapes, draws))
    change = (torch.igamma(a * (1 + 1e-4), x) - torch.igamma(a * (1 - 1e-4), x)) / (2e-4 * a)
    density = torch.distributions.Gamma(a, 1).log_prob(x).exp()
    np.testing.assert_allclose(shapes.grad.numpy(), -change / density, 2e-4)


def test_a_replay_draws_anew():
    step, rates = replayed(lambda rates: gl.poisson(rates)), full(30, 50)
    compiled = [step(rates).tolist() for _ in range(3)]
    gl.manual_seed(0)
    assert compiled == [gl.poisson(rates).tolist() for _ in range(3)]


def test_fills():
    exact = torch.distributions
    assert_follows(full(0).cauchy_(1, 2), exact.Cauchy(1, 2).cdf)
    assert_follows(full(0).log_normal_(), exact.LogNormal(1, 2).cdf)
    assert_follows(full(0).long().geometric_(0.2), lambda k: 1 - 0.8**k)
    for dtype, last in ((gl.int64, 2**63), (gl.float32, 2**24), (gl.uint8, 255), (gl.bool, 1)):
        draws = gl.empty(1000, dtype=dtype).random_().double()
        assert draws.min() >= 0 and 0.98 * last < draws.max() <= float(last)
    assert set(gl.empty(99, dtype=gl.uint8).random_(254, None).tolist()) == {254, 255}
    assert set(gl.empty(99).random_(to=2).tolist()) == {0, 1}


def test_forks_and_copies_of_the_generator():
    copy = gl.default_generator.clone_state()
    with gl.random.fork_rng(devices=[]):
        gl.random.manual_seed(-1)
        assert gl.initial_seed() == 2**64 - 1
        gl.rand(3)
    assert gl.initial_seed() == 0 and gl.equal(gl.rand(3), gl.rand(3, generator=copy))
    foreign = gl.tensor(torch.get_rng_state().numpy())
    first, second = (gl.rand(3, generator=gl.Generator().set_state(foreign)) for _ in range(2))
    assert gl.equal(first, second)
