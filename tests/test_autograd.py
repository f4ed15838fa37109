import gc

import pytest
import torch
from oracle import assert_close

import gradloom as gl
from gradloom.autograd import Function, grad


def leaf(*values):
    return gl.tensor(values, dtype=gl.float64, requires_grad=True)


def test_derivatives_nest_to_the_fourth_order():
    def derivatives(lib):
        x = lib.tensor([0.3, -1.2], dtype=lib.float64, requires_grad=True)
        found = [(x.tanh() * (x * x).exp()).sigmoid()]
        for _ in range(4):
            found += lib.autograd.grad(found[-1].sum(), x, create_graph=True)
        return found

    for ours, theirs in zip(derivatives(gl), derivatives(torch)):
        assert_close(ours, theirs)


def test_a_deep_graph_needs_no_recursion():
    y = x = leaf(1.0)
    for _ in range(30_000):
        y = y + x
    y.backward()
    del y
    assert x.grad.item() == 30_001


def test_backward_frees_the_graph_without_the_collector():
    x = gl.ones(100_000, requires_grad=True)
    (x * x).exp().tanh().sum().backward()
    gc.collect()
    gc.disable()
    try:
        before = gl.counters().live_bytes
        loss = (x * x).exp().tanh().sum()
        assert gl.counters().live_bytes > before + 700_000
        loss.backward()
        assert gl.counters().live_bytes < before + 1000
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_a_later_write_does_not_reach_what_backward_saved():
    x, scale = leaf(1.0, 2.0), gl.tensor([3.0, 4.0], dtype=gl.float64)
    y = (x * scale).exp()
    expected = (y * scale).tolist()
    loss = y.sum()
    scale[0] = 100
    y.detach().zero_()
    loss.backward()
    assert x.grad.tolist() == expected


def test_views_alias():
    w = gl.zeros(4, 2, requires_grad=True)
    w.data[:2].fill_(1)
    w.detach().t()[1].add_(5)
    assert w.tolist() == [[1, 6], [1, 6], [0, 5], [0, 5]]
    copy = w.clone()
    w.data.zero_()
    assert copy.sum().item() == 24


def test_gradients_do_not_share_memory():
    a, b = leaf(1.0), leaf(2.0)
    (a + b).backward(seed := gl.ones(1, dtype=gl.float64))
    a.grad.mul_(3)
    assert (a.grad.item(), b.grad.item(), seed.item()) == (3, 1, 1)


def test_an_overlapping_copy_reads_the_old_values():
    x = gl.arange(40)
    x[1:] = x[:-1]
    assert x.tolist() == [0, *range(39)]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.add_(1), "leaf that requires grad"),
        (lambda x: x[0].zero_(), "leaf that requires grad"),
        (lambda x: x.detach().expand(2, 2).add_(1), "share memory"),
        (lambda x: (x * 2).backward(), "scalar output"),
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: grad(x.sum(), leaf(1.0)), "allow_unused"),
        (lambda x: (x * 2).backward(gl.ones(3)), r"shape \[2\], got \[3\]"),
        (lambda x: gl.arange(2).requires_grad_(), "floating type"),
    ],
)
def test_misuse_is_named(action, message):
    with pytest.raises(RuntimeError, match=message):
        action(leaf(1.0, 2.0))


def test_grad_modes():
    x = leaf(1.0)

    @gl.no_grad()
    def doubled():
        yield x * 2

    with gl.no_grad():
        assert not (x * 2).requires_grad and not x[0].requires_grad
        with gl.enable_grad():
            assert (x * 2).requires_grad
    with gl.set_grad_enabled(False):
        assert not gl.is_grad_enabled()
    with gl.inference_mode():
        assert not gl.is_grad_enabled()
    assert not gl.inference_mode(lambda: x * 2)().requires_grad
    assert not gl.no_grad(lambda: x * 2)().requires_grad
    assert not next(doubled()).requires_grad and gl.is_grad_enabled()


def test_hooks_and_retained_gradients():
    x = leaf(1.0, 2.0)
    y = x * 3
    y.retain_grad()
    handle = x.register_hook(lambda g: g * 10)
    (y * y).sum().backward(retain_graph=True)
    assert (y.grad.tolist(), x.grad.tolist()) == ([6, 12], [180, 360])
    handle.remove()
    assert grad(y.sum(), x)[0].tolist() == [3, 3]


def test_backward_to_chosen_inputs():
    a, b = leaf(2.0), leaf(3.0)
    (a * b).backward(inputs=[a])
    assert a.grad.item() == 3 and b.grad is None


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, x, scale):
        y = (x * scale).exp()
        ctx.save_for_backward(y)
        ctx.scale = scale
        return y, y > 1

    @staticmethod
    def backward(ctx, dy, _):
        return dy * ctx.saved_tensors[0] * ctx.scale, None


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile], ids=["eager", "compiled"])
def test_a_user_function_nests(wrap):
    def second(x):
        y, above = ScaledExp.apply(x, 3)
        assert not above.requires_grad
        (slope,) = grad(y.sum(), x, create_graph=True)
        return grad(slope.sum(), x)[0]

    x = leaf(0.5, -1.0)
    assert_close(wrap(second)(x), 9 * (3 * x).exp())


def test_a_view_made_without_grad_refuses_a_recorded_write():
    base = gl.ones(2, requires_grad=True) * 1
    with gl.no_grad():
        view = base[:1]
    with pytest.raises(RuntimeError, match="view that was made under"):
        view.mul_(gl.ones(1, requires_grad=True))


@pytest.mark.parametrize("smaller", [lambda base: gl.zeros(2), lambda base: base.data[:2]])
def test_assigning_data_parts_a_tensor_from_its_views(smaller):
    base, w = gl.zeros(1_000_000), gl.ones(1, requires_grad=True)
    view, other = base[-1:], base[-2:-1]
    base.data = smaller(base)
    view.copy_(w * 3).backward()
    assert w.grad.item() == 3 and not base.requires_grad
    assert not base.requires_grad_().grad_fn and not other.requires_grad


def test_a_retained_gradient_is_that_of_the_latest_value_after_its_hooks():
    y = gl.ones(2, requires_grad=True) * 1
    view = y[:1]
    y.retain_grad(), view.retain_grad()
    y.mul_(3).register_hook(lambda grad: grad * 2)
    (view * 5).sum().backward(retain_graph=True)
    assert (y.grad.tolist(), view.grad.tolist()) == ([10, 0], [5])
    y.sum().backward(inputs=[y])
    assert y.grad.tolist() == [12, 2]


@pytest.mark.parametrize("result, error", [(1.0, TypeError), (gl.ones(3), RuntimeError)])
def test_a_hook_must_return_a_gradient_of_the_same_shape(result, error):
    x = gl.ones(1, requires_grad=True)
    x.register_hook(lambda grad: result)
    with pytest.raises(error, match="hook: expected"):
        x.backward()


def test_backward_refuses_an_empty_list_of_inputs():
    with pytest.raises(RuntimeError, match="at least one"):
        gl.ones(1, requires_grad=True).backward(inputs=[])


@pytest.mark.parametrize("dtype", [gl.float16, gl.bfloat16])
def test_a_broadcast_half_gradient_is_summed_before_it_is_rounded(dtype):
    weight = gl.ones(1, dtype=dtype, requires_grad=True)
    (weight * gl.tensor([100_001.0, -100_000.0])).sum().backward()
    assert weight.grad.item() == 1
