"""A table of a model's layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import switched

__all__ = ["summary"]


def _shapes(output: Any) -> list[str]:
    if isinstance(output, Tensor):
        return [str(list(output.shape))]
    parts = output.values() if isinstance(output, Mapping) else output
    if isinstance(output, Mapping | tuple | list):
        return [shape for part in parts for shape in _shapes(part)]
    return []


def _output_shapes(model: Module, args: Any, kwargs: Any) -> dict[Module, str]:
    """From one call in evaluation mode, which leaves statistics and random state alone."""
    found: dict[Module, str] = {}

    def note(module: Module, _: Any, output: Any) -> None:
        found.setdefault(module, ", ".join(_shapes(output)))

    with ExitStack() as undo, switched(grad_enabled=False):
        for module in model.modules():
            undo.enter_context(module.register_forward_hook(note))
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        model(*args, **kwargs)
    return found


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def summary(model: Module, *example_inputs: Any, **keyword_inputs: Any) -> str:
    """Print, and return, each layer's type, output shape and number of parameters.

    Shapes come from one call on the example inputs, if any. A tied parameter counts once.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary: expected a Module, got {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)
    called = example_inputs or keyword_inputs
    shapes = _output_shapes(model, example_inputs, keyword_inputs) if called else {}
    rows, counted = [("Layer", "Type", "Output", "Parameters")], set[Tensor]()
    for name, module in model.named_modules():
        own = set(module.parameters(recurse=False))
        count = f"{_count(own - counted):,}" if own - counted else "tied" if own else ""
        counted |= own
        label = name if name.isprintable() else repr(name)
        rows.append((label or "(model)", type(module).__name__, shapes.get(module, ""), count))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map("{:{}{}}".format, row, "<<<>", widths)).rstrip() for row in rows]
    rule = "-" * len(lines[0])
    trainable = _count(each for each in counted if each.requires_grad)
    megabytes = sum(each.nbytes for each in counted) / 1e6
    total = f"{_count(counted):,} parameters, {trainable:,} trainable, {megabytes:,.2f} MB"
    print(text := "\n".join([lines[0], rule, *lines[1:], rule, total]))
    return text
