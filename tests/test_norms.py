"""What the case table cannot say of the norms: edge cases, errors, statistics and modules."""

import itertools

import numpy as np
import pytest
import torch
from oracle import assert_close, from_torch, load_from_torch

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn


def leaf(values, dtype=gl.float32):
    return gl.tensor(values, dtype=dtype, requires_grad=True)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return gl.compile if request.param == "compiled" else lambda function: function


@pytest.mark.everywhere(always=True)
def test_large_mean(mode):
    y = mode(lambda x: F.group_norm(x, 1))(gl.tensor([[[10000.0, 10001, 10002, 10003]]]))
    assert_close(y, [[[-1.341635, -0.447212, 0.447212, 1.341635]]], 1e-6)


@pytest.mark.parametrize("arrange", [gl.clone, channels_last])
@pytest.mark.everywhere
def test_large_mean_in_many_pieces(arrange):
    x = torch.randn(2, 16, 40, 41) + 10000
    _, mean, rstd = F.group_norm_with_stats(arrange(from_torch(x)), 2)
    groups = x.double().view(2, 2, -1)
    assert_close(mean, groups.mean(2), 1e-7)
    assert_close(rstd, (groups.var(2, correction=0) + 1e-5).rsqrt(), 1e-5)


@pytest.mark.parametrize("arrange", [gl.clone, channels_last])
@pytest.mark.everywhere
def test_constant_group_is_exactly_zero(arrange):
    assert not F.group_norm(arrange(gl.full((2, 6, 31, 53), 1000.1)), 2).any()


@pytest.mark.everywhere(always=True)
def test_empty_batch(mode):
    def run(x, weight, bias):
        y, mean, rstd = F.group_norm_with_stats(x, 2, weight, bias)
        return y.detach(), mean, rstd, *gl.autograd.grad(y.sum(), [x, weight, bias])

    inputs = leaf(np.zeros((0, 4, 3))), leaf([1] * 4), leaf([0] * 4)
    y, mean, rstd, dx, dweight, dbias = mode(run)(*inputs)
    assert y.shape == dx.shape == (0, 4, 3)
    assert mean.shape == rstd.shape == (0, 2)
    assert dweight.tolist() == dbias.tolist() == [0, 0, 0, 0]


@pytest.mark.everywhere(always=True)
def test_groups_of_one_value(mode):
    def run(x, weight, bias):
        y = F.group_norm(x, 2, weight, bias)
        return y.detach(), *gl.autograd.grad(y.sum(), [x, weight, bias])

    results = mode(run)(leaf([[1000.5, -3]]), leaf([2, 2]), leaf([0.5, -1]))
    assert [each.tolist() for each in results] == [[[0.5, -1]], [[0, 0]], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    "norm", [F.instance_norm, lambda x: F.group_norm(x, 1), lambda x: F.rms_norm(x, [4])]
)
@pytest.mark.everywhere(always=True)
def test_half_variance_does_not_overflow(norm):
    y = norm(gl.tensor([[[-300, 300, -300, 300]]], dtype=gl.float16))
    assert y.dtype is gl.float16
    assert y.tolist() == [[[-1, 1, -1, 1]]]


@pytest.mark.parametrize("arrange", [gl.clone, pytest.param(channels_last, marks=pytest.mark.full)])
@pytest.mark.everywhere
def test_backward_gives_what_the_mask_asks_for(arrange):
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in [(3, 6, 2, 5), (6,), (6,)])
    grad = torch.randn_like(x)
    y = torch.nn.functional.group_norm(x, 2, weight, bias)
    expected = torch.autograd.grad(y, [x, weight, bias], grad)
    x, weight, grad = arrange(from_torch(x)), from_torch(weight), from_torch(grad)
    _, mean, rstd = F.group_norm_with_stats(x, 2, weight)
    for mask in itertools.product([False, True], repeat=3):
        found = F.group_norm_backward(grad, x, weight, mean, rstd, 2, mask)
        for asked, ours, theirs in zip(mask, found, expected):
            assert (ours is not None) == asked
            if asked:
                assert_close(ours, theirs)


def test_mask_of_falses_launches_nothing():
    x, statistics = gl.ones(2, 4, 3), gl.ones(2, 2)
    before = gl.counters("cpu").launches
    assert F.group_norm_backward(x, x, None, statistics, statistics, 2, [False] * 3) == (None,) * 3
    assert gl.counters("cpu").launches == before


@pytest.mark.parametrize(
    ("input_type", "weight_type", "grad_type", "statistics_type", "compute_type"),
    [
        (gl.float16, gl.float16, gl.float16, gl.float32, gl.float32),
        (gl.bfloat16, gl.float32, gl.bfloat16, gl.float32, gl.float32),
        (gl.float32, gl.float16, gl.float64, gl.float32, gl.float64),
        (gl.float32, gl.float64, gl.float32, gl.float32, gl.float64),
        (gl.float64, gl.float32, gl.float32, gl.float64, gl.float64),
    ],
)
@pytest.mark.everywhere
def test_mixed_types(input_type, weight_type, grad_type, statistics_type, compute_type):
    x, weight = gl.randn(2, 4, 9).to(input_type), gl.randn(4).to(weight_type)
    grad = gl.randn(2, 4, 9).to(grad_type)
    y, mean, rstd = F.group_norm_with_stats(x, 2, weight)
    assert (y.dtype, mean.dtype, rstd.dtype) == (input_type, statistics_type, statistics_type)
    grads = F.group_norm_backward(grad, x, weight, mean, rstd, 2, [True] * 3)
    assert [each.dtype for each in grads] == [input_type, weight_type, compute_type]
    wide = [each.double() for each in (grad, x, weight, mean, rstd)]
    for found, expected in zip(grads, F.group_norm_backward(*wide, 2, [True] * 3)):
        assert_close(found, expected)


def test_bias_gradient_needs_no_weight():
    x, grad = gl.randn(2, 4, 9), gl.randn(2, 4, 9)
    _, mean, rstd = F.group_norm_with_stats(x, 2)
    _, _, dbias = F.group_norm_backward(grad, x, None, mean, rstd, 2, [False, False, True])
    assert_close(dbias, grad.sum((0, 2)))
    bias = leaf([0] * 4)
    F.group_norm(x, 2, None, bias).backward(grad)
    assert_close(bias.grad, dbias)


def backward(grad=(2, 4, 3), weight=(4,), mean=(2, 2), rstd=(2, 2), mask=(True,) * 3):
    tensors = gl.ones(grad), gl.ones(2, 4, 3), weight and gl.ones(weight)
    return F.group_norm_backward(*tensors, gl.ones(mean), gl.ones(rstd), 2, mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.group_norm(gl.ones(4), 2), r"\[batch, channels, ...\], got \[4\]"),
        (lambda: F.group_norm(gl.ones(2, 4), 0), "positive number of groups, got 0"),
        (lambda: F.group_norm(gl.ones(2, 4), -2), "positive number of groups, got -2"),
        (lambda: F.group_norm(gl.ones(2, 4), 3), "divides the 4 channels, got 3"),
        (lambda: F.group_norm(gl.ones(2, 4, 0), 2), "not empty"),
        (lambda: F.group_norm(gl.ones(2, 0, 3), 2), "not empty"),
        (lambda: F.group_norm(gl.ones(1, 1, 1).expand(2**30, 4, 2**40), 2), "overflows"),
        (lambda: F.group_norm(gl.ones(2, 4), 2, gl.ones(2)), r"weight of shape \[4\], got \[2\]"),
        (lambda: F.group_norm(gl.ones(2, 4), 2, None, gl.ones(4, 1)), "bias of shape"),
        (lambda: backward(grad=(2, 4)), "grad of shape"),
        (lambda: backward(weight=(2,)), "weight of shape"),
        (lambda: backward(mean=(4,)), "mean of shape"),
        (lambda: backward(rstd=(2, 1)), "rstd of shape"),
        (lambda: backward(weight=None), "expected a weight"),
        (lambda: backward(mask=[True]), "three flags"),
        (lambda: F.layer_norm(gl.ones(2, 4), [2]), r"ends in \[2\]"),
        (lambda: F.layer_norm(gl.ones(4), [4, 4]), r"ends in \[4, 4\]"),
        (lambda: F.rms_norm(gl.ones(2, 4), [4], gl.ones(2, 4)), "weight of shape"),
        (lambda: F.batch_norm(gl.ones(2, 4), None, None), "in evaluation"),
        (lambda: F.batch_norm(gl.ones(2, 4), gl.ones(4), None, training=True), "or neither"),
        (lambda: nn.BatchNorm1d(4)(gl.ones(1, 4)), "more than 1 value"),
        (lambda: nn.BatchNorm1d(3)(gl.ones(2, 4)), r"of shape \[4\], got \[3\]"),
        (lambda: nn.BatchNorm2d(4)(gl.ones(2, 4, 3)), "expected 4 dimensions"),
        (lambda: nn.InstanceNorm1d(4)(gl.ones(2, 4, 1)), "more than 1 value"),
        (lambda: nn.GroupNorm(3, 4), "divides the 4 channels"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_integers_are_refused():
    with pytest.raises(TypeError, match="group_norm: expected input of a floating type"):
        F.group_norm(gl.ones(2, 4, dtype=gl.int64), 2)


def test_layouts_of_results():
    image = channels_last(gl.randn(2, 4, 3, 5))
    assert F.group_norm(image, 2).stride() == image.stride()
    assert F.layer_norm(image, [5]).is_contiguous()
    assert image.softmax(1).is_contiguous()


MODULES = [
    ("GroupNorm", (2, 6), {}, (3, 6, 5)),
    ("GroupNorm", (2, 6), {"bias": False}, (3, 6, 5)),
    ("LayerNorm", (5,), {"eps": 0.1}, (3, 6, 5)),
    ("LayerNorm", ([6, 5],), {"elementwise_affine": False}, (3, 6, 5)),
    ("RMSNorm", (5,), {}, (3, 6, 5)),
    ("BatchNorm1d", (6,), {"momentum": None}, (7, 6)),
    ("BatchNorm1d", (6,), {"track_running_stats": False}, (3, 6, 5)),
    ("BatchNorm2d", (6,), {}, (3, 6, 2, 5)),
    ("BatchNorm3d", (6,), {"affine": False, "momentum": 0.3}, (3, 6, 2, 2, 5)),
    ("InstanceNorm1d", (6,), {}, (6, 5)),
    ("InstanceNorm2d", (6,), {"affine": True, "track_running_stats": True}, (3, 6, 2, 5)),
    ("InstanceNorm3d", (6,), {}, (3, 6, 2, 2, 5)),
]


def module_variants():
    """By default, compile only the modules whose steps change their state."""
    for name, args, options, shape in MODULES:
        has_state = name in ("BatchNorm1d", "InstanceNorm2d")
        marks = () if has_state else pytest.mark.full
        yield pytest.param(name, args, options, shape, gl.compile, marks=marks)
        yield pytest.param(name, args, options, shape, lambda function: function)


@pytest.mark.parametrize(("name", "args", "options", "shape", "mode"), list(module_variants()))
@pytest.mark.everywhere
def test_module_follows_torch(name, args, options, shape, mode):
    ours, theirs = (getattr(lib.nn, name)(*args, **options) for lib in (gl, torch))
    assert repr(ours) == repr(theirs)

    def assert_same_state():
        assert list(ours.state_dict()) == list(theirs.state_dict())
        for key, value in theirs.state_dict().items():
            assert_close(ours.state_dict()[key], value, what=key)

    def step(lib, module, x, grad):
        y = module(x)
        return y.detach(), *lib.autograd.grad(y, [x, *module.parameters()], grad)

    assert_same_state()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    load_from_torch(ours, theirs)
    our_step = mode(lambda x, grad: step(gl, ours, x, grad))
    for training in (True, True, True, False):
        ours.train(training), theirs.train(training)
        tensors = (torch.randn(shape) * 2 + 1).requires_grad_(), torch.randn(shape)
        for a, b in zip(our_step(*map(from_torch, tensors)), step(torch, theirs, *tensors)):
            assert_close(a, b)
        assert_same_state()


@pytest.mark.everywhere(always=True)
def test_empty_batch_leaves_running_statistics(mode):
    norm, x = nn.BatchNorm1d(4), leaf(np.zeros((0, 4, 3)))
    mode(lambda x: norm(x).sum().backward())(x)
    assert x.grad.shape == (0, 4, 3)
    assert norm.running_mean.tolist() == norm.weight.grad.tolist() == [0] * 4
    assert norm.running_var.tolist() == [1] * 4


@pytest.mark.everywhere
def test_compiled_step_follows_momentum():
    norm = nn.BatchNorm1d(1, affine=False, momentum=0.5)
    step = gl.compile(lambda x: norm(x))
    step(gl.tensor([[1.0], [3.0]]))
    norm.momentum = 0.25
    step(gl.tensor([[4.0], [6.0]]))
    assert norm.running_mean.tolist() == [2]


def test_activation_joins_both_passes():
    x, norm = gl.randn(4, 8, 8, 8, requires_grad=True), nn.GroupNorm(4, 8, affine=False)
    step = gl.compile(lambda grad: gl.autograd.grad(F.silu(norm(x)), x, grad))
    grad = gl.randn_like(x)
    step(grad)
    before = gl.counters("cpu").launches
    step(grad)
    assert gl.counters("cpu").launches - before == 2


def test_both_running_statistics_move_in_one_launch():
    def launches(*running):
        before = gl.counters().launches
        F.batch_norm(x, *running, training=True)
        return gl.counters().launches - before

    x = gl.randn(4, 3, 2, 2)
    assert launches(gl.zeros(3), gl.ones(3)) == launches(None, None) + 1


def test_an_evaluating_batch_norm_has_a_gradient_for_its_epsilon():
    eps = leaf(3.0)
    F.batch_norm(gl.ones(2, 2), gl.zeros(2), gl.ones(2), eps=eps).sum().backward()
    assert eps.grad.item() == pytest.approx(-0.25)
