"""The in-place methods that PyTorch also offers as functions: `exp_(x)` is `x.exp_()`."""

from gradloom.tensor.core import Tensor

# These attach the methods.
from gradloom.tensor.ops import aliases, complex, numerics, rebinding, special  # noqa: F401

__all__: list[str] = []

_IN_PLACE = """
    abs acos acosh addmv as_strided asin asinh atan atanh ceil clamp clamp_max clamp_min cos cosh
    conj_physical deg2rad detach erf erfc exp exp2 expm1 fill floor frac gcd i0 index_put lcm ldexp
    log log10 log1p log2 logit nan_to_num neg rad2deg reciprocal resize_as round rsqrt sigmoid sin
    sinc sinh sqrt square tan tanh trunc xlogy zero
    arccos arccosh arcsin arcsinh arctan arctanh clip fix negative
"""
for _name in _IN_PLACE.split():
    globals()[f"{_name}_"] = getattr(Tensor, f"{_name}_")
    __all__.append(f"{_name}_")
