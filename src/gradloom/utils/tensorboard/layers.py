"""A model as a graph of its layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import enable_grad
from gradloom.utils.tensorboard.events import definitions


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def layer_graph(model: Module, inputs: Any) -> Any:
    """A node for each call of an innermost layer. The autograd graph tells which feeds which."""
    nodes: dict[str, dict[str, Any]] = {}
    # By a result's `grad_fn`, or by a tensor that has none: the node that made it.
    makers: dict[Any, str] = {}

    def sources(values: Any) -> list[str]:
        left = [x if x.grad_fn is None else x.grad_fn for x in _tensors(values)]
        seen, found = set(left), dict[str, Any]()
        while left:
            if (step := left.pop()) in makers:
                found[makers[step]] = None
            elif not isinstance(step, Tensor):
                earlier = {edge[0] for edge in step.edges if edge is not None} - seen
                seen |= earlier
                left += earlier
        return sorted(found)

    def add(name: str, op: str, operands: Any, results: Any) -> None:
        while name in nodes:
            name += "_"
        sizes = [{"dim": [{"size": size} for size in x.shape]} for x in _tensors(results)]
        shapes = {"_output_shapes": {"list": {"shape": sizes}}}
        nodes[name] = {"name": name, "op": op, "input": sources(operands), "attr": shapes}
        makers.update({x if x.grad_fn is None else x.grad_fn: name for x in _tensors(results)})

    def called(name: str, layer: Module, args: Any, kwargs: Any, result: Any) -> None:
        add(name, type(layer).__name__, (args, kwargs), result)

    def tracked(x: Any) -> Any:
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        return x.detach().requires_grad_().clone() if is_float else x

    with ExitStack() as undo, enable_grad():
        for name, layer in model.named_modules(prefix=type(model).__name__):
            undo.callback(setattr, layer, "training", layer.training)
            if not any(layer.children()):
                hook = partial(called, name.replace(".", "/"))
                undo.callback(layer.register_forward_hook(hook, with_kwargs=True).remove)
        args = [tracked(x) for x in (inputs if isinstance(inputs, tuple | list) else [inputs])]
        for number, x in enumerate(_tensors(args)):
            add(f"input/{number}", "Input", (), x)
        result = model.eval()(*args)
        add("output", "Output", result, result)
    return definitions("graph").GraphDef(node=nodes.values(), versions={"producer": 22})
