"""The node cases that the onnx package generates, mapped onto gradloom's operations."""

import importlib
import math

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn

GENERATORS = (
    *("batch_normalization", "conv", "gather", "groupnormalization", "gru"),
    *("layernormalization", "lstm", "rnn", "softmax_cross_entropy_loss"),
)
NOT_OFFERED = {
    "test_lstm_with_peepholes": "LSTM has no peephole connections",
    # In the other GRU cases all units are alike, so both orders give the same result.
    "test_gru_seq_length": "GRU applies its reset gate after the recurrent product, not before",
}


def group_normalization(x, scale, bias, *, num_groups, epsilon=1e-5):
    return [F.group_norm(x, num_groups, scale, bias, epsilon)]


def layer_normalization(x, scale, bias, *, axis=-1, epsilon=1e-5):
    rows, shape = x.shape[:axis], x.shape[axis:]
    _, *statistics = F.group_norm_with_stats(x.reshape(rows.numel(), -1), 1, None, None, epsilon)
    y = F.layer_norm(x, shape, scale, bias, epsilon)
    return [y, *(each.view(*rows, *[1] * len(shape)) for each in statistics)]


def batch_normalization(x, scale, bias, mean, var, *, epsilon=1e-5, momentum=0.9, training_mode=0):
    # ONNX's running variance is biased and ours is not.
    count = x.numel() // x.shape[1]
    correction = count / (count - 1) if training_mode else 1
    var = var * correction
    y = F.batch_norm(x, mean, var, scale, bias, bool(training_mode), 1 - momentum, epsilon)
    return [y, mean, var / correction]


def recurrent(layer_type, gate_order):
    """`gate_order` lists where ONNX keeps each of our gates."""

    def reordered(weight):
        return weight.unflatten(0, (len(gate_order), -1))[gate_order].flatten(0, 1)

    def run(x, w, r, b=None, *, hidden_size, direction=b"forward", layout=0):
        directions, time = len(w), layout
        layer = layer_type(
            *(x.shape[2], hidden_size),
            bias=b is not None,
            batch_first=bool(layout),
            bidirectional=directions == 2,
        )
        weights = {"weight_ih": w, "weight_hh": r}
        if b is not None:
            weights["bias_ih"], weights["bias_hh"] = b.chunk(2, 1)
        layer.load_state_dict(
            {
                f"{name}_l0{suffix}": reordered(weight)
                for name, both in weights.items()
                for suffix, weight in zip(("", "_reverse"), both)
            }
        )
        backward = direction == b"reverse"
        y, state = layer(x.flip(time) if backward else x)
        y = (y.flip(time) if backward else y).unflatten(2, (directions, hidden_size))
        states = state if isinstance(state, tuple) else (state,)
        if layout:
            return [y, *(each.transpose(0, 1) for each in states)]
        return [y.transpose(1, 2), *states]

    return run


def gather(data, indices, *, axis=0):
    return [data[(slice(None),) * axis + (indices,)]]


def conv(x, w, *, kernel_shape, pads=None, strides=(1, 1), auto_pad=None):
    if auto_pad == b"SAME_LOWER":
        totals = [
            (math.ceil(size / stride) - 1) * stride + kernel - size
            for size, kernel, stride in zip(x.shape[2:], kernel_shape, strides)
        ]
        pads = [total - total // 2 for total in totals] + [total // 2 for total in totals]
    assert pads[:2] == pads[2:]
    return [F.conv2d(x, w, stride=strides, padding=pads[:2])]


def softmax_cross_entropy_loss(scores, labels, weight=None, *, reduction, ignore_index=-100):
    options = {"ignore_index": ignore_index, "reduction": reduction.decode()}
    return [F.cross_entropy(scores, labels, weight, **options), F.log_softmax(scores, 1)]


OPERATORS = {
    "BatchNormalization": batch_normalization,
    "Conv": conv,
    "Gather": gather,
    "GroupNormalization": group_normalization,
    "GRU": recurrent(nn.GRU, [1, 0, 2]),
    "LayerNormalization": layer_normalization,
    "LSTM": recurrent(nn.LSTM, [0, 2, 3, 1]),
    "RNN": recurrent(nn.RNN, [0]),
    "SoftmaxCrossEntropyLoss": softmax_cross_entropy_loss,
}


def generated_cases():
    """Importing a generator adds its cases. An expanded case repeats one in other operators."""
    for name in GENERATORS:
        importlib.import_module(f"{node.__name__}.{name}")
    return {case.name: case for case in node._NodeTestCases if "_expanded" not in case.name}


CASES = generated_cases()


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == set(OPERATORS)
    assert set(NOT_OFFERED) < set(CASES)


@pytest.mark.parametrize("name", sorted(CASES.keys() - NOT_OFFERED))
def test_case(name):
    case = CASES[name]
    (operator,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in operator.attribute}
    with gl.no_grad():
        results = OPERATORS[operator.op_type](*map(gl.tensor, inputs), **attributes)
    wanted = [results[place] for place, output in enumerate(operator.output) if output]
    for actual, expected in zip(wanted, outputs, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, case.rtol, case.atol, strict=True)
