"""Lists the names that PyTorch has and the stand-in lacks, so that they import and raise by name.

`make docs` runs it. It needs PyTorch.
"""

import contextlib
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import warnings
from types import BuiltinFunctionType, ModuleType

from gradloom.standin import environment
from gradloom.standin.lacking import RECORD
from gradloom.standin.table import MODULES, OPEN, SAME

_OFFERED = """
import json, sys, torch
from gradloom.standin.modules import offered
print(json.dumps({name: list(offered(name)) for name in sys.argv[1:]}))
"""


def is_pytorchs(name, value, module):
    """As against what the module has merely imported, and PyTorch's private native functions."""
    home = getattr(value, "__module__", None) or type(value).__module__
    if name.startswith("_"):
        return home == module.__name__ != "torch" and not name.startswith("__")
    is_native = isinstance(value, BuiltinFunctionType) and module.__name__ == "torch"
    is_offered = name in vars(module).get("__all__", ()) or is_native
    if "__all__" in vars(module) and not hasattr(module, "__path__"):
        return is_offered or home == module.__name__
    return is_offered or str(home).startswith("torch")


def children_of(module):
    found = pkgutil.iter_modules(vars(module).get("__path__", ()))
    names = (f"{module.__name__}.{each.name}" for each in found if each.name[:2] != "__")
    return [name for name in names if name not in MODULES]


def names_in(module):
    """With a slash after each submodule."""
    own = {
        name
        for name, value in list(vars(module).items())
        if not isinstance(value, ModuleType) and is_pytorchs(name, value, module)
    }
    return own | {f"{name.rpartition('.')[2]}/" for name in children_of(module)}


def listed_modules():
    for name in (name for name in MODULES if name not in OPEN | SAME):
        paths = children_of(importlib.import_module(name[:-2])) if name[-1] == "*" else [name]
        for path in paths:
            # Some need packages that are not installed, and then list nothing.
            with contextlib.suppress(ImportError):
                yield path, importlib.import_module(path)


def record():
    with warnings.catch_warnings(action="ignore"):
        theirs = {name: names_in(module) for name, module in dict(listed_modules()).items()}
    command, variables = [sys.executable, "-c", _OFFERED, *theirs], os.environ | environment("cpu")
    ours = json.loads(subprocess.check_output(command, env=variables))
    lacking = {name: sorted(theirs[name] - set(ours[name])) for name in sorted(theirs)}
    return "".join(f"{name} {' '.join(names)}\n" for name, names in lacking.items() if names)


if __name__ == "__main__":
    RECORD.write_text(record(), encoding="utf-8")
