"""Attention, transformer layers and rotary embeddings."""

import numpy as np
import pytest
import torch
from oracle import assert_close, from_torch, load_from_torch

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn

attention = F.scaled_dot_product_attention


@pytest.mark.parametrize("hidden", [False, -np.inf])
@pytest.mark.everywhere(always=True)
def test_a_query_that_sees_no_key_gives_zeros(hidden):
    q, k = (gl.zeros(2, 1, requires_grad=True) for _ in range(2))
    v = gl.tensor([[2.0], [4.0]], requires_grad=True)
    seen = True if hidden is False else 0.0
    out = attention(q, k, v, gl.tensor([[seen, seen], [hidden, hidden]]))
    assert out.tolist() == [[3], [0]]
    for nested in (False, True):
        grads = gl.autograd.grad(out.sum(), (q, k, v), retain_graph=True, create_graph=nested)
        assert [g.flatten().tolist() for g in grads] == [[0, 0], [0, 0], [0.5, 0.5]]


@pytest.mark.everywhere
def test_a_huge_finite_mask_keeps_the_weights_normalised():
    q, v = gl.zeros(2, 1), gl.tensor([[2.0], [4.0]], requires_grad=True)
    attention(q, q, v, gl.full((2, 2), -3e38)).sum().backward()
    assert v.grad.tolist() == [[1], [1]]


@pytest.mark.everywhere(always=True)
def test_nan_reaches_the_result():
    q = gl.tensor([[np.nan], [1.0]])
    assert np.isnan(attention(q, q[1:], q[1:]).numpy()).tolist() == [[True], [False]]


def test_heads_join_again_without_a_copy():
    qkv = gl.randn(2, 9, 3, 4, 8, requires_grad=True)
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    out = attention(F.rotary_embedding(q), k, v, is_causal=True)
    grads = gl.autograd.grad(out, (q, k, v), out.detach())
    assert all(x.transpose(1, 2).is_contiguous() for x in (out, *grads))


@pytest.mark.everywhere
def test_dropout_keeps_the_mean_and_backward_draws_the_same():
    q, k = (gl.randn(3, n, 8, requires_grad=True) for n in (135, 140))
    v = gl.eye(140).requires_grad_()
    weights, dropped = attention(q, k, v), attention(q, k, v, dropout_p=0.25)
    kept = dropped > 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert_close(dropped, weights * kept / 0.75)
    seed = gl.randn_like(dropped)
    expected = gl.autograd.grad(weights * kept / 0.75, (q, k), seed)
    expected = (*expected, (dropped.mT @ seed).sum(0))
    for nested in (False, True):
        found = gl.autograd.grad(dropped, (q, k, v), seed, retain_graph=True, create_graph=nested)
        for actual, wanted in zip(found, expected):
            assert_close(actual, wanted)
    assert not attention(q, k, v, dropout_p=1.0).any()
    step = gl.compile(lambda: attention(q, k, v, dropout_p=0.25).detach())
    assert step().tolist() != step().tolist()


@pytest.mark.parametrize("wanted", range(4))
@pytest.mark.everywhere
def test_one_gradient_alone_with_causal_and_additive_masks(wanted):
    inputs = [torch.randn(2, 21, n) for n in (8, 8, 8, 21)]
    inputs[wanted].requires_grad_()
    ours, seed = [*map(from_torch, inputs)], torch.randn(2, 21, 8)
    both = inputs[3] + torch.full((21, 21), -np.inf).triu(1)
    torch.nn.functional.scaled_dot_product_attention(*inputs[:3], both).backward(seed)
    attention(*ours, is_causal=True).backward(from_torch(seed))
    assert_close(ours[wanted].grad, inputs[wanted].grad)


def structured_mask(pattern, length):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    lengths = torch.tensor([length, length // 2, 1]).view(3, 1, 1, 1)
    return {
        "right padding": key < lengths,
        "left padding": (key >= length - lengths) & (key <= query),
        "window": (query - key).abs() < 9,
        "whole queries": query < lengths,
    }[pattern]


@pytest.mark.parametrize("length", [40, 270])
@pytest.mark.parametrize("pattern", ["right padding", "left padding", "window", "whole queries"])
def test_skipping_hidden_keys_changes_no_result(pattern, length):
    mask, past = structured_mask(pattern, length), torch.ones(length, length).tril().bool()
    inputs = [torch.randn(3, heads, length, 8, requires_grad=True) for heads in (2, 1, 1)]
    ours, seed = [*map(from_torch, inputs)], torch.randn(3, 2, length, 8)
    by_columns = from_torch(mask.float().log()).mT.contiguous().mT
    for given, causal in (from_torch(mask), False), (by_columns, True):
        both = mask & past if causal else mask
        expected = torch.nn.functional.scaled_dot_product_attention(*inputs, both, enable_gqa=True)
        out = attention(*ours, given, is_causal=causal, enable_gqa=True)
        assert_close(out, expected)
        grads = gl.autograd.grad(out, ours, from_torch(seed))
        for actual, wanted in zip(grads, torch.autograd.grad(expected, inputs, seed)):
            assert_close(actual, wanted)


def test_the_scores_are_never_stored():
    q = gl.randn(2048, 8, requires_grad=True)
    before = gl.counters("cpu").live_bytes
    out = attention(q, q, q, dropout_p=0.25)
    assert gl.counters("cpu").live_bytes - before < 2 * out.nbytes


@pytest.mark.everywhere
def test_rotary_offset_may_change_in_a_compiled_step():
    layer, x = nn.RotaryEmbedding(8), gl.randn(2, 6, 8)
    step = gl.compile(lambda x, offset: layer(x, offset=offset))
    for offset in (2, 5):
        part = slice(offset, offset + 1)
        assert_close(step(x[:, part], gl.tensor(offset)), layer(x)[:, part])


def assert_same_module(kind, arguments, inputs, options):
    """Equal keys, results and gradients, with PyTorch's weights loaded."""
    reference = getattr(torch.nn, kind)(**arguments)
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    module = load_from_torch(getattr(nn, kind)(**arguments), reference)
    assert list(module.state_dict()) == list(reference.state_dict())
    converted = {id(x): from_torch(x) for x in [*inputs, *options.values()] if torch.is_tensor(x)}
    found = module(
        *[converted[id(x)] for x in inputs],
        **{k: converted.get(id(v), v) for k, v in options.items()},
    )
    expected = reference(*inputs, **options)
    if isinstance(expected, tuple):
        assert (found[1] is None) == (expected[1] is None)
        if expected[1] is not None:
            assert_close(found[1], expected[1])
        found, expected = found[0], expected[0]
    assert_close(found, expected)
    expected.backward(seed := torch.randn_like(expected))
    found.backward(from_torch(seed))
    for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def hides(*shape):
    """A boolean mask that leaves the first key visible."""
    return (torch.rand(shape) < 0.4) & (torch.arange(shape[-1]) > 0)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("variant", ["self", "cross", "extra-keys", "unbatched"])
def test_multihead_attention(variant, need_weights):
    x, memory = torch.randn(5, 3, 8), torch.randn(7, 3, 8)
    arguments, inputs, options = {
        "self": (
            {"batch_first": True},
            [x] * 3,
            {"attn_mask": hides(3, 3), "key_padding_mask": hides(5, 3)},
        ),
        "cross": (
            {"kdim": 6, "vdim": 4, "bias": False},
            [x, memory[..., :6], memory[..., 4:]],
            {
                "attn_mask": torch.randn(6, 5, 7),
                "key_padding_mask": hides(3, 7),
                "average_attn_weights": False,
            },
        ),
        "extra-keys": (
            {"add_bias_kv": True, "add_zero_attn": True},
            [x, memory, memory],
            {"key_padding_mask": hides(3, 7)},
        ),
        "unbatched": (
            {},
            [x[:, 0]] * 3,
            {"attn_mask": hides(2, 5, 5), "key_padding_mask": hides(5)},
        ),
    }[variant]
    arguments |= {"embed_dim": 8, "num_heads": 2}
    assert_same_module(
        "MultiheadAttention", arguments, inputs, options | {"need_weights": need_weights}
    )


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu", "bias": False}])
@pytest.mark.everywhere
def test_transformer(options):
    sizes = {"d_model": 8, "nhead": 2, "dim_feedforward": 12, "dropout": 0}
    depths = {"num_encoder_layers": 2, "num_decoder_layers": 2}
    causal, padding = torch.nn.Transformer.generate_square_subsequent_mask(5), hides(3, 7)
    assert_close(nn.Transformer.generate_square_subsequent_mask(5), causal)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks |= {"tgt_mask": causal, "tgt_is_causal": not options}
    inputs = [torch.randn(7, 3, 8), torch.randn(5, 3, 8)]
    assert_same_module("Transformer", sizes | depths | options, inputs, masks)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: attention(x, x, x.double()), TypeError, "one floating type"),
        (lambda x: attention(x, x[..., :2], x), RuntimeError, "expected shapes"),
        (lambda x: attention(x, x, x[:, :2]), RuntimeError, "expected shapes"),
        (lambda x: attention(x, x[:2], x[:2]), RuntimeError, "broadcast"),
        (lambda x: attention(x, x[:3], x[:3], enable_gqa=True), RuntimeError, "divide"),
        (lambda x: attention(x, x, x, gl.zeros(2, 4, 3, 3)), RuntimeError, "mask"),
        (lambda x: attention(x, x, x, gl.zeros(3, 3).long()), TypeError, "mask"),
        (lambda x: attention(x, x, x, dropout_p=1.5), ValueError, "dropout_p"),
        (lambda x: nn.MultiheadAttention(8, 3), ValueError, "divides"),
        (lambda x: nn.MultiheadAttention(8, 2)(x, x[:, :1], x[:, :1]), RuntimeError, "one batch"),
        (lambda x: nn.MultiheadAttention(8, 2)(x, x, x, x[..., 0]), RuntimeError, r"\[3, 4\]"),
        (lambda x: nn.TransformerEncoderLayer(8, 2, activation="tanh"), ValueError, "activation"),
        (lambda x: F.rotary_embedding(x, dim=3), RuntimeError, "even"),
        (lambda x: F.rotary_embedding(x, gl.zeros(2, 4, 3)), RuntimeError, "positions"),
        (lambda x: F.rotary_embedding(x.long()), TypeError, "floating"),
    ],
)
def test_errors(call, error, text):
    with pytest.raises(error, match=text):
        call(gl.zeros(4, 3, 8))
