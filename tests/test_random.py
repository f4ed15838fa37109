"""The generator, the distributions and dropout."""

import copy
from math import erf, exp, sqrt

import numpy as np
import pytest

import gradloom as gl
import gradloom.nn.functional as F
from gradloom.graph.dtypes import uint32
from gradloom.graph.scalar import cast
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.random import philox

COUNT = 100_000


@pytest.mark.parametrize(
    ("counter_and_key", "expected"),
    [
        ((0, 0, 0), (0xFF1DAE59, 0x6CD10DF2)),
        ((0xFFFFFFFF,) * 3, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_philox_gives_the_random123_known_answers(counter_and_key, expected):
    op = Elementwise("philox", lambda *xs, word: philox(*(cast(x, uint32) for x in xs))[word])
    operands = [gl.full((11,), number) for number in counter_and_key]
    for word, answer in enumerate(expected):
        assert op(*operands, word=word).tolist() == [answer] * 11


def normal_cdf(x):
    return (1 + erf(x / sqrt(2))) / 2


@pytest.mark.parametrize(
    ("sample", "cdf"),
    [
        (lambda: gl.rand(COUNT), lambda x: x),
        (lambda: gl.rand(COUNT, dtype=gl.float64), lambda x: x),
        (lambda: gl.empty(COUNT).uniform_(-1, 3), lambda x: (x + 1) / 4),
        (lambda: gl.randn(COUNT), normal_cdf),
        (lambda: gl.randn_like(gl.empty(COUNT, dtype=gl.float64)), normal_cdf),
        (lambda: gl.empty(COUNT).normal_(2, 3), lambda x: normal_cdf((x - 2) / 3)),
        (lambda: gl.normal(1, 2, (COUNT,)), lambda x: normal_cdf((x - 1) / 2)),
        (lambda: gl.normal(gl.ones(COUNT), gl.tensor(2.0)), lambda x: normal_cdf((x - 1) / 2)),
        (lambda: gl.empty(COUNT).exponential_(2), lambda x: 1 - exp(-2 * x)),
        (lambda: gl.randint(-(2**60), 2**60, (COUNT,)), lambda x: x / 2**61 + 0.5),
    ],
)
def test_samples_pass_kolmogorov_smirnov(sample, cdf):
    levels = np.array([cdf(value) for value in np.sort(sample().numpy()).tolist()])
    # The critical value at a significance of 0.001.
    assert np.abs(levels - np.arange(COUNT) / COUNT).max() < 1.95 / sqrt(COUNT)


def test_neighbours_draws_and_seeds_are_uncorrelated():
    first, second = gl.randn(COUNT).numpy(), gl.randn(COUNT).numpy()
    gl.manual_seed(1)
    rows = [first, np.roll(first, 1), second, gl.randn(COUNT).numpy()]
    assert np.abs(np.corrcoef(rows) - np.eye(4)).max() < 4 / sqrt(COUNT)


def test_integers_are_equally_likely():
    values, counts = np.unique(gl.randint(-3, 7, (COUNT,)).numpy(), return_counts=True)
    assert values.tolist() == list(range(-3, 7))
    # Chi-squared with 9 degrees of freedom, at a significance of 0.001.
    assert ((counts - COUNT / 10) ** 2 / (COUNT / 10)).sum() < 27.9
    assert set(gl.randint(2, (99,)).tolist()) == {0, 1}
    assert set(gl.randint(high=2, size=(99,), dtype=gl.bool).tolist()) == {False, True}
    assert set(gl.randint_like(gl.empty(99), 4, 6).tolist()) == {4.0, 5.0}
    assert set(gl.empty(99, dtype=gl.uint8).random_(254, 256).tolist()) == {254, 255}


def test_permutations_are_equally_likely():
    assert sorted(gl.randperm(1001).tolist()) == list(range(1001))
    assert gl.randperm(0).shape == (0,)
    _, counts = np.unique([gl.randperm(3).tolist() for _ in range(600)], axis=0, return_counts=True)
    assert len(counts) == 6
    assert ((counts - 100) ** 2 / 100).sum() < 20.5


def test_bernoulli_follows_each_probability():
    p = gl.tensor([0, 0.25, 1]).expand(COUNT, 3)
    never, sometimes, always = gl.bernoulli(p).mean(0).tolist()
    assert (never, always) == (0, 1)
    assert sometimes == pytest.approx(0.25, abs=0.006)
    flags = gl.empty(COUNT, dtype=gl.bool).bernoulli_(0.9)
    assert flags.sum().item() / COUNT == pytest.approx(0.9, abs=0.004)


@pytest.mark.parametrize("dtype", [gl.float16, gl.bfloat16])
def test_narrow_types_never_round_up_to_the_bound(dtype):
    assert gl.rand(COUNT, dtype=dtype).max() < 1
    assert gl.empty(COUNT, dtype=dtype).uniform_(1, 2).max() < 2


def test_values_follow_logical_position_and_not_layout_or_threads():
    expected, threads = gl.randn(300, 201), gl.get_num_threads()
    gl.manual_seed(0)
    assert gl.equal(gl.empty(201, 300).t().normal_(), expected)
    try:
        gl.set_num_threads(3)
        gl.manual_seed(0)
        assert gl.get_num_threads() == 3
        assert gl.equal(gl.randn(300, 201), expected)
    finally:
        gl.set_num_threads(threads)


def test_state_restores_the_stream():
    state, first = gl.get_rng_state(), gl.rand(5)
    assert not gl.equal(gl.rand(5), first)
    gl.set_rng_state(state)
    assert gl.equal(gl.rand(5), first)
    assert gl.seed() == gl.initial_seed() != 0


def test_a_generator_has_a_stream_of_its_own():
    own, state = gl.Generator().manual_seed(7), gl.get_rng_state()
    twin = copy.deepcopy(own)
    drawn = gl.rand(5, generator=own)
    assert gl.equal(gl.get_rng_state(), state)
    assert gl.equal(gl.rand(5, generator=twin), drawn)
    gl.manual_seed(7)
    assert gl.equal(gl.rand(5), drawn)


def test_replays_draw_what_eager_calls_draw():
    def step(x):
        y = F.dropout(x, 0.3) * gl.rand(40) + gl.randperm(40)
        return y.detach(), *gl.autograd.grad(y.sum(), x)

    x, runs = gl.ones(40, requires_grad=True), []
    for function in (step, gl.compile(step)):
        gl.manual_seed(3)
        runs.append(gl.stack([part for _ in range(3) for part in function(x)]))
    assert gl.allclose(*runs)
    assert not gl.equal(runs[1][0], runs[1][2])


@pytest.mark.parametrize("dtype", [gl.float32, gl.float64, gl.float16, gl.bfloat16])
def test_dropout_scales_what_it_keeps_and_backward_draws_the_same_mask(dtype):
    x = gl.ones(COUNT, dtype=dtype, requires_grad=True)
    y = F.dropout(x, 0.75)
    gl.rand(1)
    y.backward(gl.ones_like(y))
    assert y.dtype is dtype
    assert set(y.tolist()) == {0, 4}
    assert y.count_nonzero().item() / COUNT == pytest.approx(0.25, abs=0.006)
    assert gl.equal(x.grad, y)


def test_dropout_stores_no_mask():
    x = gl.ones(COUNT, requires_grad=True)
    before = gl.counters().live_bytes
    y = F.dropout(x)
    assert gl.counters().live_bytes - before < y.nbytes + 1000


def test_dropout_at_its_limits():
    x = gl.ones(9)
    assert F.dropout(x, 0) is x
    assert F.dropout(x, training=False) is x
    assert F.dropout(gl.ones(0, 3)).shape == (0, 3)
    assert F.dropout(x, 1, inplace=True) is x
    assert x.tolist() == [0] * 9


@pytest.mark.parametrize(
    ("dropout", "shape", "channel_dims"),
    [
        (F.dropout1d, (6, 7, 5), 2),
        (F.dropout1d, (40, 5), 1),
        (F.dropout2d, (6, 7, 5, 3), 2),
        (F.dropout3d, (6, 7, 2, 5, 3), 2),
        (F.dropout3d, (40, 2, 5, 3), 1),
    ],
)
def test_spatial_dropout_takes_whole_channels(dropout, shape, channel_dims):
    channels = dropout(gl.ones(shape)).flatten(channel_dims)
    assert gl.equal(channels.amin(-1), channels.amax(-1))
    assert all(set(line) == {0, 2} for line in channels.movedim(-1, 0).flatten(1).tolist())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gl.rand(2, dtype=gl.int64), TypeError, "rand: expected a floating type"),
        (lambda: gl.rand(2, generator=5), TypeError, "expected a Generator"),
        (lambda: gl.randint(3, 3, (2,)), ValueError, "got 3 and 3"),
        (lambda: gl.randint(300, (2,), dtype=gl.uint8), ValueError, "uint8"),
        (lambda: gl.randint(0, 5), TypeError, "size"),
        (lambda: gl.randperm(-1), ValueError, "at least 0"),
        (lambda: gl.randperm(300, dtype=gl.uint8), ValueError, "uint8"),
        (lambda: gl.empty(2).normal_(0, -1), ValueError, "std"),
        (lambda: gl.empty(2).uniform_(1, 0), ValueError, "bound"),
        (lambda: gl.bernoulli(gl.tensor([0.5, 1.5])), ValueError, "probabilities"),
        (lambda: gl.set_rng_state(gl.ones(3)), TypeError, "get_state"),
        (lambda: F.dropout(gl.ones(2), 1.5), ValueError, "probability"),
        (lambda: F.dropout(gl.arange(2)), TypeError, "floating"),
        (lambda: F.dropout3d(gl.ones(2, 2)), ValueError, "4 or 5 dimensions"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
