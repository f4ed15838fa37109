"""Matrix products on cuBLAS.

Its matrices are column-major, so it sees each of ours transposed and computes `out.T = b.T @ a.T`.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from gradloom.backends import cuda as switches
from gradloom.backends.cuda.routine import LibraryCall
from gradloom.backends.gpu.matmul import lies_along_last
from gradloom.graph.dtypes import DType, bfloat16, float16, float32, float64, promote_types
from gradloom.graph.expr import RESULT, argument
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import copy

if TYPE_CHECKING:
    from gradloom.backends.cuda.backend import CudaBackend

# What NVIDIA recommends for its largest GPUs.
_WORKSPACE_BYTES = 32 << 20
# From library_types.h and cublas_api.h.
_DATA_TYPES = {float32: 0, float64: 1, float16: 2, bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_GEMM_DEFAULT = -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

_ZERO_AND_ONE = {float32: array("f", (0, 1)), float64: array("d", (0, 1))}
_LARGEST_EXTENT = 2**31 - 1
# A dense copy of a factor pays if each of its elements takes part in this many products.
_REUSE_WORTH_A_COPY = 32
# A copy that repeats elements, as an unfolded image does, must pay twice over and stay this small.
_MOST_UNFOLDED_BYTES = 256 << 20


class Cublas:
    """A handle. With a workspace of ours it allocates nothing, so its calls can be captured."""

    def __init__(self, library: Any, malloc: Callable[[int], int]) -> None:
        try:
            self._handle = library.create()
        except library.cuBLASError as error:
            raise RuntimeError(f"cuBLAS could not start: {error}") from error
        self.library, self._workspace = library, malloc(_WORKSPACE_BYTES)
        self._stream: int | None = None
        # Or the parts of a long float16 sum might be added in float16.
        library.set_math_mode(self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def on(self, stream: int) -> int:
        if stream != self._stream:
            # In this order: setting the stream resets the workspace.
            self.library.set_stream(self._handle, stream)
            self.library.set_workspace(self._handle, self._workspace, _WORKSPACE_BYTES)
            self._stream = stream
        return self._handle


class _Layout(NamedTuple):
    """A batch of matrices. Unless it is `transposed`, the elements of a row are adjacent."""

    transposed: bool
    # The type, the leading dimension and the stride between matrices, as cuBLAS takes them.
    arguments: tuple[int, int, int]


def _layout(x: Operand) -> _Layout | None:
    """None if cuBLAS cannot address `x`."""
    if not x.is_plain or any(len(runs) > 1 for runs in x.all_views[0].axes):
        return None
    (_, rows, columns), (between, down, along) = x.shape, x.strides
    for transposed, step, leading, line in (
        (False, along, down, columns),
        (True, down, along, rows),
    ):
        if step == 1 and line <= leading <= _LARGEST_EXTENT and between >= 0:
            return _Layout(transposed, (_DATA_TYPES[x.dtype], leading, between))
    return None


@dataclass(frozen=True)
class Gemm(LibraryCall):
    """`out = a @ b`, or `out += a @ b` if it `adds`. `out` is not transposed."""

    name = "cublas gemm"
    inputs = 2
    dtype: DType
    # Batches, rows, columns and depth.
    extents: tuple[int, ...]
    layouts: tuple[Any, ...]
    adds: bool

    def enqueue(self, backend: CudaBackend, stream: int, addresses: Sequence[int]) -> None:
        (batches, rows, columns, depth), (a, b, out) = self.extents, self.layouts
        cublas, scalar = backend.cublas, self.dtype.compute
        zero = _ZERO_AND_ONE[scalar].buffer_info()[0]
        one = zero + scalar.itemsize
        compute = _COMPUTE_64F if scalar is float64 else _COMPUTE_32F
        if self.dtype is float32 and switches.matmul.allow_tf32:
            compute = _COMPUTE_32F_FAST_TF32
        cublas.library.gemm_strided_batched_ex(
            cublas.on(stream),
            *(int(b.transposed), int(a.transposed), columns, rows, depth),
            *(one, addresses[1], *b.arguments, addresses[0], *a.arguments),
            *(one if self.adds else zero, addresses[2], *out.arguments),
            *(batches, compute, _GEMM_DEFAULT),
        )


def _is_worth_copying(x: Operand, reuse: int) -> bool:
    low, high = x.all_views[0].reach
    if x.numel <= high - low:
        return reuse >= _REUSE_WORTH_A_COPY
    return reuse >= 2 * _REUSE_WORTH_A_COPY and x.numel * x.dtype.itemsize <= _MOST_UNFOLDED_BYTES


def _dense(launcher: Launcher, x: Operand, dtype: DType) -> Operand:
    """A copy with the same inner axis, since a transposing copy is slower."""
    order = (0, 1, 2) if lies_along_last(x) else (0, 2, 1)
    dense = launcher.temporary(x.grouped(*order).shape, dtype).grouped(*order)
    copy(launcher, x, dense)
    return dense


def _destination(out: Operand, dtype: DType) -> tuple[Operand, bool] | None:
    """Where cuBLAS can put a product of `dtype` for `out`, and whether it adds to what is there."""
    target = Operand.of(out.shape, out.all_views[0])
    accumulates = out.views == out.targets and out.formulas[0] is RESULT + argument(0)
    adds = accumulates and len(out.ghosts + out.targets) == 1 and target.dtype is out.dtype
    if not (adds or out.is_plain) or target.dtype not in (dtype, dtype.compute):
        return None
    layout = _layout(target)
    return (target, adds) if layout and not layout.transposed else None


def try_matmul(launcher: Launcher, a: Operand, b: Operand, out: Operand) -> bool:
    """As `Target.matmul`, unless the shared tile would be faster."""
    if not lies_along_last(out):
        a, b, out = (x.grouped(0, 2, 1) for x in (b, a, out))
    (_, rows, columns), depth, dtype = out.shape, a.shape[2], promote_types(a.dtype, b.dtype)

    def is_ready(x: Operand) -> bool:
        return x.dtype is dtype and _layout(x) is not None

    usable = (is_ready(x) or _is_worth_copying(x, reuse) for x, reuse in ((a, columns), (b, rows)))
    if not all(usable) or max(*out.shape, depth) > _LARGEST_EXTENT:
        return False
    a, b = (x if is_ready(x) else _dense(launcher, x, dtype) for x in (a, b))
    direct = _destination(out, dtype)
    result, adds = direct or (launcher.temporary(out.shape, dtype.compute), False)
    gemm = Gemm(dtype, (*out.shape, depth), tuple(map(_layout, (a, b, result))), adds)
    launcher.call(gemm, a, b, result, flops=2 * out.numel * depth)
    if not direct:
        copy(launcher, result, out)
    return True
