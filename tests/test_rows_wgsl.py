"""The row kernels with a workgroup for lanes, where they lie along rows and across them."""

import numpy as np
import pytest
import torch
from oracle import assert_close
from test_wgsl import device, plan, run, source  # noqa: F401

from gradloom.graph.dtypes import float32
from gradloom.kernels.cross_entropy import lower_cross_entropy
from gradloom.kernels.norm import lower_statistics
from gradloom.kernels.norm_backward import lower_norm_backward
from gradloom.kernels.softmax import lower_softmax

# ruff: noqa: F811


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(device, plan, axis):
    x = torch.randn(9, 150)
    out = plan.temporary(tuple(x.shape), float32)
    lower_softmax(plan, source(x.numpy()), out.as_sink(), axis, False)
    assert_close(run(device, plan, out), x.softmax(axis), 2e-5)


def test_cross_entropy_in_place(device, plan):
    x, labels = torch.randn(9, 150, requires_grad=True), torch.arange(9) * 17
    torch.nn.functional.cross_entropy(x, labels, reduction="sum", label_smoothing=0.1).backward()
    logits, rows = source(x.detach().numpy()), [plan.temporary((9,), float32) for _ in range(2)]
    inputs = logits.as_sink(), source(labels.numpy()), None
    lower_cross_entropy(plan, *inputs, *rows, None, None, 1, -100, 0.1)
    assert_close(run(device, plan, logits), x.grad, 2e-5)


@pytest.mark.parametrize(
    ("space", "order"), [(70, (0, 1, 2, 3)), (70, (0, 3, 1, 2)), (1, (0, 1, 2, 3))]
)
def test_group_norm_backward(device, plan, space, order):
    x, grad = torch.randn(3, 2, 5, space, requires_grad=True), torch.randn(3, 2, 5, space)
    torch.nn.functional.layer_norm(x, [5, space]).backward(grad)

    def arranged(tensor):
        return source(np.ascontiguousarray(tensor.detach().permute(order))).grouped(
            *map(order.index, range(4))
        )

    roles = (0,), (1,), (2,), (3,)
    mean, rstd = (plan.temporary((3, 2, 1, 1), float32) for _ in range(2))
    out = plan.temporary(tuple(x.shape), float32)
    lower_statistics(plan, arranged(x), mean, None, rstd, roles, 1e-5)
    inputs = arranged(grad), arranged(x), None, mean, rstd
    lower_norm_backward(plan, *inputs, out, None, None, roles, float32)
    assert_close(run(device, plan, out), x.grad, 2e-5)
