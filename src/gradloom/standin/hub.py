"""`torch.hub`: weights that are downloaded once, to the folder where PyTorch keeps them."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import urllib.request
from typing import Any
from urllib.parse import urlparse

from gradloom.io.atomic import atomic_path
from gradloom.io.pytorch.unpickler import shown
from gradloom.standin import serialization

# A file called resnet-1a2b3c4d.pth has a SHA-256 that starts with those digits.
HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")
_CHUNK_BYTES, _TIMEOUT_SECONDS = 2**17, 120
_chosen_folder: str | None = None


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")))


def get_dir() -> str:
    """The folder for downloads."""
    return os.path.join(_get_torch_home(), "hub") if _chosen_folder is None else _chosen_folder


def set_dir(d: str | os.PathLike[str]) -> None:
    global _chosen_folder
    _chosen_folder = os.path.expanduser(d)


class tqdm:
    """A progress bar on a terminal, with as much of tqdm's interface as downloads use."""

    def __init__(self, iterable: Any = None, total: int | None = None, **options: Any) -> None:
        from rich.console import Console
        from rich.progress import Progress

        is_hidden = options.get("disable", False) or not sys.stderr.isatty()
        self._bar = Progress(console=Console(stderr=True), disable=is_hidden)
        self._task = self._bar.add_task("", total=total)
        self.iterable, self.total, self.n = iterable, total, 0
        if not is_hidden:
            self._bar.start()

    def update(self, n: float = 1) -> None:
        self.n += n  # type: ignore[assignment]
        self._bar.update(self._task, completed=self.n, total=self.total)

    def close(self) -> None:
        self._bar.live.stop()

    def __iter__(self) -> Any:
        with self:
            for item in self.iterable:
                yield item
                self.update()

    def __enter__(self) -> tqdm:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def download_url_to_file(
    url: str, dst: str, hash_prefix: str | None = None, progress: bool = True
) -> None:
    """`dst` appears only once it is whole, and its SHA-256 starts with `hash_prefix`."""
    request, digest = (
        urllib.request.Request(url, headers={"User-Agent": "gradloom"}),
        hashlib.sha256(),
    )
    with (
        urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
        atomic_path(os.path.expanduser(dst)) as temporary,
        temporary.open("wb") as file,
    ):
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        with tqdm(total=total, disable=not progress) as bar:
            while chunk := response.read(_CHUNK_BYTES):
                digest.update(chunk)
                bar.update(file.write(chunk))
        if total is not None and bar.n < total:
            raise ConnectionError(f"the download of {url} ended at {bar.n:,} of {total:,} bytes")
        if not digest.hexdigest().startswith(hash_prefix or ""):
            raise RuntimeError(
                f"invalid hash value for {url}: expected {hash_prefix}, got {digest.hexdigest()}"
            )


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """Load the file, which is downloaded unless `model_dir` has it.

    Unlike PyTorch's, it runs code from the file only if the caller passes `weights_only=False`.
    """
    folder = os.path.join(get_dir(), "checkpoints") if model_dir is None else model_dir
    name = os.path.basename(urlparse(url).path) if file_name is None else file_name
    if not os.path.isfile(path := os.path.join(folder, name)):
        os.makedirs(folder, exist_ok=True)
        print(f'Downloading: "{shown(url)}" to {shown(path)}', file=sys.stderr)
        found = HASH_REGEX.search(name) if check_hash else None
        download_url_to_file(url, path, found and found[1], progress)
    return serialization.load(path, map_location, weights_only=weights_only)


_OFFERED = get_dir, set_dir, download_url_to_file, load_state_dict_from_url, _get_torch_home
HUB = {each.__name__: each for each in (*_OFFERED, tqdm, urlparse)} | {"HASH_REGEX": HASH_REGEX}
MODEL_ZOO = {"load_url": load_state_dict_from_url, "tqdm": tqdm}
