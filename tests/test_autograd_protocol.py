"""Autograd's hooks, checks and older names, beside PyTorch."""

from contextlib import contextmanager, nullcontext

import pytest
from beside import beside_pytorch
from oracle import assert_close

import gradloom as gl
from gradloom.autograd import GradcheckError, gradcheck, gradgradcheck


def leaf(lib, dtype=None):
    return lib.tensor([0.5, -2.0], dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile], ids=["eager", "compiled"])
@pytest.mark.filterwarnings("ignore:gl.compile")
def test_anomaly_detection_names_the_forward_line(wrap):
    x = leaf(gl)

    @wrap
    def step():
        roots = (x * 0).sqrt()
        (roots * 0).sum().backward()

    step(), step(), step()
    expected = r"(?s)SqrtBackward' returned nan.*test_autograd_protocol.py.*roots = "
    with pytest.raises(RuntimeError, match=expected), gl.autograd.detect_anomaly():
        step()
    with gl.autograd.set_detect_anomaly(True, check_nan=False):
        step()
        (y := x.exp().sum()).backward()
        with pytest.warns(UserWarning, match="x.exp"), pytest.raises(RuntimeError, match="freed"):
            y.backward()
    assert not gl.is_anomaly_enabled()


@beside_pytorch
def test_the_graph_can_be_walked(lib):
    x = lib.autograd.Variable(leaf(lib) * 1, requires_grad=True)
    (node, slot), absent = (x * lib.ones(2)).grad_fn.next_functions
    return node.variable is x, slot, absent, isinstance(x, lib.autograd.Variable), x.is_inference()


@beside_pytorch
def test_the_order_of_tensor_hooks(lib):
    x, log = leaf(lib), []
    x.register_post_accumulate_grad_hook(lambda p: log.append(p.grad.clone()))
    x.register_hook(lambda grad: grad * 2)
    for _ in range(2):
        (y := x * 3).retain_grad()
        y.register_hook(lambda grad: grad * 5)
        y.sum().backward()
    lib.autograd.grad(x.sum(), x)
    return log, y.grad, y.retains_grad


def test_a_replay_follows_a_hook_after_accumulating():
    x = leaf(gl)
    step = gl.compile(lambda: x.sum().backward())
    step(), step(), step()
    with x.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(2)):
        step(), step(), step()
    step()
    assert x.grad.tolist() == [39, 39]


@beside_pytorch
def test_functions_that_write_and_take_keywords(lib):
    class Exp(lib.autograd.Function):
        @staticmethod
        def forward(x, scale=1.0, unused=None):
            return x.mul_(scale).exp_()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_dirty(inputs[0])
            ctx.save_for_backward(output)
            ctx.scale = inputs[1]

        @staticmethod
        @lib.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * ctx.scale, None, None

    y = (x := leaf(lib)) * 1
    is_same = Exp.apply(y, scale=2.0) is y
    (grad,) = lib.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()
    return is_same, y, grad


@beside_pytorch
def test_saved_tensors_hooks(lib):
    x, stored = leaf(lib), []

    def function(x):
        return x.sin().sum()

    function = gl.compile(function) if lib is gl else function
    function(x), function(x)
    hooks = (lambda t: stored.append(t.detach()) or len(stored) - 1), lambda n: stored[n] * 2
    with lib.autograd.graph.saved_tensors_hooks(*hooks):
        y = function(x)
    with lib.autograd.graph.save_on_cpu():
        z = x.exp().square().sum()
    (first,) = lib.autograd.grad(z, x, create_graph=True)
    return stored, lib.autograd.grad(y, x), lib.autograd.grad(first.sum(), x)


@beside_pytorch
def test_batched_and_named_gradients(lib):
    x, unused = leaf(lib), leaf(lib)
    options = {"is_grads_batched": True, "allow_unused": True}
    batched = lib.autograd.grad(x.sin() * x.sum(), [x, unused], lib.eye(2), **options)
    return batched, lib.autograd.grad(x.prod(), {"x": x})


@beside_pytorch
def test_dual_tensors(lib):
    ad, weight = lib.autograd.forward_ad, leaf(lib)
    with ad.dual_level():
        x = ad.make_dual(lib.ones(2), lib.tensor([1.0, 3.0]))
        plain = ad.unpack_dual(x.sin())
        primal, tangent = ad.unpack_dual((x * weight).exp())
        absent = ad.unpack_dual(primal).tangent, ad.unpack_dual(weight).tangent
    grads = lib.autograd.grad((primal * tangent).sum(), weight)
    return tuple(plain), plain.tangent.requires_grad, absent, grads, ad.unpack_dual(x).tangent


def test_linearize_and_functionalize():
    x = leaf(gl).detach()
    value, tangent_of = gl.func.linearize(lambda a, b: a.sin() * b, x, x + 1)
    assert_close(value, x.sin() * (x + 1))
    for scale in 1, 2:
        assert_close(tangent_of(x * scale, -x), x.cos() * (x + 1) * x * scale - x.sin() * x)
    assert_close(gl.func.functionalize(lambda a: a.clone().add_(1))(x), x + 1)


def test_gradcheck_of_complex_numbers():
    z = gl.tensor([1 + 2j, -0.5j], dtype=gl.complex128, requires_grad=True)
    assert gradcheck(lambda z, x: (z * z.conj() * x, z.exp().abs()), (z, leaf(gl, gl.float64)))
    with pytest.raises(RuntimeError, match="real output"):
        z.sum().backward()


def test_a_checkpoint_runs_in_the_first_context():
    @contextmanager
    def doubled():
        scale[0] = 2
        yield
        scale[0] = 1

    x, scale = leaf(gl), [1]
    contexts = {"context_fn": lambda: (doubled(), nullcontext())}
    gl.utils.checkpoint.checkpoint(lambda x: (x * scale[0]).sin(), x, **contexts).sum().backward()
    assert_close(x.grad, 2 * (2 * x.detach()).cos())


def test_gradcheck_tells_right_from_wrong():
    class Square(gl.autograd.Function):
        @staticmethod
        def forward(ctx, x, error):
            ctx.x, ctx.error = x, error
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * (2 * ctx.x.detach() + ctx.error), None

    x = leaf(gl, gl.float64)
    assert gradcheck(lambda a, n: (a.sin() * n, a.prod(), a > 0), (x, 2), check_forward_ad=True)
    assert gradgradcheck(lambda a: a.exp().softmax(0), x, check_fwd_over_rev=True)
    assert gradcheck(Square.apply, (x, 0)) and x.tolist() == [0.5, -2]
    assert not gradgradcheck(Square.apply, (x, 0), raise_exception=False)
    with pytest.raises(GradcheckError, match=r"expected 1, got 1\.1"):
        gradcheck(Square.apply, (x, 0.1))


@pytest.mark.parametrize("name", ["SGD", "Adamax", "NAdam"])
def test_an_optimizers_step_has_its_true_derivative(name):
    def stepped(start):
        p, options = start * 1, {"momentum": 0.5} if name == "SGD" else {"eps": 0.5}
        optimizer = getattr(gl.optim, name)([p], lr=0.3, differentiable=True, **options)
        for n in 1, 2:
            p.grad = p * p * n
            optimizer.step()
        return p

    assert gradcheck(stepped, leaf(gl, gl.float64))
