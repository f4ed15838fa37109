"""A softmax over many classes that spends little on the rare ones."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.nn.containers import ModuleList, Sequential
from gradloom.nn.linear import Linear
from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.lookup import check_range, require_ids

__all__ = ["AdaptiveLogSoftmaxWithLoss"]

_NAME = "AdaptiveLogSoftmaxWithLoss"


class AdaptiveSoftmaxOutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Classes are sorted from frequent to rare, and `cutoffs` divide them into clusters.

    The `head` scores the first cluster's classes, and each other cluster as a whole. Those have a
    `tail` each, whose hidden size falls by `div_value` from one to the next.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        edges = [*cutoffs, n_classes]
        if len(edges) < 2 or any(a >= b or b != int(b) for a, b in pairwise([0, *edges])):
            raise ValueError(
                f"{_NAME}: expected cutoffs that rise from 1 to at most {n_classes - 1}, "
                f"got {edges[:-1]}"
            )
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, edges
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = edges[0], len(edges) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for number, (start, stop) in enumerate(pairwise(edges), 1):
            sizes = in_features, int(in_features // div_value**number), stop - start
            self.tail.append(
                Sequential(*(Linear(*n, False, device, dtype) for n in pairwise(sizes)))
            )

    def reset_parameters(self) -> None:
        for layer in (self.head, *(layer for cluster in self.tail for layer in cluster)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> AdaptiveSoftmaxOutput:
        """The log-probability of each of `target_[N]` given `input_[N, features]`, and the loss.

        A cluster sees only its own rows, so shapes depend on the targets.
        """
        require_tensor(_NAME, input_, target_)
        require_ids(_NAME, target_)
        if input_.ndim not in (1, 2) or target_.shape != input_.shape[:-1]:
            raise ShapeError(
                f"{_NAME}: expected an input of [N, features] and a target of [N], where N may be "
                f"left out, got {list(input_.shape)} and {list(target_.shape)}"
            )
        check_range(_NAME, target_, 0, self.n_classes, what="target")
        x, labels = input_.reshape(target_.numel(), input_.shape[-1]), target_.flatten()
        head, entries = self.head(x).log_softmax(1), labels
        output = head.new_zeros(len(x))
        for number, (cluster, (start, stop)) in enumerate(zip(self.tail, pairwise(self.cutoffs))):
            members = (labels >= start) & (labels < stop)
            if len(rows := members.nonzero().flatten()):
                entries = entries.masked_fill(members, self.shortlist_size + number)
                found = cluster(x[rows]).log_softmax(1).gather(1, labels[rows, None] - start)
                output = output.index_add(0, rows, found.squeeze(1))
        output = output + head.gather(1, entries.unsqueeze(1)).squeeze(1)
        return AdaptiveSoftmaxOutput(output.view(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities `[N, n_classes]`."""
        sizes = [self.shortlist_size, *[1] * self.n_clusters]
        shortlist, *shares = self.head(input).log_softmax(1).split(sizes, 1)
        rare = [cluster(input).log_softmax(1) + share for cluster, share in zip(self.tail, shares)]
        return cat([shortlist, *rare], 1)

    def predict(self, input: Tensor) -> Tensor:
        """The most probable class of each row."""
        return self.log_prob(input).argmax(1)
