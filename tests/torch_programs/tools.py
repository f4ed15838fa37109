"""What programs use around their training. These pass on PyTorch itself, and on the stand-in."""

import io
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule
from torch.utils import dlpack

only_ours = pytest.mark.skipif(not hasattr(torch, "defer"), reason="PyTorch accepts these")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    def forward(self, x, shift):
        return (scores := self.head(x) + shift).relu(), scores.sum(1)


def exported(*args, **options):
    torch.onnx.export(model := Tagger().eval(), args, file := io.BytesIO(), dynamo=False, **options)
    return model, file.getvalue()


def axes(value):
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


def test_onnx_has_the_names_and_axes_that_were_asked_for():
    model, contents = exported(
        torch.ones(4, 5, 3),
        {"shift": torch.ones(2)},
        input_names=["shift", "x"],
        output_names=["head.weight_", "total"],
        dynamic_axes={"shift": {0: "batch"}, "total": {0: "batch"}},
    )
    graph = onnx.load_from_string(contents).graph
    assert [axes(graph.input[0]), axes(graph.output[1])] == [["batch", 5, 3], ["batch", 2]]
    x, shift = torch.randn(7, 5, 3), torch.randn(2)
    session = onnxruntime.InferenceSession(contents)
    found = session.run(["head.weight_", "total"], {"shift": x.numpy(), "x": shift.numpy()})
    for pair in zip(found, model(x, shift), strict=True):
        np.testing.assert_allclose(pair[0], pair[1].detach(), atol=1e-5)


def test_onnx_is_fixed_by_default_and_in_the_opset_that_was_asked_for():
    proto = onnx.load_from_string(exported(torch.ones(4, 3), torch.ones(2), opset_version=19)[1])
    assert (axes(proto.graph.input[0]), proto.opset_import[0].version) == ([4, 3], 19)


@only_ours
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dynamic_axes": {"x": [1]}}, "axis 1 of x cannot be dynamic"),
        ({"export_params": False}, "export_params"),
        ({"training": torch.onnx.TrainingMode.TRAINING}, "training"),
        ({"keep_initializers_as_inputs": True}, "keep_initializers"),
    ],
)
def test_onnx_refuses_what_it_cannot_do(options, words):
    with pytest.raises(RuntimeError, match=words):
        exported(torch.ones(4, 3), torch.ones(2), **options)


def test_the_profiler_follows_its_schedule(tmp_path):
    x, seen = torch.ones(8, 8), []

    def ready(finished):
        products = [e for e in finished.key_averages() if e.key in ("aten::mm", "mm")]
        seen.append((finished.step_num, products[0].count, products[0].cpu_time_total > 0))
        assert "mm" in finished.key_averages().table(sort_by="cpu_time_total", row_limit=5)
        finished.export_chrome_trace(str(tmp_path / "trace.json"))

    plan = schedule(wait=1, warmup=1, active=2, repeat=2, skip_first=1)
    with profile(activities=[ProfilerActivity.CPU], schedule=plan, on_trace_ready=ready) as running:
        for _ in range(14):
            with record_function("step"):
                x.mm(x).tolist()
            running.step()
    assert seen == [(5, 2, True), (9, 2, True)]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    with torch.autograd.profiler.profile() as older:
        x.mm(x).tolist()
    assert "mm" in older.key_averages().table()


def test_a_traced_model_gives_the_same():
    model, example = Tagger().eval(), (torch.randn(2, 3), torch.ones(2))
    traced = torch.jit.freeze(torch.jit.trace(model, example))
    torch.testing.assert_close(traced(*example), model(*example))


def test_synchronised_batch_norm_in_one_process():
    model, x = nn.Sequential(nn.Sequential(nn.BatchNorm1d(3, momentum=0.5))), torch.randn(4, 3)
    expected, weight = model(x), model[0][0].weight
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(model)[0][0]
    assert type(layer) is nn.SyncBatchNorm and layer.weight is weight
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(layer.running_mean, 0.75 * x.mean(0))


def test_return_types():
    x = torch.tensor([[1.0, 3], [4, 2]])
    assert isinstance(x.max(0), torch.return_types.max)
    assert not isinstance(x.aminmax(), torch.return_types.max)
    assert isinstance(torch.linalg.svd(x), torch.return_types.linalg_svd)
    assert torch.return_types.topk((x, x[0])).indices.tolist() == [1, 3]


def test_dlpack_capsules_share_memory():
    x = torch.zeros(3)
    twin = dlpack.from_dlpack(dlpack.to_dlpack(x))
    x.add_(2)
    assert twin.tolist() == [2, 2, 2]
    twin.add_(1)
    assert x.tolist() == [3, 3, 3]


def test_modes_are_told_back():
    with torch.inference_mode(), torch.enable_grad():
        assert torch.is_inference_mode_enabled()
    with torch.no_grad():
        assert not torch.is_inference_mode_enabled()
    assert torch.inference_mode()(torch.is_inference_mode_enabled)()
    for level, name in ((2, "error"), (1, "warn"), (0, "default")):
        torch.set_deterministic_debug_mode(name)
        assert torch.get_deterministic_debug_mode() == level
    assert f"{torch.strided} {torch.channels_last}" == "torch.strided torch.channels_last"
    assert len(torch.cuda.default_generators) == torch.cuda.device_count()


def test_private_helpers():
    from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
    from torch.nn import _reduction

    parts = torch.ones(2, 2), torch.zeros(3)
    torch.testing.assert_close(
        _unflatten_dense_tensors(_flatten_dense_tensors(parts), parts), parts
    )
    assert _reduction.legacy_get_string(False, None, emit_warning=False) == "sum"
    assert _reduction.legacy_get_enum(None, False, emit_warning=False) == _reduction.get_enum(
        "none"
    )
    assert torch._shape_as_tensor(parts[0]).tolist() == [2, 2]
    copy = torch.zeros_like(parts[0].T, memory_format=torch.legacy_contiguous_format)
    assert copy.is_contiguous()
