"""Modules as functions of their parameters, for the transforms of `gl.func`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradloom.nn.module import Module
from gradloom.nn.norms import _BatchNorm
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.ops.joining import stack

_OP = "functional_call"


def _merged(given: Any) -> dict[str, Any]:
    tables = [given] if isinstance(given, Mapping) else given
    if not isinstance(tables, Sequence) or not all(isinstance(x, Mapping) for x in tables):
        raise TypeError(f"{_OP}: expected a dict of tensors or several, got {type(given).__name__}")
    merged: dict[str, Any] = {}
    for name, value in (item for table in tables for item in table.items()):
        if name in merged:
            raise ValueError(f"{_OP}: expected each name once, got {name!r} twice")
        if not isinstance(value, Tensor | None):
            raise TypeError(f"{_OP}: expected a Tensor for {name!r}, got {type(value).__name__}")
        merged[name] = value
    return merged


def _places(module: Module, prefix: str = "") -> dict[str, tuple[dict[str, Any], str]]:
    """By its full name, the table and the key under which each tensor is held."""
    attributes = vars(module)
    places = {prefix + k: (attributes, k) for k, x in attributes.items() if isinstance(x, Tensor)}
    for table in (module._parameters, module._buffers):
        places.update({prefix + key: (table, key) for key in table})
    for name, child in module._modules.items():
        places.update({} if child is None else _places(child, f"{prefix}{name}."))
    return places


def _with_tied(values: dict[str, Any], originals: dict[str, Any]) -> dict[str, Any]:
    """`values`, also under the other names of the tensors that they replace."""
    chosen: dict[int, str] = {}
    for name, value in values.items():
        if originals.get(name) is not None:
            other = chosen.setdefault(id(originals[name]), name)
            if values[other] is not value:
                raise ValueError(
                    f"{_OP}: expected one value for the tied {other!r} and {name!r}, got two; "
                    "pass tie_weights=False to part them"
                )
    return {k: values[chosen[id(x)]] for k, x in originals.items() if id(x) in chosen} | values


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the named parameters and buffers replaced for that call.

    With `tie_weights`, a tensor that has several names is replaced under all of them. With `strict`
    the names must be exactly the module's; otherwise unknown ones are passed over.
    """
    if not isinstance(module, Module):
        raise TypeError(f"{_OP}: expected a Module, got {type(module).__name__}")
    given, places = parameter_and_buffer_dicts, _places(module)
    values, originals = _merged(given), {name: table[key] for name, (table, key) in places.items()}
    values = _with_tied(values, originals) if tie_weights else values
    if strict:
        members = (
            *module.named_parameters("", True, False),
            *module.named_buffers("", True, False),
        )
        names = {name for name, _ in members}
        if names != values.keys():
            raise RuntimeError(
                f"{_OP}: expected the module's names, got {sorted(values.keys() - names)} too many "
                f"and {sorted(names - values.keys())} too few"
            )
    swapped = [(name, *places[name]) for name in values if name in places]
    try:
        for name, table, key in swapped:
            table[key] = values[name]
        args = () if args is None else args if isinstance(args, tuple) else (args,)
        # As a transform, so that no compiled function replays with the module's own tensors.
        with switched(transforms=(*mode.transforms, _OP)):
            result = module(*args, **(kwargs or {}))
        # A buffer that the module has replaced is handed back, as one that it wrote to is.
        changed = {
            name: table[key] for name, table, key in swapped if table[key] is not values[name]
        }
    finally:
        for name, table, key in swapped:
            table[key] = originals[name]
    if changed and isinstance(given, dict):
        given.update({name: value for name, value in changed.items() if name in given})
    return result


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, by name, stacked along a new first axis.

    The parameters are new leaves, which an optimizer can train.
    """
    op = "stack_module_state"
    if not (models := list(models)) or not all(isinstance(each, Module) for each in models):
        raise ValueError(f"{op}: expected one or more modules")
    if len({(type(each), each.training) for each in models}) > 1:
        raise ValueError(f"{op}: expected modules of one class, all training or all evaluating")

    def stacked(tables: list[dict[str, Any]]) -> dict[str, Tensor]:
        if any(table.keys() != tables[0].keys() for table in tables):
            raise ValueError(f"{op}: expected modules with the same parameters and buffers")
        return {
            name: stack([table[name].detach() for table in tables]).requires_grad_(x.requires_grad)
            for name, x in tables[0].items()
        }

    parameters = stacked([dict(each.named_parameters()) for each in models])
    return parameters, stacked([dict(each.named_buffers()) for each in models])


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Take away every batch norm's running statistics, which `vmap` could not update."""
    for module in root.modules():
        if isinstance(module, _BatchNorm):
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
