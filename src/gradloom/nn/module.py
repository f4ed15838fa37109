"""The base of every layer and model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType, bfloat16, float16, float32, float64
from gradloom.nn import printing, state
from gradloom.nn.hooks import Hook, call_with_hooks
from gradloom.nn.members import Members, unless_member
from gradloom.nn.parameter import Parameter
from gradloom.tensor.autograd.methods import RemovableHandle
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import DTypeError, Tensor
from gradloom.tensor.mode import switched
from gradloom.tensor.ops.creation import empty_like

__all__ = ["Module"]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _is_bias(path: str) -> bool:
    names = [name for name in path.split(".") if not name.isdecimal()]
    return bool(names) and "bias" in names[-1]


class Module(Members):
    """A layer or a model. Assign parameters and other modules in `__init__`; define `forward`."""

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no forward()")

    forward: Callable[..., Any] = _no_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._module_hooks:
            return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        tables = (
            "_parameters",
            "_buffers",
            "_modules",
            "_module_hooks",
            "_non_persistent_buffers_set",
        )
        vars(copy).update(vars(self), **{table: vars(self)[table].copy() for table in tables})
        return copy

    def add_module(self, name: str, module: Module | None) -> None:
        self._register_member("_modules", name, module)

    register_module = add_module

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen = set()
        for name, child in list(self._modules.items()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all those under it, parents first."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in list(self._modules.items()):
            if child is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named_members(self, table: str, prefix: str, recurse: bool, unique: bool) -> Iterator[Any]:
        seen = set()
        for path, owner in (
            self.named_modules(None, prefix, unique) if recurse else [(prefix, self)]
        ):
            for name, tensor in list(vars(owner)[table].items()):
                if tensor is not None and not (unique and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield _joined(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter and its dotted name. A tied one comes once, under its first name."""
        return self._named_members("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    @unless_member
    def weights(self) -> dict[str, Parameter]:
        """By name, every parameter that is not among `biases()`."""
        return {name: each for name, each in self.named_parameters() if not _is_bias(name)}

    @unless_member
    def biases(self) -> dict[str, Parameter]:
        """By name, the parameters with "bias" in their own name: `fc.bias`, `rnn.bias_hh_l0`."""
        return {name: each for name, each in self.named_parameters() if _is_bias(name)}

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named_members("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _member_at(self, table: str, target: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if name not in getattr(owner, table):
            raise AttributeError(f"{type(owner).__name__} has no {table[1:-1]} {name!r}")
        return getattr(owner, name)

    def get_submodule(self, target: str) -> Module:
        return self._member_at("_modules", target) if target else self

    def get_parameter(self, target: str) -> Parameter:
        return self._member_at("_parameters", target)

    def get_buffer(self, target: str) -> Tensor:
        return self._member_at("_buffers", target)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Training

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train: expected True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().zero_()

    # Hooks

    def _add_module_hook(self, hook: Hook, prepend: bool) -> RemovableHandle:
        if not callable(hook.function):
            raise TypeError(f"hook: expected a function, got {type(hook.function).__name__}")
        handle = RemovableHandle(hooks := self._module_hooks)
        hooks[handle] = hook
        for other in list(hooks)[:-1] if prepend else ():
            hooks[other] = hooks.pop(other)
        return handle

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return new arguments."""
        return self._add_module_hook(Hook("before_forward", hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return a new output."""
        return self._add_module_hook(Hook("after_forward", hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_output)` in backward. It may return a new `grad_output`."""
        return self._add_module_hook(Hook("before_backward", hook), prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return a new `grad_input`."""
        return self._add_module_hook(Hook("after_backward", hook), prepend)

    # State

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and persistent buffers by name. The tensors alias the module's own."""
        destination = OrderedDict() if destination is None else destination
        for name, tensor in state.own_state(self):
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + state.EXTRA_STATE] = self.get_extra_state()
        for name, child in self._modules.items():
            if child is not None:
                path = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=path, keep_vars=keep_vars)
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Copy in tensors or NumPy arrays by name. If any does not fit, nothing changes."""
        return state.load(self, state_dict, strict, assign)

    # Types and devices

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:
        """Convert every tensor. Parameters keep their identity, so optimizers still know them."""
        with switched(grad_enabled=False):
            new = {old: fn(old) for old in (*self.parameters(), *self.buffers())}
            if any(tensor is not old for old, tensor in new.items()):
                refuse_replay("this changes the type or device of a module; do it outside")
            for parameter in self.parameters():
                if new[parameter] is not parameter:
                    parameter.data = new[parameter]
                    parameter.grad = None if parameter.grad is None else fn(parameter.grad)
        for module in self.modules():
            for name, buffer in list(module._buffers.items()):
                if buffer is not None:
                    module._store_member("_buffers", name, new[buffer])
        return self

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Move to `device` with uninitialised tensors: the way off the meta device."""
        own = {*self.parameters(recurse), *self.buffers(recurse)}
        own.update(each.grad for each in self.parameters(recurse) if each.grad is not None)
        return self._apply(lambda x: empty_like(x, device=device) if x in own else x)

    def to(
        self,
        *targets: Any,
        device: Any = None,
        dtype: Any = None,
        non_blocking: bool = False,
        memory_format: Any = None,
    ) -> Self:
        """Move to a device, a floating type or both, in place. Integer buffers keep their type.

        `memory_format` is a hint: kernels arrange weights as they need them.
        """
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = target.device, target.dtype
            elif isinstance(target, DType):
                dtype = target
            elif target is not None and not isinstance(target, bool):
                device = target
        if dtype is not None and not (isinstance(dtype, DType) and dtype.is_floating_point):
            raise DTypeError(f"Module.to: expected a floating type, got {dtype}")
        device = None if device is None else Device(device)
        return self._apply(
            lambda tensor: tensor.to(
                device=device, dtype=dtype if tensor.is_floating_point() else None
            )
        )

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to(Device("cuda", device) if isinstance(device, int | None) else device)

    def double(self) -> Self:
        return self.to(float64)

    def float(self) -> Self:
        return self.to(float32)

    def half(self) -> Self:
        return self.to(float16)

    def bfloat16(self) -> Self:
        return self.to(bfloat16)

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the parentheses."""
        return ""

    def __repr__(self) -> str:
        return printing.as_text(self)

    def _repr_html_(self) -> str | None:
        # A notebook falls back on `repr`, which is what a class with its own has asked for.
        return printing.as_html(self) if type(self).__repr__ is Module.__repr__ else None
