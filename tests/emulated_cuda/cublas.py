"""`nvmath.bindings.cublas` in NumPy, from cublas_api.h and library_types.h."""

import ml_dtypes
import numpy as np

from emulated_cuda.cupy import host_bytes

_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
# The compute type, that of A and B, and that of C.
_SUPPORTED = {
    *((_COMPUTE_32F, narrow, out) for narrow in (2, 14) for out in (narrow, 0)),
    (_COMPUTE_32F, 0, 0),
    (_COMPUTE_32F_FAST_TF32, 0, 0),
    (_COMPUTE_64F, 1, 1),
}
_HANDLE = 0xB1A5


class FakeCublas:
    class cuBLASError(Exception):
        pass

    def __init__(self, gpu):
        self.gpu, self.stream, self.workspace, self.mode = gpu, 0, None, 0

    def create(self):
        self.gpu.require_current()
        self.gpu.require_no_capture()
        return _HANDLE

    def set_math_mode(self, handle, mode):
        self.mode = mode

    def set_stream(self, handle, stream_id):
        self.stream, self.workspace = stream_id, None

    def set_workspace(self, handle, workspace, workspace_size_in_bytes):
        assert workspace % 256 == 0
        self.workspace = self.gpu.bytes_at(workspace, workspace_size_in_bytes)

    def gemm_strided_batched_ex(
        self, handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a, b, btype, ldb,
        stride_b, beta, c, ctype, ldc, stride_c, batch_count, compute_type, algo,
    ):  # fmt: skip
        assert handle == _HANDLE and algo == -1 and self.workspace is not None
        assert self.mode == 16, "sums may be rounded to the type of the result"
        assert atype == btype and (compute_type, atype, ctype) in _SUPPORTED
        assert all(0 < size < 2**31 for size in (m, n, k, lda, ldb, ldc, batch_count))
        scalar = np.dtype(np.float64 if compute_type == _COMPUTE_64F else np.float32)
        alpha, beta = (host_bytes(at, scalar.itemsize).view(scalar)[0] for at in (alpha, beta))
        self.gpu.calls["gemm"] += 1

        def matrices(address, kind, operation, rows, columns, leading, stride):
            stored = {0: (rows, columns), 1: (columns, rows)}[operation]
            assert leading >= stored[0] and stride >= 0
            shape, strides = (batch_count, *stored), (stride, 1, leading)
            found = self.gpu.array_at(address, _TYPES[kind], shape, strides)
            return found.swapaxes(1, 2) if operation else found

        left = matrices(a, atype, transa, m, k, lda, stride_a)
        right = matrices(b, btype, transb, k, n, ldb, stride_b)
        out = matrices(c, ctype, 0, m, n, ldc, stride_c)
        assert stride_c or batch_count == 1
        assert not any(np.shares_memory(out, factor) for factor in (left, right))

        def work():
            factors = [x.astype(scalar) for x in (left, right)]
            if compute_type == _COMPUTE_32F_FAST_TF32:
                factors = [(x.view(np.int32) + 0x1000 & -0x2000).view(scalar) for x in factors]
            with np.errstate(all="ignore"):
                out[...] = alpha * np.matmul(*factors) + (beta * out.astype(scalar) if beta else 0)

        self.gpu.submit(self.stream, work)
