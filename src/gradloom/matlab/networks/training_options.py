"""`trainingOptions`: what each solver takes, with MATLAB's defaults."""

from __future__ import annotations

import copy
import os
from math import inf
from typing import Any, Self

from gradloom.matlab import options
from gradloom.matlab.gpu import ENVIRONMENT
from gradloom.matlab.networks.feeding import FORMAT_OPTIONS, is_stream
from gradloom.matlab.networks.losses import metric_of
from gradloom.matlab.networks.queue import FOREGROUND
from gradloom.matlab.networks.replay import ACCELERATION
from gradloom.matlab.networks.sequences import PADDING_OPTIONS
from gradloom.matlab.options import flag, nearest, whole
from gradloom.matlab.settings import (
    OptionSpecs,
    choice,
    either,
    fraction,
    function,
    listed,
    not_negative,
    number,
    optional,
    positive,
    settings,
    text,
    whole_or_inf,
)
from gradloom.matlab.trees import is_table


def _validation_data(op: str, name: str, value: Any) -> Any:
    if not (
        is_stream(value) or is_table(value) or (isinstance(value, list | tuple) and len(value) > 1)
    ):
        got = type(value).__name__
        raise TypeError(f"{op}: expected {name} as (X, T), a datastore or a queue, got {got}")
    return value


def folder(op: str, name: str, value: Any) -> str:
    if (path := "" if options.is_empty(value) else os.fspath(value)) and not os.path.isdir(path):
        raise FileNotFoundError(f"{op}: expected {name} to be an existing folder, got {path!r}")
    return path


def _metrics(op: str, name: str, value: Any) -> Any:
    for each in listed(value):
        metric_of(op, each)
    return value


def _functions(op: str, name: str, value: Any) -> Any:
    for each in listed(value):
        function(op, name, each)
    return value


_OUTPUTS = "auto", "last-iteration", "best-validation", "best-validation-loss"
_COMMON: OptionSpecs = {
    "L2Regularization": (1e-4, not_negative),
    "GradientThreshold": (inf, number("(0, inf]")),
    "GradientThresholdMethod": ("l2norm", choice("l2norm", "global-l2norm", "absolute-value")),
    "Verbose": (True, flag),
    "VerboseFrequency": (50, whole),
    "Plots": ("none", choice("none", "training-progress")),
    "Metrics": (None, optional(_metrics)),
    "ObjectiveMetricName": ("loss", text),
    "OutputFcn": (None, optional(_functions)),
    "ValidationData": (None, optional(_validation_data)),
    "ValidationFrequency": (50, whole),
    "ValidationPatience": (inf, whole_or_inf),
    "OutputNetwork": ("auto", choice(*_OUTPUTS)),
    "CheckpointPath": ("", folder),
    "ExecutionEnvironment": ENVIRONMENT,
    "Acceleration": ACCELERATION,
    "ResetInputNormalization": (True, flag),
    "BatchNormalizationStatistics": ("auto", choice("auto", "moving", "population")),
    **PADDING_OPTIONS,
    **FORMAT_OPTIONS,
}


def _stochastic(rate: float, **own: Any) -> OptionSpecs:
    return {
        **own,
        "InitialLearnRate": (rate, positive),
        "MaxEpochs": (30, whole),
        "MiniBatchSize": (128, whole),
        "Shuffle": ("once", choice("once", "never", "every-epoch")),
        "LearnRateSchedule": ("none", either(("none", "piecewise"), function)),
        "LearnRateDropFactor": (0.1, number("[0, 1]")),
        "LearnRateDropPeriod": (10, whole),
        "CheckpointFrequency": (1, whole),
        "CheckpointFrequencyUnit": ("epoch", choice("epoch", "iteration")),
        **FOREGROUND,
        **_COMMON,
    }


_EPSILON = 1e-8, positive
_SOLVERS: dict[str, OptionSpecs] = {
    "sgdm": _stochastic(0.01, Momentum=(0.9, number("[0, 1]"))),
    "adam": _stochastic(
        0.001,
        GradientDecayFactor=(0.9, fraction),
        SquaredGradientDecayFactor=(0.999, fraction),
        Epsilon=_EPSILON,
    ),
    "rmsprop": _stochastic(0.001, SquaredGradientDecayFactor=(0.9, fraction), Epsilon=_EPSILON),
    "lbfgs": {
        "MaxIterations": (1000, whole),
        "HistorySize": (10, whole),
        "InitialInverseHessianFactor": (1.0, positive),
        "InitialStepSize": (None, optional(either(["auto"], positive))),
        "LineSearchMethod": ("weak-wolfe", choice("weak-wolfe", "strong-wolfe", "backtracking")),
        "MaxNumLineSearchIterations": (20, whole),
        "GradientTolerance": (1e-5, not_negative),
        "StepTolerance": (1e-5, not_negative),
        "CheckpointFrequency": (30, whole),
        **_COMMON,
        "SequenceLength": ("longest", choice("longest", "shortest")),
    },
}


class trainingOptions:
    """The options of "sgdm", "adam", "rmsprop" or "lbfgs", as attributes that may be assigned.

    Print one to see them all.
    """

    def __init__(self, solverName: str, *pairs: Any, **keywords: Any) -> None:
        solver = options.choice("trainingOptions", "the solver", solverName, _SOLVERS)
        for name in (*pairs[::2], *keywords):
            self._require_own(solver, name)
        given = settings("trainingOptions", pairs, keywords, **_SOLVERS[solver])
        vars(self).update(SolverName=solver, **vars(given))

    @staticmethod
    def _require_own(solver: str, name: Any) -> None:
        owners = [
            key for key, table in _SOLVERS.items() if str(name).lower() in map(str.lower, table)
        ]
        if owners and solver not in owners:
            raise TypeError(f"trainingOptions: {name} is an option of {owners}, not of {solver!r}")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trainingOptions has no option {name!r}; {nearest(name, vars(self))}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (table := _SOLVERS[self.SolverName]):
            raise AttributeError(f"trainingOptions: cannot set {name!r}; {nearest(name, table)}")
        vars(self)[name] = table[name][1]("trainingOptions", name, value)

    def copy(self) -> Self:
        return copy.copy(self)

    def __repr__(self) -> str:
        shown = vars(self) | ({"ValidationData": ...} if self.ValidationData is not None else {})
        return "\n".join(
            f"{name:>30}: {value!r}".replace("Ellipsis", "...") for name, value in shown.items()
        )
