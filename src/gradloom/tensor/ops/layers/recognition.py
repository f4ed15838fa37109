"""Finds masked attention that a program spells in primitives, and runs the fused op instead.

    dropout(softmax((q @ k * scale).masked_fill(hidden, -inf))) @ v

The last product looks back through the lazy graph. The ops that it finds there stay recorded, and
run only if something else needs their results. Without a mask, the fused op is no faster.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from math import inf, nan
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gradloom.compiler.recompute import producers_of
from gradloom.graph.dtypes import bool_, float16, float32
from gradloom.graph.expr import Expr, same
from gradloom.graph.nodes import Node, Ref
from gradloom.graph.spec import broadcast
from gradloom.kernels.matmul import lower_matmul
from gradloom.kernels.pointwise import lower_map
from gradloom.kernels.softmax import lower_softmax
from gradloom.tensor.autograd.graph import Edge, GradNode, Saved, edge_of, tracks, with_history
from gradloom.tensor.autograd.recompute import drop_saved, tensor_at
from gradloom.tensor.autograd.shortcut import Shortcut
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import cell_of, snapshot
from gradloom.tensor.ops.conversion import finfo
from gradloom.tensor.ops.layers.attention import fused_attention
from gradloom.tensor.ops.writes import Overwrite
from gradloom.tensor.primitive import IdentityOp, Primitive, record

if TYPE_CHECKING:
    from gradloom.tensor.lazy.graph import LazyGraph

# From the weights back to the scores. Only a cast to float32 may come between mask and softmax.
_CAST = "(cast |widen )"
_PATTERN = re.compile(
    f"{_CAST}*(dropout )?{_CAST}*softmax (widen )?(where|fill|add) ({_CAST}|mul |div )*matmul "
)
_MOST_STEPS, _MOST_DIVISOR = 10, 32
# A mask that is lower by this much leaves no weight, as -inf does, if the scores are far smaller.
_FAR = 1e9


class _Step(NamedTuple):
    # A word of the pattern. "where" keeps the scores where its mask holds, and "fill" elsewhere.
    kind: str
    node: Node
    # The place among the node's inputs of the step before it, and the other inputs.
    place: int
    others: Sequence[Ref]


def _uncast(expr: Expr) -> Expr:
    while expr.op == "cast" and expr.attribute.is_floating_point:
        expr = expr.args[0]
    return expr


def _classified(node: Node) -> _Step | None:
    """None unless its other operands are as attention's are."""
    inputs: Any = node.inputs
    out = node.outputs[0].spec  # type: ignore[union-attr]
    if node.op is lower_matmul:
        return _Step("matmul", node, 0, inputs[:2]) if inputs[2] is None else None
    if node.op is lower_softmax and node.attributes == (len(out.shape) - 1, False):
        return _Step("softmax", node, 0, ())
    if node.op is not lower_map or not out.dtype.is_floating_point:
        return None
    if node.label == "dropout":
        return _Step("dropout", node, 0, inputs[1:])
    if (formula := _uncast(node.attributes[0])).op == "argument":
        widens = out.dtype is float32 and inputs[0].spec.dtype.itemsize < 4
        return _Step("widen" if widens else "cast", node, 0, ())
    leaves, kind = [_uncast(each) for each in formula.args], formula.op
    if kind not in ("mul", "div", "add", "where") or any(x.op != "argument" for x in leaves):
        return None
    operands = [inputs[each.attribute] for each in leaves]
    whole = [x.spec.shape == out.shape and x.spec.dtype is not bool_ for x in operands]
    if sum(whole) != 1:
        return None
    del operands[at := whole.index(True)]
    if kind == "where":
        fill = operands[1].buffer.literal
        fits, kind = fill is not None and fill <= -_FAR, "where" if at == 1 else "fill"
    elif kind == "add":
        fits = operands[0].spec.numel < out.numel
    else:
        fits = not operands[0].spec.shape and (kind == "mul" or at == 0)
        if fits and out.dtype is float16:
            # The query takes the scale, and must stay in range.
            number = operands[0].buffer.literal or inf
            fits = 1 <= (1 / number if kind == "mul" else number) <= _MOST_DIVISOR
    return _Step(kind, node, leaves[at].attribute, operands) if fits else None


def _steps_behind(graph: LazyGraph, ref: Any) -> Iterator[_Step]:
    """While each is the whole result of the one before it."""
    for _ in range(_MOST_STEPS):
        node = graph.producer(ref.buffer)
        if node is None or node.outputs != (ref,) or (step := _classified(node)) is None:
            return
        yield step
        if step.kind == "matmul":
            return
        if (source := node.inputs[step.place]).spec.shape != ref.spec.shape:  # type: ignore[union-attr]
            return
        ref = source


def _passes_on(op: Primitive) -> bool:
    """Whether its gradient goes unchanged to one input, as after a clone or an op in place."""
    return type(op) is IdentityOp or (type(op) is Overwrite and op.derived)


def _is_history_of(history: GradNode, node: Node) -> bool:
    """Whether it has the node's gradient. After a write to `.data`, it may have another's."""
    op: Any = history.op
    if getattr(op, "lowering", None) is not node.op or history.saved is None:
        return False
    if any(op.flips) if node.op is lower_matmul else not same(op.attributes, node.attributes):
        return False
    refs = node.outputs if node.op is lower_softmax else node.inputs + node.outputs
    return all(
        saved is None or _has_value_at(saved, ref) for saved, ref in zip(history.saved, refs)
    )


def _has_value_at(saved: Saved, ref: Any) -> bool:
    if type(saved) is not Saved or saved.value._cell.buffer is not ref.buffer:
        return False
    # A product sees its factors broadcast.
    x, shape = saved.value, ref.spec.shape
    fits = x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1]))
    return fits and x._offset == ref.offset and ref.spec in (x._spec, broadcast(x._spec, shape))


def _history(edge: Edge | None, steps: list[_Step]) -> tuple[list[GradNode], Any] | None:
    """The steps' autograd nodes and the two factors' edges, unless autograd has seen otherwise."""
    nodes: list[GradNode] = []
    for step in steps:
        while edge and _passes_on(op := edge[0].op):
            nodes.append(edge[0])
            edge = edge[0].edges[type(op) is Overwrite]
        if edge is None:
            return nodes, (None, None)
        nodes.append(node := edge[0])
        if not _is_history_of(node, step.node):
            return None
        if step.kind == "matmul":
            return nodes, node.edges[:2]
        if [*filter(None, node.edges)] != [edge := node.edges[step.place]]:
            return None
    return None


def _attend(
    step: _Step, mask: Tensor, query: Tensor, key: Tensor, value: Tensor, drawn: Any
) -> Tensor:
    """The fused op, under the mask of `step`.

    For a *blind* query, which sees no key, the fused op gives zeros. The written softmax gives NaN
    after -inf. After a finite fill it gives equal weights, as a query of zeros would.
    """
    if step.kind == "add":
        top = mask.amax(-1, keepdim=True)
        # The kernels skip the keys that have -inf.
        mask, is_blind = mask.masked_fill(top - mask > _FAR, -inf), top == -inf
    else:
        mask = mask if step.kind == "where" else ~mask
        is_blind = ~mask.any(-1, keepdim=True)
        fill, scores = cast(float, step.others[1].buffer.literal), cast(Ref, step.node.outputs[0])
        if fill >= finfo(scores.spec.dtype).min:
            query = query.masked_fill(is_blind, 0).contiguous()
            return fused_attention(query, key, value, mask | is_blind, drawn, False, 1.0)
    out = fused_attention(query.contiguous(), key, value, mask, drawn, False, 1.0)
    return out.masked_fill(is_blind, nan)


def attention_in(graph: LazyGraph, product: Primitive, weights: Tensor, value: Tensor) -> Any:
    """`product` of `weights` and `value`, or None if the weights are not those of attention."""
    steps = list(_steps_behind(graph, Ref(weights._cell.buffer, weights._spec, weights._offset)))
    if not _PATTERN.fullmatch("".join(f"{step.kind} " for step in steps)):
        return None
    dtype = value.dtype
    masking = next(step for step in steps if step.kind in ("where", "fill", "add"))
    _, mask_type, mask_shape, _ = masking.others[0].spec
    if steps[-1].others[0].spec.dtype is not dtype or not mask_shape:
        return None
    if mask_type not in ((dtype, float32) if masking.kind == "add" else (bool_,)):
        return None
    if (history := _history(edge_of(weights) if tracks(weights) else None, steps)) is None:
        return None
    skipped, edges = history
    written = _written(product, weights, value, steps, skipped) if skipped else None
    # All are taken first: the graph may be cut among the ops below, and keeps only what is held.
    others = {step.node: [tensor_at(x) for x in step.others] for step in steps}
    query, key = map(with_history, others[steps[-1].node], edges)
    for step in steps:
        if step.kind in ("mul", "div"):
            query = getattr(query, step.kind)(*others[step.node])
    drawn = next((others[step.node][:3] for step in steps if step.kind == "dropout"), None)
    out = _attend(masking, others[masking.node][0], query, key.mT, value, drawn)
    if written is None:
        return out
    return record(Shortcut(product.label, skipped), [snapshot(out)], (out, written))[0]


def _written(
    product: Primitive, weights: Tensor, value: Tensor, steps: list[_Step], skipped: list[GradNode]
) -> Tensor:
    """A placeholder with the history of the product as written, which keeps none of the weights."""
    written = record(product, wrap(cell_of(value), product.specs[0]), (weights, value, None))  # type: ignore[arg-type]
    producers = producers_of(step.node for step in reversed(steps))
    drop_saved([written._node, *skipped], producers, lambda buffer: buffer, tensor_at)
    return written
