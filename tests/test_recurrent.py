"""Recurrent layers, their cells and packed sequences."""

import copy
import warnings

import numpy as np
import pytest
import torch
from modes import python_runs, replayed
from oracle import assert_close, from_torch, load_from_torch

import gradloom as gl
from gradloom import nn
from gradloom.nn.utils import rnn


def pair(kind, *args, **options):
    reference = getattr(torch.nn, kind)(*args, **options)
    layer = load_from_torch(getattr(nn, kind)(*args, **options), reference)
    assert list(layer.state_dict()) == list(reference.state_dict())
    return layer, reference


def flat(result):
    return [x for part in result for x in flat(part)] if isinstance(result, tuple) else [result]


def assert_same_training(layer, reference, call, *inputs):
    """Equal results, and equal gradients for inputs and parameters."""
    ours = [from_torch(x) for x in inputs]
    found, expected = flat(call(gl, layer, *ours)), flat(call(torch, reference, *inputs))
    seeds = [torch.randn_like(y) for y in expected]
    found += gl.autograd.grad(found, [*ours, *layer.parameters()], [*map(from_torch, seeds)])
    expected += torch.autograd.grad(expected, [*inputs, *reference.parameters()], seeds)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)


def random(*shape):
    return torch.randn(*shape, requires_grad=True)


def with_state(lib, layer, x, *states):
    return layer(x, states if len(states) == 2 else states[0] if states else None)


@pytest.mark.parametrize(("kind", "states"), [("RNN", 1), ("GRU", 1), ("LSTM", 2)])
@pytest.mark.everywhere
def test_stacked_bidirectional_layers(kind, states):
    layers = pair(kind, 5, 11, 2, batch_first=True, bidirectional=True)
    initial = [random(4, 3, 11) for _ in range(states)]
    assert_same_training(*layers, with_state, random(3, 6, 5), *initial)
    assert_same_training(*layers, with_state, random(3, 6, 5))
    assert_same_training(*layers, with_state, random(6, 5), *[x[:, 0] for x in initial])


@pytest.mark.parametrize(("kind", "states"), [("RNNCell", 1), ("GRUCell", 1), ("LSTMCell", 2)])
@pytest.mark.parametrize(("batch", "bias"), [((3,), True), ((), False)])
@pytest.mark.everywhere
def test_cells(kind, states, batch, bias):
    initial = [random(*batch, 11) for _ in range(states)]
    assert_same_training(*pair(kind, 5, 11, bias), with_state, random(*batch, 5), *initial)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize("batch", [3, 101])
def test_wide_layers_by_steps_and_in_one_launch(kind, batch):
    def call(lib, layer, x):
        packed = lib.nn.utils.rnn.pack_padded_sequence(x, [4, *[3] * (batch - 2), 1])
        output, state = layer(packed)
        return output.data, state

    assert_same_training(*pair(kind, 5, 170, bidirectional=True), call, random(4, batch, 5))


@pytest.mark.everywhere
def test_a_loss_on_the_last_state_alone():
    assert_same_training(*pair("LSTM", 5, 11), lambda lib, f, x: f(x)[1][1], random(4, 3, 5))


@pytest.mark.everywhere
def test_ragged_stack_through_packed_data():
    def call(lib, layer, *sequences):
        utils = lib.nn.utils.rnn
        packed = utils.pack_sequence(sequences, enforce_sorted=False)
        output, state = layer(utils.PackedSequence(packed.data * 2, *packed[1:]))
        padded, _ = utils.pad_packed_sequence(output, batch_first=True, padding_value=-1)
        return output.data, padded, state

    layers = pair("GRU", 5, 11, 2, bidirectional=True)
    assert_same_training(*layers, call, random(2, 5), random(5, 5), random(3, 5))


def test_packed_fields_and_padding_match():
    x, lengths = torch.randn(3, 6, 2), torch.tensor([2, 4, 1])
    expected = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, False)
    packed = rnn.pack_padded_sequence(from_torch(x), from_torch(lengths), True, False)
    for actual, wanted in zip(packed, expected, strict=True):
        assert_close(actual, wanted)
    for total in (None, 5, 8):
        found = rnn.pad_packed_sequence(packed, total_length=total)
        wanted = torch.nn.utils.rnn.pad_packed_sequence(expected, total_length=total)
        for a, b in zip(found, wanted):
            assert_close(a, b)
    parts = rnn.unpack_sequence(packed)
    wanted = torch.nn.utils.rnn.unpack_sequence(expected)
    assert_close(
        rnn.pad_sequence(parts, True, 7, "left"),
        torch.nn.utils.rnn.pad_sequence(wanted, True, 7, "left"),
    )


@pytest.mark.everywhere(always=True)
def test_the_reverse_pass_starts_at_the_end_of_the_sequence():
    layer = nn.RNN(1, 1, nonlinearity="relu", bidirectional=True)
    for name, parameter in layer.named_parameters():
        nn.init.constant_(parameter, 0.5 if "bias" in name else 1)
    x = gl.tensor([1.0, 2.0, float("nan")]).view(3, 1, 1).requires_grad_()
    output, last = layer(rnn.pack_padded_sequence(x, gl.tensor([2])))
    padded, _ = rnn.pad_packed_sequence(output, total_length=3)
    assert padded[:, 0].T.tolist() == [[2, 5, 0], [5, 3, 0]]
    assert last.flatten().tolist() == [5, 5]
    padded.sum().backward()
    assert x.grad.flatten().tolist() == [3, 3, 0]
    assert all(np.isfinite(p.grad.numpy()).all() for p in layer.parameters())


@pytest.mark.everywhere(always=True)
def test_lstm_gate_order_and_saturation():
    cell = nn.LSTMCell(1, 1)
    state = {name: gl.zeros_like(value) for name, value in cell.state_dict().items()}
    cell.load_state_dict(state | {"bias_ih": gl.tensor([1.0, 2, 3, 4])})
    h, c = cell(gl.zeros(1), (gl.zeros(1), gl.ones(1)))
    assert (c.item(), h.item()) == pytest.approx((1.608240, 0.906300), abs=1e-6)
    cell.load_state_dict(state | {"bias_hh": gl.tensor([120.0, -120, -120, 120])})
    h, c = cell(gl.zeros(1), (gl.zeros(1), gl.ones(1)))
    h.sum().backward()
    assert c.item() == -1
    assert cell.bias_hh.grad.tolist() == [0] * 4


@pytest.mark.everywhere(always=True)
def test_weights_load_from_views_and_copy_by_name():
    layer, values = nn.LSTM(1, 1), gl.arange(16.0)
    views = {n: v.view_as(p) for (n, p), v in zip(layer.named_parameters(), values.split(4))}
    layer.load_state_dict(views)
    assert gl.cat([p.flatten() for p in layer.parameters()]).tolist() == list(range(16))
    fresh, x = nn.LSTM(1, 1), gl.randn(3, 2, 1)
    fresh(x)
    for name, parameter in layer.named_parameters():
        getattr(fresh, name).data.copy_(parameter)
    assert fresh(x)[0].tolist() == layer(x)[0].tolist() == copy.deepcopy(layer)(x)[0].tolist()


def test_results_can_be_written_to():
    def call(lib, layer, x):
        output, last = layer(x)
        output = output.clone() if lib is torch else output
        output[-1] *= 2
        return output, last

    assert_same_training(*pair("GRU", 5, 11), call, random(4, 3, 5))


def test_dropout_acts_between_layers_in_training():
    layer, reference = pair("RNN", 5, 11, 2, dropout=1.0)
    x = torch.randn(4, 3, 5)
    assert_close(layer(from_torch(x))[0], reference(x)[0])
    assert_close(layer.eval()(from_torch(x))[0], reference.eval()(x)[0])


@pytest.mark.everywhere
def test_new_lengths_cause_no_new_trace():
    layer, x = nn.GRU(5, 11, bidirectional=True), gl.randn(4, 3, 5)

    def run(x, lengths, total=4):
        output, last = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, total_length=total)[0], last

    compiled, batches = replayed(run), [gl.tensor([4, 1, 2]), gl.tensor([1, 3, 3])]
    with gl.no_grad():
        results = [compiled(x, lengths) for lengths in batches]
        assert python_runs(compiled) == 1
        for found, lengths in zip(results, batches):
            for actual, expected in zip(found, run(x, lengths)):
                assert_close(actual, expected)
        with pytest.raises(ValueError, match="length 5 is out of range"):
            compiled(x, gl.tensor([1, 5, 3]))[0].tolist()
        assert_close(compiled(x, batches[0], None)[0], results[0][0])
        with pytest.raises(ValueError, match="pass total_length=4"):
            compiled(x, batches[1], None)[0].tolist()
        # Without `fullgraph`, each longest length has a trace.
        compiled = gl.compile(run)
        for lengths in (*batches, gl.tensor([3, 2, 1])):
            assert_close(compiled(x, lengths, None)[0], run(x, lengths, None)[0])
        assert python_runs(compiled) == 2


def test_a_packed_sequence_enters_and_leaves_a_compiled_step():
    layer, x = nn.RNN(5, 11).requires_grad_(False), gl.randn(4, 3, 5)
    step = gl.compile(lambda packed: layer(packed)[0])
    for lengths in ([4, 2, 1], [3, 3, 2]):
        packed = rnn.pack_padded_sequence(x, gl.tensor(lengths))
        assert_close(step(packed).data, layer(packed)[0].data)


def test_the_thread_count_changes_no_bit():
    """One thread takes this sequence in one launch, and three take it in a launch a step."""
    layer, x, threads, results = nn.LSTM(5, 170), gl.randn(3, 13, 5), gl.get_num_threads(), []

    def step():
        output, _ = layer(x)
        return output.detach(), *gl.autograd.grad(output, layer.weight_hh_l0, output)

    try:
        for count in (1, 3):
            gl.set_num_threads(count)
            results.append([each.tolist() for each in gl.compile(step)()])
    finally:
        gl.set_num_threads(threads)
    assert results[0] == results[1]


@pytest.mark.everywhere
def test_autocast():
    layer, x = nn.GRU(5, 11), gl.randn(4, 3, 5)
    with gl.autocast("cpu", gl.bfloat16):
        output, last = layer(x, layer(x)[1])
    assert output.dtype is last.dtype is gl.bfloat16
    assert_close(output, layer(x, layer(x)[1])[0])


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: nn.LSTM(5, 0), ValueError, "hidden_size"),
        (lambda x: nn.LSTM(5, 4, proj_size=4), ValueError, "proj_size"),
        (lambda x: nn.RNN(5, 4, nonlinearity="gelu"), ValueError, "nonlinearity"),
        (lambda x: nn.GRU(5, 4, 2, dropout=2), ValueError, "dropout"),
        (lambda x: nn.GRU(5, 4, dropout=0.5), UserWarning, "between layers"),
        (lambda x: nn.GRU(4, 4)(x), RuntimeError, "4 features"),
        (lambda x: nn.GRU(5, 4)(x[:0]), RuntimeError, "steps"),
        (lambda x: nn.GRU(5, 4)(x.double()), TypeError, "one type"),
        (lambda x: nn.GRU(5, 4)(x, gl.zeros(1, 3, 4)), RuntimeError, r"\[1, 2, 4\]"),
        (lambda x: nn.LSTM(5, 4)(x, gl.zeros(2, 1, 2, 4)), TypeError, r"\(h, c\)"),
        (lambda x: nn.GRUCell(5, 4)(x), RuntimeError, "1 or 2 dimensions"),
        (lambda x: rnn.pack_padded_sequence(x, [3, 0]), ValueError, "length 0"),
        (lambda x: rnn.pack_padded_sequence(x, [4, 1]), ValueError, "length 4"),
        (lambda x: rnn.pack_padded_sequence(x, [1, 2]), ValueError, "enforce_sorted"),
        (lambda x: rnn.pack_padded_sequence(x, [1]), RuntimeError, r"shape \[2\]"),
        (lambda x: rnn.pack_padded_sequence(x, gl.ones(2)), TypeError, "integer"),
        (lambda x: rnn.PackedSequence(x, gl.tensor([1, 2])), ValueError, "never rise"),
        (lambda x: rnn.pad_sequence([x, x[0]]), RuntimeError, "dimension 0"),
        (
            lambda x: rnn.pad_packed_sequence(rnn.pack_sequence([x]), total_length=2),
            ValueError,
            "at least 3",
        ),
    ],
)
def test_errors(call, error, text):
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=text):
        call(gl.zeros(3, 2, 5))
