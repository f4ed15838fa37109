"""Scripts that import `torch`, whichever that is, and report what each of their probes returns."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path


def report(names):
    """Run the `probe_*` functions among `names`, or those that the command line asks for."""
    found = {}
    for name, probe in list(names.items()):
        if name.startswith(tuple(sys.argv[1:]) or "probe_"):
            try:
                found[name] = probe()
            except Exception:
                found[name] = {"failed": traceback.format_exc()}
    print("\n" + json.dumps(found))


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def start(script, folder, device, *prefixes, **options):
    """With the stand-in on `device` or, if that is None, with PyTorch."""
    from gradloom.standin import environment

    variables = os.environ | (environment(device) if device else {})
    tests = Path(__file__).parents[1]
    paths = [variables.get("PYTHONPATH"), tests, tests.parent]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    command = [sys.executable, "-m", f"probes.{script}", *prefixes]
    return subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True, **options
    )


def run(*args):
    with start(*args) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def result(found, name):
    assert not isinstance(found[name], dict) or "failed" not in found[name], found[name]["failed"]
    return found[name]


def names_in(script, prefix="probe_"):
    lines = Path(__file__).with_name(f"{script}.py").read_text().splitlines()
    return [line[4:].partition("(")[0] for line in lines if line.startswith(f"def {prefix}")]
