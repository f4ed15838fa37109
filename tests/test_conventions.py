"""Keywords' other names, numbers, `out=`, and the in-place changes of shape, beside PyTorch."""

import inspect
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from modes import MODES

import gradloom as gl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def described(value):
    if isinstance(value, torch.Tensor | gl.Tensor):
        values = np.round(np.array(value.tolist(), float), 4).tolist()
        return str(value.dtype).partition(".")[2], tuple(value.shape), repr(values)
    return [*map(described, value)] if isinstance(value, tuple | list) else value


def outcome(call, lib):
    return described(call(lib, lib.tensor([[3.0, 1, 2], [0, 5, 4]])))


def with_out(t, function, *args, out, **options):
    result = function(*args, **options, out=out)
    assert result is out if isinstance(out, t.Tensor) else all(a is b for a, b in zip(result, out))
    return out


def into_a_view(t, x):
    t.mul(x[0], 2, out=x[1])
    return x


def grown(t, x):
    alias = x.view(6)
    x.resize_(3, 3)[2] = 7
    x[0, 0] = 9
    return x, alias, x.resize_(2)


def set_to(t, x):
    y, z = t.zeros(1).set_(x), t.zeros(1).set_(x, 1, (2, 2), (1, 2))
    x += 1
    return y, z, y.is_set_to(x), z.is_set_to(x), t.ones(2).set_()


def transposed_base(t, x):
    leaf = x.requires_grad_()
    base = leaf * 2
    row = base[0]
    base.t_().unsqueeze_(0)
    row.mul_(3)
    (base * t.arange(2.0)).square().sum().add(row.sum()).backward()
    return base, leaf.grad


CALLS = {
    "axis": lambda t, x: (t.sum(x, axis=1, keepdims=True), x.argsort(axis=0), x.unsqueeze(axis=1)),
    "axis-more": lambda t, x: (t.concatenate([x, x], axis=1), x.squeeze(axis=0), x.size(dim=1)),
    "operands": lambda t, x: (t.add(x1=x, x2=x), t.neg(x=x), t.mean(a=x), t.numel(input=x)),
    "other": lambda t, x: (t.max(x, other=x * 0 + 2), x.min(other=x[0]), x.clone().copy_(other=x)),
    "sizes": lambda t, x: (x.expand(size=(2, 2, 3)), t.broadcast_to(x, size=(1, 2, 3))),
    "splits": lambda t, x: (x.split(split_size=2, dim=1), t.tensor_split(x, sections=2)),
    "swapaxes": lambda t, x: t.swapaxes(x, axis0=0, axis1=1),
    "tensor-ints": lambda t, x: (
        x.topk(t.tensor(2), dim=t.tensor(1)),
        x.sum(t.tensor(0)),
        x.chunk(t.tensor(2)),
        x.split(t.tensor(2), 1),
        x.split([t.tensor(1), t.tensor(2)], 1),
        x.tensor_split(t.tensor([1, 2]), 1),
        x.view(t.tensor(3), -1),
        x.roll(t.tensor(1), 1),
        x.triu(t.tensor(1)),
        x.unflatten(1, (t.tensor(3), 1)),
        x[:, : t.tensor(2)],
        t.eye(t.tensor(2)),
        t.linspace(0, 1, t.tensor(3)),
        t.nn.functional.pad(x, (t.tensor(1), 0)),
        t.nn.functional.one_hot(x.long(), t.tensor(6)),
    ),
    "numpy-ints": lambda t, x: (
        x.topk(np.int64(2)),
        x.repeat_interleave(np.int32(2), np.int64(0)),
        x.mean((np.int64(0),)),
        x.narrow(np.int64(1), np.uint8(1), np.int16(2)),
        t.zeros(np.int64(2)),
    ),
    "tensor-floats": lambda t, x: (x.histc(3, x.min(), x.max()), x.renorm(2, 0, t.tensor(4.0))),
    "numbers": lambda t, x: (t.add(2, 3), t.div(1, 2), t.mul(2, x), t.where(x > 1, 1, 0.5)),
    "factors": lambda t, x: (
        x.clone().add_(-0.5, x),
        x.clone().addcmul_(0.5, x, x),
        t.addcdiv(x, 2, x, x + 1),
        (x @ x.T).addmm_(1, -2, x, x.T),
        t.addmm(2, x @ x.T, x, x.T),
    ),
    "dtype": lambda t, x: (x.sum(dtype=float), x.cumsum(0, dtype=int), x.mean(dtype=float)),
    "size": lambda t, x: [type(s).__name__ for s in (x.shape * 2, (1,) + x.shape, x.shape + (1,))],  # noqa: RUF005
    "nested-list": lambda t, x: (x[[[0, 1], [2, 0]]], x[[slice(None), 1]], x[[[0, 1]]]),
    "out": lambda t, x: (
        with_out(t, t.add, x, 1, out=t.empty(0)),
        with_out(t, t.cat, [x, x], out=t.empty(7)),
        with_out(t, t.sqrt, x, out=t.empty(2, 3, dtype=t.float64)),
        with_out(t, t.max, x, 1, out=(t.empty(0), t.empty(0, dtype=t.int64))),
        with_out(t, t.sum, x, 0, out=t.empty(0, dtype=t.int32)),
        with_out(t, t.ones, 2, out=t.empty(0, dtype=t.int64)),
        with_out(t, t.arange, 3, out=t.empty(0)),
        with_out(t, t.neg, x, out=x),
        t.abs(x, out=None),
    ),
    "out-view": into_a_view,
    "resize_": grown,
    "set_": set_to,
    "t_": transposed_base,
    "apply_": lambda t, x: x.apply_(lambda v: v * v).map_(x[0].clone(), max),
    "facts": lambda t, x: (
        *(x.is_cpu, x.is_mps, x.is_nested, x.itemsize, x.get_device(), x.T.dim_order()),
        tuple(t.broadcast_shapes((2, 1), 3, (1, 1, 1))),
        x.view(1, 2, 3, 1).is_contiguous(memory_format=t.channels_last),
        x.view(1, 1, 2, 3).is_contiguous(memory_format=t.channels_last),
        x.is_contiguous(memory_format=t.channels_last),
    ),
    "triangles": lambda t, x: [
        (t.tril_indices(*sizes), t.triu_indices(*sizes))
        for sizes in itertools.product((0, 2, 4), (3,), (-5, -1, 0, 1, 4))
    ],
    "not-numbers": lambda t, x: (
        (y := x.masked_fill(x == 1, np.nan)).cummin(1),
        y.quantile(0.5, 1),
        y.nanquantile(t.tensor([0.2, 1.0])),
        t.isin(y, t.cat([y.flatten()] * 4)),
        x[0].scatter_reduce(0, t.tensor([0, 0, 1]), y[0], "amin"),
        (x - np.inf).logcumsumexp(1),
        (x + 900).logcumsumexp(1) - 900 > 3.2,
    ),
    "spellings": lambda t, x: (
        t.relu_(x - 2),
        t.clamp_(x * 1, max=2),
        t.conv1d(x[None], x[None, :, :2]),
        t.embedding(x, t.tensor([1, 0])),
        t.layer_norm(x, (3,), None, None, 0.5, False).round(decimals=2),
        t.batch_norm(x, None, x[0], x[0] * 0, x[0] * 0 + 3, False, 0.1, 1.0, False),
        t.dropout(x, 0.5, False),
        x.hardshrink(2),
        t.slice_copy(x, 1, 1),
    ),
    "as_strided-of-a-part": lambda t, x: (
        x[:, 1:].as_strided((2, 2), (1, 1)),
        x[1].as_strided((2,), (2,), 0),
    ),
    "complex": lambda t, x: [
        t.view_as_real(y).round(decimals=2)
        for z in [x + 1j * x.flip(1) ** 2]
        for y in (z.cov(), z.corrcoef() + 1j, (z + 1).float_power(2))
    ],
    "scatter-multiply": lambda t, x: x.scatter(1, t.tensor([[0, 0]]), 2.0, reduce="multiply"),
}


@pytest.mark.parametrize("mode", ["eager", "deferred"])
@pytest.mark.parametrize("name", CALLS)
def test_as_in_pytorch(name, mode):
    # Twice, since an op learns from a call which arguments are ordinary.
    for _ in range(2):
        assert MODES[mode](lambda: outcome(CALLS[name], gl))() == outcome(CALLS[name], torch)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_neighbours_and_exponents_at_the_edges(dtype):
    def run(t):
        info = t.finfo(kind := getattr(t, dtype))
        sizes = [0, info.tiny * info.eps, info.tiny, 1, 3, info.max, np.inf, np.nan]
        x = t.tensor(sizes + [-size for size in sizes], dtype=kind)
        return repr([each.tolist() for each in (x.nextafter(x[:, None]), *x.frexp())])

    assert run(gl) == run(torch)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda t, x: t.exp(x, out=t.empty(0, dtype=t.int64)), RuntimeError),
        (lambda t, x: t.exp(x.requires_grad_(), out=t.empty(0)), RuntimeError),
        (lambda t, x: t.exp(x, out=x.clone().requires_grad_()), RuntimeError),
        (lambda t, x: t.sort(x, out=t.empty(0)), TypeError),
        (lambda t, x: x.exp(out=x), TypeError),
        (lambda t, x: x.sum(dim=0, axis=1), TypeError),
        (lambda t, x: t.flatten([1, 2]), TypeError),
        (lambda t, x: t.kron(x, 2), TypeError),
        (lambda t, x: x.masked_scatter(x > 0, x[0]), RuntimeError),
        (lambda t, x: x.quantile(1.5), RuntimeError),
        (lambda t, x: (x / 0).histc(), RuntimeError),
        (lambda t, x: x.hsplit(2), RuntimeError),
        (lambda t, x: x.requires_grad_().resize_(7), RuntimeError),
        (lambda t, x: t._assert(x.sum() < 0, "no"), AssertionError),
        (lambda t, x: t._assert_async(x.sum() < 0), RuntimeError),
    ],
)
def test_errors(call, error):
    for lib in (torch, gl):
        with pytest.raises(error):
            outcome(call, lib)


def test_resizing_a_used_out_warns():
    with pytest.warns(UserWarning, match="resized") as caught:
        gl.ones(2, out=gl.empty(3))
    assert caught[0].filename == __file__


def test_public_functions_can_be_pickled():
    for module in (gl, gl.nn.functional):
        for function in filter(inspect.isfunction, map(vars(module).get, module.__all__)):
            assert pickle.loads(pickle.dumps(function)) is function


def test_compiled_call_with_out_and_other_names():
    total = gl.zeros(3)
    step = gl.compile(lambda x: gl.add(total, x.sum(axis=np.int64(0)), out=total), fullgraph=True)
    for _ in range(4):
        step(gl.ones(2, 3))
    assert total.tolist() == [8, 8, 8]


def foreach_operands(name, tensors):
    """Each form that the function takes after its first list."""
    if name in ("addcmul", "addcdiv"):
        return [(tensors, tensors, *last) for last in ((), (0.5,), ([2, 3],), (tensors[0],))]
    if name == "lerp":
        return [(tensors, last) for last in (0.25, [0.25, 0.5], tensors)]
    if name in ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp_min", "clamp_max"):
        return [(0.5,), ([0.25, 2],), (tensors,)]
    return {"copy": [(tensors,)], "norm": [(), (1,)], "powsum": [(), (3,)]}.get(name, [()])


@pytest.mark.parametrize("name", [name for name in dir(torch) if name.startswith("_foreach_")])
def test_foreach(name):
    def run(t):
        others = [t.tensor([0.75, 0.5]), t.tensor([[0.25]])]
        for operands in foreach_operands(name[9:].rstrip("_"), others):
            tensors = [t.tensor([0.25, 0.625]), t.tensor([[0.5]])]
            given = (tensors[1:], others[1:]) if name == "_foreach_mm" else (tensors, *operands)
            result = getattr(t, name)(*given)
            yield type(result), [x.tolist() for x in (*tensors, *(result or ()))]

    for (kind, values), (their_kind, theirs) in zip(run(gl), run(torch), strict=True):
        assert kind is their_kind
        for a, b in zip(values, theirs, strict=True):
            np.testing.assert_allclose(a, b, rtol=2e-6)


def test_foreach_keywords_and_lengths():
    a, b = gl.ones(2), gl.full((1,), 2.0)
    gl._foreach_add_([a, b], other=[a, b], alpha=2)
    gl._foreach_addcmul_([a], [a], [a], value=-1)
    with pytest.raises(RuntimeError, match="one length"):
        gl._foreach_mul_([a, b], [0])
    assert [x.tolist() for x in (a, *gl._foreach_pow(2, [b]))] == [[-6, -6], [64]]


EINOPS = """
assert "torch" not in sys.modules
x = gl.arange(6.0).view(2, 3).requires_grad_()
packed, shapes = einops.pack([x, einops.reduce(x, "a b -> a", "mean")], "a *")
y = einops.rearrange(einops.unpack(packed, shapes, "a *")[0], "a b -> b a")
y = einops.repeat(y, "b a -> b a 2")
einops.einsum(y, y, "b a c, b a c ->").backward()
assert gl.equal(x.grad, 4 * x)
"""


@pytest.mark.parametrize(
    "start",
    [
        "import einops, gradloom as gl",
        "import gradloom as gl; assert 'einops' not in sys.modules; import einops",
    ],
)
def test_einops(start):
    subprocess.run([sys.executable, "-c", f"import sys; {start}{EINOPS}"], check=True)
