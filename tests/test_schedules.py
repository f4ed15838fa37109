"""Ops whose schedule is picked by shape or layout, on both sides of each choice."""

import pytest
import torch
from gpus import launched
from modes import MODES, by_replay
from oracle import assert_close, from_torch

import gradloom as gl
import gradloom.nn.functional as F

NAN, INF = float("nan"), float("inf")
modes = pytest.mark.parametrize("mode", ["eager", "deferred"])


def compare(call, *inputs, mode="deferred"):
    """The result of `call(lib, *inputs)` and its gradients are PyTorch's."""
    found, seed = [], None
    for lib, convert in (torch, torch.clone), (gl, from_torch):
        tensors = [convert(x).requires_grad_(x.is_floating_point()) for x in inputs]
        result = (MODES[mode](call) if lib is gl else call)(lib, *tensors)
        seed = torch.randn(result.shape) if seed is None else seed
        leaves = [x for x in tensors if x.requires_grad]
        found.append([result, *lib.autograd.grad(result, leaves, convert(seed))])
    for expected, actual in zip(*found):
        assert_close(actual.detach(), expected.detach())


def rows_of_a_view(lib, x, v):
    y = x * 2
    y[1:].index_add_(0, lib.tensor([2, 0, 2]), v[:3])
    return y * y


def from_itself(lib, x, v):
    y = x + v
    y[lib.tensor([3, 0, 1, 2])] = y
    y[:, lib.tensor([1, 0])] = y[:, :2]
    return y


def after_being_saved(lib, x, v):
    y = x * 2
    saved = (y.clone() if lib is torch else y).sin()
    y.index_copy_(2, lib.tensor([4, 1]), v[..., :2])
    return y + saved


def of_merged_axes(lib, x, v):
    y = x.clone()
    y[:, 1:, 1:][:, [0, 1, 1], [3, 0, 2]] = v[:, :, 0]
    return y


WRITES = [rows_of_a_view, from_itself, after_being_saved, of_merged_axes]


@modes
@pytest.mark.everywhere(always=True)
@pytest.mark.parametrize("write", WRITES)
def test_indexed_writes(write, mode):
    def call(lib, x, v):
        if lib is torch and write is from_itself:
            # PyTorch refuses a source that overlaps its target.
            return (x + v)[[1, 2, 3, 0]][:, [1, 0, 2]]
        return write(lib, x, v)

    compare(call, torch.randn(4, 3, 5), torch.randn(4, 3, 5), mode=mode)


@pytest.mark.parametrize("write", WRITES)
def test_indexed_writes_have_forward_derivatives(write):
    inputs = gl.randn(4, 3, 5), gl.randn(4, 3, 5)
    forward, backward = (
        each(lambda x, v: write(gl, x, v), (0, 1))(*inputs)
        for each in (gl.func.jacfwd, gl.func.jacrev)
    )
    for a, b in zip(forward, backward):
        assert_close(a, b)


@pytest.mark.parametrize("wrap", [*MODES.values(), by_replay])
@pytest.mark.parametrize("dim", [0, 1])
def test_an_indexed_write_touches_only_its_slices(wrap, dim):
    cache, ids = gl.ones(300, 300).clone(), gl.tensor([7])
    write = wrap(lambda new: cache.index_copy_(dim, ids, new).narrow(dim, 6, 3).sum())
    new = gl.full((1, 300), 2.0).movedim(0, dim)
    write(new)
    total, kernels = launched("cpu", lambda: write(new))
    assert total.item() == 1200 and "pointwise" not in kernels


@modes
def test_a_refused_indexed_write_changes_nothing(mode):
    leaf, plain = gl.zeros(3, requires_grad=True), gl.zeros(3)
    write = MODES[mode](lambda x, ids: x.index_add_(0, gl.tensor(ids), gl.ones(2)))
    with pytest.raises(RuntimeError, match="leaf"):
        write(leaf, [0, 1])
    with pytest.raises(IndexError, match="index 3 is out of range"):
        write(plain, [0, 3])
    with pytest.raises(RuntimeError, match="share memory"):
        write(plain[:1].expand(3), [0, 1])
    assert leaf.tolist() == plain.tolist() == [0, 0, 0]


@pytest.mark.parametrize("bad", [-10, 9, 2**63 - 1, -(2**63)])
def test_the_first_of_many_bad_ids_is_named(bad):
    ids = gl.arange(200_000) % 18 - 9
    assert gl.arange(9)[ids].sum().item() == (ids % 9).sum().item()
    ids[150_001], ids[-1] = bad, 77
    for each in ids, ids[:, None].expand(-1, 3), ids.expand(2, -1):
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            gl.arange(9)[each]


@pytest.mark.everywhere
@pytest.mark.parametrize("count", [3, 90])
def test_work_is_fused_into_a_table(count):
    def call(lib, x, ids):
        rows = x[:, 1:][ids, ids]
        return lib.cat([rows, x.exp()[ids, 0], (x[0] * 2).gather(0, ids[:, None].expand(-1, 5))])

    compare(call, torch.randn(20, 21, 5), torch.randint(20, (count,)))


@pytest.mark.everywhere
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("rows", "width"), [(7, 3), (7, 70), (900, 70)])
def test_bags(mode, rows, width):
    def call(lib, table, ids, shares):
        offsets, weights = lib.tensor([0, 0, 5, 5, 90, 100]), shares if mode == "sum" else None
        options = {"mode": mode, "per_sample_weights": weights, "padding_idx": 1}
        return lib.nn.functional.embedding_bag(ids, table, offsets, **options) + shares[0]

    compare(call, torch.randn(rows, width), torch.randint(rows, (100,)), torch.randn(100))


def test_bags_have_forward_derivatives():
    ids, inputs = gl.randint(5, (2, 3)), (gl.randn(5, 4), gl.randn(2, 3))

    def bags(table, shares):
        return F.embedding_bag(ids, table, mode="sum", per_sample_weights=shares)

    for a, b in zip(*(each(bags, (0, 1))(*inputs) for each in (gl.func.jacfwd, gl.func.jacrev))):
        assert_close(a, b)


@pytest.mark.parametrize("pairs", [7, 8, 37, 5000])
def test_complex_products_of_every_length(pairs):
    def call(lib, x, turns):
        z = lib.view_as_complex(x) * lib.view_as_complex(turns)
        z.mul_(lib.view_as_complex(turns.detach()).real + 1j)
        return lib.view_as_real(z)

    compare(call, torch.randn(3, pairs, 2), torch.randn(pairs, 2))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 1, 2), (1, 0, 3, 2)])
def test_copies_with_several_short_axes(order):
    compare(lambda _, x: x.permute(order).contiguous(), torch.randn(70, 3, 2, 3))


@pytest.mark.parametrize("window", [(7, 7, 0), (8, 8, 0), (19, 5, 4), ((2, 40), 1, 0), (9, 1, 4)])
def test_wide_windows_pick_the_element_that_pytorch_does(window):
    x = torch.randint(4, (2, 2, 20, 41)).float()
    x[0, 0], x[0, 1, 2, 3], x[0, 1, 2, 12], x[0, 1, 3, 1] = -INF, NAN, NAN, NAN
    expected = torch.nn.functional.max_pool2d(x, *window, return_indices=True)
    for ours, theirs in zip(F.max_pool2d(from_torch(x), *window, return_indices=True), expected):
        assert_close(ours, theirs)


@pytest.mark.parametrize("length", [5, 240, 1000, 57_600, 57_601])
def test_a_running_sum_has_the_same_bits_in_either_layout(length):
    x = gl.randn(length, 16)
    assert gl.equal(x.cumsum(0), x.T.contiguous().cumsum(1).T)


def test_a_margin_loss_takes_many_classes():
    scores, labels = torch.randn(2, 100_000), torch.full((2, 100_000), -1)
    labels[:, :3] = torch.tensor([[5, 9, 5], [0, -1, 4]])
    found = F.multilabel_margin_loss(from_torch(scores), from_torch(labels), reduction="none")
    loss = torch.nn.functional.multilabel_margin_loss
    assert_close(found, loss(scores.double(), labels, reduction="none"))


@modes
@pytest.mark.parametrize("shape", [(7, 9), (2, 8, 8), (3, 70, 131), (500, 9)])
def test_transposing_passes(shape, mode):
    def call(lib, x, y, z):
        return (x + y.mT * z.to(lib.bfloat16).mT.detach()).contiguous() + z.mT

    x = torch.randn(shape)
    compare(call, x, *(torch.randn(x.mT.shape) for _ in "yz"), mode=mode)


@modes
@pytest.mark.parametrize("channels", [5, 24])
def test_a_layer_norm_over_the_channels_of_an_image(channels, mode):
    def call(lib, x, weight):
        y = lib.nn.functional.layer_norm(x.sin().permute(0, 2, 3, 1), [channels], weight)
        return y.permute(0, 3, 1, 2) * x

    compare(call, torch.randn(2, channels, 5, 7), torch.randn(channels), mode=mode)


@pytest.mark.parametrize("rows", [2, 4, 5])
def test_sums_and_extremes_of_few_rows(rows):
    compare(lambda lib, x: x.sum(1) + x.amax(1) + x.prod(1), torch.randn(3, rows, 1100))


@pytest.mark.parametrize("rows", [25, 26])
def test_distances_are_right_for_close_points_far_from_the_origin(rows):
    def call(lib, a, b):
        exact = {"compute_mode": "donot_use_mm_for_euclid_dist"} if lib is torch else {}
        return lib.cdist(a, b, **exact)

    a = 1000 + torch.randn(2, rows, 12)
    compare(call, a, torch.cat([a[0, :3], a[0, 3:6] + 0.05]))
    assert not gl.cdist(x := gl.rand(rows, 1000), x).diagonal().any()
    a[..., 0] = 1.7e9
    a[0, 0, 1] = INF
    assert_close(call(gl, from_torch(a[0]), from_torch(a[1])), call(torch, a[0], a[1]))


def test_many_signals_are_transformed_in_blocks():
    x = torch.randn(5, 61, 32, 33)
    compare(lambda lib, x: lib.fft.irfft2(lib.fft.rfft2(x)[:, :, 2:], (30, 33)), x)
