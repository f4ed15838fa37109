"""What `train` and `generate` do."""

from __future__ import annotations

import hashlib
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from gradloom import optim
from gradloom.backends import backends
from gradloom.cli.settings import Recipe, Settings
from gradloom.cli.terminal import note, show
from gradloom.data.text import RandomWindows, Tokenizer, consecutive_windows, read_text, split
from gradloom.graph.device import Device
from gradloom.models import LanguageModel
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.ops.random import manual_seed
from gradloom.train import CheckpointError, EarlyStopping, Trainer
from gradloom.train.directory import PLOT, WEIGHTS, RunDirectory

SAMPLE_LENGTH, SAMPLE_TEMPERATURE = 300, 0.8


def train(
    files: list[Path], out: Path, given: dict[str, Any], device: str, resume: bool, overwrite: bool
) -> None:
    place = _open_device(device)
    if resume and overwrite:
        raise ValueError("--resume and --overwrite exclude each other")
    if not (resume or overwrite) and RunDirectory(out).holds_run():
        raise ValueError(f"{out} already holds a run; pass --resume or --overwrite")
    recipe, ids = _prepare(files, given, Recipe.read(out) if resume else None)
    settings, tokenizer = recipe.settings, recipe.tokenizer
    training, held_out = split(ids, settings.val_fraction)
    if len(training) <= settings.context:
        raise ValueError(
            f"{_names(files)}: too short; training would get {len(training)} of {len(ids)} "
            f"tokens, and --context {settings.context} needs {settings.context + 1}"
        )

    manual_seed(settings.seed)
    model = settings.build_model(len(tokenizer.vocabulary)).to(place)
    records = _build_trainer(model, settings).fit(
        RandomWindows(training, settings.batch_size, settings.context, settings.seed),
        steps=settings.steps,
        validation=consecutive_windows(held_out, settings.batch_size, settings.context),
        validate_every=settings.validate_every,
        early_stopping=EarlyStopping(settings.patience) if settings.patience else None,
        directory=out,
        checkpoint_every=settings.checkpoint_every,
        config=recipe.to_config(),
        resume=resume,
        overwrite=overwrite,
    )
    if importlib.util.find_spec("matplotlib"):
        _plot(records, out / PLOT)
    size = sum(parameter.numel() for parameter in model.parameters())
    note(f"{size:,} parameters saved in {out / WEIGHTS}. A sample:")
    sampling = {"temperature": SAMPLE_TEMPERATURE, "seed": settings.seed}
    show(_continuation(model, tokenizer, ids[:1], SAMPLE_LENGTH, sampling))


def generate(
    directory: Path, prompt: str, length: int, device: str, sampling: dict[str, Any]
) -> None:
    place = _open_device(device)
    settings, tokenizer, _ = Recipe.read(directory)
    try:
        ids = tokenizer.encode(prompt)
    except ValueError as error:
        raise ValueError(f"the prompt has {error} (not in the training text)") from None
    if not len(ids):
        raise ValueError("the prompt is empty")
    weights = RunDirectory(directory).read_weights()
    model = settings.build_model(len(tokenizer.vocabulary)).to(place)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise CheckpointError(f"{directory / WEIGHTS} does not fit this run: {error}") from error
    show(_continuation(model, tokenizer, ids, length, sampling))


def _open_device(name: str) -> Device:
    backends[device := Device(name)].synchronize()
    return device


def _names(files: list[Path]) -> str:
    return ", ".join(map(str, files))


def _prepare(
    files: list[Path], given: dict[str, Any], stored: Recipe | None
) -> tuple[Recipe, np.ndarray]:
    settings = stored.settings.resumed_with(given) if stored else Settings.from_options(given)
    try:
        texts = [read_text(file, settings.encoding) for file in files]
    except UnicodeError as error:
        raise ValueError(f"{error}; name its encoding with --encoding") from None
    # Each file ends its last line, so that no word runs on into the next file.
    text = "".join(text.removesuffix("\n") + "\n" for text in texts)
    digest = hashlib.sha256(text.encode()).hexdigest()
    if stored and stored.text_sha256 != digest:
        raise ValueError(f"cannot resume: the text in {_names(files)} is not the run's text")
    tokenizer = stored.tokenizer if stored else Tokenizer.from_text(text, settings.tokens)
    return Recipe(settings, tokenizer, digest), tokenizer.encode(text)


def _build_trainer(model: LanguageModel, settings: Settings) -> Trainer:
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = optim.AdamW(groups, lr=settings.lr, betas=(0.9, 0.99))
    return Trainer(
        model,
        lambda model, batch: model.loss(*batch),
        optimizer,
        scheduler=optim.lr_scheduler.LambdaLR(optimizer, lambda done: settings.rate_factor(done)),
        accumulate=settings.accumulate,
        clip_norm=settings.clip_norm or None,
    )


def _continuation(
    model: LanguageModel,
    tokenizer: Tokenizer,
    ids: np.ndarray,
    length: int,
    sampling: dict[str, Any],
) -> str:
    prompt = tensor(ids[None], device=next(iter(model.parameters())).device).long()
    return tokenizer.decode(model.generate(prompt, length, **sampling)[0].tolist())


def _plot(records: list[dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        points = [(record["step"], record[key]) for record in records if key in record]
        axes.plot(*zip(*points), style, label=label, linewidth=1)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.legend()
    figure.savefig(path, dpi=120)
