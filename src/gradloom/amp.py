"""Mixed precision."""

from gradloom.optim.scaler import GradScaler
from gradloom.tensor.ops.mixed_precision import autocast

__all__ = ["GradScaler", "autocast"]
