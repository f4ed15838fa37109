"""What has been released keeps its name and its arguments.

`python tests/test_public_surface.py` rewrites the record. A change may add lines, or add optional
arguments at the end of one, but never take anything away.
"""

import importlib
import inspect
from pathlib import Path

RECORD = Path(__file__).with_name("public_surface.txt")
MODULES = """
    amp autograd cuda data data.text io linalg models nn nn.functional nn.init nn.utils nn.utils.rnn
    optim optim.lr_scheduler train utils.checkpoint utils.data vulkan
"""


def described(name, thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return name
    return " ".join(
        [name, *(each.name + "=" * (each.default is not each.empty) for each in parameters)]
    )


def surface():
    for module_name in ("gradloom", *(f"gradloom.{name}" for name in MODULES.split())):
        module = importlib.import_module(module_name)
        for name in sorted(module.__all__):
            yield described(f"{module_name}.{name}", thing := getattr(module, name))
            for member in sorted(vars(thing)) if inspect.isclass(thing) else ():
                if not member.startswith("_"):
                    yield described(f"{module_name}.{name}.{member}", getattr(thing, member))


def test_the_record_is_the_public_surface():
    assert RECORD.read_text().splitlines() == list(surface())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
