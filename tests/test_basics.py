"""Special values, type promotion, creation, exchange, printing and errors of the basic ops."""

import copy
import itertools
import pickle
from math import inf, nan

import numpy as np
import pytest
import torch
from cases import ALL
from modes import replayed
from oracle import as_numpy, assert_close, from_torch, type_name

import gradloom as gl
import gradloom.nn.functional as F

SPECIAL = [nan, -inf, -1e30, -80, -3, -1, -0.5, -1e-20, 0, 1e-20, 0.5, 1, 2.5, 3, 80, 1e30, inf]
FINITE = [value for value in SPECIAL if abs(value) < inf]


def assert_same(actual, expected, atol=0):
    """Each element to a few float32 roundings of its own size."""
    assert type_name(actual) == type_name(expected)
    np.testing.assert_allclose(as_numpy(actual), as_numpy(expected), rtol=2e-6, atol=atol)


@pytest.mark.parametrize(
    "name",
    """abs sign sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sigmoid erf erfinv
    tan asin acos atan sinh cosh tanh asinh acosh atanh floor ceil round trunc frac relu nan_to_num
    isnan isinf isfinite logical_not""".split(),  # noqa: SIM905
)
@pytest.mark.everywhere(always=True)
def test_functions_of_special_values(name):
    x = torch.tensor(SPECIAL)
    assert_same(getattr(gl, name)(from_torch(x)), getattr(torch, name)(x))


@pytest.mark.parametrize(
    "name",
    """pow div floor_divide remainder fmod maximum minimum atan2 logaddexp xlogy isclose
    clamp_min""".split(),  # noqa: SIM905
)
@pytest.mark.everywhere(always=True)
def test_functions_of_pairs_of_special_values(name):
    values = torch.tensor([value for value in SPECIAL if abs(value) not in (1e30, 1e-20)])
    a, b = values[:, None], values
    assert_same(getattr(gl, name)(from_torch(a), from_torch(b)), getattr(torch, name)(a, b), 1e-37)


@pytest.mark.parametrize(
    "name",
    """gelu silu mish elu selu softplus logsigmoid softsign relu relu6 leaky_relu hardtanh
    hardsigmoid hardswish""".split(),  # noqa: SIM905
)
@pytest.mark.everywhere
def test_activations_and_their_gradients_stay_finite(name):
    x = torch.tensor(FINITE, dtype=torch.float64, requires_grad=True)
    ours = gl.tensor(FINITE, requires_grad=True)
    expected, actual = getattr(torch.nn.functional, name)(x), getattr(F, name)(ours)
    expected.sum().backward()
    actual.sum().backward()
    assert_same(actual, expected.float(), 2e-7)
    assert_same(ours.grad, x.grad.float(), 2e-7)
    assert getattr(F, name)(gl.tensor([nan] * len(FINITE))).isnan().all()


@pytest.mark.everywhere
def test_gelu_and_two_derivatives_are_right_to_float32_rounding():
    found = []
    for lib, dtype in ((gl, gl.float32), (torch, torch.float64)):
        x = (lib.arange(-20 * 1024, 20 * 1024, dtype=dtype) / 1024).requires_grad_()
        found.append(orders := [lib.nn.functional.gelu(x)])
        for _ in range(2):
            orders += lib.autograd.grad(orders[-1].sum(), x, create_graph=True)
    for actual, expected, atol in zip(*found, (1.5e-7, 5e-7, 2e-7)):
        np.testing.assert_allclose(as_numpy(actual), as_numpy(expected), rtol=1e-7, atol=atol)


@pytest.mark.everywhere(always=True)
def test_tanh_and_its_gelu_saturate():
    for function, edge, values, slopes in [
        (gl.tanh, 120.0, [-1, 1], [0, 0]),
        (lambda x: F.gelu(x, "tanh"), 25.0, [0, 25], [0, 1]),
    ]:
        x = gl.tensor([-edge, edge], requires_grad=True)
        function(x).sum().backward()
        assert (function(x).tolist(), x.grad.tolist()) == (values, slopes)


@pytest.mark.everywhere
def test_erfinv_is_right_to_a_few_roundings_up_to_its_poles():
    x = torch.cat([torch.linspace(-1, 1, 9999), 1 - 2 ** -torch.linspace(8, 24, 999)])
    assert_same(from_torch(x).erfinv(), x.double().erfinv().float())


@pytest.mark.everywhere
def test_logarithms_are_exact_at_powers_of_their_base():
    for dtype in (gl.float32, gl.float64):
        assert gl.tensor([2.0**n for n in range(-60, 60)], dtype=dtype).log2().tolist() == [
            *range(-60, 60)
        ]
        assert gl.tensor([10**n for n in range(10)], dtype=dtype).log10().tolist() == [*range(10)]


@pytest.mark.everywhere
def test_integer_arithmetic_is_exact():
    big = 2**62 + 3
    assert (gl.tensor([big, -big]) // 7).tolist() == [big // 7, -big // 7]
    assert (gl.tensor([big, -big]) % -7).tolist() == [big % -7, -big % -7]
    assert (gl.tensor([-(2**63)]) // -1).tolist() == [-(2**63)]
    bases, powers = torch.tensor([[-3], [-1], [0], [1], [2]]), torch.tensor([-3, 0, 39, 64, 101])
    assert_close(from_torch(bases) ** from_torch(powers), bases**powers)
    assert gl.arange(big, big + 2).tolist() == [big, big + 1]


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
def test_integer_division_by_zero_raises(name):
    op, x = getattr(gl, name), gl.tensor([4, 5])
    step = gl.compile(lambda a, b: op(a, b))
    step(x, x)
    for call in (lambda: op(x, 0), lambda: op(x, x - 5), lambda: step(x, x - 5)):
        with pytest.raises(ZeroDivisionError, match=f"{name}: integer division by zero"):
            call()


@pytest.mark.parametrize(
    "name", ["amax", "amin", "argmax", "argmin", "max", "min", "logsumexp", "prod", "var", "any"]
)
@pytest.mark.everywhere(always=True)
def test_reductions_of_special_values(name):
    x = torch.tensor([[1, nan, 3, nan], [-inf] * 4, [0, inf, inf, -inf], [1e4, 0, 1e4, -1e4]])
    for dim in (0, 1):
        actual, expected = getattr(gl, name)(from_torch(x), dim), getattr(torch, name)(x, dim)
        if name in ("max", "min"):
            assert_same(actual.indices, expected.indices)
            actual, expected = actual.values, expected.values
        assert_same(actual, expected)


@pytest.mark.everywhere
def test_statistics_keep_their_digits():
    assert gl.tensor([10000.0, 10001, 10002, 10003]).var(correction=0).item() == 1.25
    wide = gl.tensor([-300, 300, -300, 300], dtype=gl.float16)
    assert (wide.std(correction=0).item(), wide.norm().item()) == (300, 600)
    assert gl.full((70000,), 2, dtype=gl.float16).mean().item() == 2
    assert F.normalize(gl.zeros(1, 2, dtype=gl.float16)).tolist() == [[0, 0]]
    assert gl.ones(1).var().isnan()


@pytest.mark.parametrize("statistic", [gl.norm, gl.std, lambda x: x.norm(3)])
@pytest.mark.everywhere
def test_the_gradient_of_a_zero_norm_is_zero(statistic):
    x = gl.zeros(3, requires_grad=True)
    statistic(x).backward()
    assert x.grad.tolist() == [0, 0, 0]


def operands(lib):
    tensors = [lib.ones(shape, dtype=getattr(lib, name)) for name in ALL for shape in ((), (2,))]
    return itertools.product(tensors, [*tensors, True, 1, 1.5])


def test_result_type_is_pytorchs():
    for ours, theirs in zip(operands(gl), operands(torch)):
        assert f"torch.{gl.result_type(*ours).name}" == str(torch.result_type(*theirs)), theirs


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.arange(3) * 0.5,
        lambda t: t.arange(3) / t.tensor(2),
        lambda t: t.arange(3) ** 2.0,
        lambda t: t.arange(3) // 2.0,
        lambda t: t.arange(3).clamp(0.5, 1.5),
        lambda t: t.arange(3).masked_fill(t.arange(3) > 1, 7.9),
        lambda t: t.arange(3).byte() - 1,
        lambda t: t.arange(3).byte() + t.arange(-3, 0).int(),
        lambda t: t.arange(3).half() * t.arange(3).bfloat16(),
        lambda t: t.arange(3).half() * 1e-5 * 1e5,
        lambda t: t.arange(3.0) + t.tensor(1, dtype=t.float64),
        lambda t: t.arange(3.0) * np.float64(2),
        lambda t: t.arange(3.0).add_(t.ones(3, dtype=t.float64)),
        lambda t: (t.arange(3) > 0) + 1,
        lambda t: (t.arange(3) > 0).square(),
        lambda t: t.arange(3) < 1.5,
        lambda t: t.arange(3) * 0.1 == 0.1,
        lambda t: t.where(t.arange(3) > 0, 1, 0.5),
        lambda t: t.where(t.arange(3) > 0, 1, 0),
        lambda t: t.tensor([1, 2.5]),
        lambda t: t.tensor([True, 2]),
        lambda t: t.tensor([]),
        lambda t: t.tensor([np.float64(1)]),
        lambda t: t.tensor([1.9, -1.9], dtype=t.int64),
        lambda t: t.tensor([t.tensor(1.5), t.tensor(2.5)]),
        lambda t: t.tensor(range(3)),
        lambda t: t.tensor(np.arange(6.0)[::-2].copy(), dtype=float),
        lambda t: t.as_tensor(np.arange(3, dtype=np.int32)),
        lambda t: t.full((2,), True),
        lambda t: t.full((), 2.5),
        lambda t: t.zeros(size=(2, 0)),
        lambda t: t.arange(1, 2.5, 0.5),
        lambda t: t.arange(end=t.tensor(3)),
        lambda t: t.arange(5, 5),
        lambda t: t.linspace(-1, 1, 7),
        lambda t: t.linspace(3, 4, 1),
        lambda t: t.logspace(-2, 2, 5),
        lambda t: t.eye(0),
        lambda t: t.Tensor([[1, 2]]),
        lambda t: t.Tensor(),
        lambda t: t.Tensor(2, 3).zero_(),
        lambda t: t.LongTensor([1, 2]),
        lambda t: t.FloatTensor(t.Size([2])).fill_(1),
        lambda t: t.arange(3).type(t.DoubleTensor),
        lambda t: t.arange(3).type_as(t.ones(1)),
        lambda t: t.arange(3).to("cpu", t.int32, True),
        lambda t: t.arange(3).to(t.ones(1).half()).cpu(),
    ],
)
def test_types_and_values_are_pytorchs(call):
    actual, expected = call(gl), call(torch)
    assert type_name(actual) == type_name(expected)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ALL[:-1])
def test_type_limits(name):
    kind = "finfo" if "float" in name else "iinfo"
    ours, theirs = (getattr(lib, kind)(getattr(lib, name)) for lib in (gl, torch))
    assert vars(ours) == {field: getattr(theirs, field) for field in vars(ours)}


def test_to_copies_only_when_it_must():
    x = gl.ones(2)
    assert all(same is x for same in (x.to("cpu"), x.float(), x.to(x), gl.as_tensor(x)))
    x.to(gl.float32, copy=True).zero_()
    assert x.tolist() == [1, 1]
    assert gl.zeros_like(gl.ones(2, 3).t()).stride() == (1, 3)
    assert isinstance(x, gl.FloatTensor)
    assert not isinstance(x, gl.LongTensor)


def test_python_protocols():
    assert (float(gl.tensor([2])), int(gl.tensor(2.9)), bool(gl.tensor(0.0))) == (2.0, 2, False)
    assert "abc"[gl.tensor(1)] == "b"
    assert f"{gl.tensor(2.0) / 3:.2f} {gl.tensor(4)} {gl.tensor([4])}" == "0.67 4 tensor([4])"
    assert 2 in gl.arange(3)
    assert sum(gl.arange(4)).item() == 6
    assert (gl.ones(1) == None) is False  # noqa: E711
    assert gl.tensor([1.5], dtype=gl.bfloat16).tolist() == [1.5]
    assert (np.ones(2, np.float32) - gl.arange(2)).tolist() == [1, 0]
    assert gl.allclose(gl.tensor([nan, inf]), gl.tensor([nan, inf]), equal_nan=True)
    assert not gl.equal(gl.ones(2), gl.ones(1, 2))


def test_exchange_copies():
    source = np.arange(6.0).reshape(2, 3)
    x = gl.from_numpy(source.T[::-1])
    source[:] = np.asarray(x)[:] = x.numpy()[:] = -1
    assert x.tolist() == [[2, 5], [1, 4], [0, 3]]
    assert gl.from_numpy(np.array([1, 2], ">i4")).tolist() == [1, 2]


@pytest.mark.parametrize("name", [name for name in ALL if name != "bfloat16"])
def test_dlpack_both_ways(name):
    theirs = torch.arange(6).view(2, 3).to(getattr(torch, name)).t()
    back = torch.from_dlpack(gl.from_dlpack(theirs).t())
    assert back.dtype is theirs.dtype
    assert torch.equal(back, theirs.t())


class Tagged(gl.Tensor):
    pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_class_gradient_and_attributes(duplicate):
    x = Tagged([1, 2]).requires_grad_()
    x.notes, x.grad = ["decay"], gl.tensor([3.0, 4.0])
    twin = duplicate(x)
    (twin * twin).sum().backward()
    twin.data.zero_()
    assert (type(twin), twin.notes, twin.grad.tolist()) == (Tagged, ["decay"], [5, 8])
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [3, 4])
    assert duplicate(gl.arange(6).bfloat16()[1::2]).tolist() == [1, 3, 5]


def test_a_result_is_pickled_without_its_history_and_is_not_deep_copied():
    y = gl.ones(2, requires_grad=True) * 2
    twin = pickle.loads(pickle.dumps(y))
    assert (twin.tolist(), twin.is_leaf, twin.requires_grad) == ([2, 2], True, True)
    with pytest.raises(RuntimeError, match="detach"):
        copy.deepcopy(y)


def test_deep_copies_of_aliases_alias_each_other():
    x = gl.zeros(3)
    whole, tail = copy.deepcopy([x, x[1:]])
    tail.fill_(1)
    assert (whole.tolist(), x.tolist()) == ([0, 1, 1], [0, 0, 0])


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor(2.5),
        torch.tensor([1.0, -20, 0]),
        torch.tensor([nan, inf, 0.25], requires_grad=True),
        torch.tensor([1e-6, 1, 0]),
        torch.tensor([1e9, 2e9]),
        torch.tensor([[True, False]]),
        torch.arange(24).view(2, 3, 4).int(),
        torch.arange(30).double() / 7,
        torch.arange(2000),
        torch.arange(4200.0).view(7, 2, 300).mT,
        torch.ones(2).bfloat16(),
        torch.ones(0),
        torch.ones(0, 3).long(),
    ],
)
def test_repr_is_pytorchs(x):
    assert repr(from_torch(x)) == repr(x).replace("torch", "gradloom")


def test_repr_reads_only_what_it_shows():
    huge, before = gl.ones(1).expand(10**6, 10**6), gl.counters().downloaded_bytes
    assert "..." in repr(huge)
    assert gl.counters().downloaded_bytes - before == 36 * 4
    assert repr(gl.ones(1, requires_grad=True) * 2) == "tensor([2.], grad_fn=<MulBackward>)"


def test_print_options():
    try:
        gl.set_printoptions(precision=1, threshold=3, edgeitems=1)
        assert repr(gl.arange(5) / 4) == "tensor([0.,  ..., 1.])"
        assert repr(gl.tensor([0.26])) == "tensor([0.3])"
    finally:
        gl.set_printoptions(profile="default")


def test_counters_are_snapshots():
    before = gl.counters("cpu")
    x = gl.from_numpy(np.ones(100, np.float32)).neg()
    gl.synchronize()
    after = gl.counters(x.device)
    assert after.uploaded_bytes - before.uploaded_bytes == 400
    assert after.launches - before.launches == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gl.zeros(2, -1), ValueError, r"zeros: .* at least 0, got \[2, -1\]"),
        (lambda: gl.ones(2**40, 2**40), RuntimeError, "ones: .* overflows"),
        (lambda: gl.empty(0, 2**70), RuntimeError, "overflows"),
        (lambda: gl.empty(2**58), MemoryError, "1,152,921,504,606,846,976 bytes"),
        (lambda: gl.zeros(2.0), TypeError, "zeros: expected integers"),
        (lambda: gl.zeros(2, dtype="float32"), TypeError, "expected a dtype"),
        (lambda: gl.zeros(2, into=None), TypeError, "'into'"),
        (lambda: gl.zeros(2, dtype=gl.int64, requires_grad=True), RuntimeError, "floating"),
        (lambda: gl.zeros_like([1]), TypeError, "zeros_like: expected a Tensor"),
        (lambda: gl.full((2,), 300, dtype=gl.uint8), OverflowError, "300"),
        (lambda: gl.arange(0, 1, 0), ValueError, "steps of 0"),
        (lambda: gl.arange(3, 0), ValueError, "from 3 to 0"),
        (lambda: gl.arange(inf), ValueError, "to inf"),
        (lambda: gl.tensor([[1], [2, 3]]), ValueError, "equal length"),
        (lambda: gl.tensor("12"), TypeError, "expected numbers"),
        (lambda: gl.tensor([1j], dtype=gl.float32), TypeError, "real numbers"),
        (lambda: gl.tensor([300], dtype=gl.uint8), OverflowError, "300"),
        (lambda: gl.from_numpy(np.ones(1, np.uint16)), TypeError, "uint16"),
        (lambda: gl.ones(2).item(), RuntimeError, "one element"),
        (lambda: bool(gl.ones(0)), RuntimeError, "one element"),
        (lambda: [1][gl.tensor(0.0)], TypeError, "one integer"),
        (lambda: gl.ones(2) + gl.ones(3), RuntimeError, r"add: .* \[2\] and \[3\]"),
        (lambda: gl.ones(2) + "a", TypeError, "unsupported operand"),
        (lambda: gl.arange(2).div_(2), RuntimeError, "cannot be stored"),
        (lambda: gl.arange(2) ** -1, ValueError, "negative"),
        (lambda: gl.div(gl.ones(2), 2, rounding_mode="up"), ValueError, "'up'"),
        (lambda: gl.ones(2) & 1, RuntimeError, "bitwise_and"),
        (lambda: gl.ones(2).clamp(), ValueError, "neither"),
        (lambda: gl.where(gl.ones(2), 1, 0), RuntimeError, "bool"),
        (lambda: gl.ones(2).masked_fill(gl.ones(2), 0), RuntimeError, "bool"),
        (lambda: gl.arange(2).mean(), RuntimeError, "mean: expected a floating type"),
        (lambda: gl.sum([1]), TypeError, "sum: expected a Tensor"),
        (lambda: gl.ones(2).sum(1), IndexError, "sum: expected a dimension"),
        (lambda: gl.ones(2).sum((0, -1)), RuntimeError, "at most once"),
        (lambda: gl.ones(2).sum(dtype="float"), TypeError, "sum: expected a dtype"),
        (lambda: gl.ones(2, 0).max(1), IndexError, "max: expected elements"),
        (lambda: gl.ones(2).norm("max"), ValueError, "'max'"),
        (lambda: F.gelu(gl.ones(2), "fast"), ValueError, "'fast'"),
        (lambda: F.glu(gl.ones(3)), RuntimeError, "even"),
        (lambda: F.prelu(gl.ones(2, 3), gl.ones(2)), RuntimeError, "3 channels"),
        (lambda: gl.set_num_threads(0), ValueError, "set_num_threads"),
        (lambda: replayed(lambda x: bool(x))(gl.ones(1)), gl.CompileError, "reads a tensor"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
