"""`torch.return_types`. Ops whose results have the same fields share one of our named tuples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradloom.tensor.ops.extremes import Extremes, Range
from gradloom.tensor.ops.linalg import factorizations, methods, solving, spectra


class _ReturnType(type):
    """PyTorch makes one from a single sequence."""

    ours: Any

    def __call__(cls, fields: Iterable[Any]) -> Any:
        return cls.ours._make(fields)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.ours)


_USERS = {
    Extremes: "cummax cummin kthvalue max median min mode nanmedian sort topk",
    Range: "aminmax",
    factorizations.CholeskyFactor: "linalg_cholesky_ex",
    factorizations.LUFactors: "linalg_lu lu_unpack",
    factorizations.PackedLU: "linalg_lu_factor",
    factorizations.QRFactors: "linalg_qr qr",
    methods.SingularColumns: "svd",
    solving.Inverse: "linalg_inv_ex",
    solving.LogDeterminant: "linalg_slogdet slogdet",
    spectra.Eigenpairs: "linalg_eig linalg_eigh",
    spectra.LeastSquares: "linalg_lstsq",
    spectra.SingularFactors: "linalg_svd",
}
NAMES = {
    name: _ReturnType(name, (), {"ours": kind, "__module__": "torch.return_types"})
    for kind, names in _USERS.items()
    for name in names.split()
}
