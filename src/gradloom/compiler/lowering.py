"""From a template to its launches, on its device or, where that lacks something, on the host."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from gradloom.backends import backends
from gradloom.compiler.rules import whole
from gradloom.compiler.templates import Placeholder, StepTemplate, remembered
from gradloom.graph.device import CPU, META, Device
from gradloom.graph.dtypes import position
from gradloom.graph.nodes import Buffer
from gradloom.kernels.host import lower_transfer
from gradloom.kernels.launch import Launch, Launcher, Unsupported
from gradloom.kernels.operand import Operand, StridedView
from gradloom.kernels.pointwise import copy, lower_map
from gradloom.kernels.target import Target


class Lowered(NamedTuple):
    launches: list[Launch]
    # The buffers that only these launches use. Their indices follow those of the placeholders.
    temporaries: list[Buffer]
    # For each pointer of each launch in turn: the index of its buffer, and its bytes into that.
    indices: list[int]
    offsets: list[int]
    # Why the host runs it for its device, if it does.
    fallbacks: list[tuple[Device, str]]


def lowered(template: StepTemplate, label: str) -> Lowered:
    target = backends[template.outline.device].target
    return _remembered(template, label, target, target.parallelism)


@remembered
def _remembered(template: StepTemplate, label: str, target: Target, parallelism: int) -> Lowered:
    return lower(template, label, target)


def lower(template: StepTemplate, label: str, target: Target) -> Lowered:
    device, fallbacks = template.outline.device, []
    if device is META:
        return Lowered([], [], [], [], [])
    launcher = Launcher(device, target, label, [])
    try:
        template.op.lower(launcher, *template.sources, *template.sinks, *template.attributes)
    except Unsupported as lack:
        launcher.launches.clear()
        _lower_on_host(launcher, template)
        fallbacks.append((device, f"{label} runs on the host: {device} lacks {lack}"))
    temporaries: dict[Buffer, int] = {}
    indices, offsets = [], []
    for launch in launcher.launches:
        for buffer, offset, _, _ in launch.pointers:
            if type(buffer) is Placeholder:
                indices.append(buffer.index)
            else:
                indices.append(
                    len(template.buffers) + temporaries.setdefault(buffer, len(temporaries))
                )
            offsets.append(offset * buffer.dtype.itemsize)
    return Lowered(launcher.launches, list(temporaries), indices, offsets, fallbacks)


def _stretches(template: StepTemplate) -> dict[Buffer, tuple[int, int]]:
    """The elements that it reaches in each buffer. A replay's input may have no others."""
    ends: defaultdict[Buffer, list[int]] = defaultdict(list)
    for operand, view in ((each, view) for each in template.operands for view in each.all_views):
        if view.buffer.dtype is not position:
            ends[view.buffer] += [view.offset + end * bool(operand.numel) for end in view.reach]
    return {buffer: (min(own), max(own)) for buffer, own in ends.items()}


def _lower_on_host(launcher: Launcher, template: StepTemplate) -> None:
    stretches = _stretches(template)
    twins = {b: Buffer(CPU, b.dtype, high - low) for b, (low, high) in stretches.items()}

    def transfer(source: Buffer, start: int, out: Buffer) -> None:
        stretch = Operand.source(whole(source)).narrow(0, start, out.size)
        lower_transfer(launcher, stretch, Operand.sink(whole(out)))

    def moved(view: StridedView, to: Buffer | None) -> StridedView:
        return (
            view
            if to is None
            else StridedView(to, view.offset - stretches[view.buffer][0], view.axes)
        )

    loaded: list[Any] = [template.buffers[index] for index in template.outline.loads]
    for buffer, twin in twins.items():
        # Any op but an elementwise one may add to what its target holds.
        if template.op is not lower_map or buffer in loaded:
            transfer(buffer, stretches[buffer][0], twin)
    operands = [
        each and each.mapped(each.shape, lambda view: moved(view, twins.get(view.buffer)))
        for each in (*template.sources, *template.sinks)
    ]
    on_host = Launcher(CPU, backends[CPU].target, launcher.label, launcher.launches)
    template.op(on_host, *operands, *template.attributes)
    for sink in template.operands:
        for target in sink.targets:
            # A target may be a view, whose gaps must keep what they hold.
            twin = twins[target.buffer]
            transfer(twin, 0, arrived := Buffer(launcher.device, twin.dtype, twin.size))
            source = Operand.of(sink.shape, moved(target, arrived))
            copy(launcher, source, Operand.of(sink.shape, target))
