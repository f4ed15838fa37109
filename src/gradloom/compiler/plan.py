"""A plan: a graph that is ready to run. An eager op is a plan of one node."""

from __future__ import annotations

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from gradloom.backends import backends
from gradloom.backends.base import Executable, Place
from gradloom.compiler import memory, splits
from gradloom.compiler.lowering import Lowered, lower, lowered
from gradloom.compiler.schedule import scheduled
from gradloom.compiler.steps import Graph
from gradloom.compiler.templates import Placeholder, template_of
from gradloom.graph.device import Device
from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.graph.spec import Spec
from gradloom.kernels.launch import Launch, Lowering


class Stage(NamedTuple):
    # The slots that get memory before it runs, each with a backend's function for that and a size.
    allocations: list[tuple[int, Callable[[int], Any], int]]
    executable: Executable
    # The slots that are released when it has run.
    releases: list[int]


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

    def run(self, memories: list[Any], offsets: list[int]) -> Sequence[Any]:
        """Given each input's memory and its start in bytes, run and give the memories of `fresh`.

        Both lists are used up. A donated input's entry is cleared once it is no longer needed.
        """
        count = len(memories)
        memories += self.initial
        offsets += [0] * (len(memories) - len(offsets))
        for device, reason in self.fallbacks:
            backends[device].counters.host_fallbacks += 1
            _warn_once(reason)
        for allocations, executable, releases in self.stages:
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
def _without_collections() -> Iterator[None]:
    """Planning makes many objects and no cycles. Collections in it would add half to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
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
    (_, steps, copies, roots), templates = scheduled(graph, wanted)
    buffers = graph.buffers
    for like in map(buffers.__getitem__, copies):
        buffers.append(Buffer(like.device, like.dtype, like.size))
    linker = _Linker(buffers, len(inputs))
    linker.aliases = {number: (root, 0) for number, root in roots.items()}
    for (whole, offset), number in graph.elements.items():
        linker.aliases[number] = whole, offset * buffers[whole].dtype.itemsize
    for kind, own, label in steps:
        linker.add(lowered(templates[kind], label), own)
    homes = [roots.get(number, number) for number in wanted]
    plan = linker.link(
        homes, None if donated is None else {graph.numbers[buffer] for buffer in donated}
    )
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

    It is run on the memory of each that is not None. `origins` says, by their place in `specs`,
    where operands of positions start: they have no memory to be offset.
    """
    buffers: list[Any] = []
    refs: list[Ref | None] = []
    for place, spec in enumerate(specs):
        if spec is not None:
            buffers.append(Placeholder(len(buffers), spec.device, spec.dtype, spec.span, False))
        refs.append(spec and Ref(buffers[-1], spec, origins.get(place, 0)))
    template = template_of(op, attributes, buffers, refs[:count], refs[count:])
    work = lower(template, label, backends[template.outline.device].target)
    if work.temporaries or work.fallbacks:
        linker = _Linker(list(buffers), len(buffers))
        linker.add(work, range(len(buffers)))
        return linker.link([], None)
    # With nothing to allocate, each operand is its own slot, and running is the executable's job.
    plan, devices = Plan(), [buffer.device for buffer in buffers]
    places = _by_launch(work.launches, list(zip(work.indices, work.offsets)))
    plan.launches = work.launches
    plan.run = splits.build(work.launches, places, devices).run  # type: ignore[method-assign, assignment]
    return plan


def _by_launch(launches: Sequence[Launch], places: list[Place]) -> list[list[Place]]:
    """Deals out the places of all their pointers."""
    stop = 0
    return [places[stop : (stop := stop + len(launch.pointers))] for launch in launches]


class _Linker:
    """Gathers lowered steps, and gives each buffer a place. The first `count` are inputs."""

    def __init__(self, buffers: list[Buffer], count: int) -> None:
        self.buffers, self.count, self.plan = buffers, count, Plan()
        # Buffers that lie in another's memory: its number, and the bytes into it.
        self.aliases: dict[int, tuple[int, int]] = {}
        # For each pointer of each launch in turn: its buffer, and its bytes into that.
        self.pointed: list[int] = []
        self.offsets: list[int] = []

    def add(self, work: Lowered, own: Sequence[int]) -> None:
        if work.temporaries:
            own = [*own, *range(len(self.buffers), len(self.buffers) + len(work.temporaries))]
            self.buffers += work.temporaries
        self.pointed += map(own.__getitem__, work.indices)
        self.offsets += work.offsets
        self.plan.launches += work.launches
        self.plan.fallbacks += work.fallbacks

    def link(self, homes: Sequence[int], donated: Collection[int] | None) -> Plan:
        plan, buffers, count = self.plan, self.buffers, self.count
        plan.homes = [buffers[number] for number in homes]
        fresh = [n for n in dict.fromkeys(homes) if n >= count and buffers[n].memory is None]
        plan.fresh = [buffers[number] for number in fresh]
        first, last = self._uses()
        others = set(first).difference(range(count), fresh)
        constants = [n for n in first if n in others and buffers[n].memory is not None]
        temporaries = [n for n in first if n in others and buffers[n].memory is None]
        slots = [*range(count), *fresh, *constants]
        self.places: dict[int, Place] = {number: (slot, 0) for slot, number in enumerate(slots)}
        self.devices = [buffers[number].device for number in slots]
        plan.initial = [buffers[number].memory for number in slots[count:]]

        end = len(plan.launches)
        spent = sorted(set(donated or ()).difference(homes))
        lifetimes = {n: (first[n], last[n], buffers[n].nbytes) for n in temporaries}
        lifetimes |= {n: (first.get(n, 0), end, buffers[n].nbytes) for n in fresh}
        lifetimes |= {n: (-1, last.get(n, 0), buffers[n].nbytes) for n in spent}
        starts = [0] if donated is None else memory.stage_starts(list(lifetimes.values()), end)
        allocations: list[list[Any]] = [[] for _ in starts]
        releases: list[list[int]] = [[] for _ in starts]
        stage_of = [n for n, (a, b) in enumerate(pairwise([*starts, end + 1])) for _ in range(a, b)]
        for number in fresh:
            born, _, size = lifetimes[number]
            allocate = backends[buffers[number].device].allocate
            allocations[stage_of[born]].append((self.places[number][0], allocate, size))
        for number in spent:
            releases[stage_of[lifetimes[number][1]]].append(number)
        # Temporaries share an arena if they come and go with the same stages.
        groups: defaultdict[tuple[Device, int, int], list[int]] = defaultdict(list)
        for number in temporaries:
            born, died, size = lifetimes[number]
            groups[buffers[number].device, stage_of[born], stage_of[died]].append(number)
            plan.unshared_bytes += size
        for (device, born, died), group in groups.items():
            backend, base = backends[device], len(self.devices)
            arrange = memory.one_arena if backend.has_arena else memory.reused_buffers
            placed, sizes = arrange([lifetimes[number] for number in group])
            self.places.update({n: (base + slot, at) for n, (slot, at) in zip(group, placed)})
            for slot, size in enumerate(sizes, base):
                allocations[born].append((slot, backend.allocate_arena, size))
                releases[died].append(slot)
            self.devices += [device] * len(sizes)
            plan.initial += [None] * len(sizes)
            plan.arena_bytes += sum(sizes)
        plan.stages = list(map(Stage, allocations, self._executables(starts), releases))
        return plan

    def _uses(self) -> tuple[dict[int, int], dict[int, int]]:
        """The first and the last launch that uses each buffer's memory, in order of the first."""
        times = [n for n, launch in enumerate(self.plan.launches) for _ in launch.pointers]
        owner = {number: whole for number, (whole, _) in self.aliases.items()}
        owners = list(map(owner.get, self.pointed, self.pointed))
        last = dict(zip(owners, times))
        first = dict(last)
        first.update(zip(reversed(owners), reversed(times)))
        return first, last

    def _executables(self, starts: list[int]) -> list[Executable]:
        places, launches = self.places, self.plan.launches
        for number, (whole, offset) in self.aliases.items():
            if whole in places:
                places[number] = places[whole][0], places[whole][1] + offset
        found = zip(map(places.__getitem__, self.pointed), self.offsets)
        own = _by_launch(launches, [(slot, start + offset) for (slot, start), offset in found])
        if len(starts) == 1:
            return [splits.build(launches, own, self.devices)]
        stretches = pairwise([*starts, len(launches)])
        return [splits.build(launches[a:b], own[a:b], None) for a, b in stretches]
