"""Whole networks as their libraries define them, in a plain PyTorch program.

`benchmarks.networks` starts it under Python and under `gradloom run`. Nothing here knows which.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers import mend_torchvision
from benchmarks.runner import peak_megabytes, serve

mend_torchvision()
import timm  # noqa: E402
import transformers  # noqa: E402

numbers = np.random.default_rng(0)


def images(batch, size, classes):
    pixels = numbers.standard_normal((batch, 3, size, size), np.float32)
    return {"x": pixels, "labels": numbers.integers(classes, size=batch)}


def sentences(batch, length, words):
    lengths = np.linspace(length, length // 2, batch).astype(int)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = numbers.integers(1000, words, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": numbers.integers(2, size=batch)}


def text(batch, length, words):
    ids = numbers.integers(words, size=(batch, length))
    return {"input_ids": ids, "labels": ids}


def classifier(name, batch, size, **options):
    model = timm.create_model(name, num_classes=10, **options)
    return model, images(batch, size, 10), lambda x, labels: F.cross_entropy(model(x), labels)


def with_own_loss(model, batch, **options):
    return model, batch, lambda **batch: model(**batch, **options).loss


def unet(count):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    model = UNet2DModel(32, block_out_channels=(32, 64, 128), norm_num_groups=8, **blocks)
    noisy, noise = numbers.standard_normal((2, count, 3, 32, 32), np.float32)
    batch = {"x": noisy, "times": numbers.integers(1000, size=count), "noise": noise}
    return model, batch, lambda x, times, noise: F.mse_loss(model(x, times).sample, noise)


def bert(batch, length):
    config = transformers.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
    )
    model = transformers.BertForSequenceClassification(config)
    return with_own_loss(model, sentences(batch, length, config.vocab_size))


def llama(batch, length, attention="sdpa"):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=8192, tie_word_embeddings=True, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return with_own_loss(model, text(batch, length, config.vocab_size), use_cache=False)


def pretrained_bert():
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained("google-bert/bert-base-uncased")
    return with_own_loss(model, sentences(8, 64, model.config.vocab_size))


def pretrained_smollm():
    kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    return with_own_loss(model, text(2, 192, model.config.vocab_size), use_cache=False)


NETWORKS = {
    "resnet": lambda: classifier("resnet18", 10, 112),
    "mobilenet": lambda: classifier("mobilenetv2_100", 10, 112),
    "unet": lambda: unet(8),
    "vit": lambda: classifier("vit_tiny_patch16_224", 4, 224),
    "bert": lambda: bert(8, 96),
    "llama": lambda: llama(3, 180),
    "llama-256": lambda: llama(4, 256, "eager"),
    "llama-1024": lambda: llama(1, 1024, "eager"),
    "bert-base": pretrained_bert,
    "smollm2": pretrained_smollm,
    "resnet18": lambda: classifier("resnet18.a1_in1k", 16, 224, pretrained=True),
}
GPU_SIZED = {
    "resnet": lambda: classifier("resnet18", 64, 224),
    "mobilenet": lambda: classifier("mobilenetv2_100", 64, 224),
    "unet": lambda: unet(128),
    "vit": lambda: classifier("vit_tiny_patch16_224", 64, 224),
    "bert": lambda: bert(64, 256),
    "llama": lambda: llama(16, 1024),
}
# A program on a GPU reads its loss now and then, so that the host can run ahead.
STEPS_PER_READ = 5


def make_step(runner, name, task, dtype, device="cpu", weights=None):
    """`runner` has "compile" and "channels_last" among its words if they are wanted.

    On a GPU the result takes `STEPS_PER_READ` steps.
    """
    is_gpu = device != "cpu"
    model, batch, loss_of = (GPU_SIZED if is_gpu else NETWORKS)[name]()
    for key, tensor in model.state_dict().items() if weights else ():
        tensor.copy_(torch.tensor(weights[key]))
    model.to(device)
    batch = {key: torch.tensor(array).to(device) for key, array in batch.items()}
    if "channels_last" in runner:
        model.to(memory_format=torch.channels_last)
        batch["x"] = batch["x"].contiguous(memory_format=torch.channels_last)
    # cuDNN times its methods and keeps the best. Float32 means float32 on both sides.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    # PyTorch's compiler takes a step in parts. On the CPU it is fastest with the optimizer as one
    # of them, and on a GPU with CUDA graphs.
    in_parts = runner.startswith("torch-compile")
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=is_gpu or not in_parts)

    def forward():
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            return loss_of(**batch)

    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def train(forward=forward, update=update):
        loss = forward()
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.detach()

    def infer(forward=forward):
        with torch.inference_mode():
            return forward()

    step = train if task == "train" else infer
    # The two sides draw other dropout masks, so the steps that are compared run without any.
    model.train(task == "train" and "bert" not in name)
    losses = [step().item() for _ in range(2)]
    model.train(task == "train")
    if in_parts and is_gpu:
        step = partial(step, torch.compile(forward, mode="reduce-overhead"))
    elif in_parts:
        step = partial(step, *map(torch.compile, (forward, update)[: 1 + (task == "train")]))
    elif "compile" in runner:
        step = torch.compile(step)

    def steps():
        for _ in range(STEPS_PER_READ - 1 if is_gpu else 0):
            step()
        return step().item()

    return losses, steps


def write_profile(step, path):
    """Where the GPU's time goes in one step under `gradloom run`."""
    import gradloom as gl

    with gl.profile("cuda") as profile:
        step()
    del profile._events[len(profile._events) // STEPS_PER_READ :]
    Path(path).write_text(f"{profile.table('kernel')}\n\n{profile.table('op', 40)}\n", "utf-8")


def main(runner, name, path, task="train", dtype="float32", device="cpu", profile=""):
    if runner == "save":
        np.savez(path, **{key: x.numpy() for key, x in NETWORKS[name]()[0].state_dict().items()})
        return
    imported = peak_megabytes()
    losses, step = make_step(runner, name, task, dtype, device, np.load(path))
    if device == "cpu":
        serve(step, imported, losses)
        return

    def peak():
        """Since the last turn: the first has cuDNN's search, which takes far more."""
        megabytes = torch.cuda.max_memory_allocated() / 1e6
        torch.cuda.reset_peak_memory_stats()
        return megabytes

    serve(step, imported, losses, peak, STEPS_PER_READ)
    if profile:
        write_profile(step, profile)


if __name__ == "__main__":
    main(*sys.argv[1:])
