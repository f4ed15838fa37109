"""The base model of each of transformers' architectures, shrunk by the names of its settings."""

import contextlib
import copy
import inspect
import itertools
import re

import numpy as np
import transformers
import transformers.modeling_utils
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

VOCABULARY, LENGTH = 512, 16
LAYERS = r"^(\w*num_\w*layers|n_layers?|\w*coder_layers|depth|layers|num_blocks)$"
HEADS = r"(attention_heads|^num_heads|^n_heads?|key_value_heads|num_kv_heads)$"
WIDTHS = (
    r"(hidden_size|^d_model|^n_embd|^embed_dim|^hidden_dim|^dim|^emb_dim|^d_embed|embedding_size"
    r"|embed_proj_dim|^output_dim|^out_dim)$"
)
INNER_WIDTHS = (
    r"(intermediate_size\w*|ffn_dim|^d_ff|^mlp_dim|^d_inner|feedforward\w*|linear_units)$"
)
EXPERTS = r"^(num_local_experts|n_routed_experts|\w*num_experts)$"
# The most that these may be.
LIMITS = {
    r"vocab_size(_per_layer_input|_base)?$": VOCABULARY,
    INNER_WIDTHS: 96,
    EXPERTS: 8,
    r"^(num_experts_per_tok\w*|moe_k|moe_topk|top_k_experts)$": 2,
    r"^(n_group|topk_group)$": 1,
    r"^(num_kv_shared_layers|num_nextn_predict_layers)$": 0,
    r"^first_k_dense_replace$": 1,
    r"lora_rank$": 32,
    r"chunk_size$": 64,
}
# What these are taken to be where they have no default.
UNSET = {
    "pad_token_id": 0,
    "vocab_size": 99,
    "prediction_length": 4,
    "vocabulary_map": {},
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}


def names():
    return sorted(MODEL_MAPPING_NAMES)


def shrunk(settings, width, layers, small_images, ids):
    """`width` is None to keep the widths, or 0 to keep those of a head and have two heads."""
    old, new = settings, dict(settings)
    numbers = {k: v for k, v in old.items() if type(v) is int and isinstance(k, str)}
    heads = next((v for k, v in numbers.items() if re.search(HEADS, k) and v), None)
    for key, value in numbers.items():
        if re.search(r"token_(id|index)$|padding_idx", key) and value >= VOCABULARY:
            new[key] = ids.setdefault(value, VOCABULARY - 1 - len(ids))
        elif re.search(LAYERS, key) and layers and value > layers and "shared" not in key:
            new[key] = layers
            for name, entries in old.items():
                if isinstance(entries, list) and len(entries) == value:
                    kinds = [x for n, x in enumerate(entries) if x not in entries[:n]]
                    new[name] = (kinds * layers)[:layers]
        elif width is not None and re.search(HEADS, key) and heads:
            is_grouped = value < old.get("num_attention_heads", 0)
            new[key] = min(value, (4 if width else 2) // (1 + is_grouped))
        elif width is not None and re.search(WIDTHS, key):
            new[key] = min(value, width or 256)
        elif width and key in ("head_dim", "d_kv", "d_head", "rotary_dim", "kv_channels"):
            new[key] = min(value, width // 4) if "qk_rope_head_dim" not in old else value
        elif width is not None and re.search(r"^(mamba_d_head|mamba_n_heads)$", key):
            new[key] = (
                16 if key == "mamba_d_head" else (width or 256) * old.get("mamba_expand", 2) // 16
            )
        elif small_images and key == "image_size" and type(old.get("patch_size")) is int:
            new[key] = min(value, 4 * old["patch_size"] * (8 if "depths" in old else 1))
        for pattern, limit in LIMITS.items():
            new[key] = min(value, limit) if re.search(pattern, key) else new[key]
    for key, value in old.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            new[key] = shrunk(value, width, layers, small_images, ids)
        elif key == "depths" and isinstance(value, list | tuple) and "model_type" in old:
            new[key] = [min(depth, 2) for depth in value]
        elif key == "eos_token_id" and isinstance(value, list):
            new[key] = [min(each, VOCABULARY - 1) for each in value]
        elif key in ("out_indices", "out_features", "stage_names") and new != old and layers:
            new[key] = value if "depths" in old or "num_hidden_layers" not in old else None
    if layers and isinstance(changes := new.get("per_layer_config"), dict):
        new["per_layer_config"] = {k: v for k, v in changes.items() if int(k) < layers}
    return new | {key: value for key, value in UNSET.items() if new.get(key, 0) is None}


def recipes(name):
    with contextlib.suppress(Exception):
        settings = transformers.CONFIG_MAPPING[name]().to_dict()
        for width, layers, small_images in (
            *((64, 2, True), (0, 2, True), (64, 0, False), (0, 0, False)),
            *((None, 2, False), (None, 0, False)),
        ):
            yield shrunk(settings, width, layers, small_images, {})
        yield settings


def build(name, recipe):
    kind = MODEL_MAPPING_NAMES[name]
    kind = getattr(transformers, kind if isinstance(kind, str) else kind[0])
    return kind._from_config(transformers.CONFIG_MAPPING[name].from_dict(copy.deepcopy(recipe)))


def setting(config, names, default=None):
    """The first of `names` that the configuration, or one inside it, has."""
    parts = [config, *(x for x in vars(config).values() if hasattr(x, "model_type"))]
    found = (getattr(part, name, None) for name in names.split() for part in parts)
    return next((each for each in found if each is not None), default)


def choices(config):
    """For each kind of input, the ways to give it."""
    generator = np.random.default_rng(0)

    def floats(*shape):
        return generator.standard_normal(shape, np.float32)

    def pair(size):
        return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)

    ids = generator.integers(4, max(min(setting(config, "vocab_size", 99), 99), 5), (2, LENGTH))
    mask = np.arange(LENGTH) < np.array([[LENGTH], [LENGTH - 3]])
    size = setting(config, "image_size", 128)
    size = pair(size if isinstance(size, int | list | tuple) else 128)
    colours, frames = setting(config, "num_channels", 3), setting(config, "num_frames", 2)
    patch = setting(config, "patch_size", 14)
    patch = colours * setting(config, "temporal_patch_size", 1) * int(np.prod(pair(patch)))
    bins = setting(config, "num_mel_bins feature_projection_input_dim input_dim feature_size", 80)
    times = min(2 * setting(config, "max_source_positions", 50), 3000)
    series = (2, setting(config, "context_length", 64), setting(config, "num_input_channels", 1))
    text = {"input_ids": ids, "attention_mask": mask.astype(int), "decoder_input_ids": ids[:, :7]}
    text |= {"bbox": np.sort(generator.integers(0, 99, (2, LENGTH, 4)))}
    grid = np.array([[1, 4, 4]] * 2)
    images = [
        {"pixel_values": floats(2, colours, *size), "image_sizes": np.array([size] * 2)},
        {"pixel_values": floats(32, patch), "image_grid_thw": grid, "grid_thw": grid},
        {"hidden_states": floats(32, patch), "grid_thw": grid},
        {"pixel_values": floats(1, frames, colours, *size)},
        {"pixel_values_videos": floats(1, frames, colours, *size)},
    ]
    others = [
        {"input_values": floats(2, 4000)},
        {"input_values": floats(2, 1, 4000)},
        {"input_values": floats(2, setting(config, "max_length", 100), bins)},
        {"input_features": floats(2, bins, times)},
        {"input_features": floats(2, 100, bins)},
        {"input_features": floats(2, 100, bins), "input_features_mask": np.ones((2, 100), int)},
        {"input_features": floats(2, bins, times), "input_features_mask": np.ones((2, times), int)},
        {"past_values": floats(*series)},
        {"past_values": floats(*series[:2])},
        {"inputs": floats(2, LENGTH, setting(config, "d_model", 8))},
    ]
    decoder = {"decoder_input_ids": ids[:, :7]}
    return [*images, *others, {}], [text, {"input_ids": ids, **decoder}, decoder, {}]


def with_image_tokens(config, inputs, error):
    """A model that reads images among text says how many tokens they take."""
    token = setting(config, "image_token_id image_token_index")
    found = re.search(r"tokens: \d+, features:? (\d+)", str(error))
    if not found or token is None or "input_ids" not in inputs or int(found[1]) > 1200:
        raise error
    ids = np.insert(inputs["input_ids"], [2] * (int(found[1]) // 2), token, 1)
    extended = {"attention_mask": np.ones_like(ids), "mm_token_type_ids": (ids == token) * 1}
    return inputs | {"input_ids": ids} | extended


def first_that_runs(model, run):
    takes, problems, tried = inspect.signature(model.forward).parameters, [], []
    for medium, text in itertools.product(*choices(model.config)):
        inputs = {key: x for key, x in (medium | text).items() if key in takes}
        outline = [(key, x.shape) for key, x in inputs.items()]
        if not inputs or outline in tried or (medium and next(iter(medium)) not in takes):
            continue
        tried.append(outline)
        try:
            try:
                return inputs, run(inputs)
            except ValueError as error:
                inputs = with_image_tokens(model.config, inputs, error)
                inputs = {key: x for key, x in inputs.items() if key in takes}
                return inputs, run(inputs)
        except Exception as error:
            problems.append(error)
    raise problems[0] if problems else TypeError(f"it takes other inputs: {list(takes)[:3]}")
