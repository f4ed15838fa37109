"""From a graph to its steps in order, and the reuse of that work when only sizes have changed.

The passes see no size: they read outlines, and ask `rules` the rest. So if the same questions get
the same answers about another graph's templates, the passes would make the same schedule of it.
A model's layers all raise the same questions, which makes asking again far cheaper than the passes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gradloom.compiler.fuse import fuse
from gradloom.compiler.memory import with_safe_updates
from gradloom.compiler.placement import in_few_splits
from gradloom.compiler.steps import Graph, Step
from gradloom.compiler.templates import StepTemplate


class Schedule(NamedTuple):
    """Holds no size. Templates are numbered: the graph's come first, then those that rules made."""

    # A rule, its detail and templates, and its answer or the outline of the template that it made.
    questions: list[tuple[Callable[..., Any], Any, list[int], Any]]
    # A template, the numbers of its buffers and a label.
    steps: list[tuple[int, Sequence[int], str]]
    # Buffers that are added to the graph's: each is like the one whose number is given.
    copies: list[int]
    # For each buffer that an update defines, the first of the chain whose memory it shares.
    roots: dict[int, int]
    # For each step before the first that changes an input or has an effect, its last node.
    last_nodes: list[int]


def scheduled(graph: Graph, outputs: Sequence[int]) -> tuple[Schedule, list[StepTemplate]]:
    constants = [n for n, buffer in enumerate(graph.buffers) if buffer.memory is not None]
    outlines = tuple([template.outline for template in graph.templates])
    wanted = frozenset(outputs), frozenset(constants)
    known = _schedules(tuple(graph.nodes), outlines, graph.inputs, len(graph.buffers), *wanted)
    for schedule in list(known):
        if (templates := _ask_again(schedule, list(graph.templates))) is not None:
            return schedule, templates
    schedule, templates = _run_passes(graph, *wanted)
    known.appendleft(schedule)
    return schedule, templates


@lru_cache(maxsize=64)
def _schedules(*structure: object) -> deque[Schedule]:
    """The latest schedules of graphs that differ only in their sizes."""
    return deque(maxlen=4)


def _ask_again(schedule: Schedule, templates: list[StepTemplate]) -> list[StepTemplate] | None:
    for rule, detail, about, expected in schedule.questions:
        answer = rule(detail, *[templates[number] for number in about])
        if type(answer) is StepTemplate:
            templates.append(answer)
            answer = answer.outline
        if answer != expected:
            return None
    return templates


def _run_passes(
    graph: Graph, outputs: frozenset[int], constants: frozenset[int]
) -> tuple[Schedule, list[StepTemplate]]:
    templates, numbers = list(graph.templates), dict(graph.templates)
    answers: dict[Any, Any] = {}
    questions = []

    def ask(*question: Any) -> Any:
        if question not in answers:
            rule, detail, *about = question
            answer = answers[question] = rule(detail, *about)
            if type(answer) is StepTemplate:
                numbers[answer] = len(templates)
                templates.append(answer)
                answer = answer.outline
            questions.append((rule, detail, [numbers[each] for each in about], answer))
        return answers[question]

    nodes = [
        Step(templates[kind], buffers, [number], barrier)
        for number, (kind, buffers, barrier, _) in enumerate(graph.nodes)
    ]
    steps = in_few_splits(fuse(nodes, graph.inputs, outputs, ask))
    steps, copies, roots = with_safe_updates(steps, outputs | constants, len(graph.buffers), ask)

    def label(step: Step) -> str:
        return " + ".join(dict.fromkeys(graph.nodes[n][3] for n in step.origins)) or "copy"

    ordered = [(numbers[step.template], step.buffers, label(step)) for step in steps]
    return Schedule(questions, ordered, copies, roots, _last_nodes(steps, roots, graph)), templates


def _last_nodes(steps: Sequence[Step], roots: dict[int, int], graph: Graph) -> list[int]:
    found: list[int] = []
    for number, step in enumerate(steps):
        if step.op.effect or any(roots.get(new, new) < graph.inputs for new in step.writes):
            break
        # A copy has no node: it is made for the update that follows it.
        found.append(max(step.origins or next(x.origins for x in steps[number:] if x.origins)))
    return found
