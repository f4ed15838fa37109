"""Hooks for every module. They run before a module's own, until their handle is removed."""

from __future__ import annotations

from gradloom.nn.hooks import Function, Hooked
from gradloom.tensor.autograd.handles import RemovableHandle, add_hook

__all__ = [
    "register_module_backward_hook", "register_module_buffer_registration_hook",
    "register_module_forward_hook", "register_module_forward_pre_hook",
    "register_module_full_backward_hook", "register_module_full_backward_pre_hook",
    "register_module_module_registration_hook", "register_module_parameter_registration_hook",
]  # fmt: skip


def register_module_forward_pre_hook(hook: Function) -> RemovableHandle:
    """`Module.register_forward_pre_hook`, for every module."""
    return Hooked._global_hooks.register_forward_pre_hook(hook)


def register_module_forward_hook(
    hook: Function, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`Module.register_forward_hook`, for every module."""
    return Hooked._global_hooks.register_forward_hook(
        hook, with_kwargs=with_kwargs, always_call=always_call
    )


def register_module_full_backward_pre_hook(hook: Function) -> RemovableHandle:
    """`Module.register_full_backward_pre_hook`, for every module."""
    return Hooked._global_hooks.register_full_backward_pre_hook(hook)


def register_module_full_backward_hook(hook: Function) -> RemovableHandle:
    """`Module.register_full_backward_hook`, for every module."""
    return Hooked._global_hooks.register_full_backward_hook(hook)


register_module_backward_hook = register_module_full_backward_hook


def register_module_parameter_registration_hook(hook: Function) -> RemovableHandle:
    """Call `hook(module, name, parameter)` as any module is given one. It may return another."""
    return add_hook(Hooked._registration_hooks["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Function) -> RemovableHandle:
    """Call `hook(module, name, buffer)` as any module is given one. It may return another."""
    return add_hook(Hooked._registration_hooks["_buffers"], hook)


def register_module_module_registration_hook(hook: Function) -> RemovableHandle:
    """Call `hook(module, name, child)` as any module is given one. It may return another."""
    return add_hook(Hooked._registration_hooks["_modules"], hook)
