"""The settings of a language-model run, and what is built from them."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gradloom.data.text import Tokenizer
from gradloom.models import GPT, LanguageModel, RecurrentLM
from gradloom.train.directory import CONFIG, CheckpointError, RunDirectory

GPT_DEFAULTS: dict[str, Any] = {"width": 128, "layers": 4}
# None of these changes the weights of any step.
_FREE_ON_RESUME = ("steps", "checkpoint_every", "encoding")
_FINAL_RATE = 0.1


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    """One field for each option of `train` that a run remembers."""

    model: str = "lstm"
    tokens: str = "char"
    encoding: str = "utf-8"
    steps: int = 1000
    seed: int = 0
    width: int = 256
    layers: int = 2
    heads: int = 4
    context: int = 64
    dropout: float = 0.0
    batch_size: int = 16
    accumulate: int = 1
    lr: float = 0.002
    warmup_steps: int = 20
    decay_steps: int = 0
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    val_fraction: float = 0.1
    validate_every: int = 250
    patience: int = 0
    checkpoint_every: int = 250

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            kind = type(getattr(Settings, name))
            if not isinstance(value, kind) or (kind is float and not math.isfinite(value)):
                raise ValueError(f"{option_name(name)} cannot be {value!r}")
        if not 0 < self.val_fraction < 1:
            raise ValueError(f"--val-fraction must be between 0 and 1, not {self.val_fraction}")
        if 0 < self.decay_steps <= self.warmup_steps:
            raise ValueError(f"--decay-steps must exceed the {self.warmup_steps} --warmup-steps")

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Settings:
        if given.get("model") == "gpt":
            return cls(**GPT_DEFAULTS | given)
        if "heads" in given:
            raise ValueError("--heads needs --model gpt")
        return cls(**given)

    def resumed_with(self, given: dict[str, Any]) -> Settings:
        conflicts = [
            f"{option_name(name)} is {getattr(self, name)}, not {value}"
            for name, value in given.items()
            if name not in _FREE_ON_RESUME and value != getattr(self, name)
        ]
        if conflicts:
            raise ValueError(f"cannot resume with other settings: the run's {'; '.join(conflicts)}")
        return replace(self, **given)

    def build_model(self, vocab_size: int) -> LanguageModel:
        sizes: dict[str, Any] = {
            "width": self.width,
            "layers": self.layers,
            "dropout": self.dropout,
        }
        if self.model == "gpt":
            return GPT(vocab_size, context=self.context, heads=self.heads, **sizes)
        return RecurrentLM(vocab_size, self.model, **sizes)

    def rate_factor(self, done: int) -> float:
        """Independent of `steps`, so that a run made longer equals one that was long at first."""
        if done < self.warmup_steps:
            return (done + 1) / self.warmup_steps
        if not self.decay_steps:
            return 1.0
        part = min(1.0, (done - self.warmup_steps) / (self.decay_steps - self.warmup_steps))
        return _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * part)) / 2


class Recipe(NamedTuple):
    """The `config` that `train` keeps in a run directory."""

    settings: Settings
    tokenizer: Tokenizer
    text_sha256: str

    def to_config(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.settings),
            "text_sha256": self.text_sha256,
            "vocabulary": self.tokenizer.vocabulary,
        }

    @classmethod
    def read(cls, directory: Path) -> Recipe:
        config = RunDirectory(directory).read_config()
        try:
            settings = Settings(**config["settings"])
            tokenizer = Tokenizer(settings.tokens, config["vocabulary"])
            if not tokenizer.vocabulary or {*map(type, tokenizer.vocabulary)} != {str}:
                raise ValueError("the vocabulary is not a list of tokens")
            return cls(settings, tokenizer, config["text_sha256"])
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{directory / CONFIG} is damaged, or not from `gradloom train`: {error}"
            ) from error
