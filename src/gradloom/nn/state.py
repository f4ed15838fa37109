"""Loading a module's state: everything is checked before anything changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradloom.nn.parameter import Parameter, marked_like
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.exchange import adopted, from_numpy

if TYPE_CHECKING:
    from gradloom.nn.module import Module

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def own_state(module: Module) -> Iterator[tuple[str, Tensor]]:
    """The module's persistent tensors, without those of its children."""
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def _staged(value: Any, target: Tensor, assign: bool) -> Tensor:
    if isinstance(value, np.ndarray | np.generic):
        value = from_numpy(np.asarray(value))
    if not isinstance(value := adopted("load_state_dict", value), Tensor):
        raise TypeError(f"expected a Tensor or a NumPy array, got {type(value).__name__}")
    if value.shape != target.shape:
        raise ValueError(
            f"size mismatch: expected shape {list(target.shape)}, got {list(value.shape)}"
        )
    if not assign:
        # A copy, because the value may alias a tensor that is loaded before this one.
        return value.detach().clone()
    if not isinstance(target, Parameter):
        return value
    return marked_like(Parameter(value, target.requires_grad), target)


def load(root: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: expected a dict, got {type(state).__name__}")
    places: dict[str, tuple[Module, str]] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        names = [name for name, _ in own_state(module)]
        for name in names + [EXTRA_STATE] * hasattr(type(module), "set_extra_state"):
            places[f"{path}.{name}" if path else name] = module, name
    keys = IncompatibleKeys(
        [key for key in places if key not in state], [key for key in state if key not in places]
    )
    problems = [
        f"{kind} key(s) in state_dict: {', '.join(map(repr, found))}"
        for kind, found in zip(("Missing", "Unexpected"), keys)
        if strict and found
    ]
    changes: list[tuple[Module, str, Tensor | None, Any]] = []
    for key, (module, name) in places.items():
        if key in state and name == EXTRA_STATE:
            changes.append((module, name, None, state[key]))
        elif key in state:
            target = getattr(module, name)
            try:
                changes.append((module, name, target, _staged(state[key], target, assign)))
            except (TypeError, ValueError, RuntimeError) as error:
                problems.append(f"{key}: {error}")
    if problems:
        files = sorted({getattr(value, "_loaded_from", "") for value in state.values()} - {""})
        source = f" in {', '.join(map(repr, files))}" if files else ""
        heading = f"load_state_dict: {type(root).__name__} is unchanged, because{source}"
        raise RuntimeError("\n  ".join([heading, *problems]))
    # Tied parameters stay tied when they are replaced.
    replacements: dict[Tensor, Tensor] = {}
    for module, name, target, value in changes:
        if target is None:
            module.set_extra_state(value)
        elif assign:
            setattr(module, name, replacements.setdefault(target, value))
        else:
            target.detach().copy_(value)
    return keys
