"""A module's `state_dict`, and loading one: each module handles its own entries."""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradloom.nn.hooks import Function, hook_table
from gradloom.nn.members import Members
from gradloom.nn.parameter import Parameter, marked_like
from gradloom.tensor.autograd.handles import RemovableHandle, add_hook
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.exchange import adopted, from_numpy

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class WrappedHook:
    """Gives a hook its module as first argument, if asked to, without keeping the module alive."""

    def __init__(self, hook: Function, module: Stateful | None = None) -> None:
        self.__setstate__({"hook": hook, "module": module})

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args) if self.module is None else self.hook(self.module(), *args)

    def __getstate__(self) -> dict[str, Any]:
        return {"hook": self.hook, "module": self.module and self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.hook, self.with_module = state["hook"], state.get("module") is not None
        self.module = weakref.ref(state["module"]) if self.with_module else None


class Stateful(Members):
    """The part of `Module` that saves and loads."""

    # Saved in a `state_dict`'s `_metadata`, so that `_load_from_state_dict` can convert old ones.
    _version = 1
    # Whether `load_state_dict(assign=True)` gives tied parameters one replacement.
    _assign_keeps_ties = True
    _state_dict_pre_hooks = hook_table()
    _state_dict_hooks = hook_table()
    _load_state_dict_pre_hooks = hook_table()
    _load_state_dict_post_hooks = hook_table()

    def get_extra_state(self) -> Any:
        """Override this and `set_extra_state` to keep any value in the `state_dict`."""
        raise RuntimeError(f"{type(self).__name__} defines no get_extra_state()")

    def set_extra_state(self, state: Any) -> None:
        raise RuntimeError(f"{type(self).__name__} defines no set_extra_state()")

    def register_state_dict_pre_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before the module's state is collected."""
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` after. It may edit the dict."""
        return add_hook(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata, strict, missing_keys,
        unexpected_keys, error_msgs)` before the module loads. It may edit them.
        """
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Function, with_module: bool = False
    ) -> RemovableHandle:
        wrapped = WrappedHook(hook, self if with_module else None)
        return add_hook(self._load_state_dict_pre_hooks, wrapped)

    def register_load_state_dict_post_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` once it has loaded. It may edit both lists."""
        return add_hook(self._load_state_dict_post_hooks, hook)

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and persistent buffers by name. The tensors alias the module's own."""
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        getattr(destination, "_metadata", {})[prefix[:-1]] = metadata
        for hook in _hooks(self, "_state_dict_pre_hooks"):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                path = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=path, keep_vars=keep_vars)
        for hook in _hooks(self, "_state_dict_hooks"):
            if (changed := hook(self, destination, prefix, metadata)) is not None:
                destination = changed
        return destination

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in _own_tensors(self).items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy in tensors or NumPy arrays by name.

        If any does not fit, nothing changes, unless a hook or an override of yours takes part.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict, got {type(state_dict).__name__}")
        loading = _Loading(_loads_plainly(self), getattr(state_dict, "_metadata", None), assign)
        loading.visit(self, OrderedDict(state_dict), "")
        problems = [
            f"{kind} key(s) in state_dict: {', '.join(map(repr, found))}"
            for kind, found in zip(("Missing", "Unexpected"), loading.keys)
            if strict and found
        ]
        if problems := problems + loading.errors:
            files = sorted({getattr(x, "_loaded_from", "") for x in state_dict.values()} - {""})
            source = f" in {', '.join(map(repr, files))}" if files else ""
            outcome = "is unchanged" if loading.is_staged else "may be partly loaded"
            heading = f"load_state_dict: {type(self).__name__} {outcome}, because{source}"
            raise RuntimeError("\n  ".join([heading, *problems]))
        for change in loading.staged:
            change()
        return loading.keys

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own entries, and add what is amiss to the three lists."""
        reports = missing_keys, unexpected_keys, error_msgs
        for hook in _hooks(self, "_load_state_dict_pre_hooks"):
            hook(state_dict, prefix, local_metadata, strict, *reports)
        loading = getattr(local_metadata, "loading", None) or _Loading()
        assign = local_metadata.get("assign_to_params_buffers", False)
        targets: dict[str, Any] = _own_tensors(self)
        if type(self).set_extra_state is not Stateful.set_extra_state:
            targets[EXTRA_STATE] = None
        for name, target in targets.items():
            if (key := prefix + name) not in state_dict:
                missing_keys += [key] if strict else []
            elif hasattr(target, "materialize"):
                # It is lazy, and so is what was saved: otherwise a hook has given it its shape.
                continue
            elif target is None:
                loading.change(partial(self.set_extra_state, state_dict[key]))
            elif isinstance(value := _fitted(key, state_dict[key], target, assign), str):
                error_msgs.append(value)
            elif assign:
                loading.change(partial(loading.replace, self, name, target, value))
            else:
                # A clone, because the value may alias a tensor that is loaded before this one.
                loading.change(partial(target.detach().copy_, value.detach().clone()))
        for key in state_dict if strict else ():
            if str(key).startswith(prefix):
                name, dot, _ = str(key)[len(prefix) :].partition(".")
                unexpected_keys += [] if name in (self._modules if dot else targets) else [key]


def _hooks(module: Stateful, table: str) -> list[Function]:
    return list(vars(module).get(table, {}).values())


def _own_tensors(module: Stateful) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def _loads_plainly(module: Stateful) -> bool:
    """Whether only our code takes part. Another's may look at what has been loaded so far."""
    hooks = _hooks(module, "_load_state_dict_pre_hooks")
    functions = [module._load_from_state_dict, *(getattr(each, "hook", each) for each in hooks)]
    functions = [each.func if isinstance(each, partial) else each for each in functions]
    return (
        all(str(getattr(each, "__module__", "")).startswith("gradloom.") for each in functions)
        and not _hooks(module, "_load_state_dict_post_hooks")
        and all(child is None or _loads_plainly(child) for child in module._modules.values())
    )


def _fitted(key: str, value: Any, target: Tensor, assign: bool) -> Tensor | str:
    """`value` as a tensor that can take the place of `target`, or why it cannot."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            value = from_numpy(np.asarray(value))
        value = adopted("load_state_dict", value)
    except (TypeError, ValueError, RuntimeError) as error:
        return f"{key}: {error}"
    if not isinstance(value, Tensor):
        return f"{key}: expected a Tensor or a NumPy array, got {type(value).__name__}"
    if value.shape == (1,) and not target.ndim:
        value = value[0]
    if value.shape != target.shape:
        shapes = f"expected shape {list(target.shape)}, got {list(value.shape)}"
        return f"{key}: size mismatch: {shapes}"
    if assign and target.requires_grad and not value.dtype.is_inexact:
        return f"{key}: a parameter that requires grad needs a floating type, got {value.dtype}"
    if not assign and value.is_meta and not target.is_meta:
        return f"{key}: expected values, got a tensor on the meta device"
    return value


class _Metadata(dict[str, Any]):
    """One module's `local_metadata`. It carries the load in progress past any override."""

    loading: _Loading


class _Loading:
    """One call of `load_state_dict`. If it is staged, changes wait until all has been checked."""

    def __init__(self, is_staged: bool = False, metadata: Any = None, assign: bool = False) -> None:
        self.is_staged, self.metadata, self.assign = is_staged, metadata or {}, assign
        self.keys, self.errors = IncompatibleKeys([], []), list[str]()
        self.staged: list[Callable[[], object]] = []
        self.replacements: dict[Tensor, Tensor] = {}

    def change(self, action: Callable[[], object]) -> None:
        if self.is_staged:
            self.staged.append(action)
        else:
            action()

    def replace(self, module: Stateful, name: str, target: Tensor, value: Tensor) -> None:
        if isinstance(target, Parameter):
            parameter = value if isinstance(value, Parameter) else Parameter(value, False)
            value = marked_like(parameter, target).requires_grad_(target.requires_grad)
        if module._assign_keeps_ties:
            value = self.replacements.setdefault(target, value)
        setattr(module, name, value)

    def visit(self, module: Stateful, state: dict[str, Any], prefix: str) -> None:
        metadata = _Metadata(self.metadata.get(prefix[:-1], {}))
        metadata.loading = self
        if self.assign:
            metadata["assign_to_params_buffers"] = True
        module._load_from_state_dict(state, prefix, metadata, True, *self.keys, self.errors)
        by_child = defaultdict[str, dict[str, Any]](dict)
        for key, value in state.items():
            if str(key).startswith(prefix):
                by_child[str(key)[len(prefix) :].partition(".")[0]][key] = value
        for name, child in list(module._modules.items()):
            if child is not None:
                self.visit(child, state if "." in name else by_child[name], f"{prefix}{name}.")
        for hook in _hooks(module, "_load_state_dict_post_hooks"):
            hook(module, self.keys)
