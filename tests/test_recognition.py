"""Attention that is spelled in primitives runs fused when deferred, and means what it meant."""

from math import inf

import numpy as np
import pytest
from modes import by_replay, deferred, replayed
from oracle import assert_close

import gradloom as gl
import gradloom.nn.functional as F
from gradloom.tensor.ops import matmul

TOKENS = 20
LOWEST = gl.finfo(gl.float32).min


@pytest.fixture(autouse=True)
def at_small_sizes(monkeypatch):
    monkeypatch.setattr(matmul, "_LEAST_QUERIES", 1)
    monkeypatch.setattr(matmul, "_LEAST_KEYS", TOKENS)
    matmul._matmul.cache_clear()
    yield
    matmul._matmul.cache_clear()


def operands(shape=(2, 3, TOKENS, 8)):
    rng = np.random.default_rng(0)
    return [gl.tensor(rng.normal(size=shape), dtype=gl.float32).requires_grad_() for _ in "qkv"]


def seen(diagonal=0):
    """With a diagonal of -1, the first query sees no key."""
    return gl.ones(TOKENS, TOKENS).tril(diagonal).bool()


def additive(value, diagonal=0):
    return gl.zeros(TOKENS, TOKENS).masked_fill(~seen(diagonal), value)


def weights_of(q, k):
    return (q @ k.mT * 0.3).masked_fill(~seen(), -inf).softmax(-1)


def in_place(q, k):
    scores = q @ k.mT
    scores /= 3
    return F.dropout(scores.masked_fill_(~seen(), -1e9).softmax(-1).clone(), 0.2)


def with_written_query(q, k):
    scores = (q := q * 2) @ k.mT
    with gl.no_grad():
        q[0] += 1
    return scores.masked_fill(~seen(), -inf).softmax(-1)


def with_written_weights(q, k):
    weights = weights_of(q, k)
    weights[0] = 1
    return weights


def filled_behind_autograd(q, k):
    scores = q @ k.mT / 4
    scores.data.masked_fill_(~seen(), -inf)
    return scores.softmax(-1)


def straight_through(q, k):
    scores = q @ k.mT
    scores.data = q.data.round() @ k.data.round().mT
    return scores.masked_fill(~seen(), -inf).softmax(-1)


def patched(q, k):
    weights = weights_of(q, k)
    with gl.no_grad():
        return weights.copy_(weights_of(k, q))


class Doubled(gl.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: 2 * grad)


RECOGNISED = {
    "fill": weights_of,
    "dropout": lambda q, k: F.dropout(weights_of(q, k), 0.3),
    "in place": in_place,
    "where": lambda q, k: gl.where(seen(), 0.5 * (q @ k.mT), LOWEST).softmax(-1),
    "add": lambda q, k: (q @ k.mT / 3 + additive(LOWEST)).softmax(-1),
    "bias": lambda q, k: (additive(-inf) * 2 + gl.arange(20.0) + q @ k.mT).softmax(-1),
    "blind, finite fill": lambda q, k: (q @ k.mT).masked_fill(~seen(-1), -1e9).softmax(-1),
    "blind, finite sum": lambda q, k: (q @ k.mT + additive(LOWEST, -1)).softmax(-1),
    "padding": lambda q, k: (q @ k.mT).masked_fill(seen()[3:5, None, None], -inf).softmax(-1),
    "one key head": lambda q, k: weights_of(q, k[:, :1]),
    "constant weights": lambda q, k: weights_of(q, k).detach(),
    "constant query": lambda q, k: weights_of(q.detach(), k),
    "written query": with_written_query,
}
LEFT_ALONE = {
    "no mask": lambda q, k: (q @ k.mT).softmax(-1),
    "mild fill": lambda q, k: (q @ k.mT).masked_fill(~seen(), -3).softmax(-1),
    "other axis": lambda q, k: (q @ k.mT).masked_fill(~seen(), -inf).softmax(-2),
    "logarithm": lambda q, k: (q @ k.mT + additive(-3)).log_softmax(-1),
    "transposed": lambda q, k: weights_of(q, k).mT,
    "reciprocal": lambda q, k: gl.div(0.01, q @ k.mT).masked_fill(~seen(), -inf).softmax(-1),
    "trained bias": lambda q, k: (q @ k.mT + k[0, 0, :, 0]).softmax(-1),
    "trained scale": lambda q, k: (q @ k.mT * k[0, 0, 0, 0] + additive(-inf)).softmax(-1),
    "own gradient": lambda q, k: Doubled.apply(weights_of(q, k)),
    "filled behind autograd": filled_behind_autograd,
    "straight through": straight_through,
    "patched": patched,
    "written weights": with_written_weights,
}


def gradients(total, inputs, **options):
    return gl.autograd.grad(total, inputs, materialize_grads=True, **options)


def loss_of(out):
    return (out.view(-1) * gl.arange(float(out.numel())).sin()).sum()


def step_of(weights, between=lambda: None):
    def step(q, k, v):
        out = weights(q, k) @ v
        between()
        return out.detach(), *gradients(loss_of(out), (q, k, v))

    return step


def compared(program, wrap=deferred, tolerance=1e-5, inputs=operands):
    """The names of the kernels that ran, after a check against eager mode."""
    gl.manual_seed(0)
    expected = program(*inputs())
    gl.manual_seed(0)
    with gl.profile(gl.get_default_device()) as profile:
        found = wrap(program)(*inputs())
    for number, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.dtype is b.dtype
        a, b = (x.detach().float().numpy() for x in (a, b))
        assert_close(a, b, tolerance, f"result {number}")
    return profile.table("op", 100)


@pytest.mark.parametrize("name", RECOGNISED)
def test_it_is_fused(name):
    ran = compared(step_of(RECOGNISED[name]))
    assert "attention_backward" in ran and "softmax" not in ran


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_only_looks_like_it_is_left_alone(name):
    assert "attention" not in compared(step_of(LEFT_ALONE[name]), tolerance=1e-4)


@pytest.mark.everywhere
def test_on_every_device_and_without_heads():
    ran = compared(step_of(RECOGNISED["in place"]), inputs=lambda: operands((3, TOKENS, 8)))
    assert "softmax" not in ran


def test_at_its_real_sizes(monkeypatch):
    monkeypatch.undo()
    for tokens in 255, 256:
        hidden = gl.ones(tokens, tokens).triu(1).bool()
        step = step_of(lambda q, k: (q @ k.mT).masked_fill(hidden, -inf).softmax(-1))  # noqa: B023
        ran = compared(step, inputs=lambda: operands((2, tokens, 8)))  # noqa: B023
        assert ("attention" in ran) == (tokens == 256)


def test_in_autocast():
    def weights(q, k):
        return (q @ k.mT * 0.3 + additive(LOWEST)).softmax(-1, gl.float32).to(gl.bfloat16)

    step = gl.autocast("cpu", gl.bfloat16)(step_of(weights))
    assert "softmax" not in compared(step, tolerance=3e-2)


@pytest.mark.parametrize("scale", [0.25, 400])
def test_a_scale_does_not_take_a_float16_query_out_of_range(scale):
    def attend(q, k, v):
        scores = (q * 1000).half() @ (k / 1000).half().mT * scale
        return [scores.masked_fill(~seen(), -inf).softmax(-1) @ v.half()]

    assert ("attention" in compared(attend, tolerance=5e-3)) == (scale < 1)


@pytest.mark.parametrize("kind", ["fill", "add"])
def test_a_query_that_sees_no_key_still_gives_nan(kind):
    def attend(q, k, v):
        scores, mask = q @ k.mT, additive(-inf, -1)
        scores = scores + mask if kind == "add" else scores.masked_fill(mask < 0, -inf)
        out = scores.softmax(-1) @ v
        return out.isnan(), out.nan_to_num()

    assert "softmax" not in compared(attend)


def test_the_nan_of_a_dropped_row_stays_out_of_the_scores_gradient():
    def step(q, k, v):
        out = (q @ k.mT).masked_fill(~seen(-1), -inf).softmax(-1) @ v.detach()
        return gradients(loss_of(out[..., 1:, :].contiguous()), (q, k))

    assert "softmax" not in compared(step)


def test_a_read_before_backward_keeps_no_weights():
    assert "softmax" not in compared(step_of(RECOGNISED["dropout"], gl.synchronize))


@pytest.mark.parametrize("between", [lambda: None, gl.synchronize])
@pytest.mark.parametrize("use", ["value", "loss", "grad", "scores", "hook", "retain_grad"])
def test_the_weights_can_still_be_used(use, between):
    def step(q, k, v):
        scores = q @ k.mT
        weights = F.dropout(scores.masked_fill(~seen(), -inf).softmax(-1), 0.2)
        total, targets, kept = loss_of(weights @ v), [q, k, v], []
        if use == "loss":
            total = total + weights.square().sum()
        elif use == "hook":
            weights.register_hook(lambda grad: grad * 3)
        elif use == "retain_grad":
            weights.retain_grad()
        targets += {"grad": [weights], "scores": [scores]}.get(use, [])
        kept += [weights] * (use in ("value", "retain_grad"))
        del scores, weights
        between()
        total.backward(inputs=None if len(targets) == 3 else targets)
        return total, *(x.grad for x in targets), *(x if use == "value" else x.grad for x in kept)

    assert "attention" in compared(step)


def test_backward_frees_it_unless_told_not_to():
    with gl.defer():
        q, k, v = operands()
        total = loss_of(weights_of(q, k) @ v)
        first, second = gradients(total, q, retain_graph=True), gradients(total, q)
        assert gl.equal(*first, *second)
        with pytest.raises(RuntimeError, match="freed"):
            total.backward()


def test_second_and_forward_derivatives():
    def step(q, k, v):
        weights = weights_of(q, k)
        slopes = gradients((weights @ v).square().sum(), (q, v), create_graph=True)
        with gl.autograd.forward_ad.dual_level():
            dual = gl.autograd.forward_ad.make_dual(k, gl.ones_like(k).cumsum(-2))
            tangent = gl.autograd.forward_ad.unpack_dual(weights_of(q, dual) @ v).tangent
        return tangent, *gradients(gl.stack(slopes).square().sum(), (q, k, v, weights))

    assert "attention" in compared(step, tolerance=1e-4)


@pytest.mark.parametrize("wrap", [gl.utils.checkpoint.checkpoint, gl.vmap], ids=["tape", "vmap"])
def test_inside_a_transform(wrap):
    def step(*inputs):
        def attend(q, k, v):
            return weights_of(q, k) @ v

        out = wrap(attend)(*inputs) if wrap is gl.vmap else wrap(attend, *inputs)
        return out, *gradients(loss_of(out), inputs)

    compared(step)


@pytest.mark.parametrize("recompute", ["none", "balanced"])
def test_compiled_whole(recompute):
    def wrap(step):
        compiled = replayed(step, recompute=recompute)
        return lambda *inputs: [compiled(*inputs) for _ in range(3)][-1]

    assert "softmax" not in compared(step_of(weights_of), wrap)


@pytest.mark.parametrize("wants_weights", [False, True])
def test_compiled_with_backward_outside(wants_weights):
    def attend(q, k, v):
        return (weights := weights_of(q, k)) @ v, weights

    def step(*inputs, attend=attend):
        out, weights = attend(*inputs)
        return out, *gradients(loss_of(out), [*inputs, *[weights] * wants_weights])

    ran = compared(step, lambda step: lambda *inputs: step(*inputs, attend=by_replay(attend)))
    assert ("attention_backward" in ran) != wants_weights
