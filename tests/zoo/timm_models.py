"""One small model of each of timm's families."""

import re

import numpy as np
import timm

# Words in the names of small models, the surest first.
SMALL = (
    "^test_", "zepto|atto", "femto|pico", "nano|micro", "xxs|xxt",
    r"_0[0-5]\d?$|_0p5|_x0_|b0|a0|_m0", "tiny|_ti|_t$|_t_|t0", "xs",
    r"1[018]\D*$|_s0|_s1|f0|p0|_0$", "small|_s$|_s_|lite|mini", r"(26|32|34|50|53)\D*$",
    "base|_m$|_b$|_b_", "",
)  # fmt: skip


def names():
    return sorted(timm.list_modules())


def recipes(family):
    models = timm.list_models(module=family)
    ranked = dict.fromkeys(name for word in SMALL for name in models if re.search(word, name))
    for name in list(ranked)[:3]:
        yield {"model_name": name, "img_size": 64}
        yield {"model_name": name}


def build(family, recipe):
    model = timm.create_model(**recipe, num_classes=10)
    model.chosen_size = recipe.get("img_size")
    return model


def first_that_runs(model, run):
    for size in model.chosen_size or 96, model.pretrained_cfg["input_size"][-1]:
        inputs = {"x": np.random.default_rng(0).standard_normal((2, 3, size, size), np.float32)}
        try:
            return inputs, run(inputs)
        except (AssertionError, RuntimeError) as error:
            problem = error
    raise problem
