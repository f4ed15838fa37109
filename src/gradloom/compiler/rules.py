"""Every decision and rewrite of the compiler that depends on sizes, as a function of templates.

A rule takes a `detail` that holds no size, and templates. It gives a template, or an answer that
holds no size either. `schedule.py` relies on that.

A *link* joins two templates. It pairs each placeholder that the second one uses with an index in
the first, or with the next index past the first one's end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradloom.backends import backends
from gradloom.compiler.reindex import reindexed, reindexed_one_to_one
from gradloom.compiler.templates import Placeholder, Template, index_of, remembered, template_of
from gradloom.graph.dtypes import float64, position
from gradloom.graph.expr import RESULT, Expr, argument, cost, substitute, walk
from gradloom.graph.nodes import Ref
from gradloom.graph.scalar import cast, ceil_div
from gradloom.graph.spec import Shape, dense
from gradloom.kernels.operand import Leaf, Operand, rebased
from gradloom.kernels.pointwise import lower_map

# Beyond these a kernel runs out of registers and prefetch streams, and compiles slowly.
_MAX_STREAMS = 16
_MAX_NODES = 400
# Recomputing a formula this cheap beats a trip through memory.
_CHEAP = 6

Stores = Sequence[tuple[Expr, Leaf]]
Link = tuple[tuple[int, int], ...]
# `ask(rule, detail, *templates)` applies a rule.
Ask = Callable[..., Any]


def _fits(operand: Operand) -> bool:
    if len(operand.all_leaves) > _MAX_STREAMS:
        streams = [leaf for leaf in operand.leaves if not leaf.is_scalar]
        if len(operand.targets) + len(streams) > _MAX_STREAMS:
            return False
    return len(walk(operand.formulas)) <= _MAX_NODES


def _has_float64(sink: Operand) -> bool:
    casts = (expr.attribute for expr in walk(sink.formulas) if expr.op == "cast")
    return float64 in (*casts, *(leaf.buffer.dtype for leaf in sink.all_leaves))


def _suits_device(fused: Template, before: Template) -> bool:
    """Whether the device can bind the operands of `fused`, or they are no more than `before`."""
    target = backends[fused.outline.device].target
    if not target.is_gpu:
        return True
    # A store that could send a kernel to the host would make its bits depend on being wanted.
    stores = (new for old, new in zip(before.sinks, fused.sinks) if new and new is not old)
    if target.may_lack_float64 and fused.op is not lower_map and any(map(_has_float64, stores)):
        return False

    def count(template: Template) -> int:
        buffers: list[Any] = [leaf.buffer for x in template.operands for leaf in x.all_leaves]
        whole = {buffer.replaces or buffer for buffer in buffers if not buffer.is_element}
        # A graph's numbers share one buffer for each type.
        shared = {buffer.dtype for buffer in buffers if buffer.is_element}
        return len(shared) + sum(ceil_div(each.nbytes, target.binding_bytes) for each in whole)

    return (needed := count(fused)) <= target.bindings or needed <= count(before)


def _stored(formula: Expr, target: Leaf) -> Expr:
    """What a load from `target` would give, had `formula` been stored there."""
    return cast(formula, target.buffer.dtype)


def _joined(link: Link, host: Template, guest: Template) -> tuple[list[Placeholder], Operand]:
    """The placeholders of both, and the sink of the elementwise `guest` over them."""
    buffers, renamed = list(host.buffers), {}
    for own, index in link:
        old = guest.buffers[own]
        if index == len(buffers):
            buffers.append(Placeholder(index, old.device, old.dtype, old.size, old.is_element))
        renamed[old] = buffers[index]
    for old, new in renamed.items():
        if old.replaces is not None and new.index >= len(host.buffers):
            new.replaces = renamed[old.replaces]  # type: ignore[index]
    sink: Any = guest.sinks[0]
    return buffers, sink.mapped(sink.shape, lambda leaf: Leaf(renamed[leaf[0]], leaf[1], leaf[2]))


@remembered
def worth_inlining(indices: Shape, producer: Template, *consumers: Template) -> bool:
    """`indices` has the placeholder of the producer's result in each consumer."""
    sink: Any = producer.sinks[0]
    size = sink.targets[0].buffer.size
    loads = sum(
        operand.numel
        for index, consumer in zip(indices, consumers)
        for operand in consumer.operands
        for leaf in operand.leaves
        if index_of(leaf) == index
    )
    if loads <= size:
        return True
    streams = [
        leaf
        for leaf in sink.leaves
        if leaf.buffer.dtype is not position and leaf.footprint == size and not leaf.is_scalar
    ]
    return cost(sink.formulas) <= _CHEAP and len(streams) <= 1


@remembered
def inlined(link: Link, consumer: Template, producer: Template) -> Template | None:
    """The consumer, with the producer's formula in place of each load of its result."""
    buffers, sink = _joined(link, consumer, producer)
    operands, count = [*consumer.sources, *consumer.sinks], len(consumer.sources)
    if len(sink.targets) != 1:
        return None
    (target,) = sink.targets
    for place, operand in enumerate(operands):
        if operand is None or all(leaf.buffer is not target.buffer for leaf in operand.leaves):
            continue
        if place < count and place not in consumer.op.loads:
            return None
        leaves, values = list(operand.leaves), {}
        for index, leaf in enumerate(operand.leaves):
            if leaf.buffer is target.buffer:
                if (seen := reindexed(sink, target, leaf, operand.shape)) is None:
                    return None
                (formula,) = rebased(seen.formulas, seen.leaves, leaves)
                values[argument(index)] = _stored(formula, target)
        operand = operand.computing(substitute(operand.formulas, values), leaves).pruned()
        if not _fits(operand):
            return None
        operands[place] = operand
    sources, sinks = operands[:count], operands[count:]
    fused = Template(consumer.op, consumer.attributes, buffers, sources, sinks, consumer.results)
    return fused if _suits_device(fused, consumer) else None


@remembered
def absorbed(link: Link, producer: Template, consumer: Template) -> Template | None:
    """The producer with the consumer's stores too, if that reads just the element being stored."""
    buffers, stores = _joined(link, producer, consumer)
    written = {buffers[index] for index in producer.outline.writes}
    if any(target.buffer.replaces in written for target in stores.targets):
        return None
    load = next(leaf for leaf in stores.leaves if leaf.buffer in written)
    for place in producer.op.stores:
        sink = producer.sinks[place]
        view = next((t for t in sink.targets if t.buffer is load.buffer), None) if sink else None
        if sink is None or view is None:
            continue
        if (moved := reindexed_one_to_one(stores, load, view, sink.shape)) is None:
            return None
        if any(leaf.buffer in written and leaf not in sink.targets for leaf in moved.leaves):
            return None
        stored = dict(zip(sink.targets, sink.formulas))
        arguments = {
            argument(index): _stored(stored[leaf], leaf)
            if leaf in stored
            else argument(len(sink.leaves) + index)
            for index, leaf in enumerate(moved.leaves)
        }
        formulas = sink.formulas + substitute(moved.formulas, arguments)
        leaves, targets = sink.leaves + moved.leaves, sink.targets + moved.targets
        sink = Operand(sink.shape, sink.dtype, leaves, formulas, targets, sink.ghosts).pruned()
        fused = producer.with_sink(place, sink, buffers)
        if _fits(sink) and _suits_device(fused, producer):
            return fused
    return None


def _layouts(leaves: Iterable[Leaf]) -> tuple[Leaf, ...]:
    """The first leaf of each layout."""
    first: dict[Any, Leaf] = {}
    for leaf in leaves:
        if not first or not leaf.is_scalar:
            first.setdefault(leaf.axes, leaf)
    return tuple(first.values())


@remembered
def same_loops(_: None, before: Template, after: Template) -> bool:
    """Whether the stores that `after` has gained leave its kernels' loops as they were."""
    for old, new in zip(before.sinks, after.sinks):
        if old is not new and old is not None and new is not None:
            known = {leaf.axes for leaf in old.layouts}
            if old.is_plain or any(leaf.axes not in known for leaf in _layouts(new.layouts)):
                return False
    return True


def _storing_only(sink: Operand, stores: Stores, ghosts: tuple[Leaf, ...]) -> Operand:
    formulas, targets = zip(*stores)
    return Operand(sink.shape, sink.dtype, sink.leaves, formulas, targets, ghosts).pruned()


@remembered
def with_stores(detail: tuple[Shape, bool], template: Template) -> Template | None:
    """With the stores to just the placeholders in `detail`, or None if it has those already.

    A kernel's own result may be among them even if it was dropped before. `detail` also says
    whether the loops are settled. Until they are, they need only allow for that result.
    """
    wanted, settled = detail
    sinks = list(template.sinks)
    for place, sink in enumerate(template.sinks):
        if sink is None:
            continue
        stores = [pair for pair in zip(sink.formulas, sink.targets) if index_of(pair[1]) in wanted]
        ghosts: tuple[Leaf, ...] = ()
        if template.op is not lower_map:
            (result,) = template.results[place].targets  # type: ignore[union-attr]
            if not stores or (index_of(result) in wanted and result not in sink.targets):
                stores.append((RESULT, result))
            ghosts = _layouts(sink.layouts if settled else (stores[0][1], result))
        if tuple(target for _, target in stores) != sink.targets:
            sinks[place] = _storing_only(sink, stores, ghosts)
    if sinks == list(template.sinks):
        return None
    op, attributes, buffers = template.op, template.attributes, template.buffers
    return Template(op, attributes, buffers, template.sources, sinks, template.results)


@remembered
def worth_delaying(_: None, producer: Template, update: Template) -> bool:
    """Waiting keeps the producer's inputs alive, so they should be the smaller side."""
    sizes = (producer.buffers[index].size for index in producer.outline.loads)
    return sum(size for size in sizes if size > 1) <= update.operands[0].numel


@remembered
def reads_elsewhere(index: int, template: Template) -> bool:
    """Whether an update that defines this placeholder could read what it has overwritten.

    A sink may read the very element that it then overwrites.
    """
    operands, buffer = template.operands, template.buffers[index]
    return any(
        leaf.buffer is buffer.replaces and (target not in operand.targets or leaf[1:] != target[1:])
        for target in (each for sink in operands for each in sink.targets if each.buffer is buffer)
        for operand in operands
        for leaf in operand.leaves
    )


def whole(buffer: Any) -> Ref:
    return Ref(buffer, dense(buffer.device, buffer.dtype, (buffer.size,)))


@remembered
def copy_of(index: int, template: Template) -> Template:
    """Copies a whole buffer that is like one of the template's."""
    like = template.buffers[index]
    buffers = [Placeholder(n, like.device, like.dtype, like.size, False) for n in range(2)]
    return template_of(lower_map, (argument(0),), buffers, [whole(buffers[0])], [whole(buffers[1])])
