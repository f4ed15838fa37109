"""Recurrent layers and their single-step cells."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.kernels import recurrent as cells
from gradloom.nn import functional as F
from gradloom.nn import init
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.nn.utils.rnn import PackedSequence
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.layers.recurrent import portable_layers, recurrent_layer, zero_padding
from gradloom.tensor.ops.limits import check_count
from gradloom.tensor.ops.matmul import autocast

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

_CELLS = {
    "RNN_TANH": cells.RNN_TANH,
    "RNN_RELU": cells.RNN_RELU,
    "LSTM": cells.LSTM,
    "GRU": cells.GRU,
}
_PARAMETERS = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"


def _plain_mode(owner: str, nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(
            f"{owner}: expected the nonlinearity 'tanh' or 'relu', got {nonlinearity!r}"
        )
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    """What layers and cells share: sets of parameters, and the checks on a call."""

    mode: str
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self._require_positive(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _require_positive(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if not hasattr(size, "__index__") or size < 1:
                raise ValueError(f"{self._name}: expected a positive integer {name}, got {size!r}")

    def _shapes(self, inputs: int, gates: int) -> dict[str, tuple[int, ...]]:
        """Of the parameters of one direction of one layer."""
        rows, narrow = gates * self.hidden_size, self.proj_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, narrow or self.hidden_size),
        }
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        return shapes | ({"weight_hr": (narrow, self.hidden_size)} if narrow else {})

    def _add_parameters(
        self, suffix: str, inputs: int, gates: int, device: Any, dtype: DType | None
    ) -> None:
        for name, shape in self._shapes(inputs, gates).items():
            setattr(self, name + suffix, new_parameter(self._name, shape, device, dtype))

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _checked_parameters(self, suffix: str, input: Tensor, inputs: int) -> list[Tensor | None]:
        """Users may have replaced them, and the kernels trust their shapes."""
        shapes = self._shapes(inputs, _CELLS[self.mode].gates)
        # Named first, so that a trace sees which attributes are read.
        names = [name + suffix for name in shapes]
        found = dict(zip(shapes, [getattr(self, name) for name in names]))
        for name, shape in shapes.items():
            self._require_like(name + suffix, found[name], shape, input)
        return [found.get(name) for name in _PARAMETERS[: 5 if self.proj_size else 4]]

    def _require_like(self, name: str, x: Tensor, shape: tuple[int, ...], input: Tensor) -> None:
        require_tensor(self._name, x)
        if x.shape != shape:
            raise ShapeError(f"{self._name}: expected {name} of {list(shape)}, got {list(x.shape)}")
        if x.dtype is not input.dtype and len({each.dtype for each in autocast(x, input)}) > 1:
            raise DTypeError(
                f"{self._name}: expected the input and {name} to have one type, "
                f"got {input.dtype} and {x.dtype}"
            )

    def _check_input(self, input: Tensor, rank: int) -> None:
        require_tensor(self._name, input)
        if input.ndim not in (rank - 1, rank) or input.shape[-1] != self.input_size:
            raise ShapeError(
                f"{self._name}: expected an input of {rank - 1} or {rank} dimensions with "
                f"{self.input_size} features, got shape {list(input.shape)}"
            )

    def _checked_states(self, hx: Any, leading: tuple[int, ...], input: Tensor) -> list[Tensor]:
        if hx is None:
            return []
        if self.mode == "LSTM" and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"{self._name}: expected a state (h, c), got {type(hx).__name__}")
        states = list(hx) if self.mode == "LSTM" else [hx]
        for state, width in zip(states, (self.proj_size or self.hidden_size, self.hidden_size)):
            self._require_like("a state", state, (*leading, width), input)
        return states

    def _as_state(self, states: Sequence[Tensor]) -> Any:
        return tuple(states) if self.mode == "LSTM" else states[0]

    def extra_repr(self) -> str:
        defaults = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False}
        defaults |= {"dropout": 0, "bidirectional": False, "cudnn": False}
        options = {name: getattr(self, name, default) for name, default in defaults.items()}
        changed = [f"{name}={value}" for name, value in options.items() if value != defaults[name]]
        changed += ["nonlinearity=relu"] * (getattr(self, "nonlinearity", None) == "relu")
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


class RNNBase(_Recurrent):
    """A stack of recurrent layers. A call takes `(input, state)` and returns `(output, state)`.

    `input` is `[steps, batch, input_size]`, the same without `batch`, or a `PackedSequence`.
    `output` is `[steps, batch, directions * hidden_size]`. `batch_first` swaps the first two axes
    of both. A state is `[num_layers * directions, batch, hidden_size]`, and is zero by default.
    `dropout` applies between layers. Parameters start uniform within `hidden_size ** -0.5` of zero.

    An LSTM's `proj_size` projects `h`, and so the output, to that many features.

    `cudnn=True` runs the layers on cuDNN, with the same parameters. It needs tensors on `cuda`, and
    takes no `PackedSequence` or `proj_size`.
    """

    cudnn = False

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: DType | None = None,
        *,
        cudnn: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        if mode not in _CELLS:
            raise ValueError(f"{self._name}: expected a mode in {list(_CELLS)}, got {mode!r}")
        self._require_positive(num_layers=num_layers)
        check_count(self._name, "layers", num_layers)
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"{self._name}: expected a dropout in [0, 1], got {dropout}")
        if dropout and num_layers == 1:
            warnings.warn(
                f"{self._name}: dropout acts between layers, and there is one", stacklevel=3
            )
        if proj_size and (mode != "LSTM" or not 0 < proj_size < hidden_size):
            raise ValueError(
                f"{self._name}: expected a proj_size of 0 or, in an LSTM, below the hidden_size "
                f"{hidden_size}, got {proj_size}"
            )
        self.mode, gates = mode, _CELLS[mode].gates
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size, self.cudnn = bidirectional, proj_size, cudnn
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_parameters(suffix, self._inputs(layer), gates, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bool(self.bidirectional)]

    def _inputs(self, layer: int) -> int:
        outputs = self.proj_size or self.hidden_size
        return outputs * len(self._suffixes(layer)) if layer else self.input_size

    @property
    def _all_weights(self) -> list[list[str]]:
        suffixes = (each for layer in range(self.num_layers) for each in self._suffixes(layer))
        return [[name + suffix for name in self._shapes(0, 0)] for suffix in suffixes]

    @property
    def _flat_weights_names(self) -> list[str]:
        return [name for names in self._all_weights for name in names]

    @property
    def _flat_weights(self) -> list[Tensor | None]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each direction of each layer."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def flatten_parameters(self) -> None:
        """A hint with nothing to do: each call packs the weights as its kernels want them."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        packed = input if isinstance(input, PackedSequence) else None
        x, lengths = (input, None) if packed is None else (packed.padded, packed.lengths)
        self._check_input(x, 3)
        is_batched = x.ndim == 3
        swaps = self.batch_first and is_batched and packed is None
        x = x.transpose(0, 1) if swaps else x
        if not len(x) or not (is_batched or packed is None):
            raise ShapeError(f"{self._name}: expected steps of vectors, got shape {list(x.shape)}")
        count = self.num_layers * len(self._suffixes(0))
        states = self._checked_states(hx, (count, *x.shape[1:-1]), x)
        if not is_batched:
            x, *states = (each.unsqueeze(1) for each in (x, *states))
        x, states = self._through_layers(x, states, lengths)
        if packed is not None:
            output = PackedSequence._of(
                zero_padding(x, packed.lengths), packed.lengths, packed.is_sorted
            )
            return output, self._as_state(states)
        if not is_batched:
            x, *states = (each.squeeze(1) for each in (x, *states))
        return x.transpose(0, 1) if swaps else x, self._as_state(states)

    def _through_layers(
        self, x: Tensor, states: list[Tensor], lengths: Tensor | None
    ) -> tuple[Any, list[Tensor]]:
        cell, directions, layers = _CELLS[self.mode], len(self._suffixes(0)), self.num_layers
        parameters = [
            parameter
            for layer in range(layers)
            for suffix in self._suffixes(layer)
            for parameter in self._checked_parameters(suffix, x, self._inputs(layer))
        ]
        each = len(parameters) // (layers * directions)
        run = (
            self._cudnn_layers(x, lengths)
            if self.cudnn
            else partial(portable_layers, lengths=lengths, per_direction=each)
        )
        if not (self.dropout and self.training):
            x, *states = run(cell, directions, x, states, parameters)
            return x, states
        final = []
        for start in range(0, layers * directions, directions):
            x = F.dropout(x, self.dropout) if start else x
            own = [state.narrow(0, start, directions) for state in states]
            x, *last = run(
                cell, directions, x, own, parameters[each * start : each * (start + directions)]
            )
            final.append(last)
        return x, [cat(state) for state in zip(*final)]

    def _cudnn_layers(self, x: Tensor, lengths: Tensor | None) -> Callable[..., list[Tensor]]:
        if x.device._kind != "cuda":
            raise RuntimeError(
                f"{self._name}: cudnn=True expects tensors on cuda, got {x.device}; "
                "move the layer and its input, or set its cudnn to False"
            )
        if lengths is not None:
            raise NotImplementedError(
                f"{self._name}: cudnn=True expects a tensor, got a PackedSequence, whose lengths "
                "cuDNN would need on the host; use cudnn=False"
            )
        if self.proj_size:
            raise NotImplementedError(
                f"{self._name}: cudnn=True expects proj_size=0, got {self.proj_size}"
            )
        from gradloom.tensor.ops.layers.cudnn import cudnn_layers

        return cudnn_layers


class RNN(RNNBase):
    """`h' = tanh(W_ih x + b_ih + W_hh h + b_hh)`, or with ReLU. See `RNNBase` for the rest."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        mode = _plain_mode("RNN", nonlinearity)
        super().__init__(mode, input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory, whose state is a pair `(h, c)`. See `RNNBase` for the rest.

    i, f, g, o = chunks of W_ih x + b_ih + W_hh h + b_hh
    c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h' = sigmoid(o) * tanh(c')
    """

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", input_size, hidden_size, *args, **kwargs)


class GRU(RNNBase):
    """Gated recurrent units. See `RNNBase` for arguments and shapes.

    x_r, x_z, x_n = chunks of W_ih x + b_ih;  h_r, h_z, h_n = chunks of W_hh h + b_hh
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    h' = (1 - z) * tanh(x_n + r * h_n) + z * h
    """

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", input_size, hidden_size, *args, **kwargs)


class RNNCellBase(_Recurrent):
    """One step, from `[batch, input_size]` and a state of `[batch, hidden_size]` to the next state.

    The batch axis may be left out, and the state starts at zero by default.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_parameters("", input_size, num_chunks, device, dtype)
        if not self.bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, 2)
        shape = (*input.shape[:-1], self.hidden_size)
        states = self._checked_states(hx, shape[:-1], input)
        x, *states = (each if input.ndim == 2 else each.unsqueeze(0) for each in (input, *states))
        parameters = self._checked_parameters("", x, self.input_size)
        _, last = recurrent_layer(_CELLS[self.mode], x.unsqueeze(0), states, parameters)
        return self._as_state([each.view(shape) for each in last])


class RNNCell(RNNCellBase):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        _plain_mode("RNNCell", nonlinearity)
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    @property
    def mode(self) -> str:  # type: ignore[override]
        return _plain_mode("RNNCell", self.nonlinearity)


class _GatedCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, _CELLS[self.mode].gates, device, dtype)


class LSTMCell(_GatedCell):
    """One step of an `LSTM`, whose state is a pair `(h, c)`."""

    mode = "LSTM"


class GRUCell(_GatedCell):
    """One step of a `GRU`."""

    mode = "GRU"
