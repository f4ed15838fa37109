"""PyTorch's private names that libraries import all the same, and ours for them."""

from gradloom.nn import state
from gradloom.optim import hooks, lr_scheduler, optimizer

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
