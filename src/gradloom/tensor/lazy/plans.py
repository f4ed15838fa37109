"""The cache of plans, by the structure of a recorded graph. It holds no tensor's memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from gradloom.backends import backends
from gradloom.compiler.plan import compile_graph, without_collections
from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import DType
from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.kernels.launch import Lowering

if TYPE_CHECKING:
    from gradloom.tensor.lazy.graph import LazyGraph

# An op as it is recorded: the number of its first new buffer, its label, lowering, attributes and
# barrier, its count of inputs, and the number, spec and offset of each input and output in turn.
# It is a plain tuple, since it is made for every op and then hashed.
Entry = tuple[int, str, Lowering, tuple[Any, ...], int, int, tuple[Any, ...]]
# A buffer that is not pending, and the element where the tensors that are read start.
GraphInput = tuple[Buffer, int]
_Places = Sequence[tuple[Buffer, int]] | Mapping[int, tuple[Buffer, int]]

# The cache lets go of the plans that were used longest ago when their ops add up to more.
_MAX_CACHED_OPS = 200_000
# What a plan weighs besides its ops.
_PLAN_OPS = 50


def decoded(entries: Sequence[Entry], places: _Places) -> list[Node]:
    """`places[number]` is the buffer that an entry means, and an offset to add to the entry's."""
    nodes = []
    for _, label, op, attributes, barrier, inputs, flat in entries:
        refs: list[Ref | None] = []
        for number, spec, offset in zip(flat[::3], flat[1::3], flat[2::3]):
            if spec is None:
                refs.append(None)
            else:
                buffer, start = places[number]
                refs.append(Ref(buffer, spec, start + offset))
        operands = tuple(refs[:inputs]), tuple(refs[inputs:])
        nodes.append(Node(op, attributes, *operands, label, barrier or None))
    return nodes


class CachedPlan:
    """A plan, and how a graph's inputs and outputs map to it.

    The plan runs on the memories of the inputs in `feeds`, and then on a vector for each device and
    type in `literals`. Those are Python numbers, so a new value of one needs no new plan.
    """

    @without_collections()
    def __init__(
        self,
        entries: tuple[Entry, ...],
        graph: LazyGraph,
        outputs: Sequence[int],
        donated: Sequence[int],
    ) -> None:
        self.entries, self.op_count, self.last_use = entries, len(entries), 0
        # The host's memory that was in use when it last began at a flush.
        self.bytes_before = 0
        self.feeds: list[int] = []
        self.literals: defaultdict[tuple[Device, DType], list[int]] = defaultdict(list)
        spans = _spans(entries, graph)
        fed, vectors, pinned = list[Buffer](), dict[Any, Buffer](), dict[Buffer, Buffer]()
        places: list[Any] = [None] * (len(graph.buffers) + len(graph.inputs))
        for number in sorted(spans):
            real, offset = graph.inputs[number]
            if real.literal is not None:
                vector = vectors.setdefault(kind := (real.device, real.dtype), Buffer(*kind, 0))
                places[-1 - number] = vector, vector.size
                vector.size += 1
                self.literals[kind].append(number)
                continue
            is_pinned = real in graph.pinned
            if real not in pinned:
                fed.append(
                    Buffer(real.device, real.dtype, real.size if is_pinned else spans[number])
                )
                self.feeds.append(number)
            name = pinned.setdefault(real, fed[-1]) if is_pinned else fed[-1]
            places[-1 - number] = name, offset * is_pinned
        for number, real in enumerate(graph.buffers):
            old = real.replaces
            old = old and (places[old.number][0] if old.graph is graph else pinned.get(old))
            places[number] = Buffer(real.device, real.dtype, real.size, None, old), 0

        # The bytes of each feed that is a whole buffer, by its place.
        whole = set(pinned.values())
        self.pinned = {place: each.nbytes for place, each in enumerate(fed) if each in whole}
        spent = set(donated)
        self.donated = [place for place, number in enumerate(self.feeds) if number in spent]
        self.plan = compile_graph(
            decoded(entries, places),
            [*fed, *vectors.values()],
            [places[number][0] for number in outputs],
            [fed[place] for place in self.donated] if spent or not graph.is_whole else None,
        )
        # Memories are numbered: those of the feeds, and then the plan's fresh ones.
        order = {buffer: place for place, buffer in enumerate([*fed, *self.plan.fresh])}
        self.homes = [order[home] for home in self.plan.homes]
        self.overwritten = sorted(order[buffer] for buffer in self.plan.overwritten)
        self.donated = [place for place in self.donated if place not in self.overwritten]
        # Outputs that turned out to be one value, and so have one memory.
        users = Counter(self.homes)
        self.shared = [place for place, home in enumerate(self.homes) if users[home] > 1]


def _spans(entries: Sequence[Entry], graph: LazyGraph) -> dict[int, int]:
    """The inputs that `entries` use, each with the most elements that one of them reaches."""
    spans: dict[int, int] = {}
    replaced = {number: old for number, old in graph.facts if type(old) is int and old < 0}
    for *_, flat in entries:
        for number, spec in zip(flat[::3], flat[1::3]):
            if number in replaced:
                spans.setdefault(-1 - replaced[number], 0)
            elif spec is not None and number < 0:
                spans[-1 - number] = max(spans.get(-1 - number, 0), spec.span)
    return spans


_cache: dict[tuple[Any, ...], CachedPlan] = {}
_clock = count(1)


def planned(
    entries: Sequence[Entry], graph: LazyGraph, outputs: Sequence[int], donated: Sequence[int]
) -> CachedPlan:
    """The plan of some or all of a graph's entries. `outputs` and `donated` are numbers."""
    firsts: dict[Buffer, int] = {}
    special = [
        (number, firsts.setdefault(buffer, number), offset, buffer.size)
        if buffer.literal is None
        else number
        for number, (buffer, offset) in enumerate(graph.inputs)
        if buffer.literal is not None or buffer in graph.pinned
    ]
    settings = graph.is_whole, backends[CPU].target.parallelism
    entries = tuple(entries)
    key = entries, tuple(graph.facts), tuple(special), tuple(outputs), tuple(donated), settings
    if (cached := _cache.get(key)) is None:
        cached = CachedPlan(entries, graph, outputs, donated)
        _make_room(cached.op_count)
        _cache[key] = cached
    cached.last_use = next(_clock)
    return cached


def _make_room(needed: int) -> None:
    total = needed + sum(each.op_count + _PLAN_OPS for each in _cache.values())
    if total > _MAX_CACHED_OPS:
        for key, cached in sorted(_cache.items(), key=lambda item: item[1].last_use):
            if total > _MAX_CACHED_OPS * 3 // 4:
                total -= cached.op_count + _PLAN_OPS
                del _cache[key]
