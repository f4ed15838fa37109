"""A plan: a graph that is ready to run. An eager op is a plan of one node."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

from gradloom.backends import backends
from gradloom.compiler import splits
from gradloom.compiler.linker import Linker, Stage, by_launch
from gradloom.compiler.lowering import lower, lowered
from gradloom.compiler.schedule import scheduled
from gradloom.compiler.steps import Graph
from gradloom.compiler.templates import Placeholder, template_of
from gradloom.graph.device import CPU, Device
from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.graph.spec import Spec
from gradloom.kernels.launch import Launch, Lowering

# Finding which launches can run at once takes longer than it saves in a few runs.
_RUNS_BEFORE_OVERLAP = 3

# What is left of a run that has begun: its stages, and what the slots after the inputs hold.
Progress = tuple[list[Stage], list[Any]]


class Plan:
    """Launches over numbered *slots* of memory: the inputs, `fresh`, constants and then arenas."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.fallbacks: list[tuple[Device, str]] = []
        # For each output, the buffer whose memory it ends up in.
        self.homes: list[Buffer] = []
        # The homes that are neither inputs nor constants.
        self.fresh: list[Buffer] = []
        self.overwritten: set[Buffer] = set()
        self.stages: list[Stage] = []
        # What the slots after the inputs start with: a constant's memory, or None.
        self.initial: list[Any] = []
        # The bytes of all temporaries, and of the arenas that they share.
        self.unshared_bytes = self.arena_bytes = 0
        # Stays 0 for an eager op, whose operands may share memory.
        self.runs_before_overlap = 0
        # For each of the first launches, which change no input and have no effect: how many of the
        # graph's nodes it and the launches before it come from.
        self.node_counts: list[int] = []

    @cached_property
    def early_cycles(self) -> int:
        """The estimated work of those launches, or 0 if the plan uses any device but the CPU."""
        if any(launch.device is not CPU for launch in self.launches):
            return 0
        return sum(launch.cycles for launch in self.launches[: len(self.node_counts)])

    def run(
        self, memories: list[Any], offsets: list[int], progress: Progress | None = None
    ) -> Sequence[Any]:
        """Given each input's memory and its start in bytes, run and give the memories of `fresh`.

        All lists are used up. A donated input's entry is cleared once it is no longer needed.
        """
        count = len(memories)
        stages, rest = progress or (self.stages, self.initial)
        memories += rest
        if progress:
            rest.clear()
        offsets += [0] * (len(memories) - len(offsets))
        for device, reason in self.fallbacks:
            backends[device].counters.host_fallbacks += 1
            _warn_once(reason)
        if self.runs_before_overlap:
            self.runs_before_overlap -= 1
            for stage in () if self.runs_before_overlap else self.stages:
                stage.executable.overlap()
        for allocations, executable, releases in stages:
            for slot, allocate, size in allocations:
                memories[slot] = allocate(size)
            executable.run(memories, offsets)
            for slot in releases:
                memories[slot] = None
        return memories[count : count + len(self.fresh)]


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason}. This is slow; float32 stays on the device", RuntimeWarning, 2)


@contextmanager
def without_collections() -> Iterator[None]:
    """Planning makes many objects and little garbage. Collecting would add half to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_collections()
def compile_graph(
    nodes: Sequence[Node],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    donated: Collection[Buffer] | None = None,
) -> Plan:
    """No value's bits depend on which buffers are `outputs`. Nodes and buffers stay as they are.

    `donated` are inputs that nothing else holds, whose memory may go as soon as it has been read.
    If they are given, even as none, the plan runs in stages where that lowers its peak memory.
    """
    graph = Graph(nodes, inputs)
    wanted = [graph.number(buffer) for buffer in outputs]
    (_, steps, copies, roots, last_nodes), templates = scheduled(graph, wanted)
    buffers = graph.buffers
    for like in map(buffers.__getitem__, copies):
        buffers.append(Buffer(like.device, like.dtype, like.size))
    linker = Linker(plan := Plan(), buffers, len(inputs))
    linker.aliases = {number: (root, 0) for number, root in roots.items()}
    for (whole, offset), number in graph.elements.items():
        linker.aliases[number] = whole, offset * buffers[whole].dtype.itemsize
    node_counts = (graph.places[last] + 1 for last in accumulate(last_nodes, max))
    for kind, own, label in steps:
        linker.add(work := lowered(templates[kind], label), own)
        if count := next(node_counts, 0):
            plan.node_counts += [count] * len(work.launches)
    homes = [roots.get(number, number) for number in wanted]
    linker.link(homes, None if donated is None else [graph.numbers[each] for each in donated])
    plan.runs_before_overlap = _RUNS_BEFORE_OVERLAP
    plan.overwritten = {buffers[root] for root in roots.values() if root < len(inputs)}
    return plan


def compile_op(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    count: int,
    specs: Sequence[Spec | None],
    origins: Mapping[int, int],
) -> Plan:
    """The plan of an eager op. The first `count` of `specs` are its inputs, and the rest outputs.

    It is run on the memory of each that is not None, and has no `fresh`. `origins` says, by
    their place in `specs`, where operands of positions start: they have no memory to be offset.
    """
    buffers: list[Any] = []
    refs: list[Ref | None] = []
    for place, spec in enumerate(specs):
        if spec is not None:
            buffers.append(Placeholder(len(buffers), spec.device, spec.dtype, spec.span, False))
        refs.append(spec and Ref(buffers[-1], spec, origins.get(place, 0)))
    template = template_of(op, attributes, buffers, refs[:count], refs[count:])
    work = lower(template, label, backends[template.outline.device].target)
    plan = Plan()
    if work.temporaries or work.fallbacks:
        linker = Linker(plan, list(buffers), len(buffers))
        linker.add(work, range(len(buffers)))
        linker.link([], None)
        return plan
    # With nothing to allocate, each operand is its own slot, and running is the executable's job.
    plan.launches, devices = work.launches, [buffer.device for buffer in buffers]
    places = by_launch(work.launches, list(zip(work.indices, work.offsets)))
    plan.run = splits.build(work.launches, places, devices).run  # type: ignore[method-assign, assignment]
    return plan
