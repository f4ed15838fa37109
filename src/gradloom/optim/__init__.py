"""Optimizers and learning-rate schedules."""

from gradloom.optim import lr_scheduler, swa_utils
from gradloom.optim.adafactor import Adafactor
from gradloom.optim.adam import Adam, AdamW
from gradloom.optim.adaptive import Adadelta, Adagrad, RMSprop
from gradloom.optim.lbfgs import LBFGS
from gradloom.optim.muon import Muon
from gradloom.optim.optimizer import Optimizer
from gradloom.optim.sgd import ASGD, SGD, Rprop
from gradloom.optim.variants import Adamax, NAdam, RAdam, SparseAdam

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lr_scheduler",
    "swa_utils",
]
