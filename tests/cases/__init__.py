"""The one table of op cases. Each module here adds its `CASES`, and `test_ops.py` runs them."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
ALL = (*FLOATS, *INTEGERS, "bool")


@dataclass(frozen=True)
class Input:
    """An operand. Sizes given as `N` are 0 in the empty layout and `N` otherwise."""

    shape: tuple
    low: float = -2
    high: float = 2
    # A type of its own, whatever type the case is being run for.
    dtype: str | None = None
    grad: bool = True
    # No two elements equal, for ops whose result depends on how ties break.
    distinct: bool = False


class _Batch(int):
    pass


N = _Batch(3)


def x(*shape, **options):
    return Input(shape, **options)


def positive(*shape, **options):
    return Input(shape, 0.5, 3, **options)


def ids(*shape, below, low=0, dtype="int64"):
    return Input(shape, low, below, dtype)


def mask(*shape):
    return Input(shape, dtype="bool")


@dataclass(frozen=True)
class Case:
    """`call(lib, *tensors)` returns a tensor or a tuple of them; `lib` is `torch` or `gradloom`."""

    name: str
    call: Callable
    inputs: tuple
    dtypes: tuple = FLOATS
    # What to run on PyTorch, where it has no op of that name.
    reference: Callable | None = None
    # False for a result whose shape depends on the data.
    compiles: bool = True
    # False where PyTorch has no second derivative: float64 finite differences stand in.
    second_in_torch: bool = True
    # False where PyTorch refuses an empty input too.
    empty: bool = True
    # True where it computes in float64 for every type, which WebGPU may leave to the host.
    wide: bool = False
    # True where its kernels are slow to build: the default run then takes one variant.
    heavy: bool = False
    # For a (derivative, result) that cancels to zero, the size of the terms that do so.
    terms: dict = field(default_factory=dict)

    @property
    def can_be_empty(self):
        return self.empty and any(size is N for each in self.inputs for size in each.shape)


def case(name, call, *inputs, **options):
    return Case(name, call, inputs, **options)


def all_cases():
    modules = (f"{__name__}.{found.name}" for found in pkgutil.iter_modules(__path__))
    return [each for module in modules for each in importlib.import_module(module).CASES]
