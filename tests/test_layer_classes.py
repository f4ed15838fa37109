"""Layers as libraries use them: their attributes, their text, and what subclasses override."""

import inspect

import pytest
import torch
from modes import by_replay
from oracle import assert_close, from_torch, load_from_torch

import gradloom as gl
from gradloom import nn
from gradloom.tensor.ops.layers import conventions

torch.manual_seed(0)
IMAGE, ROWS, SIGNS = torch.randn(2, 4, 6, 6), torch.randn(3, 4), torch.tensor([1, -1, 1])
LABELS, IDS = torch.tensor([0, 3, 1]), torch.tensor([[0, 1], [3, 3], [2, 1]])

# The constructor's arguments, and those of a call.
LAYERS = {
    "AdaptiveLogSoftmaxWithLoss": [(4, 5, [1, 3], 2.0, True), (ROWS, LABELS)],
    "AlphaDropout": [(0.3,), (ROWS,)],
    "AvgPool1d": [(2,), (ROWS,)],
    "BatchNorm2d": [(4,), (IMAGE,)],
    "Bilinear": [(4, 4, 2), (ROWS, ROWS)],
    "CTCLoss": [(3, "sum", True), (IMAGE[0, :, :3], IDS % 3, [4, 3, 1], [2, 1, 2])],
    "ChannelShuffle": [(2,), (IMAGE,)],
    "Conv2d": [(4, 2, (2, 3), 1, "same", 1, 2, True, "reflect"), (IMAGE,)],
    "ConvTranspose2d": [(4, 2, 3, 2, (1, 0)), (IMAGE, (12, 13))],
    "CosineEmbeddingLoss": [(-0.9,), (ROWS, ROWS.cos(), SIGNS)],
    "CosineSimilarity": [(0,), (ROWS, ROWS.cos())],
    "Embedding": [(4, 3, 1, 1.0, 1.0, True, True), (IDS,)],
    "EmbeddingBag": [(4, 3, 1.0, 1.0, False, "max", False, None, False, 1), (IDS,)],
    "Fold": [((3, 4), 2), (IMAGE[:, :, 0],)],
    "FractionalMaxPool2d": [(5, 2), (IMAGE,)],
    "GRUCell": [(4, 2, False), (ROWS,)],
    "GaussianNLLLoss": [(), (ROWS, ROWS.cos(), ROWS.exp())],
    "Hardshrink": [(0.3,), (ROWS,)],
    "HingeEmbeddingLoss": [(2.0,), (ROWS[:, 0], SIGNS)],
    "LPPool2d": [(2, 3, 2, True), (IMAGE,)],
    "LSTM": [(4, 5, 2, False, True, 0.5, True, 3), (IMAGE[..., 0].mT,)],
    "LocalResponseNorm": [(2, 0.5), (IMAGE,)],
    "MarginRankingLoss": [(0.5,), (ROWS[:, 0], ROWS[:, 1], SIGNS)],
    "MaxUnpool1d": [(2,), (ROWS[:, :2], torch.tensor([[0, 3], [1, 2], [0, 2]]), (5,))],
    "MultiLabelMarginLoss": [(), (ROWS[:, :2], IDS % 3 - 1)],
    "MultiLabelSoftMarginLoss": [(), (ROWS, ROWS.sigmoid())],
    "MultiMarginLoss": [(2, 0.5), (ROWS, LABELS)],
    "MultiheadAttention": [(4, 2), (ROWS, ROWS, ROWS)],
    "PairwiseDistance": [(1.0, 0.1, True), (ROWS, ROWS.cos())],
    "PoissonNLLLoss": [(False, True), (ROWS.exp(), ROWS.abs())],
    "RNNCell": [(4, 2, True, "relu"), (ROWS,)],
    "RReLU": [(), (ROWS,)],
    "ReLU6": [(), (ROWS * 9,)],
    "SoftMarginLoss": [(), (ROWS, ROWS.sign())],
    "Softmax2d": [(), (IMAGE,)],
    "TransformerDecoderLayer": [(4, 2, 8), (ROWS, ROWS)],
    "TransformerEncoderLayer": [(4, 2, 8, 0.1, "gelu"), (ROWS,)],
    "TripletMarginLoss": [(2.0, 1.0, 0.1, True), (ROWS, ROWS.cos(), ROWS.sin())],
    "TripletMarginWithDistanceLoss": [(), (ROWS, ROWS.cos(), ROWS.sin())],
    "Unfold": [(2, 2, 1, 3), (IMAGE,)],
    "Upsample": [(None, (2, 1), "bicubic"), (IMAGE,)],
    "ZeroPad2d": [(1,), (IMAGE,)],
}


def leaves(result):
    return [x for part in result for x in leaves(part)] if isinstance(result, tuple) else [result]


def public_bases(layer):
    return {base.__name__ for base in type(layer).__mro__} & set(dir(torch.nn))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layer_is_as_in_pytorch(name):
    settings, inputs = LAYERS[name]
    theirs = getattr(torch.nn, name)(*settings).eval()
    ours = load_from_torch(getattr(nn, name)(*settings), theirs).eval()
    assert repr(ours) == repr(theirs) and public_bases(ours) == public_bases(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key in (
        vars(theirs).keys() - vars(torch.nn.Module()) - {"_flat_weights", "_flat_weight_refs"}
    ):
        assert callable(value := getattr(theirs, key)) or getattr(ours, key) == value, key
    for method in ("forward", "__init__"):
        wanted, found = (
            list(inspect.signature(getattr(x, method)).parameters) for x in (theirs, ours)
        )
        assert wanted == found or "args" in wanted + found
    actual = ours(*[from_torch(x) if torch.is_tensor(x) else x for x in inputs])
    for a, b in zip(leaves(actual), leaves(theirs(*inputs)), strict=True):
        assert_close(a, b)


def test_adaptive_softmax_over_all_classes():
    theirs = torch.nn.AdaptiveLogSoftmaxWithLoss(4, 9, [2, 5], 2.0)
    ours = load_from_torch(nn.AdaptiveLogSoftmaxWithLoss(4, 9, [2, 5], 2.0), theirs)
    assert_close(ours.log_prob(from_torch(ROWS)), theirs.log_prob(ROWS))
    assert_close(ours.predict(from_torch(ROWS)), theirs.predict(ROWS))


def test_linear_cross_entropy_layer():
    theirs = torch.nn.LinearCrossEntropyLoss(4, 5, out_features=(2,), bias=True)
    ours = load_from_torch(nn.LinearCrossEntropyLoss(4, 5, out_features=(2,), bias=True), theirs)
    assert_close(ours(from_torch(ROWS), from_torch(IDS)), theirs(ROWS, IDS))


def test_projected_lstm_trains_on_packed_sequences():
    theirs = torch.nn.LSTM(6, 5, 2, bidirectional=True, proj_size=3)
    ours = load_from_torch(nn.LSTM(6, 5, 2, bidirectional=True, proj_size=3), theirs)

    def gradients(lib, layer, x, *state):
        packed = lib.nn.utils.rnn.pack_padded_sequence(x, [2, 4], enforce_sorted=False)
        out, (h, c) = layer(packed, state)
        padded, _ = lib.nn.utils.rnn.pad_packed_sequence(out, total_length=4)
        loss = padded.cos().sum() + h.exp().sum() + c.sin().sum()
        return lib.autograd.grad(loss, list(layer.parameters()))

    inputs = torch.randn(4, 2, 6), torch.randn(4, 2, 3), torch.randn(4, 2, 5)
    found = by_replay(lambda *x: gradients(gl, ours, *x))(*map(from_torch, inputs))
    for a, b in zip(found, gradients(torch, theirs, *inputs), strict=True):
        assert_close(a, b)


def test_packed_sequence_acts_as_a_named_tuple():
    packed = nn.utils.rnn.pack_sequence([gl.ones(1, 2), gl.zeros(2, 2)], enforce_sorted=False)
    data, sizes, *orders = packed
    assert len(packed) == 4 and packed[1].tolist() == packed._asdict()["batch_sizes"].tolist()
    assert_close(type(packed)(data + 1, sizes, *orders).data, packed._replace(data=data + 1).data)
    assert packed.double().cpu().data.dtype is gl.float64


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d])
def test_a_norm_starts_as_its_subclass_says(kind):
    class Silent(kind):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)

    assert not Silent(3).weight.any()


def test_overridden_branches_and_checks_are_used():
    class OnlyAttention(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return 0 * x

        def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
            return -x

    class AnyRank(nn.BatchNorm1d):
        def _check_input_dim(self, input):
            pass

    assert not OnlyAttention(4, 2)(gl.randn(3, 4)).any()
    assert AnyRank(4)(from_torch(IMAGE)).shape == IMAGE.shape


def test_an_old_checkpoint_needs_no_count_of_batches():
    state = dict(nn.BatchNorm1d(2).state_dict())
    del state["num_batches_tracked"]
    assert not nn.BatchNorm1d(2).load_state_dict(state).missing_keys


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("hidden", [[[0, 0, 1], [0, 1, 1]], [[0, 1, 0], [0, 0, 1]]])
@pytest.mark.parametrize(("heads", "grad"), [(2, False), (2, True), (1, False)])
def test_the_encoder_can_zero_padding_as_pytorch_does(heads, grad, hidden, monkeypatch):
    monkeypatch.setattr(conventions, "encoder_zeroes_padding", True)
    theirs, ours = (
        lib.TransformerEncoder(lib.TransformerEncoderLayer(4, heads, 8, batch_first=True), 2).eval()
        for lib in (torch.nn, nn)
    )
    x, padding = torch.randn(2, 3, 4), torch.tensor(hidden).bool()
    with torch.set_grad_enabled(grad), gl.set_grad_enabled(grad):
        actual = load_from_torch(ours, theirs)(from_torch(x), None, from_torch(padding))
        assert_close(actual, theirs(x, None, padding))


def test_the_other_conventions_of_pytorch(monkeypatch):
    monkeypatch.setattr(conventions, "nan_without_targets", True)
    monkeypatch.setattr(conventions, "attention_skips_out_proj", True)
    x, layer = gl.ones(1, 4, requires_grad=True), nn.MultiheadAttention(4, 2)
    loss = nn.CrossEntropyLoss()(x, gl.tensor([-100]))
    assert loss.isnan() and not gl.autograd.grad(loss, x)[0].any()
    layer.out_proj.register_forward_hook(lambda module, inputs, out: out * 0)
    assert layer(x, x, x)[0].any()
