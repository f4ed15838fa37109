"""Every decision and rewrite of the compiler that depends on sizes, as a function of templates.

A rule takes a `detail` that holds no size, and templates. It gives a template, or an answer that
holds no size either. `schedule.py` relies on that.

A *link* joins two templates. It pairs each placeholder that the second one uses with an index in
the first, or with the next index past the first one's end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

from gradloom.backends import backends
from gradloom.compiler.reindex import reindexed, reindexed_one_to_one
from gradloom.compiler.templates import Placeholder, StepTemplate, index_of, remembered, template_of
from gradloom.graph.dtypes import float64, position
from gradloom.graph.expr import RESULT, Expr, argument, cost, substitute, walk
from gradloom.graph.nodes import Ref
from gradloom.graph.scalar import cast, ceil_div
from gradloom.graph.spec import Shape, dense, memory_order
from gradloom.kernels.operand import Operand, StridedView, rebased
from gradloom.kernels.pointwise import lower_map

# Beyond these a kernel runs out of registers and prefetch streams, and compiles slowly.
_MAX_STREAMS = 16
_MAX_NODES = 400
# Recomputing a formula this cheap beats a trip through memory.
_CHEAP = 6
# A GPU has time for an activation function, in a few consumers.
_CHEAP_ON_A_GPU, _FEW_LOADS = 32, 3
_MOST_CHANNELS = 1 << 13

Stores = Sequence[tuple[Expr, StridedView]]
Link = tuple[tuple[int, int], ...]
# `ask(rule, detail, *templates)` applies a rule.
Ask = Callable[..., Any]


def _fits(operand: Operand) -> bool:
    if len(operand.all_views) > _MAX_STREAMS:
        streams = [view for view in operand.views if not view.is_scalar]
        if len(operand.targets) + len(streams) > _MAX_STREAMS:
            return False
    return len(walk(operand.formulas)) <= _MAX_NODES


def _has_float64(sink: Operand) -> bool:
    casts = (expr.attribute for expr in walk(sink.formulas) if expr.op == "cast")
    return float64 in (*casts, *(view.buffer.dtype for view in sink.all_views))


def _suits_device(fused: StepTemplate, before: StepTemplate) -> bool:
    """Whether the device can bind the operands of `fused`, or they are no more than `before`."""
    target = backends[fused.outline.device].target
    if not target.is_gpu:
        return True
    # A store that could send a kernel to the host would make its bits depend on being wanted.
    stores = (new for old, new in zip(before.sinks, fused.sinks) if new and new is not old)
    if target.may_lack_float64 and fused.op is not lower_map and any(map(_has_float64, stores)):
        return False

    def count(template: StepTemplate) -> int:
        buffers: list[Any] = [view.buffer for x in template.operands for view in x.all_views]
        whole = {buffer.replaces or buffer for buffer in buffers if not buffer.is_element}
        # A graph's numbers share one buffer for each type.
        shared = {buffer.dtype for buffer in buffers if buffer.is_element}
        return len(shared) + sum(ceil_div(each.nbytes, target.binding_bytes) for each in whole)

    return (needed := count(fused)) <= target.bindings or needed <= count(before)


def _stored(formula: Expr, target: StridedView) -> Expr:
    """What a load from `target` would give, had `formula` been stored there."""
    return cast(formula, target.buffer.dtype)


def _joined(
    link: Link, host: StepTemplate, guest: StepTemplate
) -> tuple[list[Placeholder], Operand]:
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
    return buffers, sink.mapped(
        sink.shape, lambda view: StridedView(renamed[view[0]], view[1], view[2])
    )


@remembered
def worth_inlining(indices: Shape, producer: StepTemplate, *consumers: StepTemplate) -> bool:
    """`indices` has the placeholder of the producer's result in each consumer."""
    sink: Any = producer.sinks[0]
    size = sink.targets[0].buffer.size
    loads = sum(
        operand.numel
        for index, consumer in zip(indices, consumers)
        for operand in consumer.operands
        for view in operand.views
        if index_of(view) == index
    )
    if loads <= size:
        return True
    streams = [
        view
        for view in sink.views
        if view.buffer.dtype is not position and view.footprint == size and not view.is_scalar
    ]
    # A transposition is worth doing once.
    if any(memory_order(view.strides) != memory_order(sink.targets[0].strides) for view in streams):
        return False
    has_time = backends[producer.outline.device].target.is_gpu and loads <= _FEW_LOADS * size
    return cost(sink.formulas) <= (_CHEAP_ON_A_GPU if has_time else _CHEAP) and len(streams) <= 1


@remembered
def inlined(link: Link, consumer: StepTemplate, producer: StepTemplate) -> StepTemplate | None:
    """The consumer, with the producer's formula in place of each load of its result."""
    buffers, sink = _joined(link, consumer, producer)
    operands, count = [*consumer.sources, *consumer.sinks], len(consumer.sources)
    if len(sink.targets) != 1:
        return None
    (target,) = sink.targets
    for place, operand in enumerate(operands):
        if operand is None or all(view.buffer is not target.buffer for view in operand.views):
            continue
        if place < count and place not in consumer.op.loads:
            return None
        views, values = list(operand.views), {}
        for index, view in enumerate(operand.views):
            if view.buffer is target.buffer:
                if (seen := reindexed(sink, target, view, operand.shape)) is None:
                    return None
                (formula,) = rebased(seen.formulas, seen.views, views)
                values[argument(index)] = _stored(formula, target)
        operand = operand.computing(substitute(operand.formulas, values), views).pruned()
        if not _fits(operand):
            return None
        operands[place] = operand
    sources, sinks = operands[:count], operands[count:]
    fused = StepTemplate(
        consumer.op, consumer.attributes, buffers, sources, sinks, consumer.results
    )
    return fused if _suits_device(fused, consumer) else None


@remembered
def absorbed(link: Link, producer: StepTemplate, consumer: StepTemplate) -> StepTemplate | None:
    """The producer with the consumer's stores too, if that reads just the element being stored."""
    buffers, stores = _joined(link, producer, consumer)
    written = {buffers[index] for index in producer.outline.writes}
    if any(target.buffer.replaces in written for target in stores.targets):
        return None
    load = next(view for view in stores.views if view.buffer in written)
    for place in producer.op.stores:
        sink = producer.sinks[place]
        seen_as = next((t for t in sink.targets if t.buffer is load.buffer), None) if sink else None
        if sink is None or seen_as is None:
            continue
        if (moved := reindexed_one_to_one(stores, load, seen_as, sink.shape)) is None:
            return None
        if any(view.buffer in written and view not in sink.targets for view in moved.views):
            return None
        stored = dict(zip(sink.targets, sink.formulas))
        arguments = {
            argument(index): _stored(stored[view], view)
            if view in stored
            else argument(len(sink.views) + index)
            for index, view in enumerate(moved.views)
        }
        formulas = sink.formulas + substitute(moved.formulas, arguments)
        views, targets = sink.views + moved.views, sink.targets + moved.targets
        sink = Operand(sink.shape, sink.dtype, views, formulas, targets, sink.ghosts).pruned()
        fused = producer.with_sink(place, sink, buffers)
        if _fits(sink) and _suits_device(fused, producer):
            return fused
    return None


def _layouts(views: Iterable[StridedView]) -> tuple[StridedView, ...]:
    """The first view of each layout."""
    first: dict[Any, StridedView] = {}
    for view in views:
        if not first or not view.is_scalar:
            first.setdefault(view.axes, view)
    return tuple(first.values())


@remembered
def same_loops(_: None, before: StepTemplate, after: StepTemplate) -> bool:
    """Whether the stores that `after` has gained leave its kernels' loops as they were."""
    for old, new in zip(before.sinks, after.sinks):
        if old is not new and old is not None and new is not None:
            known = {view.axes for view in old.layouts}
            if old.is_plain or any(view.axes not in known for view in _layouts(new.layouts)):
                return False
    return True


def _storing_only(sink: Operand, stores: Stores, ghosts: tuple[StridedView, ...]) -> Operand:
    formulas, targets = zip(*stores)
    return Operand(sink.shape, sink.dtype, sink.views, formulas, targets, ghosts).pruned()


@remembered
def with_stores(detail: tuple[Shape, bool], template: StepTemplate) -> StepTemplate | None:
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
        ghosts: tuple[StridedView, ...] = ()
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
    return StepTemplate(op, attributes, buffers, template.sources, sinks, template.results)


@remembered
def is_small(_: None, template: StepTemplate) -> bool:
    """Whether its results are one short vector at most, such as a number for each channel."""
    shape = template.operands[0].shape
    return prod(shape) == max(shape, default=1) <= _MOST_CHANNELS


@remembered
def may_wait(_: None, template: StepTemplate) -> bool:
    """Whether it is the CPU's, and would keep little alive. A GPU merges such steps instead."""
    is_light = all(buffer.size <= _MOST_CHANNELS for buffer in template.buffers)
    return is_light and not backends[template.outline.device].target.is_gpu


@remembered
def worth_delaying(_: None, producer: StepTemplate, update: StepTemplate) -> bool:
    """Waiting keeps the producer's inputs alive, so they should be the smaller side."""
    sizes = (producer.buffers[index].size for index in producer.outline.loads)
    return sum(size for size in sizes if size > 1) <= update.operands[0].numel


@remembered
def reads_elsewhere(index: int, template: StepTemplate) -> bool:
    """Whether an update that defines this placeholder could read what it has overwritten.

    A sink may read the very element that it then overwrites.
    """
    operands, buffer = template.operands, template.buffers[index]
    return any(
        view.buffer is buffer.replaces and (target not in operand.targets or view[1:] != target[1:])
        for target in (each for sink in operands for each in sink.targets if each.buffer is buffer)
        for operand in operands
        for view in operand.views
    )


def whole(buffer: Any) -> Ref:
    return Ref(buffer, dense(buffer.device, buffer.dtype, (buffer.size,)))


@remembered
def copy_of(index: int, template: StepTemplate) -> StepTemplate:
    """Copies a whole buffer that is like one of the template's."""
    like = template.buffers[index]
    buffers = [Placeholder(n, like.device, like.dtype, like.size, False) for n in range(2)]
    return template_of(lower_map, (argument(0),), buffers, [whole(buffers[0])], [whole(buffers[1])])
