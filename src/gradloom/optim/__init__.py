"""Optimizers and learning-rate schedules."""

from gradloom.optim import lr_scheduler
from gradloom.optim.adam import Adam, AdamW
from gradloom.optim.adaptive import Adadelta, Adagrad, RMSprop
from gradloom.optim.optimizer import Optimizer
from gradloom.optim.sgd import SGD

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
