"""What has been released keeps its name and its arguments.

`make docs` rewrites the record. A change may add lines, or add optional
arguments at the end of one, but never take anything away.
"""

import importlib
import inspect
from operator import attrgetter
from pathlib import Path

from docs.build_reference import MODULES

RECORD = Path(__file__).with_name("public_surface.txt")
RELEASED = RECORD.with_name("fixtures") / "released_surface.txt"


def described(name, thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return name
    return " ".join(
        [name, *(each.name + "=" * (each.default is not each.empty) for each in parameters)]
    )


def surface():
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for name in sorted(module.__all__):
            yield described(f"{module_name}.{name}", thing := getattr(module, name))
            for member in sorted(vars(thing)) if inspect.isclass(thing) else ():
                if not member.startswith("_"):
                    yield described(f"{module_name}.{name}.{member}", getattr(thing, member))


def test_the_record_is_the_public_surface():
    assert RECORD.read_text().splitlines() == list(surface())


def still_accepts(thing, released):
    """Each released parameter keeps its name, its place and any default. New ones are optional."""
    parameters = inspect.signature(thing).parameters
    now = described("", thing).split()
    names = [each.rstrip("=") for each in released]
    kinds = {each.kind for each in parameters.values()}
    positional = [n for n, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    kept = [name for name in names if name in positional]
    required = [n for n in positional if n in now]
    return (
        positional[: len(kept)] == kept
        and set(required) <= set(released)
        and (set(names) <= set(parameters) or inspect.Parameter.VAR_KEYWORD in kinds)
    )


def test_what_was_released_still_works():
    broken = []
    for name, *parameters in map(str.split, RELEASED.read_text().splitlines()):
        module = max((each for each in MODULES if name.startswith(f"{each}.")), key=len)
        thing = attrgetter(name.removeprefix(f"{module}."))(importlib.import_module(module))
        if parameters and not still_accepts(thing, parameters):
            broken.append(name)
    assert broken == []


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
