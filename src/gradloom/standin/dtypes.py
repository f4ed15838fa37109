"""PyTorch's element types that no tensor of ours can have, but which libraries ask about."""

from __future__ import annotations

import numpy as np

import gradloom as gl
from gradloom.graph.dtypes import DType

# The largest value, the smallest normal one, and the step from 1.
_FLOAT8 = {
    "float8_e4m3fn": (448.0, 2.0**-6, 2.0**-3),
    "float8_e4m3fnuz": (240.0, 2.0**-7, 2.0**-3),
    "float8_e5m2": (57344.0, 2.0**-14, 2.0**-2),
    "float8_e5m2fnuz": (57344.0, 2.0**-15, 2.0**-3),
    "float8_e8m0fnu": (2.0**127, 2.0**-127, 1.0),
}
_UNSIGNED = {"uint16": 2, "uint32": 4, "uint64": 8}
_QUANTISED = {"qint8": 1, "quint8": 1, "qint32": 4, "quint4x2": 1, "quint2x4": 1}
_LACKING = {
    **{name: DType(name, "float", 1) for name in (*_FLOAT8, "float4_e2m1fn_x2")},
    **{name: DType(name, "int", size) for name, size in (_UNSIGNED | _QUANTISED).items()},
    **dict.fromkeys(("complex32", "chalf"), DType("complex32", "complex", 4)),
}


class finfo(gl.finfo):
    def __init__(self, type: DType | None = None) -> None:
        if (name := getattr(type, "name", None)) not in _FLOAT8:
            super().__init__(type)
            return
        self.dtype, self.bits, self.resolution = name, 8, 1.0
        self.max, self.tiny, self.eps = _FLOAT8[name]
        self.min, self.smallest_normal = self.tiny if name.endswith("fnu") else -self.max, self.tiny


class iinfo(gl.iinfo):
    def __init__(self, type: DType) -> None:
        if (name := getattr(type, "name", None)) not in _UNSIGNED:
            super().__init__(type)
            return
        self.dtype, self.bits, self.min, self.max = name, 8 * type.itemsize, 0, np.iinfo(name).max


NAMES = {**_LACKING, "finfo": finfo, "iinfo": iinfo}
