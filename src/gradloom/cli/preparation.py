"""From the options and the text files to a recipe and its ids."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.cli.recipe import Recipe
from gradloom.cli.settings import MAX_HELD_OUT, Settings
from gradloom.cli.terminal import note
from gradloom.data.bpe import BytePairs
from gradloom.data.corpus import Corpus, load_corpus
from gradloom.io.hub import Repository
from gradloom.models import huggingface
from gradloom.train.directory import CONFIG
from gradloom.train.progress import TextProgress

# Whoever names such a file may expect its columns, records or markup to be understood.
_STRUCTURED = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xml", ".html")


def check_files(files: list[Path]) -> None:
    if folder := next(filter(Path.is_dir, files), None):
        raise ValueError(
            f"{folder} is a folder; `gradloom train` takes one or more text files, such as "
            f"{folder / '*.txt'}"
        )
    if structured := [f for f in files if f.suffix.lower() in _STRUCTURED and f.exists()]:
        note(
            f"reading {listed(structured)} as plain text: the model learns to continue the text, "
            "and knows nothing of columns or fields"
        )


def listed(files: list[Path]) -> str:
    return ", ".join(map(str, files))


def prepared(
    files: list[Path], given: dict[str, Any], stored: Recipe | None, shown: bool
) -> tuple[Recipe, np.ndarray]:
    if "pretrained" in given and (folder := Repository(given["pretrained"]).folder):
        # The run may be resumed from anywhere.
        given = given | {"pretrained": str(folder.resolve())}
    return _resumed(files, given, stored, shown) if stored else _fresh(files, given, shown)


def _fresh(files: list[Path], given: dict[str, Any], shown: bool) -> tuple[Recipe, np.ndarray]:
    sizes = pairs = None
    if "pretrained" in given:
        sizes, pairs = _pretrained(Repository(given["pretrained"]))
    settings = Settings.for_pretrained(given, sizes) if sizes else Settings.from_options(given)
    ids, tokenizer, digest = _read(files, settings, pairs, shown)
    if "val_fraction" not in given and len(ids) * settings.val_fraction > MAX_HELD_OUT:
        settings = replace(settings, val_fraction=MAX_HELD_OUT / len(ids))
    return Recipe(settings, tokenizer, digest, sizes), ids


def _pretrained(repository: Repository) -> tuple[huggingface.Sizes, BytePairs]:
    if repository.folder and (repository.folder / CONFIG).exists():
        raise ValueError(f"{repository.name} is a run; `gradloom export --format hf` it first")
    sizes, pairs = huggingface.read_sizes(repository), BytePairs.from_pretrained(repository)
    # Faulty weights are reported now, and not after a long text has been tokenised.
    huggingface.Weights(repository, sizes).close()
    if len(pairs.vocabulary) > sizes.vocab_size:
        raise ValueError(
            f"{repository.name}: the tokenizer has {len(pairs.vocabulary)} tokens, and the model "
            f"only {sizes.vocab_size}"
        )
    return sizes, pairs


def _resumed(
    files: list[Path], given: dict[str, Any], stored: Recipe, shown: bool
) -> tuple[Recipe, np.ndarray]:
    settings = stored.settings.resumed_with(given)
    # Characters and words follow from the text, but byte pairs also from how they were learnt.
    pairs = stored.tokenizer if isinstance(stored.tokenizer, BytePairs) else None
    corpus = _read(files, settings, pairs, shown)
    if corpus.text_sha256 != stored.text_sha256:
        raise ValueError(f"cannot resume: the text in {listed(files)} is not the run's text")
    return stored._replace(settings=settings), corpus.ids


def _read(files: list[Path], settings: Settings, pairs: BytePairs | None, shown: bool) -> Corpus:
    try:
        with TextProgress(shown) as progress:
            kind, size = settings.tokens, settings.vocab_size
            return load_corpus(files, settings.encoding, kind, size, pairs, progress)
    except UnicodeError as error:
        raise ValueError(
            f"{error}; `gradloom train` reads only plain text: if it is that, name its encoding "
            "with --encoding"
        ) from None
