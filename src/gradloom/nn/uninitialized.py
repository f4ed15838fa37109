"""Modules whose tensors get their shape from the first input, or their values from a file."""

from __future__ import annotations

from typing import Any, ClassVar

from gradloom.graph.dtypes import DType
from gradloom.nn.module import Module
from gradloom.nn.parameter import Parameter, new_parameter
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.mode import eagerly
from gradloom.tensor.overriding import plain_torch_function

__all__ = ["UninitializedBuffer", "UninitializedParameter"]

_NEED_NO_VALUES = {
    *("to", "cpu", "cuda", "type", "half", "bfloat16", "float", "double", "empty_like"),
    *("requires_grad_", "share_memory_", "is_complex", "register_hook"),
}


class UninitializedTensorMixin(Tensor):
    """A tensor with a type and a device, and no shape until `materialize`."""

    __slots__ = ()
    cls_to_become: ClassVar[type[Tensor]]

    def __new__(cls, requires_grad: bool, device: Any, dtype: DType | None) -> Any:
        nothing = new_parameter(cls.__name__, (0,), device, dtype)
        return wrap(nothing._cell, nothing._spec, 0, cls).requires_grad_(requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def materialize(self, shape: Any, device: Any = None, dtype: DType | None = None) -> None:
        """Become an ordinary tensor of `shape`, with uninitialised values."""
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        value = new_parameter("materialize", shape, device or self.device, dtype or self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        self.data = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _NEED_NO_VALUES:
            cls._refuse()
        return plain_torch_function(func, types, args, kwargs)

    @classmethod
    def _refuse(cls) -> Any:
        raise ValueError(f"{cls.__name__}: has no shape or values yet; call its module once first")

    @property
    def shape(self) -> Any:
        return self._refuse()

    def numel(self) -> int:
        return self._refuse()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.requires_grad, self.device, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return type(self)(self.requires_grad, self.device, self.dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):  # type: ignore[misc]
    """A parameter that has no shape until `materialize(shape)`."""

    __slots__ = ()
    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Any:
        return super().__new__(cls, requires_grad, device, dtype)


class UninitializedBuffer(UninitializedTensorMixin):
    """A buffer that has no shape until `materialize(shape)`."""

    __slots__ = ()
    cls_to_become = Tensor

    def __new__(cls, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> Any:
        return super().__new__(cls, requires_grad, device, dtype)


def is_lazy(param: Any) -> bool:
    return isinstance(param, UninitializedTensorMixin)


class LazyModuleMixin:
    """Comes before a module's class among the bases of one that defines `initialize_parameters`.

    That gets the first call's arguments and materializes the tensors. The module then turns into
    `cls_to_become`, if there is one.
    """

    cls_to_become: ClassVar[type | None] = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._load_hook = self.register_load_state_dict_pre_hook(_take_saved_shapes)
        self._initialize_hook = self.register_forward_pre_hook(_initialize, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} defines no initialize_parameters()")

    def has_uninitialized_params(self: Any) -> bool:
        return any(map(is_lazy, (self._parameters | self._buffers).values()))

    def _store_member(self: Any, table: str, name: str, value: Any) -> None:
        if is_lazy(old := self._buffers.get(name)) and type(value) is Tensor and not value.numel():
            # It has been converted, and stays lazy.
            old.data = value
        else:
            super()._store_member(table, name, value)  # type: ignore[misc]

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        Module._save_to_state_dict(self, own := dict[str, Any](), prefix, True)
        for key, x in own.items():
            is_kept = keep_vars or is_lazy(x) or not isinstance(x, Tensor)
            destination[key] = x if is_kept else x.detach()


def _take_saved_shapes(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, tensor in (module._parameters | module._buffers).items():
        if (
            is_lazy(tensor)
            and (saved := state.get(prefix + name)) is not None
            and not is_lazy(saved)
        ):
            tensor.materialize(saved.shape)


def _initialize(module: Any, args: Any, kwargs: Any) -> None:
    refuse_replay("a lazy module makes its parameters in its first call; make that one outside")
    with eagerly():
        module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"{type(module).__name__}: initialize_parameters left a tensor lazy")
    for name in "_load_hook", "_initialize_hook":
        vars(module).pop(name).remove()
    object.__setattr__(module, "__class__", module.cls_to_become or type(module))


def skip_init(module_cls: type[Module], *args: Any, device: Any = "cpu", **kwargs: Any) -> Module:
    """`module_cls(*args, **kwargs)` with uninitialised tensors. The class must take `device`."""
    return module_cls(*args, device="meta", **kwargs).to_empty(device=device)
