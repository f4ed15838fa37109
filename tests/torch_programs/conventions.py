"""PyTorch's conventions. These tests pass on PyTorch itself, and on the stand-in."""

import copy
import ctypes
import gc
import importlib.metadata
import importlib.util
import mmap
import pickle
from typing import Optional

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.multiprocessing
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

# The second is large enough to be used where it lies, and not through a copy.
SIZES = pytest.mark.parametrize("size", [6, 300_001])


def test_versions():
    assert importlib.util.find_spec("torch") and importlib.util.find_spec("torch.nn.functional")
    assert importlib.metadata.version("torch").startswith("2.13.0")
    assert "torch" in importlib.metadata.packages_distributions()
    version = torch.__version__
    assert version >= "2.2" and version > (2, 9) and version < "10.0" and version.startswith("2.13")


def test_only_pytorchs_names_exist():
    assert not hasattr(torch, "npu") and not hasattr(nn, "Lineal")
    assert importlib.util.find_spec("torch.nn.functionals") is None
    with pytest.raises(ImportError):
        from torch.nn.functional import rellu  # noqa: F401


def test_names_that_libraries_parse():
    x = torch.ones(2, dtype=torch.bfloat16)
    assert (str(x.dtype), str(x.shape)) == ("torch.bfloat16", "torch.Size([2])")
    assert (x.type(), repr(x)) == ("torch.BFloat16Tensor", "tensor([1., 1.], dtype=torch.bfloat16)")
    assert "Adam" in vars(torch.optim) and torch.nn.modules.conv.Conv2d is nn.Conv2d


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_limits_of_eight_bit_floats(name):
    import ml_dtypes

    ours, theirs = torch.finfo(getattr(torch, name)), ml_dtypes.finfo(name)
    assert (ours.max, ours.min, ours.tiny) == (theirs.max, theirs.min, theirs.tiny)


@SIZES
def test_numpy_sees_writes_and_makes_them(size):
    x = torch.arange(size) * 1.0
    view, array = x[2:], x.numpy()
    before, doubled = x.clone(), x * 2
    array[2] = -1
    assert (view[0], before[2], doubled[2]) == (-1, 2, 4)
    x.add_(1)
    assert array[:3].tolist() == [1, 2, 0]
    view[torch.tensor([1, 3])] = 9.0
    x[:2].copy_(torch.tensor([7.0, 8.0]))
    assert array[:6].tolist() == [7, 8, 0, 9, 5, 9]
    x.copy_(before)
    array[0] = 5
    assert (x[0], x[1], before[0]) == (5, 1, 0)


@SIZES
@pytest.mark.parametrize(
    "wrap", [torch.from_numpy, torch.as_tensor, torch.asarray, torch.from_dlpack]
)
def test_a_reused_array_gives_each_op_the_value_of_its_time(wrap, size):
    array = np.zeros(size, np.float32)
    x, seen = wrap(array), []
    for step in range(3):
        array[:] = step
        seen += [x + 1, x[torch.tensor([0, -1])], copy.deepcopy(x) + 1, torch.empty(size).copy_(x)]
    assert [y[-1].item() for y in seen] == [1, 0, 1, 0, 2, 1, 2, 1, 3, 2, 3, 2]
    x.mul_(2)
    assert array[0] == array[-1] == 4


def test_a_shuffle_through_numpy():
    x = torch.arange(100)
    np.random.default_rng(0).shuffle(x.numpy())
    assert x.tolist() != list(range(100)) == sorted(x.tolist())
    np.asarray(x)[:] = 0
    np.array(x)[:] = 1
    assert not x.any()


def test_strided_arrays():
    array = np.arange(24.0).reshape(4, 6)
    x = torch.from_numpy(array.T[1::2])
    assert x.stride() == (2, 6) and x.tolist() == array.T[1::2].tolist()
    x.zero_()
    assert array[0].tolist() == [0, 0, 2, 0, 4, 0]
    with pytest.raises(ValueError):
        torch.from_numpy(array[::-1])


def test_either_side_outlives_the_other():
    array = (torch.ones(1000) * 3).numpy()
    x = torch.from_numpy(np.full(1000, 4, np.float32))
    gc.collect()
    assert [torch.zeros(1000).sum().item() for _ in range(3)] == [0] * 3
    assert (array.sum(), x.add_(1).sum()) == (3000, 5000)


def test_an_array_that_ends_where_its_pages_do():
    pages = mmap.mmap(-1, 300 * mmap.PAGESIZE)
    array = np.frombuffer(pages, np.float32)[3:]
    torch.from_numpy(array).add_(1)
    assert torch.from_numpy(array).sum() == array.sum() == array.size


def test_training_shows_in_an_array_of_the_weights():
    layer = nn.Linear(3, 1)
    optimizer, weights = torch.optim.SGD(layer.parameters(), 0.5), layer.weight.detach().numpy()
    start = weights.copy()
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.ones(3)).backward()
        optimizer.step()
    np.testing.assert_allclose(weights, start - 1, atol=1e-6)


@pytest.mark.filterwarnings("ignore:gl.compile")
def test_a_compiled_function_sees_the_array_as_it_is():
    function, array = torch.compile(lambda x: (x.clone(), x.add_(1)), backend="eager"), np.zeros(3)
    function(torch.zeros(3, dtype=torch.float64))
    copies = [function(torch.from_numpy(array))[0] for _ in range(3)]
    assert [each[0].item() for each in copies] == [0, 1, 2] and array[0] == 3


def test_storage_identity():
    x = torch.arange(6.0)
    twin, address = x.clone(), x.data_ptr()
    assert twin.data_ptr() != address == x.detach().data_ptr() == x[2:].untyped_storage().data_ptr()
    assert x[2:].data_ptr() == address + 8 and x[2:].untyped_storage().nbytes() == 24
    x.copy_(twin + 1)
    assert len({x.data_ptr(), address}) == 1
    assert list((ctypes.c_float * 2).from_address(x[4:].data_ptr())) == [5, 6]
    assert torch.empty(3, device="meta").data_ptr() == 0


def test_safetensors_tells_clones_from_ties(tmp_path):
    x, path = torch.arange(6.0).view(2, 3), tmp_path / "weights.safetensors"
    saved = {"x": x, "clone": x.clone(), "half": x.bfloat16(), "mask": x > 2, "none": x[:0].clone()}
    safetensors.torch.save_file(saved, path)
    for loaded in safetensors.torch.load_file(path), safetensors.torch.load(path.read_bytes()):
        torch.testing.assert_close(loaded, saved)
        loaded["x"].zero_()
    with safetensors.safe_open(path, "pt") as file:
        assert file.get_slice("x")[:, 1:].tolist() == [[1, 2], [4, 5]]
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file({"x": x, "tied": x.detach()}, path)


def _add_number(number, counts):
    counts[number] += number + 1


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_processes_share_a_tensor(start_method):
    counts = torch.zeros(2).share_memory_()
    torch.multiprocessing.start_processes(_add_number, (counts,), 2, start_method=start_method)
    assert counts.is_shared() and counts.tolist() == [1, 2]
    assert not pickle.loads(pickle.dumps(counts)).is_shared()


@torch.fx.wrap
def _wrapped(x):
    return x + 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_marks_change_nothing():
    class Model(nn.Module):
        width: torch.jit.Final[int]

        @torch.jit.ignore
        @torch.compiler.disable(recursive=False)
        def forward(self, x: torch.Tensor, y: Optional[torch.LongTensor] = None):  # noqa: UP045
            with torch.profiler.record_function("forward"):
                return torch._dynamo.allow_in_graph(_wrapped)(torch.jit.annotate(torch.Tensor, x))

    assert Model()(torch.ones(1)) == 2
    asked = torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling
    assert not any(ask() for ask in (*asked, torch.distributed.is_initialized))
    assert not isinstance(Model(), torch.jit.ScriptModule | torch.fx.Proxy)
    assert isinstance(torch.compile(Model()), torch._dynamo.eval_frame.OptimizedModule)


def test_an_operator_of_ones_own():
    @torch.library.custom_op("tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() * factor)

    def keep(ctx, inputs, output):
        ctx.factor = inputs[1]

    def backward(ctx, grad):
        assert ctx.needs_input_grad[0]
        return grad * ctx.factor, None

    scaled.register_autograd(backward, setup_context=keep)
    x = torch.ones(2, requires_grad=True)
    (y := torch.ops.tests.scaled(x, 3.0)).sum().backward()
    assert y.tolist() == x.grad.tolist() == [3, 3]
    assert not hasattr(torch.ops.tests, "other")


def test_trees():
    tree = {"a": [1, (2, None)], "b": torch.ones(1).max(0)}
    leaves, spec = pytree.tree_flatten(tree)
    assert leaves[:3] == [1, 2, None] and pytree.tree_unflatten(leaves, spec) == tree
    assert pytree.tree_map_only(int, str, tree)["a"] == ["1", ("2", None)]
    assert pytree.tree_map(max, {"x": 1, "y": 5}, {"y": 2, "x": 3}) == {"x": 3, "y": 5}


def test_assert_close():
    torch.testing.assert_close([torch.ones(2), 1.0], [torch.ones(2) + 1e-6, 1.0])
    for other in torch.ones(2) + 1e-4, torch.ones(2).double(), torch.ones(1):
        with pytest.raises(AssertionError):
            torch.testing.assert_close(torch.ones(2), other)


@pytest.mark.filterwarnings("ignore")
def test_precision_for_cuda_leaves_a_cpu_program_alone():
    x = torch.ones(2, 2)
    with torch.cuda.amp.autocast():
        assert F.linear(x, x).dtype is torch.float32
    with torch.autocast("cpu"), torch.autocast("cuda", enabled=False):
        assert F.linear(x, x).dtype is torch.bfloat16
    assert not torch.amp.GradScaler().is_enabled() and not torch.cuda.amp.GradScaler().is_enabled()


def test_a_loss_without_targets_is_nan():
    assert F.cross_entropy(torch.ones(1, 3), torch.tensor([-100])).isnan()


@pytest.mark.filterwarnings("ignore:.*nested")
def test_attention_skips_its_last_layer_and_the_encoder_zeroes_padding():
    x, attention = torch.ones(1, 2, 4), nn.MultiheadAttention(4, 2)
    attention.out_proj.register_forward_hook(lambda *_: pytest.fail("out_proj was called"))
    attention(x, x, x)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    with torch.no_grad():
        y = encoder.eval()(x, src_key_padding_mask=torch.tensor([[False, True]]))
    assert y[0].any(1).tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_numpy_and_reversed_give_tensors():
    x = torch.tensor([[1.0, 4.0], [9.0, 16.0]])
    found = np.sqrt(x), np.transpose(x, (1, 0)), reversed(x), np.isnan(x)
    expected = x.sqrt(), x.T, x.flip(0), torch.zeros(2, 2, dtype=torch.uint8)
    assert all(isinstance(each, torch.Tensor) for each in found)
    torch.testing.assert_close(found, expected)


def test_a_result_pickles_without_its_history():
    twin = pickle.loads(pickle.dumps(torch.ones(2, requires_grad=True) * 3))
    assert twin.is_leaf and twin.requires_grad and twin.tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_complex_and_sparse_tensors_are_saved(tmp_path):
    torch.save([torch.tensor([1 + 2j]), torch.eye(2).to_sparse()], tmp_path / "x.pt")
    z, matrix = torch.load(tmp_path / "x.pt")
    assert z.item() == 1 + 2j and matrix.is_sparse and matrix.to_dense().equal(torch.eye(2))


def test_fourier_transforms_take_the_common_keywords():
    torch.fft.rfft(torch.ones(4), axis=0, out=(out := torch.empty(0, dtype=torch.complex64)))
    assert out.tolist() == [4, 0, 0]


def test_a_block_with_a_default_device():
    with torch.device("meta"):
        with torch.device("cpu"):
            assert torch.ones(1).device.type == "cpu"
        assert nn.Linear(2, 2).weight.is_meta
    assert torch.ones(1).device.type == "cpu"


def test_what_overrides_of_to_ask():
    parse, cpu = torch._C._nn._parse_to, torch.device("cpu")
    assert parse(torch.ones(1).half()) == (cpu, torch.float16, False, None)
    assert parse("cpu", torch.int8, True) == (cpu, torch.int8, True, None)
    assert parse(dtype=torch.float64) == (None, torch.float64, False, None)
    assert torch._utils._get_device_index("cuda:0") == 0
    pinned = type("Pinned", (nn.Linear,), {"to": lambda self, device: self.cpu()})(1, 1)
    assert pinned.to("meta").weight.device == cpu


def test_swapped_tensors_keep_their_identity():
    first, second = nn.Parameter(torch.ones(2)), torch.arange(3)
    first.grad, first.note = torch.zeros(2), "kept"
    torch.utils.swap_tensors(first, second)
    assert (type(first), first.tolist(), first.requires_grad) == (torch.Tensor, [0, 1, 2], False)
    (second * 2).sum().backward()
    assert (type(second), second.note, second.grad.tolist()) == (nn.Parameter, "kept", [2, 2])


def test_settings_are_told_back():
    for precision in ("medium", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        assert torch.get_float32_matmul_precision() == precision
    with torch.inference_mode(), torch.inference_mode(False):
        assert torch.is_grad_enabled()


def test_flops_are_counted_from_shapes():
    layers = nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 2, 2, 2), nn.Linear(6, 5)
    model, x = nn.Sequential(*layers), torch.ones(2, 4, 5, 5, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(x)
    found = {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    assert [found[f"Sequential.{n}"] for n in range(3)] == [3888, 1728, 1440]
    assert found["Sequential"] == counter.get_total_flops() == 7056
    with counter:
        model[1:](torch.ones(2, 6, 3, 3, requires_grad=True)).sum().backward()
    assert counter.get_total_flops() == 3 * (1728 + 1440)
    # PyTorch's counter does not know its fused attention on the CPU.
    with counter, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        F.scaled_dot_product_attention(x, x[:, :, :3], x[:, :, :3, :2])
    assert counter.get_total_flops() == 2 * 40 * 3 * (5 + 2)
    with counter:
        nn.GRU(3, 4)(torch.ones(5, 2, 3))
    assert counter.get_total_flops() == 2 * 10 * 12 * (3 + 4)
