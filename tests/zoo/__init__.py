"""Other people's models, run unchanged on PyTorch and on the stand-in, and compared.

`python -m tests.zoo` runs them all. Each model gets a process of its own on each side.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
AGREES, UNBUILT = "agrees", "PyTorch cannot run it from a small configuration"
# Ends a name. Rounding can tip a ReLU or a top-k, and far less often does so in float64.
IN_FLOAT64 = "+float64"


def names_in(library):
    return [f"{library}.{name}" for name in _work([], "list", library).split()]


def _work(launcher, *arguments):
    command = [sys.executable, *launcher, "-m", "tests.zoo.worker", *map(str, arguments)]
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore", "HF_HUB_OFFLINE": "1"}
    options = {"cwd": ROOT, "env": os.environ | quiet, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(command, check=True, **options).stdout


def verdicts(names, folder, device="cpu", jobs=1):
    """For each name, `AGREES` or the reason why not. What is in `folder` is not made again."""

    def lacking(part, names):
        return [name for name in names if not (folder / f"{name}.{part}").exists()]

    def run(share):
        if new := lacking("oracle", share):
            _work([], "oracle", folder, *new)
        _work(["-m", "gradloom", "run", "--device", device], "verdict", folder, *share)

    remaining = lacking("verdict", names)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, [remaining[n : n + 30] for n in range(0, len(remaining), 30)]))
    return {name: (folder / f"{name}.verdict").read_text() for name in names}
