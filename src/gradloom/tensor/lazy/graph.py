"""The ops that a thread has recorded and not yet run.

Tensors are as ever, but a cell may hold a *pending* buffer, which has no memory yet. A flush runs
the graph, and gives memory to the pending buffers that some cell still holds.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

from gradloom.backends import backends
from gradloom.compiler.plan import Progress
from gradloom.graph.device import CPU
from gradloom.graph.dtypes import position
from gradloom.graph.nodes import Buffer, Node, claimed
from gradloom.graph.spec import Spec
from gradloom.kernels.launch import Lowering
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.dispatch import (
    copy_of,
    launch_copy,
    lock,
    materialised,
    require_one_device,
    uploaded_numbers,
)
from gradloom.tensor.interrupts import uninterrupted
from gradloom.tensor.lazy import collector, speculation
from gradloom.tensor.lazy.plans import CachedPlan, Entry, GraphInput, decoded, planned
from gradloom.tensor.mode import mode

_ABSENT = None, None, 0
# A long graph is cut where it starts to repeat itself, so that the turns of a loop share a plan.
# Past the limit it is cut anywhere.
_LONG_OPS, _LIMIT = 1024, 16_384
# From this many ops on, garbage collections wait for the flush.
_MANY_OPS = 32
# A smaller upload is not taken for a batch.
_BATCH_BYTES = 16 << 10
# An index check or a condition runs at once if at most this many pending ops lead to it.
_MAX_ANCESTORS = 32
# A smaller input is not worth releasing while its plan runs.
_DONATED_BYTES = 4 << 10


class LazyGraph:
    """With `is_whole`, it holds one call of a compiled function, and is cut only if it must be."""

    def __init__(self, is_whole: bool = False) -> None:
        self.is_whole = is_whole
        # Marks the cells that it makes, for a trace.
        self.origin: object = None
        # Whether backward drops what is cheap to compute again, and the barrier of such work.
        self.recomputes, self.barrier = False, 0
        self.flushes, self.has_failed = 0, False
        self.latest: CachedPlan | None = None
        self._postpones = False
        self._speculation: speculation.Speculation | None = None
        self._clear()

    def _clear(self) -> None:
        self.entries: list[Entry] = []
        # An entry names pending buffer `n` as `n`, and input `n` as `-1 - n`.
        self.buffers: list[Buffer] = []
        self.inputs: list[GraphInput] = []
        # What the entries leave unsaid about pending buffers.
        self.facts: list[tuple[int, Any]] = []
        # The inputs whose place in their buffer is part of the plan. Others may start anywhere.
        self.pinned: set[Buffer] = set()
        # Each recipe's repeated values.
        self.recomputed: dict[object, dict[Buffer, Buffer]] = {}
        self._numbers: dict[Any, int] = {}
        self._claims: dict[Buffer, object] = {}
        # How many entries there were at the first upload of each kind.
        self._uploads: dict[Spec, int] = {}
        self._has_backward = False
        # How many entries there will be when `_when_due` is next called.
        self._due = _MANY_OPS if self.is_whole else speculation.STRIDE
        self._opening: speculation.Opening | None = None
        self._stop_speculating()
        self._resume_collections()

    def postpone_collections(self) -> None:
        """Until the next flush, since many objects are about to be made."""
        if not self._postpones:
            self._postpones = True
            collector.postpone()

    def _resume_collections(self) -> None:
        if self._postpones:
            self._postpones = False
            collector.resume()

    def before_upload(self, spec: Spec) -> None:
        """A second batch means a new turn of a loop. Without a cut, all of them would be kept."""
        if not self.is_whole and spec.numel * spec.dtype.itemsize >= _BATCH_BYTES:
            if self._uploads.get(spec, _LIMIT) < len(self.entries):
                self.flush()
            self._uploads.setdefault(spec, len(self.entries))

    def before_backward(self) -> None:
        """A plan of many backward passes would add up their gradients late, and keep them all."""
        if self._has_backward and not self.is_whole:
            self.flush()
        self._has_backward = True

    def empty(self, spec: Spec) -> Tensor:
        # So that a device which cannot be opened says so here, and not at a flush.
        backends[spec.device]
        with lock:
            buffer = Buffer(spec.device, spec.dtype, spec.numel)
            buffer.graph, buffer.number = self, len(self.buffers)
            self.buffers.append(buffer)
            self.facts.append((buffer.number, spec))
            return wrap(Cell(buffer, self.origin), spec)

    def launch(
        self,
        label: str,
        op: Lowering,
        attributes: tuple[Any, ...],
        inputs: Sequence[Tensor | None],
        specs: Sequence[Spec | None],
    ) -> list[Any]:
        with lock:
            if len(self.entries) >= self._due:
                self._when_due(label, specs)
            refs, buffers = self._refs(label, op, inputs, specs), self.buffers
            first = number = len(buffers)
            outputs: list[Any] = []
            for spec in specs:
                if spec is None:
                    outputs.append(None)
                    refs += _ABSENT
                    continue
                buffers.append(buffer := Buffer(spec[0], spec[1], prod(spec[2])))
                buffer.graph, buffer.number = self, number
                outputs.append(wrap(Cell(buffer, self.origin), spec))
                refs += number, spec, 0
                number += 1
            self.entries.append((first, label, op, attributes, self.barrier, len(inputs), (*refs,)))
            return outputs

    def update(
        self,
        label: str,
        op: Lowering,
        attributes: tuple[Any, ...],
        inputs: Sequence[Tensor | None],
        targets: Sequence[Tensor],
    ) -> None:
        """Each target's cell moves on to a new buffer, which starts from the old one."""
        with lock:
            specs = []
            for x in targets:
                specs.append(x._spec)
                if x._cell.buffer.literal is not None:
                    x._cell.hold(launch_copy(x._cell.buffer))
            if len(self.entries) >= self._due:
                self._when_due(label, specs)
            refs, buffers = self._refs(label, op, inputs, specs), self.buffers
            first = len(buffers)
            moves: dict[Cell, Buffer] = {}
            for x in targets:
                if (new := moves.get(cell := x._cell)) is None:
                    old = cell.buffer
                    if old.graph is self:
                        replaced = old.number
                    else:
                        self.pinned.add(old)
                        replaced = self._numbers.get(old) or self._input(old, 0)
                    new = moves[cell] = Buffer(old.device, old.dtype, old.size, None, old)
                    new.graph, new.number = self, len(buffers)
                    buffers.append(new)
                    self.facts.append((new.number, replaced))
                refs += new.number, x._spec, 0 + x._offset
            self.entries.append((first, label, op, attributes, self.barrier, len(inputs), (*refs,)))
            for cell, new in moves.items():
                cell.hold(new)

    def check(
        self, label: str, op: Lowering, attributes: tuple[Any, ...], inputs: Sequence[Any]
    ) -> bool:
        """Run an index check now, on a copy of the pending work behind it, unless that is long."""
        with lock:
            refs = tuple(self._refs(label, op, inputs, ()))
            if (entries := self._ancestors(refs[::3])) is None:
                return False
            entries.append((0, label, op, attributes, 0, len(inputs), refs))
            cached = planned(entries, self, (), ())
            cached.plan.run(*self._operands(cached, spare_holders=0))
            return True

    def plan_of(self, buffer: Buffer) -> CachedPlan | None:
        """A plan for one pending buffer alone, unless the work behind it is long."""
        entries = self._ancestors([buffer.number])
        return None if entries is None else planned(entries, self, [buffer.number], ())

    def _ancestors(self, numbers: Sequence[int | None]) -> list[Entry] | None:
        """The entries that lead to these buffers, if they are few and have no effects."""
        waiting = [number for number in numbers if number is not None and number >= 0]
        needed: dict[int, Entry] = {}
        while waiting and len(needed) <= _MAX_ANCESTORS:
            number = waiting.pop()
            if (old := self.buffers[number].replaces) is not None and old.graph is self:
                waiting.append(old.number)
            if (place := self._place_of(number)) is None or place in needed:
                continue
            _, _, producer, _, _, count, operands = needed[place] = self.entries[place]
            if producer.effect:
                return None
            waiting += [n for n in operands[: 3 * count : 3] if n is not None and n >= 0]
        return None if waiting else [needed[place] for place in sorted(needed)]

    def _place_of(self, number: int) -> int | None:
        """Of the entry that writes this pending buffer. None writes one that `empty` has made."""
        if (place := bisect_right(self.entries, number, key=itemgetter(0)) - 1) < 0:
            return None
        *_, count, refs = self.entries[place]
        return place if number in refs[3 * count :: 3] else None

    def producer(self, buffer: Buffer) -> Node | None:
        """The op that makes a pending buffer, unless that is an update or there is none."""
        if buffer.graph is not self or buffer.replaces is not None:
            return None
        if (place := self._place_of(buffer.number)) is None:
            return None
        *_, refs = entry = self.entries[place]
        numbers = (n for n in refs[::3] if n is not None)
        places = {n: self.inputs[-1 - n] if n < 0 else (self.buffers[n], 0) for n in numbers}
        return decoded([entry], places)[0]

    def nodes(self) -> list[Node]:
        """The entries, over the buffers themselves."""
        places = [(each, 0) for each in self.buffers] + self.inputs[::-1]
        return decoded(self.entries, places)

    def live(self) -> list[Buffer]:
        return claimed(self.buffers)

    def flush(self) -> None:
        with lock:
            if self.buffers or self.entries:
                self.run(self.live())
            self._resume_collections()

    def run(self, outputs: list[Buffer], donates: bool = True) -> CachedPlan:
        """Give memory to `outputs`, and start afresh. Ctrl-C waits, since it would lose them."""
        donated = [
            number
            for number, (buffer, _) in enumerate(self.inputs if donates else ())
            if buffer.size * buffer.dtype.itemsize >= _DONATED_BYTES and buffer.holders == 1
        ]
        self._speculate()
        try:
            numbers = [buffer.number for buffer in outputs]
            self.latest = cached = planned(self.entries, self, numbers, donated)
        except Exception:
            self.abandon()
            raise
        uninterrupted(partial(self._execute, cached, outputs))
        return cached

    def _execute(self, cached: CachedPlan, outputs: list[Buffer]) -> None:
        try:
            memories, offsets = self._operands(cached, spare_holders=1)
            kept = {place: memories[place] for place in cached.overwritten}
            for place in cached.donated:
                self.inputs[cached.feeds[place]][0].memory = None
            if (progress := self._stop_speculating(cached)) is None:
                cached.bytes_before = backends[CPU].counters.live_bytes
            kept |= enumerate(cached.plan.run(memories, offsets, progress), len(cached.feeds))
            if self._opening is not None:
                speculation.remember(self._opening, cached)
            for buffer, home in zip(outputs, cached.homes):
                buffer.memory = kept[home]
            for place in cached.shared:
                outputs[place].pin()
            self._finish()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Start afresh. What was to be updated keeps what it has, and the rest has no value."""
        for buffer in self.buffers:
            if buffer.memory is None and buffer.replaces and buffer.replaces.memory is not None:
                buffer.memory = buffer.replaces.memory
                buffer.pin()
                buffer.replaces.pin()
        self.has_failed = True
        self._finish()

    def forget(self) -> None:
        """Start afresh, and leave the buffers as mere names for those who have taken `nodes`."""
        for buffer in self.buffers:
            buffer.graph = None
        self._clear()

    def _finish(self) -> None:
        for buffer in self.buffers:
            buffer.graph = buffer.replaces = None
        self.flushes += 1
        self._clear()

    def _operands(self, cached: CachedPlan, spare_holders: int) -> tuple[list[Any], list[int]]:
        """What the plan runs on. An input that it overwrites is copied if others need that."""
        memories, offsets = [], []
        for number in cached.feeds:
            buffer, offset = self.inputs[number]
            memories.append(buffer.memory)
            offsets.append(offset and (buffer not in self.pinned) * offset * buffer.dtype.itemsize)
        for place in cached.overwritten:
            if (buffer := self.inputs[cached.feeds[place]][0]).holders > spare_holders:
                memories[place] = copy_of(buffer).memory
        for (device, dtype), numbers in cached.literals.items():
            values = [self.inputs[number][0].literal for number in numbers]
            memories.append(uploaded_numbers(values, dtype, device))
        return memories, offsets

    def _refs(
        self, label: str, op: Lowering, inputs: Sequence[Any], outputs: Sequence[Spec | None]
    ) -> list[Any]:
        """A number, a spec and an offset for each input. Adding 0 refuses the offsets of `vmap`."""
        refs: list[Any] = []
        device, changes = None, 0
        for spec in outputs:
            if spec is not None and spec[0] is not device:
                device, changes = spec[0], changes + 1
        for x in inputs:
            if x is None:
                refs += _ABSENT
                continue
            if (buffer := x._cell.buffer).device is not device:
                device, changes = buffer.device, changes + 1
            if buffer.graph is self:
                refs += buffer.number, x._spec, 0 + x._offset
            else:
                # Each start is an input of its own, so that a new slice needs no new plan.
                key = (buffer, offset) if (offset := 0 + x._offset) else buffer
                refs += self._numbers.get(key) or self._input(buffer, offset), x._spec, 0
        if changes > 1:
            require_one_device(label, op, [*refs[1::3], *outputs])
        return refs

    def _input(self, buffer: Buffer, offset: int) -> int:
        """The number of a new input."""
        if buffer.literal is None and buffer not in self._claims:
            if buffer.memory is None:
                materialised("deferred work", buffer)
            if buffer.dtype is position:
                self.pinned.add(buffer)
            # So that a write from elsewhere goes to a copy.
            self._claims[buffer] = buffer.claim
        self.inputs.append(place := (buffer, offset))
        number = self._numbers[place if offset else buffer] = -len(self.inputs)
        return number

    def _when_due(self, label: str, specs: Sequence[Spec | None]) -> None:
        """The graph has grown to `_due` ops, and here comes another."""
        count, long = len(self.entries), 4 * _LIMIT if self.is_whole else _LONG_OPS
        if count >= long:
            _, first_label, _, _, _, inputs, refs = self.entries[0]
            repeats = label == first_label and tuple(specs) == refs[3 * inputs + 1 :: 3]
            if repeats or count >= _LIMIT:
                self.flush()
                return
        if count >= _MANY_OPS:
            self.postpone_collections()
        if count == speculation.STRIDE and not self.is_whole:
            self._stop_speculating()
            self._opening = tuple(self.entries), mode.grad_enabled
            self._speculation = speculation.guess(self._opening)
        if count < long or count % speculation.STRIDE == 0:
            self._speculate()
        usual = _MANY_OPS if count < _MANY_OPS else long
        self._due = min(count + speculation.STRIDE, long) if self._speculation else usual

    def _speculate(self) -> None:
        """Too little memory, or Ctrl-C, leaves all the work to the flush."""
        if self._speculation is not None:
            holds = False
            try:
                with suppress(MemoryError):
                    holds = self._speculation.follow(self)
            finally:
                if not holds:
                    self._stop_speculating()

    def _stop_speculating(self, cached: CachedPlan | None = None) -> Progress | None:
        """What has been done of `cached`, if that was the guess."""
        guessed, self._speculation = self._speculation, None
        if guessed is None:
            return None
        progress = guessed.run.stop()
        return progress if guessed.cached is cached else None
