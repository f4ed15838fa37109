"""`gl.compile`: the cache of recordings around a function."""

from __future__ import annotations

import functools
import types
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradloom.compiler.explain import explain
from gradloom.tensor.autograd.graph import node_of
from gradloom.tensor.compile import hazards
from gradloom.tensor.compile.captures import guard_captures, guard_holders
from gradloom.tensor.compile.outer_backward import OuterBackward
from gradloom.tensor.compile.recording import Recording
from gradloom.tensor.compile.trace import Trace, compile_error
from gradloom.tensor.compile.tree import flatten, others, unflatten
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import lock
from gradloom.tensor.mode import mode, restoring, set_grad_enabled, switched

_MAX_RECORDINGS = 32
_MISSES_BEFORE_WARNING = 8


@dataclass(eq=False)
class _Entry:
    key: tuple[Any, ...]
    recording: Recording
    structure: Any
    result_count: int
    backward: OuterBackward
    # Results that are views, each with the result that it is a view of.
    views: list[tuple[int, int]]
    # Input `n` or result `~n`, one of its attributes, and the result that goes there.
    assignments: list[tuple[int, str, int]]


class _CompiledMethods(dict[tuple[Any, int], "CompiledFunction"]):
    """Kept on an instance, so that recordings last as long as it does. A copy starts without."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class CompiledFunction:
    """A function that is traced once for each kind of call, and replayed after that."""

    def __init__(self, function: Callable[..., Any], recompute: str = "none") -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._recompute = function, recompute
        # The most recently used first.
        self._entries: list[_Entry] = []
        self._misses = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not isinstance(getattr(instance, "__dict__", None), dict):
            return self if instance is None else types.MethodType(self, instance)
        methods = instance.__dict__.setdefault("_compiled_methods", _CompiledMethods())
        if (key := (self, id(instance))) not in methods:
            bound = types.MethodType(self._function, instance)
            methods[key] = CompiledFunction(bound, self._recompute)
        return methods[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """Recordings point at the original's tensors and at machine code, so a copy has none."""
        return type(self), (self._function, self._recompute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if mode.trace is not None:
            mode.trace.recomputes |= self._recompute == "balanced"
            return self._function(*args, **kwargs)
        if mode.transforms:
            return self._function(*args, **kwargs)
        arguments: list[Tensor] = []
        structure = flatten((args, kwargs), arguments)
        key = structure, mode.grad_enabled, mode.autocast, mode.device
        # From the guards to the end of the replay, no other thread may change an input.
        with lock:
            entry, inputs = self._find(key, arguments)
            for moment in mode.moments:
                moment.note(inputs[len(arguments) :])
            tensors = entry.recording.replay(inputs)
        results = tensors[: entry.result_count]
        entry.backward.attach(inputs, results, tensors[entry.result_count :])
        for view, of in entry.views:
            base = results[of] if results[of]._base is None else results[of]._base
            results[view]._base, results[view]._base_node = base, base._node  # type: ignore[union-attr]
        for n, name, value in entry.assignments:
            setattr(inputs[n] if n >= 0 else results[~n], name, results[value])
        return unflatten(entry.structure, results)

    def explain(self) -> str:
        """Print, and return, the kernels, fusions, device splits and memory of the latest call."""
        if not self._entries:
            raise RuntimeError("explain: call the compiled function first")
        recording = self._entries[0].recording
        print(text := explain(recording.plan, recording.node_count))
        return text

    def _find(self, key: tuple[Any, ...], arguments: list[Tensor]) -> tuple[_Entry, list[Tensor]]:
        cause = None
        for place, entry in enumerate(self._entries):
            if entry.key == key:
                inputs = entry.recording.bind(arguments)
                if not isinstance(inputs, str):
                    if place:
                        self._entries.insert(0, self._entries.pop(place))
                    return entry, inputs
                cause = cause or inputs
        if self._entries:
            self._count_miss(cause or _key_difference(self._entries[0].key, key))
        entry, inputs = restoring(self._trace, key, arguments)
        self._entries = [entry, *self._entries[: _MAX_RECORDINGS - 1]]
        return entry, inputs

    def _count_miss(self, cause: str) -> None:
        self._misses += 1
        if self._misses == _MISSES_BEFORE_WARNING:
            name = getattr(self._function, "__name__", type(self._function).__name__)
            warnings.warn(
                f"gl.compile: {name} has been traced {self._misses + 1} times, "
                f"most recently because {cause}",
                RuntimeWarning,
                stacklevel=4,
            )

    def _run_traced(self, trace: Trace, structure: Any, arguments: list[Tensor]) -> Any:
        grad_enabled = mode.grad_enabled
        with switched(trace=trace, grad_enabled=grad_enabled), trace.undo:
            args, kwargs = unflatten(structure, [trace.argument(each) for each in arguments])
            result = self(*args, **kwargs)
            if flatten((args, kwargs), [each.seen for each in trace.inputs]) != structure:
                trace.refuse("the function changes a list, dict or dataclass that it was passed")
            if mode.grad_enabled != grad_enabled:
                trace.effects.append(functools.partial(set_grad_enabled, mode.grad_enabled))
        return result

    def _trace(self, key: tuple[Any, ...], arguments: list[Tensor]) -> tuple[_Entry, list[Tensor]]:
        with switched(trace=(trace := Trace())):
            captured = guard_captures(self._function, [other.value for other in others(key[0])])
        generators = hazards.HostGenerators(captured)
        results: list[Tensor] = []
        structure = flatten(self._run_traced(trace, key[0], arguments), results)
        generators.refuse_draws(lambda: self._run_traced(Trace(), key[0], arguments))
        views = _add_bases(trace, results)
        assignments = _add_assigned(trace, results)
        backward = OuterBackward(trace, results, CompiledFunction)
        with switched(trace=trace):
            guard_holders(trace, captured)
        recording = Recording(trace, len(arguments), results + backward.take_saved())
        entry = _Entry(key, recording, structure, len(results), backward, views, assignments)
        inputs, cells = [each.real for each in trace.inputs], trace.cells
        del trace, results
        hazards.refuse_escapes(cells)
        return entry, inputs


def _add_bases(trace: Trace, results: list[Tensor]) -> list[tuple[int, int]]:
    """Pair views with bases that the caller can reach another way, which join the `results`.

    A later write to one of them has to show in the history of the others.
    """
    owners = Counter(id(y if y._base is None else y._base) for y in results)
    places, views = {id(y): n for n, y in enumerate(results)}, []
    for n, y in enumerate(list(results)):
        if (base := y._base) is None or trace.is_input(y):
            continue
        if owners[id(base)] > 1 or trace.is_input(base):
            if places.setdefault(id(base), len(results)) == len(results):
                results.append(base)
            views.append((n, places[id(base)]))
    return views


def _add_assigned(trace: Trace, results: list[Tensor]) -> list[tuple[int, str, int]]:
    """List what the caller finds in a `.data` or a `.grad`. Those tensors join the `results`.

    A recording itself sets the gradients of inputs, but knows nothing of their history.
    """
    values = []
    for n, (data, line) in trace.new_data.items():
        if sum(each.real is trace.inputs[n].real for each in trace.inputs) > 1:
            raise compile_error("this assigns .data of a tensor both passed and captured", line)
        values.append((n, "data", data))
    values += [(n, "grad", g) for n, g in trace.grads.items() if g is not None and node_of(g)]
    for n, y in enumerate(results):
        if y._grad is not None and not trace.is_input(y):
            values.append((~n, "grad", y._grad))
    return [(n, name, flatten(value, results)) for n, name, value in values]


def _key_difference(old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    for before, now in zip(others(old[0]), others(new[0])):
        if before != now:
            return f"a Python argument went from {before} to {now}; pass a tensor instead"
    parts = ("the structure of the arguments", "grad mode", "autocast", "the default device")
    return next(f"{part} changed" for part, a, b in zip(parts, old, new) if a != b)


@functools.singledispatch
def compiled(function: Any, **options: Any) -> Any:
    """What `compile` makes of `function`. Modules register their own wrapper."""
    if not callable(function):
        raise TypeError(f"gl.compile: expected a function or module, got {type(function).__name__}")
    return CompiledFunction(function, **options)


def compile(
    function: Any = None,
    *,
    recompute: str = "none",
    mode: str | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """Trace `function`, or a module, on its first call; fuse and plan it; replay it from then on.

    Forward, backward and the optimizer's update may all be inside. The result equals the eager
    function's up to rounding, or `CompileError` names the line that cannot be replayed.

    `recompute="balanced"` saves memory: it keeps the results of matrix work for backward, and
    computes activations, norms and other elementwise results a second time there.
    `mode`, `fullgraph` and `dynamic` are PyTorch's hints, and change nothing.
    """
    if recompute not in ("none", "balanced"):
        raise ValueError(f"gl.compile: expected recompute='none' or 'balanced', got {recompute!r}")
    if function is None:
        return functools.partial(compile, recompute=recompute)
    return compiled(function, recompute=recompute)
