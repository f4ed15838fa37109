"""What the op table cannot say about resizing, grids, bags, CTC and the random layers."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as T
from modes import MODES, by_replay
from oracle import assert_close, from_torch

import gradloom as gl
import gradloom.nn.functional as F


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    gl.manual_seed(0)


def floats(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def compare(call, *arguments, wrap=lambda function: function):
    """`call(functional, *arguments)` and its gradients, in both libraries."""
    ours = [from_torch(x) if torch.is_tensor(x) else x for x in arguments]
    expected = call(T, *arguments)
    actual = wrap(lambda *given: call(F, *given))(*ours)
    assert_close(actual, expected)
    if expected.requires_grad:
        pairs = [pair for pair in zip(ours, arguments) if getattr(pair[1], "requires_grad", False)]
        seed, (ours, theirs) = torch.randn_like(expected), zip(*pairs)
        found = gl.autograd.grad(actual, ours, from_torch(seed))
        for a, b in zip(found, torch.autograd.grad(expected, theirs, seed)):
            assert_close(a, b, terms=1e-3)


@pytest.mark.parametrize("kind", ["floats", "bytes"])
@pytest.mark.parametrize(
    ("mode", "antialias"),
    [*itertools.product(["bilinear", "bicubic"], [False, True]), ("lanczos", True)],
)
def test_resizing_at_random_sizes(mode, antialias, kind):
    draw = random.Random(0)
    for _ in range(25):
        shape = 2, 3, draw.choice([1, 2, 5, 12, 90]), draw.randint(2, 40)
        image = floats(*shape) if kind == "floats" else torch.randint(256, shape).byte()
        options = {"mode": mode, "antialias": antialias}
        options["align_corners"] = mode != "lanczos" and draw.random() < 0.3
        if draw.random() < 0.3:
            options["scale_factor"] = draw.choice([1.05, 2.3]), draw.choice([1, 1.05, 2])
            # Where a factor leaves a size as it is, PyTorch's gradient is not that of its result.
            image = image.detach()
        else:
            options["size"] = draw.choice([1, 5, 17]), draw.randint(2, 40)
        compare(lambda lib, x, options=options: lib.interpolate(x, **options), image)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_in_every_mode(mode, padding, corners):
    for space in [(4, 5), (1, 3), *[(2, 3, 4)] * (mode != "bicubic")]:
        grid = (2 * floats(2, *[5] * len(space), len(space))).detach()
        grid.view(-1)[:6] = torch.tensor([-1, 1, 0, 0, 1, -1])
        inputs = floats(2, 3, *space), grid.requires_grad_()
        compare(lambda lib, *inputs: lib.grid_sample(*inputs, mode, padding, corners), *inputs)


def test_grid_sample_reads_nothing_outside():
    image, far = gl.full((1, 1, 2, 2), math.inf), gl.tensor([[[[5.0, 0], [-1e30, 1e30]]]])
    assert F.grid_sample(image, far).flatten().tolist() == [0, 0]
    assert F.grid_sample(gl.ones(1, 1, 2, 2), far * math.nan).isnan().all()


@pytest.mark.parametrize("corners", [False, True])
def test_affine_grid_of_a_volume(corners):
    compare(lambda lib, theta: lib.affine_grid(theta, (2, 1, 3, 2, 4), corners), floats(2, 3, 4))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_ctc_with_every_kind_of_target(reduction, mode):
    lengths, sizes = (9, 2, 6, 0, 9), (4, 2, 0, 0, 3)
    # The second cannot be aligned: a repeat needs a blank between.
    rows = torch.tensor([[1, 1, 2, 1], [3, 3, -100, 9], [-1] * 4, [0] * 4, [2, 3, 3, 0]])
    joined = torch.cat([row[:size] for row, size in zip(rows, sizes)])

    def loss(lib, *inputs):
        return lib.ctc_loss(*inputs, reduction=reduction, zero_infinity=True)

    scores = floats(9, 5, 4).log_softmax(2)
    compare(loss, scores, rows, lengths, sizes, wrap=MODES[mode])
    compare(loss, scores, joined, torch.tensor(lengths), torch.tensor(sizes), wrap=MODES[mode])
    compare(loss, scores[:, 0], rows[0, :3], torch.tensor(7), torch.tensor(3), wrap=MODES[mode])


def test_ctc_over_hundreds_of_steps():
    inputs = torch.randint(1, 30, (3, 90)), torch.tensor([400, 333, 250]), torch.tensor([90, 7, 61])
    compare(
        lambda lib, x, *rest: lib.ctc_loss(x.log_softmax(2), *rest), floats(400, 3, 30), *inputs
    )
    assert F.ctc_loss(gl.zeros(1, 1, 3), gl.tensor([[1, 2]]), [1], [2]).item() == math.inf


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    ids, table = torch.randint(5, (4, 3)), floats(5, 2)
    compare(lambda lib, *inputs: lib.embedding_bag(*inputs, mode=mode, padding_idx=-1), ids, table)
    compare(
        lambda lib, *inputs: lib.embedding_bag(*inputs, mode=mode, include_last_offset=True),
        *(ids.flatten().int(), table, torch.tensor([0, 0, 5, 12, 12]).int()),
    )


def test_embedding_options():
    ids, table = torch.tensor([[0, 3, 3], [1, 3, 0]]), floats(5, 4)
    compare(lambda lib, *inputs: lib.embedding(*inputs, 1, scale_grad_by_freq=True), ids, table)
    ours = from_torch(table)
    shrunk = by_replay(lambda ids: F.embedding(ids, ours, None, 2.5, 1.0))(from_torch(ids))
    assert_close(shrunk, T.embedding(ids, table, None, 2.5, 1.0))
    assert_close(ours, table)


@pytest.mark.parametrize(
    "shapes",
    [[(16, 8), (3, 8, 4)], [(4, 16), (16, 8)], [(3, 4, 8), (8, 16)], [(3, 4, 8), (3, 8, 4)]],
)
def test_grouped_products(shapes):
    a, b = (torch.randn(shape) for shape in shapes)
    ends = None if a.ndim == b.ndim == 3 else torch.tensor([4, 4, 16], dtype=torch.int32)
    compare(lambda lib, a, b, ends: lib.grouped_mm(a, b, offs=ends), a, b, ends)


def test_rows_past_the_last_group_are_zeros():
    out = F.grouped_mm(gl.ones(3, 2), gl.ones(2, 2, 1), offs=gl.tensor([1, 2]), bias=gl.ones(2, 1))
    assert out.flatten().tolist() == [3, 3, 0]


def test_further_arguments():
    x, volume = floats(2, 3, 7), floats(2, 2, 6, 7, 8)
    samples = torch.rand(2, 2, 3).double()
    compare(lambda lib, x, u: lib.fractional_max_pool3d(x, 2, None, 0.6, False, u), volume, samples)
    compare(lambda lib, x: lib.lp_pool1d(x, math.inf, 2, ceil_mode=True), x)
    compare(lambda lib, x: lib.lp_pool1d(x.relu(), 2, 2, 1), x)
    compare(lambda lib, x: lib.fold(lib.unfold(x, 2, padding=3), (3, 7), 2, padding=3), x)
    compare(lambda lib, *inputs: lib.conv_tbc(*inputs, 1), x, floats(2, 7, 4), floats(4))
    compare(lambda lib, x, y: lib.gaussian_nll_loss(x, y, y.abs(), eps=0.5), x, floats(2, 3, 7))
    compare(lambda lib, x, y: lib.gaussian_nll_loss(x, y, 0.3), x, floats(2, 3, 7))
    compare(lambda lib, x, y: lib.poisson_nll_loss(x.exp(), y, False), x, floats(2, 3, 7))
    compare(lambda lib, x: lib.hardtanh_(lib.threshold_(x * 1, 1, 5), 2, 4), torch.arange(6))
    labels, weight = torch.tensor(2), torch.rand(7).double()
    compare(lambda lib, x, y, w: lib.multi_margin_loss(x, y, weight=w), x[0, 0], labels, weight)


def test_attention_with_static_keys():
    def attend(lib, tokens, q, k, v, out, static, hidden):
        fixed = (
            4,
            2,
            None,
            None,
            None,
            None,
            False,
            0.0,
            out,
            None,
            False,
            hidden,
            False,
            None,
            True,
        )
        return lib.multi_head_attention_forward(*[tokens] * 3, *fixed, q, k, v, static)[0]

    weights, hidden = [floats(4, 4) for _ in range(4)], torch.eye(2, 3).bool()
    weights[1].requires_grad_(False)
    compare(attend, floats(3, 2, 4), *weights, floats(4, 3, 2), hidden)


def test_top_level_arguments():
    def twin(name, *options):
        return lambda lib, *x: getattr(torch if lib is T else gl, name)(*x, *options)

    x, scale = floats(2, 3, 4, 2), floats(3)
    statistics = floats(3).detach(), torch.rand(3).double()
    compare(twin("batch_norm", False, 0.1, 1e-3, True), x, scale, None, *statistics)
    compare(twin("instance_norm", True, 0.1, 1e-3, True), x, scale, None, None, None)
    compare(twin("embedding"), floats(3, 2), torch.tensor([2, 0]))
    compare(twin("grid_sampler", 2, 1, True), x, floats(2, 3, 3, 2))
    compare(twin("layer_norm", (4, 2), None, None, 0.1, False), x)
    compare(twin("dropout", 0.5, False), x)


def test_gumbel_softmax_draws_from_the_softmax():
    logits = gl.tensor([0.2, 0.3, 0.5]).log().repeat(20_000, 1).requires_grad_()
    draws = F.gumbel_softmax(logits, 0.5, hard=True)
    assert set(draws.flatten().tolist()) == {0, 1}
    assert_close(draws.mean(0), [0.2, 0.3, 0.5], 0.03)
    assert gl.autograd.grad(draws[:, 0].sum(), logits)[0][:, 0].min() >= 0


def test_random_activations():
    dropped = F.alpha_dropout(gl.randn(50_000), 0.3, training=True)
    assert abs(dropped.mean()) < 0.02 and abs(dropped.var() - 1) < 0.03
    channels = F.feature_alpha_dropout(gl.ones(9, 9, 4), 0.3, training=True)
    assert not channels.var(2).any()
    assert_close(channels.unique(), T.alpha_dropout(torch.ones(99), 0.3, True).unique())
    x = gl.full((999,), -1.0, requires_grad=True)
    slopes = -F.rrelu(x, 0.1, 0.3, training=True)
    assert 0.1 <= slopes.min() < 0.11 and 0.29 < slopes.max() <= 0.3
    assert_close(gl.autograd.grad(-slopes.sum(), x)[0], slopes)


def test_mapped_over_examples():
    logits, targets = gl.randn(2, 6, 1, 4), gl.tensor([[1, 1]])
    for function in (
        lambda x: F.ctc_loss(x.log_softmax(2), targets, [5], [2]),
        lambda x: F.grid_sample(x[None], x.view(1, 3, 4, 2)),
        lambda x: F.unfold(x, (1, 2)),
    ):
        assert_close(gl.vmap(function)(logits), gl.stack([function(x) for x in logits]))


def test_on_the_meta_device():
    with gl.device("meta"):
        x, ids = gl.ones(2, 3, 4, 2), gl.ones(4, dtype=gl.int64)
        assert F.grid_sample(x, x).shape == (2, 3, 3, 4)
        assert F.ctc_loss(x[0], ids, ids, ids, reduction="none").shape == (4,)
        assert F.grouped_mm(x[0, 0].T, x[0], offs=ids[:3]).shape == (2, 2)
        assert F.embedding_bag(ids, x[0, 0], ids, mode="max", max_norm=1).shape == (4, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.unfold(x, 5), ValueError, "unfold: expected an output size"),
        (lambda x: F.fold(x[0], 4, 2), ValueError, r"fold: .*channels \* 4, 9"),
        (lambda x: F.grid_sample(x, x), ValueError, "grid_sample: .*grid of"),
        (lambda x: F.grid_sample(x, x[..., :2], "area"), ValueError, "'area'"),
        (lambda x: F.affine_grid(x[0], (1, 1, 2, 2)), ValueError, "affine_grid"),
        (lambda x: F.interpolate(x, 2, mode="lanczos"), ValueError, "antialias"),
        (
            lambda x: F.ctc_loss(x[0], x[0, 0].long(), [3] * 4, [1] * 4),
            ValueError,
            "input length 3",
        ),
        (lambda x: F.ctc_loss(x[0], 9 * x[0, 0].long(), [2] * 4, [1] * 4), IndexError, "target 9"),
        (lambda x: F.ctc_loss(x[0], gl.tensor([1] * 3), [2] * 4, [1] * 4), ValueError, "sum of"),
        (
            lambda x: F.embedding_bag(gl.tensor([1]), x[0, 0], gl.tensor([1])),
            ValueError,
            "start at 0",
        ),
        (lambda x: F.grouped_mm(x[0, 0], x[0], offs=gl.tensor([3, 2])), ValueError, "rise"),
        (lambda x: F.max_unpool2d(x, 99 * x.long(), 2), IndexError, "index 99"),
        (lambda x: F.gaussian_nll_loss(x, x, -x), ValueError, "variances"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(gl.ones(1, 2, 4, 4))
