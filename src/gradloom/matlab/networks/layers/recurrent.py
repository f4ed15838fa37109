"""LSTM, bidirectional LSTM and GRU layers."""

from __future__ import annotations

from math import prod
from typing import Any, ClassVar

import numpy as np

import gradloom as gl
from gradloom.graph.spec import ShapeError
from gradloom.kernels.recurrent import GRU, LSTM, RecurrentCell
from gradloom.matlab.array import describe, dlarray, host, unwrap, wrap
from gradloom.matlab.formats import networkDataLayout
from gradloom.matlab.networks.initializers import for_bias, for_lstm_bias, for_matrix
from gradloom.matlab.networks.layers.base import (
    AUTO,
    BuiltIn,
    Planned,
    learnable,
    require_size,
    values,
)
from gradloom.matlab.operations.data import Data
from gradloom.matlab.operations.recurrent import ACTIVATIONS, RESETS, recurrence
from gradloom.matlab.options import flag, whole
from gradloom.matlab.settings import OptionSpecs, choice

_PORTS = {"HiddenState": "hidden", "CellState": "cell"}
_VARIANTS = *ACTIVATIONS, "ResetGateMode"
_SHARED: OptionSpecs = {
    "InputSize": AUTO,
    "OutputMode": ("sequence", choice("sequence", "last")),
    "HasStateInputs": (False, flag),
    "HasStateOutputs": (False, flag),
    **{name: (next(iter(known)), choice(*known)) for name, known in ACTIVATIONS.items()},
    **learnable("InputWeights", "glorot", for_matrix),
    **learnable("RecurrentWeights", "orthogonal", for_matrix),
}


class RecurrentLayer(BuiltIn):
    Learnables = "InputWeights", "RecurrentWeights", "Bias"
    _required: ClassVar = {"NumHiddenUnits": whole}
    _cell: RecurrentCell
    _directions = _biases = 1
    # The states that `resetState` goes back to, where they are not zeros.
    _initial: dict[str, Any] | None = None

    @property
    def _state_names(self) -> tuple[str, ...]:
        return tuple(_PORTS)[: self._cell.states]

    @property
    def States(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.HasStateInputs else self._state_names

    @property
    def InputNames(self) -> list[str]:
        return ["in", *(_PORTS[name] for name in self._state_names if self.HasStateInputs)]

    @property
    def OutputNames(self) -> list[str]:
        return ["out", *(_PORTS[name] for name in self._state_names if self.HasStateOutputs)]

    def _planned(self, *layouts: networkDataLayout) -> dict[str, Planned]:
        require_size("size", self.InputSize, inputs := prod(layouts[0]._sizes("SCU")))
        self.InputSize, units = inputs, self.NumHiddenUnits
        rows = self._directions * self._cell.gates * units
        return {
            "InputWeights": Planned((rows, inputs), inputs, rows),
            "RecurrentWeights": Planned((rows, units), units, rows),
            "Bias": Planned((self._biases * rows, 1), units),
        }

    def initialize(self, *layouts: networkDataLayout) -> None:
        super().initialize(*layouts)
        given = {name: x for name in self.States if (x := getattr(self, name)) is not None}
        if self._initial is None:
            vars(self)["_initial"] = {name: host(x) for name, x in given.items()}
        vars(self).update(self._first_states() | given)

    def _first_states(self) -> dict[str, Any]:
        zeros = np.zeros((self._directions * self.NumHiddenUnits, 1), np.float32)
        return dict.fromkeys(self.States, zeros) | (self._initial or {})

    def predict(self, X: dlarray, *states: dlarray) -> tuple[dlarray, ...]:
        states = states or tuple(getattr(self, name) for name in self.States)
        batch = X.shape[X._format.index("B")] if "B" in X._format else 1
        if states[0].shape[1] not in (1, batch):
            raise ShapeError(
                f"expected a batch of {states[0].shape[1]} to continue from the state, got a "
                f"{describe(X)}; resetState starts anew"
            )
        data, is_step = Data(self.Name, X, None), "T" not in X._format
        X = wrap(X._tensor.unsqueeze(-1), X._format + "T") if is_step else X
        options = {name: getattr(self, name) for name in _VARIANTS if name in self._options}
        runs, ways = [], self._directions
        for way in range(ways):
            given = [*states, *(getattr(self, name) for name in self.Learnables)]
            given = [wrap(x._tensor.chunk(ways)[way] if ways > 1 else x._tensor) for x in given]
            runs.append(recurrence(self._cell, X, given[:-3], given[-3:], options, way == 1))
        outputs, *ends = zip(*runs)
        last = [_side_by_side([state._tensor.t() for state in each]) for each in ends]
        if self.OutputMode == "last" or is_step:
            Y = data.result(last[0], "BC")
        else:
            steps = _side_by_side([unwrap(self.Name, each, "TBC") for each in outputs])
            Y = data.result(steps, "TBC")
        ports = [data.result(state, "BC") for state in last if self.HasStateOutputs]
        return Y, *ports, *(wrap(state.t()) for state in last if self.States)


def _side_by_side(parts: list[gl.Tensor]) -> gl.Tensor:
    return gl.cat(parts, -1) if len(parts) > 1 else parts[0]


class lstmLayer(RecurrentLayer):
    """`lstmLayer(numHiddenUnits)`: long short-term memory. `OutputMode`: "sequence" or "last"."""

    _stem, _cell = "lstm", LSTM
    _options = _SHARED | values(*_PORTS) | learnable("Bias", "unit-forget-gate", for_lstm_bias, 0.0)


class bilstmLayer(RecurrentLayer):
    """`bilstmLayer(numHiddenUnits)`: an LSTM each way, the forward one's channels first.

    With `OutputMode="last"`, each direction gives the state in which it ends.
    """

    _stem, _cell, _directions = "biLSTM", LSTM, 2
    _options = lstmLayer._options


class gruLayer(RecurrentLayer):
    """`gruLayer(numHiddenUnits)`: gated recurrent units. `OutputMode`: "sequence" or "last"."""

    _stem, _cell = "gru", GRU
    _options: ClassVar = {
        **_SHARED,
        "ResetGateMode": (RESETS[0], choice(*RESETS)),
        **values("HiddenState"),
        **learnable("Bias", "zeros", for_bias, l2=0.0),
    }

    @property
    def _biases(self) -> int:  # type: ignore[override]
        return 1 + (self.ResetGateMode == RESETS[2])
