"""Lists the names that PyTorch has and the stand-in lacks, so that they import and raise by name.

`make docs` runs it. It needs PyTorch.
"""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
import warnings
from types import ModuleType

from gradloom.standin import environment
from gradloom.standin.lacking import RECORD
from gradloom.standin.table import MODULES, OPEN, SAME

_OFFERED = """
import importlib, json, sys
print(json.dumps({name: list(vars(importlib.import_module(name))) for name in sys.argv[1:]}))
"""


def is_pytorchs(value):
    """As against what a module has merely imported from Python's library."""
    home = getattr(value, "__module__", None) or type(value).__module__
    return isinstance(home, str) and (
        home.startswith("torch") or type(value).__name__ == "builtin_function_or_method"
    )


def names_of(name):
    """Its public names, and its submodules with a slash."""
    try:
        module = importlib.import_module(name)
    except ImportError:
        return set()
    children = {found.name for found in pkgutil.iter_modules(getattr(module, "__path__", ()))}
    children = {each for each in children if f"{name}.{each}" not in MODULES and each[:2] != "__"}
    own = {
        key
        for key, value in vars(module).items()
        if key[0] != "_"
        and not isinstance(value, ModuleType)
        and (key in vars(module).get("__all__", ()) or is_pytorchs(value))
    }
    return own | {f"{each}/" for each in children}


def record():
    listed = [name for name in MODULES if name[-1] != "*" and name not in OPEN | SAME]
    ours = subprocess.run(
        [sys.executable, "-c", _OFFERED, *listed],
        env=os.environ | environment("cpu"),
        stdout=subprocess.PIPE,
        check=True,
    )
    with warnings.catch_warnings(action="ignore"):
        lacking = {name: names_of(name) - set(had) for name, had in json.loads(ours.stdout).items()}
    return "".join(
        f"{name} {' '.join(sorted(names))}\n" for name, names in lacking.items() if names
    )


if __name__ == "__main__":
    RECORD.write_text(record(), encoding="utf-8")
