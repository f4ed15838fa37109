"""The files of a pretrained model, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import os
from pathlib import Path

from gradloom.graph.extras import require


class _NotCachedError(OSError):
    """The Hub is out of reach, so nobody can say whether the model has the file."""


class Repository:
    """A folder, or else the Hub's model of that name, whose files are downloaded once."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, folder = os.fspath(name), Path(name).expanduser()
        self.folder = folder if self.name and folder.is_dir() else None
        if folder.is_file():
            raise NotADirectoryError(f"{self.name} is a file; name the folder that holds the model")

    def find(self, *files: str) -> Path | None:
        """The first of `files` that the model has. Offline, the first that is in the cache."""
        failures = []
        for file in files:
            try:
                if path := self._find(file):
                    return path
            except _NotCachedError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return None

    def _find(self, file: str) -> Path | None:
        if self.folder is not None:
            return path if (path := self.folder / file).is_file() else None
        if self.name[:1] in ("", ".", "~") or os.path.isabs(self.name):
            raise FileNotFoundError(f"there is no folder {self.name!r}")
        hub, errors = require("huggingface_hub", "hub"), require("huggingface_hub.errors", "hub")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name!r} is neither a folder nor a model that the Hugging Face Hub lets "
                "you read"
            ) from error
        except (OSError, errors.HTTPError) as error:
            kind = _NotCachedError if isinstance(error, errors.LocalEntryNotFoundError) else OSError
            raise kind(
                f"{self.name!r} is no folder, and its {file} cannot be downloaded: {error}"
            ) from error

    def get(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise FileNotFoundError(f"{self.name} has no {file}")
        return path
