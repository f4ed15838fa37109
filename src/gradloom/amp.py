"""Mixed precision."""

from gradloom.optim.scaler import GradScaler
from gradloom.tensor.ops.mixed_precision import (
    autocast,
    custom_bwd,
    custom_fwd,
    is_autocast_available,
)

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]
