"""PyTorch's private names that libraries import all the same, and ours for them."""

from typing import Any

import gradloom as gl
from gradloom.nn import (
    convolution,
    dropout,
    linear,
    losses,
    norms,
    padding,
    pooling,
    recurrent,
    sizes,
    state,
    transformer,
    uninitialized,
)
from gradloom.nn.utils import rescaling
from gradloom.optim import hooks, lr_scheduler, optimizer
from gradloom.standin import accelerator
from gradloom.tensor.ops import rejection
from gradloom.tensor.ops.conversion import device_and_type, device_named
from gradloom.tensor.ops.layers.losses import reduction_from_flags


def parse_to(
    *targets: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> tuple[Any, ...]:
    non_blocking = non_blocking or any(target is True for target in targets)
    return *device_and_type(targets, device, dtype), non_blocking, memory_format


NATIVE = {"_get_accelerator": accelerator.chosen}
NATIVE_LAYERS = {"_parse_to": parse_to}
UTILITIES = {
    "_element_size": lambda dtype: dtype.itemsize,
    "_flatten_dense_tensors": lambda tensors: gl.cat([x.reshape(-1) for x in tensors]),
    "_unflatten_dense_tensors": lambda flat, tensors: tuple(
        part.view_as(x) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors)
    ),
    "_get_device_index": lambda device, **options: device_named(device).index or 0,
}


def legacy_get_string(
    size_average: bool | None, reduce: bool | None, emit_warning: bool = True
) -> str:
    return reduction_from_flags(size_average, reduce)


_REDUCTIONS = "none", "mean", "sum"
REDUCTION = {
    "get_enum": _REDUCTIONS.index,
    "legacy_get_string": legacy_get_string,
    "legacy_get_enum": lambda *args, **options: _REDUCTIONS.index(
        legacy_get_string(*args, **options)
    ),
}
OLDER_CLIPPING = {"clip_grad_norm": gl.nn.utils.clip_grad_norm_}
TOP_LEVEL = {
    "_assert": gl._assert,
    "_assert_async": gl._assert_async,
    "_sample_dirichlet": rejection.dirichlet,
    "_shape_as_tensor": lambda input: gl.tensor(input.shape, dtype=gl.int64, device="cpu"),
    "_standard_gamma": rejection.standard_gamma,
    "_weight_norm": rescaling.with_norm,
    "norm_except_dim": rescaling.norm_except_dim,
}
TENSOR = {"Tensor": gl.Tensor}
FUNCTIONAL = {"F": gl.nn.functional}
GRAD_MODES = {
    name: getattr(gl, name)
    for name in ("enable_grad", "inference_mode", "no_grad", "set_grad_enabled")
}
LAYERS = {
    **{
        name: kind
        for module in (convolution, linear, losses, norms, padding, pooling, recurrent)
        for name, kind in vars(module).items()
        if isinstance(kind, type) and kind.__module__ == module.__name__
    },
    "_DropoutNd": dropout._Dropout,
    "_NormBase": norms._ChannelNorm,
    "_get_activation_fn": transformer.activation_named,
    "_get_clones": transformer.copies_of,
    "LazyModuleMixin": uninitialized.LazyModuleMixin,
}
SIZES = {
    "_ntuple": sizes.tuple_maker,
    "_reverse_repeat_tuple": sizes.reversed_and_repeated,
    **{
        name: sizes.tuple_maker(n, name)
        for n, name in enumerate(("_single", "_pair", "_triple", "_quadruple"), 1)
    },
}
SIZE_TYPES = {
    f"_{kind}_{count}_{end}": number | tuple[number, ...]  # type: ignore[valid-type]
    for kind, number in (("size", int), ("ratio", float))
    for count in ("any", 1, 2, 3, 4, 5, 6)
    for end in ("t", "opt_t")
}
MODULE = {
    "_IncompatibleKeys": state.IncompatibleKeys,
    "_WrappedHook": state.WrappedHook,
    "_EXTRA_STATE_KEY_SUFFIX": state.EXTRA_STATE,
}
OPTIMIZER = {
    "required": optimizer.required,
    **dict.fromkeys(("ParamsT", "_params_t"), optimizer.Params),
    "register_optimizer_step_pre_hook": hooks.register_optimizer_step_pre_hook,
    "register_optimizer_step_post_hook": hooks.register_optimizer_step_post_hook,
    "_default_to_fused_or_foreach": lambda *args, **options: (False, False),
    "_get_capturable_supported_devices": lambda supports_xla=True: ["cuda"],
}
SCHEDULER = {"_LRScheduler": lr_scheduler.LRScheduler}
