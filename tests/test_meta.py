"""The meta device: shapes and types without elements."""

import numpy as np
import pytest
from cases import all_cases
from modes import MODES
from test_ops import OnDevice, draw, outputs_of

import gradloom as gl
from gradloom import nn


def launches():
    return gl.counters("cpu").launches + gl.counters("meta").launches


@pytest.mark.parametrize("mode", MODES)
def test_a_huge_model_trains_without_memory_or_launches(mode):
    before, width = (launches(), gl.counters("cpu").live_bytes), 1 << 15
    model = nn.Sequential(
        nn.Embedding(width, width, device="meta"),
        nn.TransformerEncoderLayer(width, 8, width, device="meta"),
    )
    optimizer = gl.optim.AdamW(model.parameters())

    @MODES[mode]
    def step(ids):
        (y := model(ids)).square().mean().backward()
        optimizer.step()
        return y

    y = step(gl.zeros(16, 4, dtype=gl.int64, device="meta"))
    assert y.is_meta and y.shape == (16, 4, width) and model[0].weight.grad.is_meta
    assert launches() == before[0] and gl.counters("cpu").live_bytes <= before[1]
    assert gl.counters("meta").live_bytes == 0


def test_values_cannot_be_read():
    x = gl.ones(2, 3).to("meta")
    assert repr(x) == "tensor(..., device='meta', size=(2, 3))"
    for read in x.sum().item, x.numpy, x.cpu, x.nonzero:
        with pytest.raises(RuntimeError, match="meta device has no values"):
            read()
    with pytest.raises(RuntimeError, match="one device"):
        x + gl.ones(2, 3)


def test_a_module_leaves_by_to_empty_or_by_assignment():
    source = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    emptied, assigned = (
        nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).to("meta") for _ in range(2)
    )
    emptied.to_empty(device="cpu").load_state_dict(source.state_dict())
    assigned.load_state_dict(source.state_dict(), assign=True)
    x = gl.randn(4, 3)
    assert gl.equal(emptied(x), source(x)) and gl.equal(assigned(x), source(x))


# These read an index or a length.
READING = "index-scalar", "assign-scalar-index", "rnn-relu", "gru-ragged", "lstm-ragged"


def test_the_op_table_gives_the_shapes_and_types_of_the_cpu():
    for case in all_cases():
        if case.compiles and case.name not in READING:
            rng = np.random.default_rng(0)
            arrays = [draw(rng, spec, case.dtypes[0], "contiguous") for spec in case.inputs]
            on_meta, on_cpu = (
                outputs_of(case.call, OnDevice(d), [gl.tensor(x, device=d) for x in arrays])
                for d in ("meta", "cpu")
            )
            assert all(y.is_meta for y in on_meta), case.name
            assert [y._spec[1:3] for y in on_meta] == [y._spec[1:3] for y in on_cpu], case.name
