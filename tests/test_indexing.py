"""Errors and edge cases of lookups, indexing, sorting and sampling."""

import numpy as np
import pytest
import torch
from guarded import guarded_memory
from modes import replayed
from oracle import assert_close

import gradloom as gl
import gradloom.nn.functional as F
from gradloom.backends import backends
from gradloom.graph.nodes import Buffer, Ref
from gradloom.graph.spec import dense
from gradloom.kernels import ir
from gradloom.kernels.launch import Launcher
from gradloom.kernels.lookup import lower_take
from gradloom.kernels.operand import Operand

modes = pytest.mark.parametrize("wrap", [lambda f: f, gl.compile], ids=["eager", "compiled"])


def table_gradient(ids, dy, rows, **options):
    weight = gl.zeros(rows, dy.shape[-1], requires_grad=True)
    return gl.autograd.grad(F.embedding(ids, weight, **options), weight, dy)[0]


@modes
@pytest.mark.everywhere(always=True)
def test_repeated_ids_add_up(wrap):
    grad = wrap(table_gradient)(gl.tensor([2, 0, 2]), gl.tensor([[1.0], [10.0], [100.0]]), 3)
    assert grad.tolist() == [[10], [0], [101]]


@modes
@pytest.mark.everywhere
def test_padding_row_is_read_but_gets_no_gradient(wrap):
    ids, weight = gl.tensor([1, 0, 1]), gl.tensor([[1.0], [2.0]], requires_grad=True)
    assert wrap(F.embedding)(ids, weight, padding_idx=1).tolist() == [[2], [1], [2]]
    dy = gl.tensor([[float("nan")], [5.0], [1.0]])
    assert wrap(table_gradient)(ids, dy, 2, padding_idx=1).tolist() == [[5], [0]]


@modes
@pytest.mark.parametrize(("bad", "dtype"), [(-1, gl.int32), (4, gl.int64), (2**40, gl.int64)])
def test_bad_id_is_named_before_any_weight_changes(wrap, bad, dtype):
    weight = gl.ones(4, 2)
    step = wrap(lambda ids: weight.sub_(F.embedding(ids, weight).sum()))
    with pytest.raises(IndexError, match=rf"embedding: id {bad} is out of range \[0, 3\]"):
        step(gl.tensor([0] * 20 + [bad, 9], dtype=dtype))
    assert (weight == 1).all()


@modes
@pytest.mark.everywhere(always=True)
def test_table_gradient_is_deterministic(wrap):
    ids, dy = gl.zeros(3000, dtype=gl.int64), gl.tensor([[1e8], [1.0], [-1e8]]).repeat(1000, 1)
    run = wrap(table_gradient)
    assert len({run(ids, dy, 2).numpy().tobytes() for _ in range(20)}) == 1


def test_offsets_past_32_bits():
    cpu, rows, width = gl.device("cpu"), 2**21 + 2, 1024

    def unallocated(dtype, *shape):
        return Ref(Buffer(cpu, dtype, int(np.prod(shape))), dense(cpu, dtype, shape))

    table, ids = unallocated(gl.float32, rows, width), unallocated(gl.int32, 1)
    launcher = Launcher(cpu, backends[cpu].target)
    out = Operand.sink(unallocated(gl.float32, 1, width))
    lower_take(launcher, Operand.source(table), Operand.source(ids), out)
    (launch,) = launcher.launches

    def products(block):
        for statement in block.statements:
            if hasattr(statement, "body"):
                yield from products(statement.body)
            elif isinstance(statement, ir.Value) and statement.op == "mul":
                yield statement

    # Row 2**21 + 1 starts at element 2,147,484,672, so an int32 id has to be widened first.
    assert {rows, width} <= {each for each in launch.arguments if isinstance(each, int)}
    assert {value.dtype for value in products(launch.function.body)} == {gl.int64}


def matrix():
    return gl.arange(12.0).view(3, 4)


def ints(*values):
    return gl.tensor(values)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.embedding(x, x), TypeError, "int32 or int64, got gradloom.float32"),
        (lambda x: F.embedding(ints(0), x[0]), ValueError, r"\[rows, width\]"),
        (lambda x: F.embedding(ints(0), x, 3), IndexError, "padding_idx 3"),
        (lambda x: F.embedding(ints(0), x[:0]), IndexError, "id 0"),
        (lambda x: x[[0, 3]], IndexError, "index 3 is out of range"),
        (lambda x: x[:, ints(-5)], IndexError, "index -5 is out of range"),
        (lambda x: x[[0], [4]], IndexError, "index 4 is out of range"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "broadcast"),
        (lambda x: x[[0], [0], [0]], IndexError, "3 indices"),
        (lambda x: x[x], IndexError, "integers or booleans"),
        (lambda x: x[1.5], IndexError, "got float"),
        (lambda x: x[x.t() > 0], IndexError, r"mask of shape \[3, 4\], got \[4, 3\]"),
        (lambda x: x.__setitem__([0, 1], x), ValueError, r"broadcasts to \[2, 4\]"),
        (lambda x: x.__setitem__([0, 7], 1), IndexError, "index 7"),
        (lambda x: x.index_select(1, ints(-1)), IndexError, "index_select: index -1"),
        (lambda x: x.index_add_(0, ints(0), x), ValueError, r"source of \[1, 4\]"),
        (lambda x: x.gather(1, ints([4])), IndexError, "gather: index 4"),
        (lambda x: x.gather(1, ints(0)), ValueError, "fits in the input"),
        (lambda x: x.scatter_(0, ints([3]), 1), IndexError, "scatter: index 3"),
        (lambda x: x.scatter(0, ints([0]), x.double()), TypeError, "source of"),
        (lambda x: F.one_hot(ints(2), 2), IndexError, "class 2"),
        (lambda x: x.topk(5), ValueError, "k from 0 to 4"),
        (lambda x: (x - 1).multinomial(1), RuntimeError, "row 0"),
        (lambda x: (x / (11 - x)).multinomial(1), RuntimeError, "row 2"),
        (lambda x: x.multinomial(4), RuntimeError, "at least 4 positive"),
        (lambda x: x.repeat_interleave(ints(1, -1, 1), 0), ValueError, "count -1"),
        (lambda x: x.repeat_interleave(ints(2), 0, output_size=5), ValueError, "sum 6"),
        (lambda x: x.as_strided((4, 4), (4, 1)), ValueError, "within"),
        (lambda x: x.unfold(1, 5, 1), ValueError, "at most 4"),
        (lambda x: F.pad(x, (4, 0), "reflect"), ValueError, "at most 3"),
        (lambda x: F.pad(x, (-3, -2)), ValueError, "crops more"),
        (lambda x: F.pad(x, (1,)), ValueError, "pairs"),
        (lambda x: gl.mm(x, x), ValueError, "mm: expected equal inner sizes"),
        (lambda x: gl.bmm(x, x), ValueError, "3-D"),
        (lambda x: gl.einsum("ij,jk", x, x), ValueError, "'j', got 4 and 3"),
        (lambda x: gl.einsum("ij->k", x), ValueError, "result labels"),
        (lambda x: gl.einsum("ijk", x), ValueError, "does not suit"),
    ],
)
def test_errors_name_the_fault_and_change_nothing(call, error, message):
    x = matrix()
    with guarded_memory(), pytest.raises(error, match=message):
        call(x)
    assert gl.equal(x, matrix())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[x > 3],
        lambda x: x.nonzero(),
        lambda x: x.masked_select(x > 3),
        lambda x: x.unique(),
        lambda x: F.one_hot(x.long()),
        lambda x: x[0].repeat_interleave(x[0].long()),
    ],
)
def test_shapes_that_depend_on_data_do_not_compile(call):
    with pytest.raises(gl.CompileError, match=r"(?s)depends on the data.*test_indexing\.py"):
        replayed(call)(matrix())


def test_a_scalar_index_is_a_view_or_refuses_a_write():
    def clear(x, i):
        x[i].zero_()

    clear(x := matrix(), gl.tensor(1))
    assert x.sum(1).tolist() == [6, 0, 38]
    with pytest.raises(gl.CompileError, match="assign to x"):
        replayed(clear)(x, gl.tensor(1))
    with pytest.warns(RuntimeWarning, match="use index_select"):
        gl.compile(clear)(x, gl.tensor(2))
    assert x.sum(1).tolist() == [6, 0, 0]


@pytest.mark.everywhere
def test_replay_follows_new_indices():
    @replayed
    def put(cache, position, value):
        cache[:, position] = value
        return cache[:, position] * 2

    cache = gl.zeros(2, 3)
    for position in range(3):
        doubled = put(cache, gl.tensor(position), gl.full((2,), position + 1.0))
    assert cache.tolist() == [[1, 2, 3]] * 2
    assert doubled.tolist() == [6, 6]


@pytest.mark.everywhere
def test_the_last_of_repeated_writes_wins():
    x = gl.zeros(2, 2)
    x[[1, 1]] = gl.tensor([[1.0], [2.0]])
    x[:1, [0, 0]] = gl.tensor([3.0, 4.0])
    assert x.tolist() == [[4, 0], [2, 2]]


def test_index_forms_agree_with_pytorch():
    rng, array = np.random.default_rng(0), np.arange(81.0).reshape(3, 3, 3, 3)
    forms = [
        *(1, -1, slice(None), slice(1, None), None, True),
        *(np.array(2), np.array([2, 0]), np.array([[1], [-1]]), np.array([True, False, True])),
    ]
    for _ in range(150):
        picked = [forms[n] for n in rng.integers(len(forms), size=rng.integers(1, 5))]
        picked.insert(rng.integers(len(picked) + 1), ...)
        outcomes = []
        for lib in (gl, torch):
            x = lib.tensor(array)
            index = tuple(lib.tensor(i) if isinstance(i, np.ndarray) else i for i in picked)
            read = x[index].clone()
            x[index] = -read
            outcomes.append((read, x))
        for found, wanted in zip(*outcomes):
            assert_close(found, wanted, what=str(picked))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.everywhere
def test_sort_orders_special_values(dtype, descending):
    values = [np.nan, 0.0, np.inf, -0.0, -np.nan, -np.inf, 0.0, -1e-3, 1e-3]
    found, wanted = (
        lib.tensor(values, dtype=getattr(lib, dtype)).argsort(descending=descending, stable=True)
        for lib in (gl, torch)
    )
    assert found.tolist() == wanted.tolist()


@pytest.mark.everywhere
def test_sort_is_stable_at_every_length():
    rng = np.random.default_rng(0)
    with guarded_memory():
        for length in [*range(1, 70), 2047, 2048, 2049, 70001]:
            keys = rng.choice([-(2**63), -1, 0, 5, 2**63 - 1], (2, length))
            assert_close(gl.tensor(keys).argsort(), keys.argsort(kind="stable"))


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
@pytest.mark.everywhere
def test_topk_breaks_ties_by_index(dtype):
    limits = np.iinfo(dtype)
    for length, k in [(2, 1), (9, 4), (9, 5), (300, 128), (300, 129)]:
        keys = np.random.default_rng(0).choice([limits.min, 0, limits.max], (9, length))
        keys[0], keys[1] = limits.min, limits.max
        with guarded_memory():
            found = gl.tensor(keys.astype(dtype)).topk(k, largest=False).indices
        assert_close(found, keys.argsort(kind="stable")[:, :k])


@pytest.mark.everywhere
def test_median_with_nan_is_nan():
    found = gl.tensor([[1.0, np.nan, 2.0], [3.0, 1.0, 2.0]]).median(1)
    assert_close(found.values, [np.nan, 2.0])
    assert found.indices.tolist() == [1, 2]


@modes
@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, True), (3, False)])
@pytest.mark.everywhere
def test_multinomial_follows_its_weights(wrap, count, replacement):
    shares, rows = np.array([0, 0.1, 0, 0.2, 0.7, 0]), 20000
    weights = gl.tensor(shares * 5, dtype=gl.float32).expand(rows, -1)
    sample = wrap(lambda weights: gl.multinomial(weights, count, replacement))
    drawn = sample(weights).numpy()
    assert set(drawn.flat) == {1, 3, 4}
    # Five standard deviations.
    np.testing.assert_allclose(np.bincount(drawn[:, 0], minlength=6) / rows, shares, atol=0.017)
    assert replacement or (np.diff(np.sort(drawn)) > 0).all()
    assert (sample(weights).numpy() != drawn).any()


def test_multinomial_draws_from_its_generator():
    state, weights = gl.get_rng_state(), gl.ones(1000)
    a, b = (weights.multinomial(9, generator=gl.Generator().manual_seed(4)) for _ in range(2))
    assert gl.equal(a, b)
    assert gl.equal(gl.get_rng_state(), state)
