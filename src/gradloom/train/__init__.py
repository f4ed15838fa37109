"""A training loop for any model and loss, with validation, checkpoints and exact resume."""

from gradloom.train.directory import CheckpointError
from gradloom.train.stopping import EarlyStopping
from gradloom.train.trainer import Trainer

__all__ = ["CheckpointError", "EarlyStopping", "Trainer"]
