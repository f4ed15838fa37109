"""PyTorch's names that gradloom lacks. They can be imported, and raise by name when used."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any, NoReturn

# Each line is a module, and those of PyTorch's names in it that `table` does not give.
RECORD = Path(__file__).with_name("lacking.txt")


@cache
def listed() -> dict[str, set[str]]:
    lines = map(str.split, RECORD.read_text(encoding="utf-8").splitlines())
    return {module: set(names) for module, *names in lines}


class Lacking(type):
    """A class, so that it can be a base, an annotation and the second argument of `isinstance`.

    Its attributes are lacking too. A subclass's are ordinary, but it cannot be made either.
    """

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        name = next(base for base in cls.__mro__ if _is_root(base))
        raise NotImplementedError(
            f"{name!r} is not offered by gradloom, which stands in for PyTorch"
        )

    __call__ = __iter__ = __int__ = __float__ = __index__ = _refuse

    def __bool__(cls) -> bool:
        # A guess at a setting could send the program the wrong way.
        is_setting = {"backends", "config"} & {*cls.__module__.split(".")}
        return cls._refuse() if is_setting and _is_root(cls) else True

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or not _is_root(cls):
            raise AttributeError(f"{cls!r} has no attribute {name!r}")
        return lacking(f"{cls!r}.{name}")

    def __getitem__(cls, parameters: Any) -> Any:
        return cls

    def __repr__(cls) -> str:
        return f"{cls.__module__}.{cls.__qualname__}"


def _is_root(cls: type) -> bool:
    return isinstance(cls, Lacking) and cls.__bases__ == (object,)


@cache
def lacking(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return Lacking(name, (), {"__module__": module, "__doc__": "gradloom does not offer this."})
