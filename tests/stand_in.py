"""Running a PyTorch program in a Python of its own, on the stand-in or on PyTorch itself."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).with_name("torch_programs")
_WITH_TORCHVISION = """
import runpy, sys
from benchmarks.peers import mend_torchvision
mend_torchvision()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def _finished(command, check=True, env=(), **options):
    paths = [str(PROGRAMS.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | dict(env)
    command = [sys.executable, *map(str, command)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def gradloom_run(*arguments, device="cpu", **options):
    return _finished(["-m", "gradloom", "run", "--device", device, *arguments], **options)


def python(*arguments, **options):
    return _finished(arguments, **options)


def on_pytorch(script, *arguments, **options):
    """As `python`, for a script that may import torchvision."""
    return python("-c", _WITH_TORCHVISION, script, *arguments, **options)
