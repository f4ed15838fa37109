"""What PyTorch calls gradloom's classes and functions, so that it can open a pickled model."""

from __future__ import annotations

import importlib
import re
from functools import cache
from typing import Any

from gradloom.io.pytorch.writer import Global
from gradloom.standin.modules import exists

# The module in `torch.nn.modules` of each layer: the first whose pattern its name has.
_LAYER_MODULES = {
    "adaptive": "^AdaptiveLogSoftmax",
    "loss": "Loss",
    "pooling": "[Pp]ool",
    "dropout": "Dropout",
    "batchnorm": "BatchNorm",
    "instancenorm": "InstanceNorm",
    "normalization": "Norm|LRN",
    "linear": "[Ll]inear$|^Identity",
    "conv": "Conv",
    "padding": "Pad",
    "rnn": "RNN|GRU|LSTM",
    "sparse": "^Embedding",
    "container": "Sequential|List|Dict",
    "module": "^Module$",
    "flatten": "[Ff]latten",
    "fold": "[Ff]old",
    "distance": "Similarity|Distance",
    "channelshuffle": "^ChannelShuffle",
    "pixelshuffle": "^Pixel",
    "transformer": "^Transformer",
    "upsampling": "^Upsampl",
    "activation": "",
}


def _homes(value: Any) -> list[str]:
    """The modules of `torch` that may hold it, the likeliest first."""
    path, name = value.__module__.split(".")[1:], value.__name__
    homes = [".".join(path[:end]) for end in range(len(path), 0, -1)]
    if path[:1] == ["nn"] and path[1:2] != ["utils"]:
        layers = next(each for each, found in _LAYER_MODULES.items() if re.search(found, name))
        homes = [
            "nn.parameter" if re.search("(Parameter|Buffer)$", name) else f"nn.modules.{layers}"
        ]
    elif path[:1] == ["optim"]:
        homes = [f"optim.{name.lower()}", "optim", "optim.lr_scheduler"]
    elif path[:1] not in (["distributions"], ["nn"]):
        homes = []
    return [f"torch.{home}".rstrip(".") for home in (*homes, "nn.functional", "", "utils.data")]


@cache
def pytorch_name(value: Any) -> Global | None:
    """None for one that PyTorch does not have."""
    for home in _homes(value):
        parts = home.split(".")
        parents = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        members = vars(importlib.import_module(home)) if all(map(exists, parents)) else {}
        if members.get(value.__name__) is value:
            return Global(home, value.__name__)
    return None
