"""What a run of `gradloom train` keeps so that its model can be built again."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from gradloom.cli.settings import Settings
from gradloom.data import bpe
from gradloom.models import GPT, LanguageModel, RecurrentLM, add_lora, merge_lora
from gradloom.models.huggingface import Sizes
from gradloom.train.directory import CONFIG, WEIGHTS, CheckpointError, RunDirectory

# Under other values of these, the same weights would be another model or none.
_ARCHITECTURE = ("model", "tokens", "width", "layers", "heads", "lora")


class Recipe(NamedTuple):
    """The `config` of the run directory."""

    settings: Settings
    tokenizer: bpe.AnyTokenizer
    text_sha256: str
    # Of a pretrained model, which may have more rows and positions than the run uses.
    sizes: Sizes | None = None

    def to_config(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.settings),
            "text_sha256": self.text_sha256,
            **({"sizes": self.sizes._asdict()} if self.sizes else {}),
            **bpe.to_config(self.tokenizer),
        }

    def labels(self) -> dict[str, Any]:
        """What gives the weights their meaning, and so is stored with them."""
        vocabulary = json.dumps(list(self.tokenizer.vocabulary)).encode()
        return {
            **{name: getattr(self.settings, name) for name in _ARCHITECTURE},
            "sizes": self.sizes._asdict() if self.sizes else None,
            "vocabulary_sha256": hashlib.sha256(vocabulary).hexdigest(),
        }

    def require_own(self, directory: Path, file: str) -> None:
        """Refuse a file that was saved under another recipe. One without labels passes."""
        saved = RunDirectory(directory).read_labels(file)
        differences = [
            "the vocabulary differs"
            if name == "vocabulary_sha256"
            else f"{name} was {saved[name]!r}, and is now {value!r}"
            for name, value in self.labels().items()
            if saved.get(name, value) != value
        ]
        if differences:
            raise CheckpointError(
                f"{directory / CONFIG} was edited, or is of another run than {file}: "
                + "; ".join(differences)
            )

    @classmethod
    def read(cls, directory: Path) -> Recipe:
        config = RunDirectory(directory).read_config()
        try:
            settings = Settings(**config["settings"])
            sizes = Sizes(**config["sizes"]) if settings.pretrained else None
            if sizes and {*map(type, sizes)} != {int}:
                raise ValueError("the sizes are not integers")
            tokenizer = bpe.from_config(settings.tokens, config)
            return cls(settings, tokenizer, config["text_sha256"], sizes)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{directory / CONFIG} is damaged, or not from `gradloom train`: {error}"
            ) from error

    def build_model(self, *, weights_follow: bool, **cut: Any) -> LanguageModel:
        """The model before its first step. If `weights_follow`, no pretrained ones are read.

        `cut` is the `group` and the `shares` of a tensor-parallel model.
        """
        settings, vocab_size = self.settings, len(self.tokenizer.vocabulary)
        width, layers, dropout = settings.width, settings.layers, settings.dropout
        if settings.model != "gpt":
            return RecurrentLM(
                vocab_size, settings.model, width=width, layers=layers, dropout=dropout, **cut
            )
        if settings.pretrained and not weights_follow:
            model = GPT.from_pretrained(settings.pretrained, dropout=dropout, **cut)
        else:
            sizes = self.sizes or Sizes(vocab_size, settings.context, width, layers, settings.heads)
            model = GPT(**sizes._asdict(), dropout=dropout, **cut)
        return add_lora(model, settings.lora) if settings.lora else model

    def trained_model(self, directory: Path) -> LanguageModel:
        """The run's result in evaluation mode, with any adapters merged."""
        weights = RunDirectory(directory).read_weights()
        self.require_own(directory, WEIGHTS)
        model = self.build_model(weights_follow=True)
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise CheckpointError(
                f"{directory / WEIGHTS} does not fit this run: {error}"
            ) from error
        return merge_lora(model).eval()
