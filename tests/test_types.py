"""The default type, factories, narrow integers, host scalars and `view(dtype)`, beside PyTorch."""

import contextlib
import io

import numpy as np
import pytest
import torch
from gpus import KINDS, open_sampled
from modes import MODES, python_runs, replayed
from oracle import as_numpy, type_name

import gradloom as gl


def described(tensors):
    return [(type_name(x), tuple(x.shape), as_numpy(x).tobytes()) for x in tensors]


@contextlib.contextmanager
def default_type(lib, name):
    lib.set_default_dtype(getattr(lib, name))
    try:
        yield
    finally:
        lib.set_default_dtype(lib.float32)


@pytest.fixture(params=["cpu", *KINDS])
def device(request):
    return open_sampled(request.config, request.param)


@pytest.mark.parametrize("name", ["float64", "bfloat16"])
def test_the_default_type(name):
    def types(lib):
        ids = lib.arange(1, 3)
        before = ids / 2, ids * 0.5, ids.sqrt()
        with default_type(lib, name):
            made = [
                *(
                    ids / 2,
                    ids * 0.5,
                    ids.sqrt(),
                    ids.float() * 0.5,
                    ids.logsumexp(0),
                    lib.randn(2),
                ),
                *(lib.tensor(1.5), lib.zeros(1), lib.full((1,), 2.0), lib.arange(0.5), lib.eye(1)),
                *(lib.linspace(0, 1, 2), lib.Tensor(2), lib.Tensor([1]), lib.nn.Linear(1, 1).bias),
                *(lib.tensor(np.ones(1, np.float32)), lib.scalar_tensor(1), lib.FloatTensor(1)),
            ]
            facts = lib.finfo().bits, repr(lib.ones(1)), "float32" in repr(ids.float())
        return [type_name(x) for x in (*before, *made, ids / 2)], facts

    assert types(gl) == types(torch)


def test_a_replay_follows_the_default_type():
    halve, ids = replayed(lambda x: x / 2), gl.arange(2)
    for _ in range(2):
        assert halve(ids).dtype is gl.float32
        gl.set_default_tensor_type("torch.DoubleTensor")
        try:
            assert halve(ids).dtype is gl.float64
        finally:
            gl.set_default_tensor_type(gl.FloatTensor)
    assert python_runs(halve) == 2
    with pytest.raises(TypeError, match="expected a floating type"):
        gl.set_default_dtype(gl.int64)


def test_factories():
    def program(lib):
        x, two = lib.ones(2, dtype=lib.int16), lib.tensor(2)
        return described([
            lib.zeros(size=(two, 1), layout=lib.strided), lib.ones(two, two), x.new([3, 4]),
            x.new(), x.new(2, 3).zero_(), x.new(x.shape).zero_(),
            x.new_full(size=(1,), fill_value=7),
            lib.tensor([two, 1.5]), lib.tensor([[two], [two]]), lib.tensor([x[:1], x[1:]]),
            lib.tensor(range(3)), lib.tensor([np.float32(1), 2]), lib.tensor([1.0, np.float64(2)]),
            lib.tensor(np.int8(-3)), lib.tensor([True, 2]), lib.tensor(lib.Size([2, 3])),
            lib.frombuffer(bytearray(range(9)), dtype=lib.int16, count=3, offset=2),
            lib.asarray(bytearray(8), dtype=lib.int32), lib.asarray([1.5]),
            lib.asarray(x, copy=True), x.float(memory_format=lib.preserve_format),
            x.type("torch.FloatTensor"), x.type(lib.CharTensor), x.type(two.type()), x.char(),
            lib.ShortTensor([-1]), lib.BFloat16Tensor([2]),
            x + x.byte(), x.char() + x.byte(), x.char() * 127 * 3, x.sum(), (x * 300).char(),
        ])  # fmt: skip

    assert program(gl) == program(torch)
    assert gl.empty_strided((2, 3), (1, 4)).stride() == (1, 4)
    assert gl.empty(2, 3, 4, 5, memory_format=gl.channels_last).stride() == (60, 1, 15, 3)


def test_a_list_of_tensors_needs_no_values():
    on_meta = gl.tensor([gl.ones((), device="meta"), 2], device="meta")
    assert (on_meta.shape, on_meta.dtype) == ((2,), gl.float32)
    gather = replayed(lambda x: gl.tensor([x.sum(), 1, x[0]]))
    assert [gather(gl.full((2,), n)).tolist() for n in (1, 3)] == [[2, 1, 1], [6, 1, 3]]


def test_facts_about_types():
    def facts(lib):
        names = "bool uint8 int8 short int long half bfloat16 float double cfloat cdouble"
        types = [getattr(lib, name) for name in names.split()]
        pairs = [
            (lib.can_cast(a, b), types.index(lib.promote_types(a, b))) for a in types for b in types
        ]
        return pairs, [(a.is_signed, a.is_complex, types.index(a.to_real())) for a in types]

    assert facts(gl) == facts(torch)


def test_narrow_integers_wrap_and_keep_their_signs(device):
    def program(lib, device):
        x = lib.tensor([-32768, -129, -128, -1, 0, 127, 300, 32767], dtype=lib.int16, device=device)
        y = x.char()
        y[1::3] -= 100
        return described([y, y * y, y >> 1, y.abs(), x + x, x.float(), y.long(), y.sort()[0]])

    assert program(gl, device) == program(torch, "cpu")


def test_narrow_integers_in_files():
    saved = {"a": gl.tensor([-3], dtype=gl.int8), "b": gl.tensor([-300], dtype=gl.int16)}
    gl.save(saved, file := io.BytesIO())
    assert described(gl.load(io.BytesIO(file.getvalue())).values()) == described(saved.values())


@pytest.mark.parametrize("mode", MODES)
def test_a_host_scalar_joins_tensors_on_any_device(device, mode):
    def program(lib, x, scale):
        y = lib.where(x > scale, scale * x, x / scale).clamp(max=scale + 1)
        y[0] = scale
        y[lib.tensor([1])] *= scale
        y[2:3].fill_(scale * 3)
        return y, *lib.autograd.grad(y.masked_fill(x > 4, scale).sum(), (x, scale))

    def inputs(lib, device):
        x = lib.arange(6.0, device=device, requires_grad=True)
        return lib, x, lib.tensor(2.0, dtype=lib.float64, requires_grad=True)

    fallbacks = gl.counters(device).host_fallbacks
    found = MODES[mode](program)(*inputs(gl, device))
    assert described(found) == described(program(*inputs(torch, "cpu")))
    assert [str(each.device) for each in found] == [str(device), str(device), "cpu"]
    assert gl.counters(device).host_fallbacks == fallbacks


def test_only_a_scalar_may_stay_on_the_host():
    assert (gl.tensor(2) * gl.ones(2, device="meta")).is_meta
    with pytest.raises(RuntimeError, match="on one device"):
        gl.ones(1) * gl.ones(2, device="meta")


@pytest.mark.parametrize("mode", MODES)
def test_another_type_sees_the_same_bytes(device, mode):
    def program(lib, x):
        x = x * 1.5
        names = ("int32", "uint8", "int16", "bfloat16", "cfloat", "int64")
        views = [x.view(getattr(lib, name)) for name in names]
        kept = [each.clone() for each in views]
        views[0][0] ^= 1 << 22
        x[1, 1] = -7
        views[1][1:, 8:12] = 63
        views[4][0, 1] *= 1j
        odd = x.view(lib.uint8)[0, :7].clone()
        odd[2:6].view(lib.int16).add_(1)
        return [x, *views, *kept, odd, x[:, 2:].view(lib.int16).view(dtype=lib.float32)]

    data = np.arange(8, dtype=np.float32).reshape(2, 4)
    run, expected = MODES[mode](program), described(program(torch, torch.tensor(data)))
    for _ in range(2):
        assert described(run(gl, gl.tensor(data, device=device))) == expected


def test_a_view_that_outlives_its_source_is_an_ordinary_tensor():
    source = gl.zeros(8, dtype=gl.uint8)
    weight, before = source.view(gl.float32), source.clone()
    source[3] = 64
    del source
    weight[1] += 1
    allocations = weight._cell.buffer
    weight[1] += 1
    assert (weight.tolist(), before.sum().item()) == ([2, 2], 0)
    assert weight._cell.buffer is allocations


@pytest.mark.parametrize(
    "x", [gl.ones(()), gl.ones(3), gl.ones(2, 2).T, gl.ones(3)[1:], gl.ones(2, 3)[:, :2]]
)
def test_a_view_needs_whole_elements(x):
    with pytest.raises(RuntimeError, match=r"^view: expected"):
        x.view(gl.float64)
