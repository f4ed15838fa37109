"""Learning-rate schedules. Step them between calls of a compiled function, not inside it."""

from gradloom.optim.lr_scheduler.base import LRScheduler, SequentialLR
from gradloom.optim.lr_scheduler.cycles import CosineAnnealingWarmRestarts, OneCycleLR
from gradloom.optim.lr_scheduler.factors import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    StepLR,
    WarmupCosineLR,
)
from gradloom.optim.lr_scheduler.plateau import ReduceLROnPlateau

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
    "WarmupCosineLR",
]

# The older name, which many subclasses still use.
_LRScheduler = LRScheduler
