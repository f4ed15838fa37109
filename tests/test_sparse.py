"""Sparse tensors beside PyTorch's, as graph networks use them."""

import copy
import pickle

import numpy as np
import pytest
import torch
from modes import MODES, python_runs, replayed
from oracle import assert_close, type_name

import gradloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|sparse)")
# Out of order, with a repeat and an empty row.
INDICES = [[2, 0, 2, 3, 0, 2], [1, 2, 1, 0, 0, 2]]


def operands(lib):
    rng = np.random.default_rng(0)
    values, dense = (
        lib.tensor(rng.normal(size=n).astype("f"), requires_grad=True) for n in (6, (3, 4))
    )
    return lib.sparse_coo_tensor(INDICES, values, (4, 3)), dense, values


def on_csr(lib, s, d):
    csr = s.to_sparse_csr()
    rebuilt = lib.sparse_csr_tensor(csr.crow_indices(), csr.col_indices(), csr.values().detach())
    return csr, csr.crow_indices(), csr.col_indices(), csr @ d, rebuilt.t() @ d.T.detach()


def parts(lib, s, d):
    merged = s.coalesce()
    return s._indices(), s._values(), merged.indices(), merged.values(), s.double()


def hybrid(lib, s, d):
    rows = lib.sparse_coo_tensor([[4, 1, 4]], d, (5, 4))
    return rows, lib.sparse.sum(rows, 0), lib.sparse.sum(rows, 1), d.detach().relu().to_sparse(1)


def sampled(lib, s, d):
    return (lib.sparse.sampled_addmm(s.detach().to_sparse_csr(), d.T, d[:, :3], beta=2, alpha=3),)


def by_hand(lib, s, d):
    class Product(lib.autograd.Function):
        @staticmethod
        def forward(ctx, pattern, values, dense):
            ctx.pattern = pattern
            matrix = lib.sparse_coo_tensor(pattern._indices(), values, pattern.shape)
            ctx.save_for_backward(matrix, dense)
            return matrix @ dense

        @staticmethod
        def backward(ctx, grad):
            matrix, dense = ctx.saved_tensors
            return None, (grad @ dense.T)[tuple(ctx.pattern._indices())], matrix.t() @ grad

    merged = s.coalesce()
    return (Product.apply(merged.detach(), merged.values(), d),)


CALLS = {
    "parts": parts,
    "products": lambda t, s, d: (t.sparse.mm(s, d), t.spmm(s, d), d @ s, s.t() @ d[0]),
    "addmm": lambda t, s, d: (t.sparse.addmm(d[:1].expand(4, 4), s, d, beta=0.5, alpha=2),),
    "both-sparse": lambda t, s, d: (t.sparse.mm(s, s.t()), s * s, s + 2 * s, s - d.T.to_sparse()),
    "scaling": lambda t, s, d: (-s / 4, s * d.T.detach(), d.T + s, s.coalesce().relu()),
    "sums": lambda t, s, d: (t.sparse.sum(s), t.sparse.sum(s, 1), s.detach().sum(0)),
    "softmax": lambda t, s, d: (t.sparse.softmax(s, 1), t.sparse.log_softmax(s, 0)),
    "csr": on_csr,
    "hybrid": hybrid,
    "sampled": sampled,
    "by-hand": by_hand,
}


@pytest.mark.everywhere
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    def results(lib):
        s, dense, values = operands(lib)
        outputs = CALLS[name](lib, s, dense)
        filled, rng = [y.to_dense() for y in outputs], np.random.default_rng(1)
        loss = sum((y * lib.tensor(rng.normal(size=y.shape)).float()).sum() for y in filled)
        grads = lib.autograd.grad(loss, (values, dense), materialize_grads=True)
        return [(type_name(y), str(y.layout).split(".")[1]) for y in outputs], (*filled, *grads)

    (kinds, found), (their_kinds, expected) = results(gl), results(torch)
    assert kinds == their_kinds
    for number, (a, b) in enumerate(zip(found, expected)):
        assert_close(a, b, 2e-5, str(number))


def test_rearranging_and_reducing():
    def results(lib):
        s, d, _ = (x.detach() for x in operands(lib))
        reduced = [lib.sparse.mm(s.to_sparse_csr(), d, how) for how in ("mean", "amax")]
        scaled = s.clone()
        scaled *= 3
        scaled += s
        return [
            *(lib.bmm(lib.stack([s, -s]), lib.stack([d, d])), lib.cat([s, s], 1), s[2], s[2, 1]),
            *(s.index_select(0, lib.tensor([2, 1, 2])), d.T.sparse_mask(s.coalesce()), s**2),
            *(*reduced, scaled, lib.zeros(4, 3).add_(s, alpha=2), lib.zeros_like(s) @ d),
            *(
                lib.sparse.FloatTensor(s._indices(), s._values(), s.shape),
                lib.sparse.FloatTensor(2, 3),
            ),
            *(s.permute(1, 0), s.norm(), s.isnan().any(), s.clone().zero_(), lib.empty_like(s)),
            lib.nn.Dropout().eval()(s).type(lib.float64),
            *(lib.nn.functional.linear(s, d.T, d[0]), lib.sparse_coo_tensor(INDICES, [1] * 6)),
        ]

    for number, (found, expected) in enumerate(zip(results(gl), results(torch))):
        assert found.is_sparse == expected.is_sparse, number
        assert_close(found.to_dense(), expected.to_dense(), what=str(number))


def test_a_sparse_leaf_gets_the_gradient_of_its_stored_values():
    def grad(lib):
        s, dense, _ = operands(lib)
        lib.sparse.mm(s := s.detach().requires_grad_(), dense).square().sum().backward()
        return s.grad.to_dense()

    assert_close(grad(gl), grad(torch))


class GraphLayer(gl.nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.linear = gl.nn.Linear(4, 2)
        self.register_buffer("adjacency", adjacency)

    def forward(self, features):
        return gl.sparse.mm(self.adjacency, self.linear(features))


@pytest.mark.parametrize("mode", MODES)
def test_a_buffer(mode):
    s, features, _ = (x.detach() for x in operands(gl))
    layer = GraphLayer(s.double()).float()
    other = GraphLayer(gl.eye(4, 3).to_sparse())
    run = MODES[mode](lambda x: other(x))
    for _ in range(3):
        assert_close(run(features)[:3], other.linear(features))
    other.load_state_dict(layer.state_dict())
    expected = s.to_dense() @ layer.linear(features)
    for each in (run, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(each(features), expected)


def test_a_frozen_parameter():
    s, features, _ = (x.detach() for x in operands(gl))
    layer = GraphLayer(None)
    layer.adjacency = parameter = gl.nn.Parameter(s.double(), requires_grad=False)
    optimizer = gl.optim.Adam(layer.float().parameters())
    layer(features).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert next(layer.parameters()) is parameter and parameter.dtype is gl.float32
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each.adjacency, gl.nn.Parameter)
        each.load_state_dict(layer.state_dict())
        assert_close(each(features), s.to_dense() @ layer.linear(features))


def test_a_step_with_sparse_operands_replays():
    @replayed
    def step(adjacency, weights, features):
        attention = gl.sparse_coo_tensor(adjacency._indices(), weights, (4, 3), is_coalesced=True)
        return adjacency @ features + gl.sparse.softmax(attention, 1) @ features

    for rows in ([0, 1], [0, 2], [1, 3], [2, 3]):
        adjacency, features = gl.sparse_coo_tensor([rows, [2, 0]], [1.0, 1], (4, 3)), gl.randn(3, 2)
        assert_close(step(adjacency, gl.randn(2), features), 2 * adjacency.to_dense() @ features)
    assert python_runs(step) < 3


def test_facts():
    s = gl.sparse_coo_tensor([[5], [7]], [1.0], (2**20, 2**20))
    assert isinstance(s, gl.Tensor) and s.is_sparse and not gl.ones(1).is_sparse
    assert (s.type(), gl.ones(1).sparse_dim()) == ("gradloom.sparse.FloatTensor", 0)
    assert (s.numel(), s._nnz(), s.to("meta").is_meta) == (2**40, 1, True)
    assert "size=(1048576, 1048576), nnz=1, layout=gradloom.sparse_coo" in f"{s}"


@pytest.mark.parametrize("mode", ["eager", "deferred"])
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: s.exp(), NotImplementedError, "exp: expected a dense tensor"),
        (lambda s: gl.softmax(s, 1), NotImplementedError, "softmax: expected a dense"),
        (lambda s: s + 1, NotImplementedError, "add: expected a dense"),
        (lambda s: s.numpy(), NotImplementedError, "numpy: expected a dense"),
        (lambda s: gl.nn.LayerNorm(3)(s), NotImplementedError, "expected a dense"),
        (lambda s: gl.tensor(s) * 2, NotImplementedError, "expected a dense"),
        (lambda s: gl.nn.Dropout()(s), NotImplementedError, "dropout: expected a dense"),
        (lambda s: gl.optim.SGD([gl.nn.Parameter(s)]), NotImplementedError, "train the values"),
        (lambda s: gl.autograd.Function.apply(s.requires_grad_()), NotImplementedError, "values"),
        (lambda s: s.permute(0, 0), RuntimeError, "an order of the 2"),
        (lambda s: gl.sparse.sampled_addmm(s, *gl.ones(2, 4, 3)), RuntimeError, "got shapes"),
        (lambda s: s.values(), RuntimeError, "coalesce"),
        (lambda s: s @ gl.ones(4, 2), RuntimeError, r"got shapes \[4, 3\] and \[4, 2\]"),
        (lambda s: gl.sparse_coo_tensor(INDICES, [1] * 6, (3, 3)), IndexError, "index 3"),
        (lambda s: gl.sparse_coo_tensor(INDICES, [1]), RuntimeError, "as many values"),
        (lambda s: gl.sparse_csr_tensor([0, 2, 1], [0], [1.0]), ValueError, "crow_indices"),
    ],
)
def test_errors(call, error, words, mode):
    with pytest.raises(error, match=words):
        MODES[mode](call)(operands(gl)[0].detach())
