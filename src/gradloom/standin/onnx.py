"""`torch.onnx.export`: PyTorch's arguments and names, over gradloom's exporter."""

from __future__ import annotations

import enum
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gradloom.graph.extras import require
from gradloom.io import files
from gradloom.nn.module import Module

__all__ = ["ONNXProgram", "OperatorExportTypes", "TrainingMode", "export"]

TrainingMode = enum.Enum("TrainingMode", "EVAL PRESERVE TRAINING")
OperatorExportTypes = enum.Enum(
    "OperatorExportTypes", "ONNX ONNX_ATEN ONNX_ATEN_FALLBACK ONNX_FALLTHROUGH"
)
# These choose how PyTorch gets to a file, and not what the file computes.
_HINTS = {
    *("do_constant_folding", "dynamo", "external_data", "fallback", "optimize", "verbose"),
    *("operator_export_type", "verify"),
}


class ONNXProgram:
    """An exported model."""

    def __init__(self, model_proto: Any) -> None:
        self.model_proto = model_proto

    def save(self, destination: Any) -> None:
        with files.opened_for_writing(destination) as file:
            file.write(self.model_proto.SerializeToString())


def _example(model: Module, args: Any, kwargs: Mapping[str, Any] | None) -> Any:
    args = args if type(args) is tuple else (args,)
    if kwargs is None and args and isinstance(args[-1], dict):
        *args, kwargs = args
    if not kwargs:
        return tuple(args)
    return dict(zip(inspect.signature(model.forward).parameters, args)) | dict(kwargs)


def _rename(graph: Any, names: dict[str, str]) -> None:
    inner = [x.name for x in graph.initializer] + [x for node in graph.node for x in node.output]
    # A value inside may already have one of the new names.
    names = {name: f"{name}/inner" for name in inner if name in names.values()} | names
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]


def _label_axes(graph: Any, dynamic_axes: Mapping[str, Any]) -> None:
    labels, values = dict[str, str](), (*graph.input, *graph.output)
    for value in values:
        if isinstance(axes := dynamic_axes.get(value.name), Mapping):
            for axis, label in axes.items():
                labels.setdefault(value.type.tensor_type.shape.dim[axis].dim_param, label)
    for axis in (axis for value in values for axis in value.type.tensor_type.shape.dim):
        if axis.dim_param:
            axis.dim_param = labels.get(axis.dim_param, axis.dim_param)


def _in_opset(proto: Any, version: int | None) -> Any:
    from onnx import version_converter

    if version in (None, own := proto.opset_import[0].version):
        return proto
    try:
        return version_converter.convert_version(proto, version)
    except (RuntimeError, version_converter.ConvertError):
        message = f"onnx.export: the model cannot be converted to opset {version}, and keeps {own}"
        warnings.warn(message, stacklevel=3)
        return proto


def export(
    model: Module,
    args: Any = (),
    f: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Any] | None = None,
    export_params: bool = True,
    training: Any = TrainingMode.EVAL,
    **options: Any,
) -> ONNXProgram:
    """As `gl.io.export_onnx`, but only the axes in `dynamic_axes` are dynamic."""
    refused = [name for name, value in options.items() if value and name not in _HINTS]
    refused += ["export_params=False"] * (not export_params)
    if training is TrainingMode.TRAINING or (training is TrainingMode.PRESERVE and model.training):
        refused.append("training")
    if refused:
        raise NotImplementedError(f"onnx.export: gradloom does not offer {', '.join(refused)}")
    onnx = require("onnx", "onnx")
    from gradloom.io.onnx.axes import most_dynamic
    from gradloom.io.onnx.subject import Subject

    subject, dynamic_axes = Subject(model, _example(model, args, kwargs)), dynamic_axes or {}
    names = dict(zip(subject.inputs, input_names or ()))
    wanted = {
        (number, axis % x.ndim): f"axis {axis} of {names.get(name, name)}"
        for number, (name, x) in enumerate(subject.inputs.items())
        for axis in dynamic_axes.get(names.get(name, name), ())
    }
    with subject.evaluating():
        contents, refusals = most_dynamic(subject, wanted)
    graph = (proto := onnx.load_from_string(contents)).graph
    for (number, axis), words in wanted.items():
        if not graph.input[number].type.tensor_type.shape.dim[axis].dim_param:
            reason = "; ".join(refusals) or "the model accepts no other size"
            raise RuntimeError(f"onnx.export: {words} cannot be dynamic: {reason}")
    _rename(graph, names | dict(zip((y.name for y in graph.output), output_names or ())))
    _label_axes(graph, dynamic_axes)
    program = ONNXProgram(_in_opset(proto, opset_version))
    if f is not None:
        program.save(f)
    return program
