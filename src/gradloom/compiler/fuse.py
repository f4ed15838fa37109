"""Fusion: elementwise steps move into the loads of their consumers or the stores of a producer.

Loads come first among elementwise steps, so that work which only backward needs stays there. Then
each remaining one joins the stores of the last step that it waits for, which cannot make a cycle.
What is still left joins the loads of the kernels that allow it. Last, an update in place, which
must stay where it is, draws the step that makes its operand down to itself.

What is fused into a kernel shapes its loops, and so the order of its sums. No value's bits may
depend on which others are wanted, so all that is *settled* without looking at the outputs. Only
then are outputs that were fused away brought back, and dead work dropped. Elementwise steps, which
have no sums, then fuse once more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from gradloom.backends import backends
from gradloom.compiler import rules
from gradloom.compiler.rules import Ask, Link
from gradloom.compiler.steps import Step
from gradloom.kernels.pointwise import lower_map


def fuse(nodes: Sequence[Step], inputs: int, outputs: Collection[int], ask: Ask) -> list[Step]:
    """`nodes` has a step for each node, and stays as it is. The first buffers are the `inputs`."""
    fusion, likely = _Fusion(ask), _likely_outputs(nodes, inputs)
    steps = [Step(node.template, node.buffers, node.origins, node.barrier) for node in nodes]
    steps = fusion.into_loads(steps, likely, _prefers_prologue)
    steps = fusion.without_dead_code(fusion.into_stores(fusion.hoisted(steps)), likely)
    steps = fusion.into_updates(fusion.into_loads(steps, likely, lambda user: True))
    steps = fusion.without_dead_code(steps, likely)

    fusion.settled = True
    steps = fusion.without_dead_code(fusion.with_outputs(steps, nodes, outputs), outputs)
    steps = fusion.into_loads(steps, outputs, lambda user: user.op is lower_map)
    steps = fusion.without_dead_code(fusion.into_stores(steps), outputs)
    return fusion.postponed(fusion.without_dead_code(fusion.into_updates(steps), outputs), inputs)


def _prefers_prologue(user: Step) -> bool:
    """On a GPU, no cache keeps what a producer has stored, and a library's stores take a pass."""
    is_gpu = backends[user.template.outline.device].target.is_gpu
    return is_gpu or user.op is lower_map or user.op.prefers_prologue


def _likely_outputs(steps: Sequence[Step], inputs: int) -> set[int]:
    """What no step reads, and what the update of an input loads, as it does a gradient."""
    state, read, likely = set(range(inputs)), set[int](), set[int]()
    for step in steps:
        read.update(step.reads)
        if not state.isdisjoint(step.updates):
            state.update(step.writes)
            # One that does not load the old value only stores a new one, which nobody else needs.
            likely.update(step.loads if not set(step.updates).isdisjoint(step.loads) else ())
    return likely.union(b for step in steps for b in step.writes if b not in read)


def _is_movable(step: Step) -> bool:
    """Whether it is elementwise and writes new buffers."""
    return step.op is lower_map and not step.updates


def _link(host: Step, guest: Step) -> tuple[Link, list[int]]:
    """How their templates join, and the buffers of the result."""
    buffers, link = list(host.buffers), []
    _, _, loads, writes, updates = guest.template.outline
    for index in dict.fromkeys(loads + writes + updates):
        if (buffer := guest.buffers[index]) not in buffers:
            buffers.append(buffer)
        link.append((index, buffers.index(buffer)))
    return tuple(link), buffers


class _Fusion:
    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        # From then on, only elementwise steps may have their loops changed.
        self.settled = False
        # The steps that were hoisted.
        self.first: dict[Step, None] = {}

    def into_loads(
        self, steps: Sequence[Step], outputs: Collection[int], accepts: Callable[[Step], bool]
    ) -> list[Step]:
        order = {step: number for number, step in enumerate(steps)}
        updated_at = {buffer: order[step] for step in steps for buffer in step.updates}
        readers: defaultdict[int, dict[Step, None]] = defaultdict(dict)
        for step in steps:
            for buffer in step.reads:
                readers[buffer][step] = None
        kept = []
        # Backwards, so that branches which meet again are one consumer when their root is seen.
        for step in reversed(steps):
            kept.append(step)
            if not _is_movable(step) or len(step.writes) != 1:
                continue
            (buffer,) = step.writes
            consumers = [user for user in readers[buffer] if buffer in user.loads]
            if buffer in outputs or buffer in updated_at or not all(map(accepts, consumers)):
                continue
            latest = max((order[consumer] for consumer in consumers), default=0)
            if any(updated_at.get(read, len(steps)) < latest for read in step.loads):
                continue
            if self._inline(step, consumers):
                kept.pop()
                for read in step.loads:
                    readers[read].pop(step, None)
                    readers[read].update(dict.fromkeys(consumers))
        return kept[::-1]

    def _inline(self, producer: Step, consumers: Sequence[Step]) -> bool:
        indices = tuple(user.buffers.index(producer.writes[0]) for user in consumers)
        templates = (user.template for user in consumers)
        if not self.ask(rules.worth_inlining, indices, producer.template, *templates):
            return False
        rewritten = []
        for user in consumers:
            link, buffers = _link(user, producer)
            if not (fused := self.ask(rules.inlined, link, user.template, producer.template)):
                return False
            rewritten.append((fused, buffers))
        for user, (fused, buffers) in zip(consumers, rewritten):
            user.become(fused, buffers)
            user.origins = producer.origins + user.origins
        return True

    def hoisted(self, steps: Sequence[Step]) -> list[Step]:
        """Small work on the inputs alone goes first, so that no step waits for it last.

        A batch norm's scale would otherwise keep the norm out of the convolution before it.
        """
        computed, first = {buffer for step in steps for buffer in step.writes}, self.first
        for step in steps:
            is_free = _is_movable(step) and not step.barrier and computed.isdisjoint(step.loads)
            if is_free and self.ask(rules.is_small, None, step.template):
                first[step] = None
                computed.difference_update(step.writes)
        return [*first, *(step for step in steps if step not in first)]

    def postponed(self, steps: Sequence[Step], inputs: int) -> list[Step]:
        """On the CPU, small work on the inputs goes as late as it can, once fusion is done.

        A plan can then start early: its first steps need only the first ops, and change no input.
        """
        # Going backwards: the place of the next effect, and of each buffer's next read and update.
        wall, read_at, updated_at = len(steps), dict[int, int](), dict[int, int]()
        places: dict[Step, tuple[int, int]] = {}
        for number, step in reversed(list(enumerate(steps))):
            place = number
            changes_input = step.op is lower_map and min(step.updates, default=inputs) < inputs
            is_hoisted = step in self.first and _is_movable(step)
            if (is_hoisted or changes_input) and self.ask(rules.may_wait, None, step.template):
                readers = (read_at.get(buffer, wall) for buffer in step.writes)
                place = min(wall, *readers, *(updated_at.get(old, wall) for old in step.reads))
            places[step] = place, number
            if step.op.effect:
                wall = number
            for uses, buffers in (read_at, step.reads), (updated_at, step.updates):
                uses.update({buffer: min(uses.get(buffer, place), place) for buffer in buffers})
        return sorted(steps, key=places.__getitem__)

    def into_stores(self, steps: Sequence[Step]) -> list[Step]:
        kept: list[Step] = []
        written_at: dict[int, int] = {}
        for step in steps:
            place = -1
            if _is_movable(step):
                place = max((written_at.get(buffer, -1) for buffer in step.loads), default=-1)
            # Recomputed work must not move back to where its inputs were first made.
            may_move = place >= 0 and step.barrier in (0, kept[place].barrier)
            if not (may_move and self._absorb(kept[place], step)):
                place = len(kept)
                kept.append(step)
            for buffer in step.writes:
                written_at[buffer] = place
        return kept

    def into_updates(self, steps: Sequence[Step]) -> list[Step]:
        kept: dict[Step, None] = {}
        # Steps that can still move down: nothing has read their results or changed their inputs.
        unread: dict[int, Step] = {}
        readers: defaultdict[int, list[Step]] = defaultdict(list)
        for step in steps:
            reads, pinned = step.reads, [each for old in step.updates for each in readers[old]]
            if step.op is lower_map and step.updates:
                for producer in dict.fromkeys(unread[b] for b in step.loads if b in unread):
                    worth = self.ask(rules.worth_delaying, None, producer.template, step.template)
                    if worth and producer not in pinned and self._absorb(producer, step):
                        del kept[producer]
                        step = producer
                        break
            for stuck in (*pinned, *(unread[read] for read in reads if read in unread)):
                for buffer in stuck.writes:
                    unread.pop(buffer, None)
            kept[step] = None
            if not step.updates and not step.op.effect:
                unread.update(dict.fromkeys(step.writes, step))
                for read in reads:
                    readers[read].append(step)
        return list(kept)

    def _absorb(self, producer: Step, consumer: Step) -> bool:
        if producer.updates or not producer.op.stores:
            return False
        link, buffers = _link(producer, consumer)
        if not (fused := self.ask(rules.absorbed, link, producer.template, consumer.template)):
            return False
        is_fixed = self.settled and producer.op is not lower_map
        if is_fixed and not self.ask(rules.same_loops, None, producer.template, fused):
            return False
        producer.become(fused, buffers)
        producer.origins = producer.origins + consumer.origins
        return True

    def _store_only(self, step: Step, buffers: Iterable[int]) -> None:
        detail = tuple(map(step.buffers.index, buffers)), self.settled
        if changed := self.ask(rules.with_stores, detail, step.template):
            step.become(changed, step.buffers)

    def without_dead_code(self, steps: Sequence[Step], outputs: Collection[int]) -> list[Step]:
        """Without the steps and the stores that nothing needs. Effects stay."""
        needed, kept = set(outputs), []
        for step in reversed(steps):
            live = [buffer for buffer in step.writes if buffer in needed]
            if not (live or step.op.effect):
                continue
            if len(live) < len(step.writes) and step.op.stores:
                self._store_only(step, live)
            kept.append(step)
            needed.update(step.loads, step.updates)
        return kept[::-1]

    def with_outputs(
        self, steps: Sequence[Step], nodes: Sequence[Step], outputs: Collection[int]
    ) -> Sequence[Step]:
        """Steps that store every output. An elementwise step that hides one is taken apart."""
        stored_at = {buffer: at for at, step in enumerate(steps) for buffer in step.writes}
        lost = {b for node in nodes for b in node.writes if b in outputs and b not in stored_at}
        if not lost:
            return steps
        # A kernel's own result is made by the step that has its node.
        home = {origin: at for at, step in enumerate(steps) for origin in step.origins}
        ready = dict(stored_at)
        for number, node in enumerate(nodes):
            inputs = max((ready.get(buffer, -1) for buffer in node.reads), default=-1)
            for buffer in node.writes:
                ready.setdefault(
                    buffer, inputs if node.op is lower_map else home.get(number, inputs)
                )
        # For each buffer that is to be made anew, the place of the step that it must precede.
        due = {buffer: ready[buffer] + 1 for buffer in lost}
        hidden = {number for number, node in enumerate(nodes) if not lost.isdisjoint(node.writes)}
        placed = []
        for at, step in enumerate(steps):
            if step.op is lower_map and not hidden.isdisjoint(step.origins):
                due.update(dict.fromkeys(step.writes, at))
            else:
                placed.append((at, len(nodes), step))
        for number, node in reversed(list(enumerate(nodes))):
            wanted = [buffer for buffer in node.writes if buffer in due]
            if wanted and node.op is not lower_map:
                self._store_only(steps[home[number]], steps[home[number]].writes + wanted)
                continue
            for at in sorted({due[buffer] for buffer in wanted}):
                step = Step(node.template, node.buffers, node.origins, node.barrier)
                self._store_only(step, [buffer for buffer in wanted if due[buffer] == at])
                placed.append((at, number, step))
                for buffer in step.reads:
                    if buffer in due or (buffer in ready and buffer not in stored_at):
                        due[buffer] = min(due.get(buffer, at), at)
        return [step for *_, step in sorted(placed, key=lambda entry: entry[:2])]
