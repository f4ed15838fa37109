"""Recurrent layers as ONNX's own, which take any number of steps."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import int32, int64
from gradloom.io.onnx.builder import OnnxBuilder, OnnxValue
from gradloom.io.onnx.formulas import widened
from gradloom.io.onnx.lockstep import TracedOp
from gradloom.io.onnx.memory import BufferValues
from gradloom.kernels.recurrent import GRU, LSTM, RNN_RELU, RNN_TANH

# For each cell: the operator, our gates in its order, and its attributes.
_CELLS: dict[Any, tuple[str, list[int], dict[str, Any]]] = {
    LSTM: ("LSTM", [0, 3, 1, 2], {}),
    GRU: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    RNN_TANH: ("RNN", [0], {"activations": ["Tanh"]}),
    RNN_RELU: ("RNN", [0], {"activations": ["Relu"]}),
}


def recurrence(g: OnnxBuilder, memory: BufferValues, step: TracedOp) -> None:
    (projected, weight, bias, lengths, *initial), (cell, reverse) = step.inputs, step.attributes
    (op, gates, attributes), (steps, batch, rows) = _CELLS[cell], projected.shape
    hidden = weight.shape[1]

    def read(view: Any, *shape: Any) -> Any:
        return view and g.reshape(widened(g, memory.read(view)), shape or view.shape)

    def reordered(x: OnnxValue) -> OnnxValue:
        by_gate = g.reshape(x, (cell.gates, hidden, *x.shape[1:]))
        return g.reshape(g.take(by_gate, g.constant(gates, int64), 0), (1, *x.shape))

    # The operator projects the input itself, so it takes the operands of that product.
    x, matrix, addend = memory.producers[projected.buffers].inputs
    addend = addend and addend._replace(shape=(rows,), strides=addend.strides[1:])
    x = read(x, steps, batch, x.shape[1])
    biases = [reordered(read(each) or g.zeros(x.dtype, [rows])) for each in (addend, bias)]
    layer = g(
        op,
        x,
        reordered(g.transpose(read(matrix), [1, 0])),
        reordered(read(weight)),
        g.concat(biases, 1),
        lengths and g.cast(read(lengths), int32),
        *(read(each, 1, batch, hidden) for each in initial[: cell.states]),
        shape=(steps, 1, batch, hidden),
        hidden_size=hidden,
        direction="reverse" if reverse else "forward",
        **attributes,
    )
    slot = batch * hidden
    for n, out in enumerate(step.outputs[: cell.states], 1):
        last = 0 if reverse else steps * slot, g.result(layer, n, x.dtype, (1, batch, hidden))
        # Past a length the operator gives zeros where we repeat the state. Neither is ever read.
        memory.place(out, [last, (0 if reverse else slot, layer)] if n == 1 else [last])
