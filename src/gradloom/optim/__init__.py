"""Optimizers and learning-rate schedules."""

from gradloom.optim import lr_scheduler
from gradloom.optim.adam import Adam, AdamW
from gradloom.optim.adaptive import Adadelta, Adagrad, RMSprop
from gradloom.optim.lbfgs import LBFGS
from gradloom.optim.muon import Muon
from gradloom.optim.optimizer import Optimizer
from gradloom.optim.sgd import SGD

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
]
