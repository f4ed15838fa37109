"""A plan: a graph that is ready to run. An eager op is a plan of one node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.backends import backends
from gradloom.backends.base import Place
from gradloom.compiler import memory
from gradloom.compiler.fuse import fuse
from gradloom.compiler.simplify import without_dead_code, without_repeats
from gradloom.compiler.steps import Step, step_of
from gradloom.graph.device import Device
from gradloom.graph.nodes import Buffer, Node
from gradloom.kernels.launch import Launcher


class Plan:
    """`run` is given the memory of the `inputs` and then that of the buffers in `fresh`."""

    def __init__(
        self,
        device: Device,
        steps: Sequence[Step],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
    ) -> None:
        self.device, self.backend = device, backends[device]
        launcher = Launcher(device, self.backend.target)
        for step in steps:
            launcher.label = " + ".join(dict.fromkeys(step.labels))
            step.op(launcher, *step.sources, *step.sinks, *step.attributes)
        self.launches = launcher.launches

        roots = memory.roots(steps)
        # For each output, the buffer whose memory it ends up in.
        self.homes = [roots.get(buffer, buffer) for buffer in outputs]
        self.overwritten = set(roots.values()).intersection(inputs)
        given = dict.fromkeys(inputs)
        self.fresh = [b for b in dict.fromkeys(self.homes) if b not in given and b.memory is None]
        places = {buffer: Place(slot) for slot, buffer in enumerate([*inputs, *self.fresh])}
        self.constants: list[Any] = []
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for number, launch in enumerate(self.launches):
            for buffer in (roots.get(each, each) for each in memory.buffers_of(launch)):
                if buffer not in places and buffer.memory is not None:
                    places[buffer] = Place(len(places))
                    self.constants.append(buffer.memory)
                elif buffer not in places:
                    lifetimes[buffer] = lifetimes.get(buffer, (number,))[0], number
        offsets, self.arena_bytes = memory.arena_offsets(lifetimes)
        self.unshared_bytes = sum(buffer.nbytes for buffer in lifetimes)
        self.has_arena, arena = bool(lifetimes), len(places)
        places.update({buffer: Place(arena, offset) for buffer, offset in offsets.items()})
        places.update({buffer: places[root] for buffer, root in roots.items() if root in places})
        self.executable = self.backend.build(self.launches, places, arena + self.has_arena)

    def run(self, memories: list[Any], offsets: list[int]) -> None:
        """`offsets` are in bytes. Both lists are used up."""
        memories += self.constants
        if self.has_arena:
            memories.append(self.backend.allocate(self.arena_bytes))
        if len(offsets) < len(memories):
            offsets += [0] * (len(memories) - len(offsets))
        self.executable.run(memories, offsets)


def compile_graph(
    device: Device, nodes: Sequence[Node], inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> Plan:
    nodes, stand_ins = without_repeats(nodes)
    outputs = [stand_ins.get(buffer, buffer) for buffer in outputs]
    needed = set(outputs)
    steps = fuse([step_of(node) for node in without_dead_code(nodes, needed)], needed)
    return Plan(device, memory.with_safe_updates(steps, needed), inputs, outputs)
