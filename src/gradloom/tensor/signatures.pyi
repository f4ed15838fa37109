"""The methods that ops attach to `Tensor`, and the functions that other functions make.

`make docs` writes this file from the real ones. Do not edit it.
"""
# ruff: noqa
# fmt: off
# mypy: disable-error-code="override"

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
from gradloom.graph.dtypes import DType
from gradloom.graph.formats import memory_format
from gradloom.tensor.autograd.graph import GradNode
from gradloom.tensor.autograd.methods import RemovableHandle
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.extremes import Extremes
from gradloom.tensor.ops.layers.pooling import OutputSize
from gradloom.tensor.ops.layers.pooling import Sizes
from gradloom.tensor.ops.random import Generator
from gradloom.tensor.ops.reductions import Dims
from gradloom.tensor.ops.sampling import OptionalGenerator
from typing import Any
from typing import Literal
from typing import Self, overload
import builtins
import numpy as np

__all__ = ['abs', 'absolute', 'acos', 'acosh', 'arccos', 'arcsin', 'arctan', 'arctan2', 'asin',
    'asinh', 'atan', 'atan2', 'atanh', 'bitwise_and', 'bitwise_left_shift', 'bitwise_not',
    'bitwise_or', 'bitwise_right_shift', 'bitwise_xor', 'ceil', 'copysign', 'cos', 'cosh',
    'deg2rad', 'eq', 'erf', 'exp', 'exp2', 'expm1', 'floor', 'frac', 'ge', 'greater',
    'greater_equal', 'gt', 'isfinite', 'isinf', 'isnan', 'isneginf', 'isposinf', 'le', 'less',
    'less_equal', 'log', 'log10', 'log1p', 'log2', 'logaddexp', 'logical_and', 'logical_not',
    'logical_or', 'logical_xor', 'lt', 'maximum', 'minimum', 'ne', 'neg', 'negative', 'not_equal',
    'rad2deg', 'reciprocal', 'relu', 'rsqrt', 'sigmoid', 'sign', 'sin', 'sinh', 'sqrt', 'tan',
    'tanh', 'trunc', 'xlogy']

class _Conversions:
    def bool(self) -> Tensor:
        """This tensor as bool."""
    def float(self) -> Tensor:
        """This tensor as float32."""
    def int(self) -> Tensor:
        """This tensor as int32."""
    @overload
    def type(self, dtype: None = None, non_blocking: builtins.bool = False) -> str:
        """This tensor in `dtype` or, without one, the name of its type."""
    @overload
    def type(self, dtype: DType | builtins.type, non_blocking: builtins.bool = False) -> Tensor:
        """This tensor in `dtype` or, without one, the name of its type."""

class TensorMethods(_Conversions):
    @property
    def T(self) -> Tensor:
        """A view with the dimensions in reverse order."""
    def __abs__(self) -> Tensor:
        """The absolute value."""
    def __add__(self, other: Any) -> Tensor:
        """`add(self, other)`."""
    def __and__(self, other: Any) -> Tensor:
        """`bitwise_and(self, other)`."""
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...
    def __bool__(self) -> bool: ...
    def __contains__(self, element: Any) -> bool: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor: ...
    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __eq__(self, other: Any) -> Tensor:
        """`eq(self, other)`."""
    def __float__(self) -> float: ...
    def __floordiv__(self, other: Any) -> Tensor:
        """`floor_divide(self, other)`."""
    def __format__(self, spec: str) -> str: ...
    def __ge__(self, other: Any) -> Tensor:
        """`ge(self, other)`."""
    def __getitem__(self, index: Any) -> Tensor:
        """A view for integers, slices, None and `...`; a copy if a tensor or a list indexes."""
    def __gt__(self, other: Any) -> Tensor:
        """`gt(self, other)`."""
    def __iadd__(self, other: Any) -> Self:
        """`add_(other)`."""
    def __iand__(self, other: Any) -> Self:
        """`bitwise_and_(other)`."""
    def __ifloordiv__(self, other: Any) -> Self:
        """`floor_divide_(other)`."""
    def __ilshift__(self, other: Any) -> Self:
        """`bitwise_left_shift_(other)`."""
    def __imod__(self, other: Any) -> Self:
        """`remainder_(other)`."""
    def __imul__(self, other: Any) -> Self:
        """`mul_(other)`."""
    def __index__(self) -> int: ...
    def __int__(self) -> int: ...
    def __invert__(self) -> Tensor:
        """`~input`."""
    def __ior__(self, other: Any) -> Self:
        """`bitwise_or_(other)`."""
    def __ipow__(self, other: Any) -> Self:
        """`pow_(other)`."""
    def __irshift__(self, other: Any) -> Self:
        """`bitwise_right_shift_(other)`."""
    def __isub__(self, other: Any) -> Self:
        """`sub_(other)`."""
    def __iter__(self) -> Iterator[Tensor]:
        """A view of each position along the first dimension."""
    def __itruediv__(self, other: Any) -> Self:
        """`div_(other)`."""
    def __ixor__(self, other: Any) -> Self:
        """`bitwise_xor_(other)`."""
    def __le__(self, other: Any) -> Tensor:
        """`le(self, other)`."""
    def __lshift__(self, other: Any) -> Tensor:
        """`bitwise_left_shift(self, other)`."""
    def __lt__(self, other: Any) -> Tensor:
        """`lt(self, other)`."""
    def __matmul__(self, other: Tensor) -> Tensor:
        """The matrix product over the last two dimensions, with the others broadcast."""
    def __mod__(self, other: Any) -> Tensor:
        """`remainder(self, other)`."""
    def __mul__(self, other: Any) -> Tensor:
        """`mul(self, other)`."""
    def __ne__(self, other: Any) -> Tensor:
        """`ne(self, other)`."""
    def __neg__(self) -> Tensor:
        """`-input`."""
    def __new__(cls, *args: Any, device: Any = None) -> Self:
        """Float32 zeros of these sizes, or this data as float32. Prefer `gl.tensor`."""
    def __or__(self, other: Any) -> Tensor:
        """`bitwise_or(self, other)`."""
    def __pos__(self) -> Tensor: ...
    def __pow__(self, other: Any) -> Tensor:
        """`pow(self, other)`."""
    def __radd__(self, other: Any) -> Tensor:
        """`add(other, self)`."""
    def __rand__(self, other: Any) -> Tensor:
        """`bitwise_and(other, self)`."""
    def __reduce_ex__(self, protocol: int) -> tuple[Any, ...]: ...
    def __repr__(self) -> str: ...
    def __rfloordiv__(self, other: Any) -> Tensor:
        """`floor_divide(other, self)`."""
    def __rlshift__(self, other: Any) -> Tensor:
        """`bitwise_left_shift(other, self)`."""
    def __rmod__(self, other: Any) -> Tensor:
        """`remainder(other, self)`."""
    def __rmul__(self, other: Any) -> Tensor:
        """`mul(other, self)`."""
    def __ror__(self, other: Any) -> Tensor:
        """`bitwise_or(other, self)`."""
    def __rpow__(self, other: Any) -> Tensor:
        """`pow(other, self)`."""
    def __rrshift__(self, other: Any) -> Tensor:
        """`bitwise_right_shift(other, self)`."""
    def __rshift__(self, other: Any) -> Tensor:
        """`bitwise_right_shift(self, other)`."""
    def __rsub__(self, other: Any) -> Tensor:
        """`sub(other, self)`."""
    def __rtruediv__(self, other: Any) -> Tensor:
        """`div(other, self)`."""
    def __rxor__(self, other: Any) -> Tensor:
        """`bitwise_xor(other, self)`."""
    def __setitem__(self, index: Any, value: Any) -> None:
        """Write `value`, broadcast, to the elements that `self[index]` reads."""
    def __setstate__(self, state: dict[str, Any]) -> None: ...
    def __sub__(self, other: Any) -> Tensor:
        """`sub(self, other)`."""
    def __truediv__(self, other: Any) -> Tensor:
        """`div(self, other)`."""
    def __xor__(self, other: Any) -> Tensor:
        """`bitwise_xor(self, other)`."""
    def _follow_base(self) -> None:
        """The base has a new history, so the view's own starts there again."""
    def _repr_html_(self) -> str:
        """For a notebook: the text, and under it what the text may leave out."""
    def abs(self) -> Tensor:
        """The absolute value."""
    def abs_(self) -> Self:
        """In place: The absolute value."""
    def absolute(self) -> Tensor:
        """The absolute value."""
    def acos(self) -> Tensor:
        """The inverse cosine, in radians."""
    def acos_(self) -> Self:
        """In place: The inverse cosine, in radians."""
    def acosh(self) -> Tensor:
        """The inverse hyperbolic cosine."""
    def acosh_(self) -> Self:
        """In place: The inverse hyperbolic cosine."""
    def add(self, other: Any, *, alpha: Any = 1) -> Tensor:
        """`input + alpha * other`."""
    def add_(self, other: Any, *, alpha: Any = 1) -> Self:
        """In place: `input + alpha * other`."""
    def addcdiv(self, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
        """`input + value * tensor1 / tensor2`."""
    def addcdiv_(self, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Self:
        """In place: `input + value * tensor1 / tensor2`."""
    def addcmul(self, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
        """`input + value * tensor1 * tensor2`."""
    def addcmul_(self, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Self:
        """In place: `input + value * tensor1 * tensor2`."""
    def addmm(self, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        """`beta * input + alpha * mm(mat1, mat2)`."""
    def addmm_(self, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Self:
        """In place: `beta * input + alpha * mm(mat1, mat2)`."""
    def all(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Whether no element over `dim` is zero."""
    def allclose(self, other: Tensor, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> bool:
        """Whether `isclose` holds everywhere."""
    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The largest element over `dim`. Ties share the gradient."""
    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The smallest element over `dim`. Ties share the gradient."""
    def any(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Whether any element over `dim` is not zero."""
    def arccos(self) -> Tensor:
        """The inverse cosine, in radians."""
    def arcsin(self) -> Tensor:
        """The inverse sine, in radians."""
    def arctan(self) -> Tensor:
        """The inverse tangent, in radians."""
    def arctan2(self, other: Any) -> Tensor:
        """The angle of the point (`other`, `input`)."""
    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The index of the first largest element along `dim`, or in the flattened tensor."""
    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The index of the first smallest element along `dim`, or in the flattened tensor."""
    def argsort(self, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Tensor:
        """The indices that sort `input` along `dim`. Equal elements always keep their order."""
    def argwhere(self) -> Tensor:
        """The coordinates of the non-zero elements, as `[count, rank]`."""
    def as_strided(self, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
        """A view with any shape and strides, within the memory of the contiguous `input`."""
    def asin(self) -> Tensor:
        """The inverse sine, in radians."""
    def asin_(self) -> Self:
        """In place: The inverse sine, in radians."""
    def asinh(self) -> Tensor:
        """The inverse hyperbolic sine."""
    def asinh_(self) -> Self:
        """In place: The inverse hyperbolic sine."""
    def atan(self) -> Tensor:
        """The inverse tangent, in radians."""
    def atan2(self, other: Any) -> Tensor:
        """The angle of the point (`other`, `input`)."""
    def atan2_(self, other: Any) -> Self:
        """In place: The angle of the point (`other`, `input`)."""
    def atan_(self) -> Self:
        """In place: The inverse tangent, in radians."""
    def atanh(self) -> Tensor:
        """The inverse hyperbolic tangent."""
    def atanh_(self) -> Self:
        """In place: The inverse hyperbolic tangent."""
    def backward(self, gradient: Tensor | None = None, retain_graph: bool | None = None, create_graph: bool = False, inputs: Any = None) -> None:
        """Add this tensor's gradient to the `.grad` of each leaf that it depends on."""
    def baddbmm(self, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        """`beta * input + alpha * bmm(batch1, batch2)`."""
    def baddbmm_(self, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Self:
        """In place: `beta * input + alpha * bmm(batch1, batch2)`."""
    def bernoulli(self, p: float | None = None, *, generator: OptionalGenerator = None) -> Tensor:
        """1 with the probability in `input`, or else `p` if that is given, and otherwise 0."""
    def bernoulli_(self, p: Any = 0.5, *, generator: OptionalGenerator = None) -> Self:
        """Set each element to 1 with probability `p`, a number or a tensor, and otherwise to 0."""
    def bfloat16(self) -> Tensor:
        """This tensor as bfloat16."""
    def bincount(self, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
        """How often each integer occurs in the 1-D `input`, or the sum of its `weights`."""
    def bitwise_and(self, other: Any) -> Tensor:
        """`input & other`."""
    def bitwise_and_(self, other: Any) -> Self:
        """In place: `input & other`."""
    def bitwise_left_shift(self, other: Any) -> Tensor:
        """`input << other`."""
    def bitwise_left_shift_(self, other: Any) -> Self:
        """In place: `input << other`."""
    def bitwise_not(self) -> Tensor:
        """`~input`."""
    def bitwise_not_(self) -> Self:
        """In place: `~input`."""
    def bitwise_or(self, other: Any) -> Tensor:
        """`input | other`."""
    def bitwise_or_(self, other: Any) -> Self:
        """In place: `input | other`."""
    def bitwise_right_shift(self, other: Any) -> Tensor:
        """`input >> other`."""
    def bitwise_right_shift_(self, other: Any) -> Self:
        """In place: `input >> other`."""
    def bitwise_xor(self, other: Any) -> Tensor:
        """`input ^ other`."""
    def bitwise_xor_(self, other: Any) -> Self:
        """In place: `input ^ other`."""
    def bmm(self, mat2: Tensor) -> Tensor:
        """`[batch, m, k] @ [batch, k, n]`."""
    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        """A view of `shape`, which repeats `input` along new dimensions and those of size 1."""
    def byte(self) -> Tensor:
        """This tensor as uint8."""
    def ceil(self) -> Tensor:
        """Round up."""
    def ceil_(self) -> Self:
        """In place: Round up."""
    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` views along `dim`, of one size but for a smaller last one."""
    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        """`input` limited to [`min`, `max`], which are numbers, tensors or None."""
    def clamp_(self, min: Any = None, max: Any = None) -> Self:
        """In place: `input` limited to [`min`, `max`], which are numbers, tensors or None."""
    def clamp_max(self, max: Any) -> Tensor:
        """`clamp` from above only."""
    def clamp_max_(self, max: Any) -> Self:
        """In place: `clamp` from above only."""
    def clamp_min(self, min: Any) -> Tensor:
        """`clamp` from below only."""
    def clamp_min_(self, min: Any) -> Self:
        """In place: `clamp` from below only."""
    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """`input` limited to [`min`, `max`], which are numbers, tensors or None."""
    def clip_(self, min: Any = None, max: Any = None) -> Self:
        """In place: `input` limited to [`min`, `max`], which are numbers, tensors or None."""
    def clone(self, *, memory_format: memory_format | None = None) -> Tensor:
        """An independent tensor with the same elements. It is copied when either is first written."""
    def contiguous(self, memory_format: memory_format = ...) -> Tensor:
        """This tensor if its memory is laid out as `memory_format` says, or else a copy that is."""
    def copy_(self, src: Any, non_blocking: bool = False) -> Self:
        """Overwrite the elements with `src`, broadcast and brought to this type and device."""
    def copysign(self, other: Any) -> Tensor:
        """`input` with the sign of `other`."""
    def copysign_(self, other: Any) -> Self:
        """In place: `input` with the sign of `other`."""
    def cos(self) -> Tensor:
        """The cosine of radians."""
    def cos_(self) -> Self:
        """In place: The cosine of radians."""
    def cosh(self) -> Tensor:
        """The hyperbolic cosine."""
    def cosh_(self) -> Self:
        """In place: The hyperbolic cosine."""
    def count_nonzero(self, dim: Dims = None) -> Tensor:
        """How many elements over `dim` are not zero."""
    def cpu(self) -> Tensor:
        """A copy in the host's memory, or this tensor if it is there already."""
    def cuda(self, device: Any = None, non_blocking: bool = False) -> Tensor:
        """A copy on a CUDA device, or this tensor if it is there already."""
    def cumprod(self, dim: int, *, dtype: DType | None = None) -> Tensor:
        """`out[i] = input[0] * ... * input[i]` along `dim`. Integers and booleans give int64."""
    def cumprod_(self, dim: int, *, dtype: DType | None = None) -> Self:
        """In place: `out[i] = input[0] * ... * input[i]` along `dim`. Integers and booleans give int64."""
    def cumsum(self, dim: int, *, dtype: DType | None = None) -> Tensor:
        """`out[i] = input[0] + ... + input[i]` along `dim`. Integers and booleans give int64."""
    def cumsum_(self, dim: int, *, dtype: DType | None = None) -> Self:
        """In place: `out[i] = input[0] + ... + input[i]` along `dim`. Integers and booleans give int64."""
    @property
    def data(self) -> Tensor:
        """As `detach()`. Assigning swaps the elements."""
    @data.setter
    def data(self, value: Tensor) -> None:
        """As `detach()`. Assigning swaps the elements."""
    def deg2rad(self) -> Tensor:
        """Degrees as radians."""
    def deg2rad_(self) -> Self:
        """In place: Degrees as radians."""
    def detach(self) -> Tensor:
        """The same elements, shared, without history."""
    def detach_(self) -> Self:
        """Drop this tensor's history, which makes it a leaf that does not require grad."""
    def diag(self, diagonal: int = 0) -> Tensor:
        """The matrix with a vector on its diagonal, or a copy of a matrix's diagonal."""
    def diag_embed(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
        """Square matrices of zeros with the last dimension of `input` on a diagonal."""
    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        """A view of the elements `[i, i + offset]` of `dim1` and `dim2`, as a new last dimension."""
    def diff(self, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
        """`out[i] = x[i + 1] - x[i]` along `dim`, `n` times, for `x = [prepend, input, append]`."""
    def dist(self, other: Tensor, p: float = 2) -> Tensor:
        """`norm(input - other, p)`."""
    def div(self, other: Any, *, rounding_mode: str | None = None) -> Tensor:
        """`input / other`, or that rounded by "floor" or "trunc", which keep integers as integers."""
    def div_(self, other: Any, *, rounding_mode: str | None = None) -> Self:
        """In place: `input / other`, or that rounded by "floor" or "trunc", which keep integers as integers."""
    def divide(self, other: Any, *, rounding_mode: str | None = None) -> Tensor:
        """`input / other`, or that rounded by "floor" or "trunc", which keep integers as integers."""
    def divide_(self, other: Any, *, rounding_mode: str | None = None) -> Self:
        """In place: `input / other`, or that rounded by "floor" or "trunc", which keep integers as integers."""
    def dot(self, tensor: Tensor) -> Tensor:
        """`[k] @ [k]`."""
    def double(self) -> Tensor:
        """This tensor as float64."""
    def eq(self, other: Any) -> Tensor:
        """`input == other`."""
    def eq_(self, other: Any) -> Self:
        """In place: `input == other`."""
    def equal(self, other: Tensor) -> bool:
        """Whether the shapes and all elements are the same."""
    def erf(self) -> Tensor:
        """The error function."""
    def erf_(self) -> Self:
        """In place: The error function."""
    def erfinv(self) -> Tensor:
        """The inverse of the error function."""
    def erfinv_(self) -> Self:
        """In place: The inverse of the error function."""
    def exp(self) -> Tensor:
        """`e ** input`."""
    def exp2(self) -> Tensor:
        """`2 ** input`."""
    def exp2_(self) -> Self:
        """In place: `2 ** input`."""
    def exp_(self) -> Self:
        """In place: `e ** input`."""
    def expand(self, *sizes: Any) -> Tensor:
        """A view that repeats dimensions of size 1 up to `sizes`, without copying. -1 keeps a size."""
    def expand_as(self, other: Tensor) -> Tensor:
        """`expand(other.shape)`."""
    def expm1(self) -> Tensor:
        """`exp(input) - 1`, accurate near 0."""
    def expm1_(self) -> Self:
        """In place: `exp(input) - 1`, accurate near 0."""
    def exponential_(self, lambd: float = 1, *, generator: OptionalGenerator = None) -> Self:
        """Fill with random numbers of the density `lambd * exp(-lambd * x)`."""
    def fill_(self, value: Any) -> Self:
        """Set every element to `value`, a number or a 0-d tensor."""
    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """`input` with the dimensions from `start_dim` to `end_dim`, both included, merged into one."""
    def flip(self, *axes: Any, dims: Any = None) -> Tensor:
        """A copy with the order along each of `dims` reversed."""
    def floor(self) -> Tensor:
        """Round down."""
    def floor_(self) -> Self:
        """In place: Round down."""
    def floor_divide(self, other: Any) -> Tensor:
        """`input // other`, rounded down as in Python."""
    def floor_divide_(self, other: Any) -> Self:
        """In place: `input // other`, rounded down as in Python."""
    def fmod(self, other: Any) -> Tensor:
        """The remainder with the sign of `input`, as in C."""
    def fmod_(self, other: Any) -> Self:
        """In place: The remainder with the sign of `input`, as in C."""
    def frac(self) -> Tensor:
        """`input - trunc(input)`."""
    def frac_(self) -> Self:
        """In place: `input - trunc(input)`."""
    def gather(self, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
        """`out[i, j] = input[i, index[i, j]]` for `dim=1`, and likewise for any rank."""
    def ge(self, other: Any) -> Tensor:
        """`input >= other`."""
    def ge_(self, other: Any) -> Self:
        """In place: `input >= other`."""
    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that backward has left here, or None before the first."""
    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        """The sum of the gradients that backward has left here, or None before the first."""
    @grad.deleter
    def grad(self) -> None:
        """The sum of the gradients that backward has left here, or None before the first."""
    @property
    def grad_fn(self) -> GradNode | None:
        """The node of the autograd graph that made this tensor, or None for a leaf."""
    def greater(self, other: Any) -> Tensor:
        """`input > other`."""
    def greater_equal(self, other: Any) -> Tensor:
        """`input >= other`."""
    def gt(self, other: Any) -> Tensor:
        """`input > other`."""
    def gt_(self, other: Any) -> Self:
        """In place: `input > other`."""
    def half(self) -> Tensor:
        """This tensor as float16."""
    def index_add(self, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
        """A copy with `alpha * source[i]` added to slice `index[i]` along `dim`."""
    def index_add_(self, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Self:
        """In place: A copy with `alpha * source[i]` added to slice `index[i]` along `dim`."""
    def index_copy(self, dim: int, index: Tensor, source: Tensor) -> Tensor:
        """A copy with `source[i]` in slice `index[i]` along `dim`."""
    def index_copy_(self, dim: int, index: Tensor, source: Tensor) -> Self:
        """In place: A copy with `source[i]` in slice `index[i]` along `dim`."""
    def index_fill(self, dim: int, index: Tensor, value: Any) -> Tensor:
        """A copy with `value` in the slices along `dim` that `index` names."""
    def index_fill_(self, dim: int, index: Tensor, value: Any) -> Self:
        """In place: A copy with `value` in the slices along `dim` that `index` names."""
    def index_put(self, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
        """A copy of `input` after `index_put_`."""
    def index_put_(self, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Self:
        """`self[indices] = values`. With `accumulate` they are added, once for each repeat."""
    def index_select(self, dim: int, index: Tensor) -> Tensor:
        """The slices of `input` along `dim` that the 1-D `index` names."""
    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor. Backward fills the `.grad` of leaves."""
    def isclose(self, other: Tensor, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> Tensor:
        """Where `|input - other| <= atol + rtol * |other|`."""
    def isfinite(self) -> Tensor:
        """Which are neither NaN nor infinite."""
    def isfinite_(self) -> Self:
        """In place: Which are neither NaN nor infinite."""
    def isinf(self) -> Tensor:
        """Which elements are infinite."""
    def isinf_(self) -> Self:
        """In place: Which elements are infinite."""
    def isnan(self) -> Tensor:
        """Which elements are NaN."""
    def isnan_(self) -> Self:
        """In place: Which elements are NaN."""
    def isneginf(self) -> Tensor:
        """Which elements are `-inf`."""
    def isneginf_(self) -> Self:
        """In place: Which elements are `-inf`."""
    def isposinf(self) -> Tensor:
        """Which elements are `inf`."""
    def isposinf_(self) -> Self:
        """In place: Which elements are `inf`."""
    def item(self) -> Any:
        """The only element, as a Python number."""
    def kthvalue(self, k: int, dim: int = -1, keepdim: bool = False) -> Extremes:
        """The `k`th smallest element along `dim`, counted from 1."""
    def le(self, other: Any) -> Tensor:
        """`input <= other`."""
    def le_(self, other: Any) -> Self:
        """In place: `input <= other`."""
    def lerp(self, end: Tensor, weight: Any) -> Tensor:
        """`input + weight * (end - input)`."""
    def lerp_(self, end: Tensor, weight: Any) -> Self:
        """In place: `input + weight * (end - input)`."""
    def less(self, other: Any) -> Tensor:
        """`input < other`."""
    def less_equal(self, other: Any) -> Tensor:
        """`input <= other`."""
    def log(self) -> Tensor:
        """The natural logarithm."""
    def log10(self) -> Tensor:
        """The logarithm to base 10."""
    def log10_(self) -> Self:
        """In place: The logarithm to base 10."""
    def log1p(self) -> Tensor:
        """`log(1 + input)`, accurate near 0."""
    def log1p_(self) -> Self:
        """In place: `log(1 + input)`, accurate near 0."""
    def log2(self) -> Tensor:
        """The logarithm to base 2."""
    def log2_(self) -> Self:
        """In place: The logarithm to base 2."""
    def log_(self) -> Self:
        """In place: The natural logarithm."""
    def log_softmax(self, dim: int, dtype: DType | None = None) -> Tensor:
        """`input - log(exp(input).sum(dim))`, without overflow. `input` is cast to `dtype` first."""
    def logaddexp(self, other: Any) -> Tensor:
        """`log(exp(input) + exp(other))`."""
    def logaddexp_(self, other: Any) -> Self:
        """In place: `log(exp(input) + exp(other))`."""
    def logical_and(self, other: Any) -> Tensor:
        """The and of each pair, with anything but zero as true."""
    def logical_and_(self, other: Any) -> Self:
        """In place: The and of each pair, with anything but zero as true."""
    def logical_not(self) -> Tensor:
        """Which elements are 0."""
    def logical_not_(self) -> Self:
        """In place: Which elements are 0."""
    def logical_or(self, other: Any) -> Tensor:
        """The or of each pair, with anything but zero as true."""
    def logical_or_(self, other: Any) -> Self:
        """In place: The or of each pair, with anything but zero as true."""
    def logical_xor(self, other: Any) -> Tensor:
        """The xor of each pair, with anything but zero as true."""
    def logical_xor_(self, other: Any) -> Self:
        """In place: The xor of each pair, with anything but zero as true."""
    def logit(self, eps: float | None = None) -> Tensor:
        """The inverse of `sigmoid`, of `input` clamped to [`eps`, 1 - `eps`] if that is given."""
    def logit_(self, eps: float | None = None) -> Self:
        """In place: The inverse of `sigmoid`, of `input` clamped to [`eps`, 1 - `eps`] if that is given."""
    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Tensor:
        """`log(sum(exp(input)))` over `dim`, without overflow."""
    def long(self) -> Tensor:
        """This tensor as int64."""
    def lt(self, other: Any) -> Tensor:
        """`input < other`."""
    def lt_(self, other: Any) -> Self:
        """In place: `input < other`."""
    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped: each matrix of a batch, transposed."""
    def masked_fill(self, mask: Tensor, value: Any) -> Tensor:
        """`input` with `value`, a number or a 0-d tensor, wherever `mask` holds."""
    def masked_fill_(self, mask: Tensor, value: Any) -> Self:
        """In place: `input` with `value`, a number or a 0-d tensor, wherever `mask` holds."""
    def masked_select(self, mask: Tensor) -> Tensor:
        """The elements where the broadcast `mask` is true, as a 1-D tensor."""
    def matmul(self, other: Tensor) -> Tensor:
        """The matrix product over the last two dimensions, with the others broadcast."""
    @overload
    def max(self, dim: Tensor | None = None, keepdim: bool = False) -> Tensor:
        """The largest element; with `dim`, `(values, indices)` along it; with a tensor, `maximum`."""
    @overload
    def max(self, dim: int, keepdim: bool = False) -> Extremes:
        """The largest element; with `dim`, `(values, indices)` along it; with a tensor, `maximum`."""
    def maximum(self, other: Any) -> Tensor:
        """The larger of each pair, or NaN if either is."""
    def maximum_(self, other: Any) -> Self:
        """In place: The larger of each pair, or NaN if either is."""
    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        """The average over `dim`, added up in at least float32."""
    @overload
    def median(self, dim: None = None, keepdim: bool = False) -> Tensor:
        """The lower middle element, or NaN if there is one. With `dim`, values and indices."""
    @overload
    def median(self, dim: int, keepdim: bool = False) -> Extremes:
        """The lower middle element, or NaN if there is one. With `dim`, values and indices."""
    @overload
    def min(self, dim: Tensor | None = None, keepdim: bool = False) -> Tensor:
        """The smallest element; with `dim`, `(values, indices)` along it; with a tensor, `minimum`."""
    @overload
    def min(self, dim: int, keepdim: bool = False) -> Extremes:
        """The smallest element; with `dim`, `(values, indices)` along it; with a tensor, `minimum`."""
    def minimum(self, other: Any) -> Tensor:
        """The smaller of each pair, or NaN if either is."""
    def minimum_(self, other: Any) -> Self:
        """In place: The smaller of each pair, or NaN if either is."""
    def mm(self, mat2: Tensor) -> Tensor:
        """`[m, k] @ [k, n]`."""
    def moveaxis(self, source: Any, destination: Any) -> Tensor:
        """A view with the dimensions `source` at `destination`, and the others in their order."""
    def movedim(self, source: Any, destination: Any) -> Tensor:
        """A view with the dimensions `source` at `destination`, and the others in their order."""
    def mul(self, other: Any) -> Tensor:
        """`input * other`."""
    def mul_(self, other: Any) -> Self:
        """In place: `input * other`."""
    def multinomial(self, num_samples: int, replacement: bool = False, *, generator: Generator | None = None) -> Tensor:
        """Draw indices from each row of weights: `[rows, classes]` gives `[rows, num_samples]`."""
    def multiply(self, other: Any) -> Tensor:
        """`input * other`."""
    def mv(self, vec: Tensor) -> Tensor:
        """`[m, k] @ [k]`."""
    def nan_to_num(self, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
        """Replace NaN and the infinities, by default with 0 and the type's finite extremes."""
    def nan_to_num_(self, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Self:
        """In place: Replace NaN and the infinities, by default with 0 and the type's finite extremes."""
    def nanmean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        """`mean` of the elements that are not NaN."""
    def nansum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        """`sum` with NaN as 0."""
    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        """A view of `length` elements from `start` along `dim`."""
    def ndimension(self) -> int:
        """The number of dimensions, as `ndim`."""
    def ne(self, other: Any) -> Tensor:
        """`input != other`."""
    def ne_(self, other: Any) -> Self:
        """In place: `input != other`."""
    def neg(self) -> Tensor:
        """`-input`."""
    def neg_(self) -> Self:
        """In place: `-input`."""
    def negative(self) -> Tensor:
        """`-input`."""
    def nelement(self) -> int:
        """The number of elements: the product of the shape."""
    def new_empty(self, *args: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
        """As `gl.empty`, by default in this tensor's type and on its device."""
    def new_full(self, *args: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
        """As `gl.full`, by default in this tensor's type and on its device."""
    def new_ones(self, *args: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
        """As `gl.ones`, by default in this tensor's type and on its device."""
    def new_tensor(self, *args: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
        """As `gl.tensor`, by default in this tensor's type and on its device."""
    def new_zeros(self, *args: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
        """As `gl.zeros`, by default in this tensor's type and on its device."""
    @overload
    def nonzero(self, *, as_tuple: Literal[False] = False) -> Tensor:
        """The coordinates of the non-zero elements: `[count, rank]`, or a tensor for each dimension."""
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]:
        """The coordinates of the non-zero elements: `[count, rank]`, or a tensor for each dimension."""
    @overload
    def nonzero(self, *, as_tuple: bool) -> Tensor | tuple[Tensor, ...]:
        """The coordinates of the non-zero elements: `[count, rank]`, or a tensor for each dimension."""
    def norm(self, p: Any = 'fro', dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        """`sum(|input| ** p) ** (1 / p)` over `dim`. "fro" is 2; 0 counts; `inf` takes the largest."""
    def normal_(self, mean: float = 0, std: float = 1, *, generator: OptionalGenerator = None) -> Self:
        """Fill with Gaussian random numbers of this mean and standard deviation."""
    def not_equal(self, other: Any) -> Tensor:
        """`input != other`."""
    def numpy(self, *, force: bool = False) -> np.ndarray:
        """A copy as a NumPy array."""
    def outer(self, vec2: Tensor) -> Tensor:
        """`out[i, j] = input[i] * vec2[j]`."""
    def permute(self, *order: Any, dims: Any = None) -> Tensor:
        """A view whose dimension `i` is dimension `dims[i]` of `input`."""
    def pin_memory(self) -> Tensor:
        """A hint, which changes nothing."""
    def pow(self, exponent: Any) -> Tensor:
        """`input ** exponent`. Either may be a number."""
    def pow_(self, exponent: Any) -> Self:
        """In place: `input ** exponent`. Either may be a number."""
    def prod(self, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        """The product along `dim`, or of all elements. Integers and booleans give int64."""
    def rad2deg(self) -> Tensor:
        """Radians as degrees."""
    def rad2deg_(self) -> Self:
        """In place: Radians as degrees."""
    def random_(self, low: int, to: int | None = None, *, generator: OptionalGenerator = None) -> Self:
        """Fill with integers in [`low`, `to`), or below `low` if that is the only bound."""
    def ravel(self) -> Tensor:
        """All elements, as a contiguous vector."""
    def reciprocal(self) -> Tensor:
        """`1 / input`."""
    def reciprocal_(self) -> Self:
        """In place: `1 / input`."""
    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Call `hook` with this tensor's gradient; what it returns, if anything, replaces that."""
    def relu(self) -> Tensor:
        """`max(input, 0)`."""
    def relu_(self) -> Self:
        """In place: `max(input, 0)`."""
    def remainder(self, other: Any) -> Tensor:
        """`input % other`, with the sign of `other` as in Python."""
    def remainder_(self, other: Any) -> Self:
        """In place: `input % other`, with the sign of `other` as in Python."""
    def repeat(self, *repeats: Any) -> Tensor:
        """Copies side by side, so many along each dimension. Extra counts add leading dimensions."""
    def repeat_interleave(self, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None) -> Tensor:
        """Each slice along `dim`, `repeats` times in a row. `repeats` may give a count for each.

        Counts in a tensor compile only with `output_size`, their sum."""
    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded for backward. Only a leaf's can be set."""
    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        """Whether ops on this tensor are recorded for backward. Only a leaf's can be set."""
    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set whether backward gives this leaf a gradient, and return it."""
    def reshape(self, *sizes: Any, shape: Any = None) -> Tensor:
        """A view where the strides allow one, and otherwise a copy."""
    def reshape_as(self, other: Tensor) -> Tensor:
        """`reshape(other.shape)`."""
    def retain_grad(self) -> None:
        """Let backward fill this tensor's `.grad` although it is no leaf."""
    def roll(self, shifts: Any, dims: Any = None) -> Tensor:
        """Shift along `dims`; what leaves one end enters the other. Without `dims`, as if flattened."""
    def round(self, decimals: int = 0) -> Tensor:
        """Round to `decimals` places, with halves going to the even neighbour."""
    def round_(self, decimals: int = 0) -> Self:
        """In place: Round to `decimals` places, with halves going to the even neighbour."""
    def rsqrt(self) -> Tensor:
        """`1 / sqrt(input)`."""
    def rsqrt_(self) -> Self:
        """In place: `1 / sqrt(input)`."""
    def scatter(self, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None) -> Tensor:
        """A copy with `out[i, index[i, j]] = src[i, j]` for `dim=1`. The last of a repeat wins."""
    def scatter_(self, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None) -> Self:
        """In place: A copy with `out[i, index[i, j]] = src[i, j]` for `dim=1`. The last of a repeat wins."""
    def scatter_add(self, dim: int, index: Tensor, src: Tensor) -> Tensor:
        """A copy with `out[i, index[i, j]] += src[i, j]` for `dim=1`."""
    def scatter_add_(self, dim: int, index: Tensor, src: Tensor) -> Self:
        """In place: A copy with `out[i, index[i, j]] += src[i, j]` for `dim=1`."""
    def select(self, dim: int, index: int) -> Tensor:
        """A view of position `index` along `dim`, without that dimension."""
    def sigmoid(self) -> Tensor:
        """`1 / (1 + exp(-input))`."""
    def sigmoid_(self) -> Self:
        """In place: `1 / (1 + exp(-input))`."""
    def sign(self) -> Tensor:
        """-1, 0 or 1."""
    def sign_(self) -> Self:
        """In place: -1, 0 or 1."""
    def sin(self) -> Tensor:
        """The sine of radians."""
    def sin_(self) -> Self:
        """In place: The sine of radians."""
    def sinh(self) -> Tensor:
        """The hyperbolic sine."""
    def sinh_(self) -> Self:
        """In place: The hyperbolic sine."""
    def softmax(self, dim: int, dtype: DType | None = None) -> Tensor:
        """`exp(input) / exp(input).sum(dim)`, without overflow. `input` is cast to `dtype` first."""
    def sort(self, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Extremes:
        """The sorted values along `dim` and where each came from."""
    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Views of one size, the last perhaps smaller, or of the sizes listed."""
    def sqrt(self) -> Tensor:
        """The square root."""
    def sqrt_(self) -> Self:
        """In place: The square root."""
    def square(self) -> Tensor:
        """`input ** 2`."""
    def square_(self) -> Self:
        """In place: `input ** 2`."""
    def squeeze(self, dim: int | Sequence[int] | None = None, *more: int) -> Tensor:
        """A view without the dimensions of size 1: all of them, or those among `dim`."""
    def std(self, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None) -> Tensor:
        """The square root of `var`. The default `correction` is 1."""
    def std_mean(self, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None) -> tuple[Tensor, Tensor]:
        """`std` and `mean` over `dim`."""
    def sub(self, other: Any, *, alpha: Any = 1) -> Tensor:
        """`input - alpha * other`."""
    def sub_(self, other: Any, *, alpha: Any = 1) -> Self:
        """In place: `input - alpha * other`."""
    def subtract(self, other: Any, *, alpha: Any = 1) -> Tensor:
        """`input - alpha * other`."""
    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        """The sum over `dim`, added up in at least float32. Integers and booleans give int64."""
    def sum_to_size(self, *size: Any) -> Tensor:
        """Undo a broadcast from `size`."""
    def swapaxes(self, dim0: int, dim1: int) -> Tensor:
        """A view with the dimensions `dim0` and `dim1` swapped."""
    def swapdims(self, dim0: int, dim1: int) -> Tensor:
        """A view with the dimensions `dim0` and `dim1` swapped."""
    def t(self) -> Tensor:
        """The transpose of a matrix, as a view. A vector or a scalar stays as it is."""
    def take(self, index: Tensor) -> Tensor:
        """`input.flatten()[index]`."""
    def take_along_dim(self, indices: Tensor, dim: int | None = None) -> Tensor:
        """`gather`, with the other dimensions broadcast. Without `dim`, both are flattened."""
    def tan(self) -> Tensor:
        """The tangent of radians."""
    def tan_(self) -> Self:
        """In place: The tangent of radians."""
    def tanh(self) -> Tensor:
        """The hyperbolic tangent."""
    def tanh_(self) -> Self:
        """In place: The hyperbolic tangent."""
    def tensor_split(self, indices_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """That many views of nearly equal size, or views cut at the ascending indices listed."""
    def tile(self, *counts: Any, dims: Any = None) -> Tensor:
        """`repeat`, where the counts of leading dimensions may be left out."""
    def to(self, *targets: Any, device: Any = None, dtype: DType | None = None, non_blocking: bool = False, copy: bool = False, memory_format: memory_format | None = None) -> Tensor:
        """This tensor in another type, on another device, or with both as another tensor has them.

        It is the same object if nothing changes, unless `copy` is set."""
    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
        """The `k` largest or smallest elements along `dim`, in order. Ties go to the lower index."""
    def trace(self) -> Tensor:
        """The sum of a matrix's diagonal."""
    def transpose(self, dim0: int, dim1: int) -> Tensor:
        """A view with the dimensions `dim0` and `dim1` swapped."""
    def tril(self, diagonal: int = 0) -> Tensor:
        """Zero the elements `[..., i, j]` with `j - i > diagonal`."""
    def tril_(self, diagonal: int = 0) -> Self:
        """In place: Zero the elements `[..., i, j]` with `j - i > diagonal`."""
    def triu(self, diagonal: int = 0) -> Tensor:
        """Zero the elements `[..., i, j]` with `j - i < diagonal`."""
    def triu_(self, diagonal: int = 0) -> Self:
        """In place: Zero the elements `[..., i, j]` with `j - i < diagonal`."""
    def true_divide(self, other: Any) -> Tensor:
        """`input / other`."""
    def true_divide_(self, other: Any) -> Self:
        """In place: `input / other`."""
    def trunc(self) -> Tensor:
        """Round towards 0."""
    def trunc_(self) -> Self:
        """In place: Round towards 0."""
    def type_as(self, other: Tensor) -> Tensor:
        """This tensor in the type of `other`, and on its device."""
    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        """A view of each position along `dim`, without that dimension."""
    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        """A view with `dim` split into dimensions of `sizes`, of which one may be -1."""
    def unfold(self, dimension: int, size: int, step: int) -> Tensor:
        """A view of the windows of `size`, `step` apart. Each window lies along a new last axis."""
    def uniform_(self, a: float = 0, b: float = 1, *, generator: OptionalGenerator = None) -> Self:
        """Fill with random numbers that are spread evenly from `a` to `b`."""
    @overload
    def unique(self, sorted: bool = True, return_inverse: Literal[False] = False, return_counts: Literal[False] = False, dim: int | None = None) -> Tensor:
        """The distinct elements in order; if asked, each element's place among them, and the counts."""
    @overload
    def unique(self, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None) -> Any:
        """The distinct elements in order; if asked, each element's place among them, and the counts."""
    def unsqueeze(self, dim: int) -> Tensor:
        """A view with a new dimension of size 1 at `dim`."""
    def var(self, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None) -> Tensor:
        """`sum((input - mean) ** 2) / (n - correction)` over `dim`."""
    def var_mean(self, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None) -> tuple[Tensor, Tensor]:
        """`var` and `mean` over `dim`."""
    def view(self, *shape: Any) -> Tensor:
        """The same elements, shared, in a shape that the strides allow. One size may be -1."""
    def view_as(self, other: Tensor) -> Tensor:
        """`view(other.shape)`."""
    def where(self, condition: Tensor, other: Any) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
    def xlogy(self, other: Any) -> Tensor:
        """`input * log(other)`, and 0 where `input` is 0."""
    def xlogy_(self, other: Any) -> Self:
        """In place: `input * log(other)`, and 0 where `input` is 0."""
    def zero_(self) -> Self:
        """Set every element to 0."""

def abs(input: Tensor) -> Tensor:
    """The absolute value."""
def absolute(input: Tensor) -> Tensor:
    """The absolute value."""
def acos(input: Tensor) -> Tensor:
    """The inverse cosine, in radians."""
def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
def arccos(input: Tensor) -> Tensor:
    """The inverse cosine, in radians."""
def arcsin(input: Tensor) -> Tensor:
    """The inverse sine, in radians."""
def arctan(input: Tensor) -> Tensor:
    """The inverse tangent, in radians."""
def arctan2(input: Any, other: Any) -> Tensor:
    """The angle of the point (`other`, `input`)."""
def asin(input: Tensor) -> Tensor:
    """The inverse sine, in radians."""
def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
def atan(input: Tensor) -> Tensor:
    """The inverse tangent, in radians."""
def atan2(input: Any, other: Any) -> Tensor:
    """The angle of the point (`other`, `input`)."""
def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
def bitwise_and(input: Any, other: Any) -> Tensor:
    """`input & other`."""
def bitwise_left_shift(input: Any, other: Any) -> Tensor:
    """`input << other`."""
def bitwise_not(input: Tensor) -> Tensor:
    """`~input`."""
def bitwise_or(input: Any, other: Any) -> Tensor:
    """`input | other`."""
def bitwise_right_shift(input: Any, other: Any) -> Tensor:
    """`input >> other`."""
def bitwise_xor(input: Any, other: Any) -> Tensor:
    """`input ^ other`."""
def ceil(input: Tensor) -> Tensor:
    """Round up."""
def copysign(input: Any, other: Any) -> Tensor:
    """`input` with the sign of `other`."""
def cos(input: Tensor) -> Tensor:
    """The cosine of radians."""
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
def eq(input: Any, other: Any) -> Tensor:
    """`input == other`."""
def erf(input: Tensor) -> Tensor:
    """The error function."""
def exp(input: Tensor) -> Tensor:
    """`e ** input`."""
def exp2(input: Tensor) -> Tensor:
    """`2 ** input`."""
def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
def floor(input: Tensor) -> Tensor:
    """Round down."""
def frac(input: Tensor) -> Tensor:
    """`input - trunc(input)`."""
def ge(input: Any, other: Any) -> Tensor:
    """`input >= other`."""
def greater(input: Any, other: Any) -> Tensor:
    """`input > other`."""
def greater_equal(input: Any, other: Any) -> Tensor:
    """`input >= other`."""
def gt(input: Any, other: Any) -> Tensor:
    """`input > other`."""
def isfinite(input: Tensor) -> Tensor:
    """Which are neither NaN nor infinite."""
def isinf(input: Tensor) -> Tensor:
    """Which elements are infinite."""
def isnan(input: Tensor) -> Tensor:
    """Which elements are NaN."""
def isneginf(input: Tensor) -> Tensor:
    """Which elements are `-inf`."""
def isposinf(input: Tensor) -> Tensor:
    """Which elements are `inf`."""
def le(input: Any, other: Any) -> Tensor:
    """`input <= other`."""
def less(input: Any, other: Any) -> Tensor:
    """`input < other`."""
def less_equal(input: Any, other: Any) -> Tensor:
    """`input <= other`."""
def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, accurate near 0."""
def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
def logaddexp(input: Any, other: Any) -> Tensor:
    """`log(exp(input) + exp(other))`."""
def logical_and(input: Any, other: Any) -> Tensor:
    """The and of each pair, with anything but zero as true."""
def logical_not(input: Tensor) -> Tensor:
    """Which elements are 0."""
def logical_or(input: Any, other: Any) -> Tensor:
    """The or of each pair, with anything but zero as true."""
def logical_xor(input: Any, other: Any) -> Tensor:
    """The xor of each pair, with anything but zero as true."""
def lt(input: Any, other: Any) -> Tensor:
    """`input < other`."""
def maximum(input: Any, other: Any) -> Tensor:
    """The larger of each pair, or NaN if either is."""
def minimum(input: Any, other: Any) -> Tensor:
    """The smaller of each pair, or NaN if either is."""
def ne(input: Any, other: Any) -> Tensor:
    """`input != other`."""
def neg(input: Tensor) -> Tensor:
    """`-input`."""
def negative(input: Tensor) -> Tensor:
    """`-input`."""
def not_equal(input: Any, other: Any) -> Tensor:
    """`input != other`."""
def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1."""
def sin(input: Tensor) -> Tensor:
    """The sine of radians."""
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
def sqrt(input: Tensor) -> Tensor:
    """The square root."""
def tan(input: Tensor) -> Tensor:
    """The tangent of radians."""
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
def trunc(input: Tensor) -> Tensor:
    """Round towards 0."""
def xlogy(input: Any, other: Any) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0."""
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Result `i` of `m` along an axis of `n` is the mean from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`. A size of None keeps the input's."""
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Result `i` of `m` along an axis of `n` is the mean from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`. A size of None keeps the input's."""
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Result `i` of `m` along an axis of `n` is the mean from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`. A size of None keeps the input's."""
def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The largest element, or NaN, of each of the windows of adaptive average pooling."""
def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The largest element, or NaN, of each of the windows of adaptive average pooling."""
def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The largest element, or NaN, of each of the windows of adaptive average pooling."""
def avg_pool1d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None) -> Tensor:
    """The mean of each window over `[batch, channels, ...]`, which is padded with zeros.

    The stride defaults to the kernel size. `ceil_mode` keeps a last, partial window."""
def avg_pool2d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None) -> Tensor:
    """The mean of each window over `[batch, channels, ...]`, which is padded with zeros.

    The stride defaults to the kernel size. `ceil_mode` keeps a last, partial window."""
def avg_pool3d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None) -> Tensor:
    """The mean of each window over `[batch, channels, ...]`, which is padded with zeros.

    The stride defaults to the kernel size. `ceil_mode` keeps a last, partial window."""
def conv1d(input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1) -> Tensor:
    """`out[n, o, i] = bias[o] + sum(weight[o, c, t] * input[n, c, i * stride - padding + t *
    dilation])` over the taps `t` and the channels `c` of `o`'s group, with zeros outside.

    `input` is `[batch, in, ...]`, where the batch may be left out, and `weight` is
    `[out, in / groups, kernel...]`. `padding` may also be "same" or "valid"."""
def conv2d(input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1) -> Tensor:
    """`out[n, o, i] = bias[o] + sum(weight[o, c, t] * input[n, c, i * stride - padding + t *
    dilation])` over the taps `t` and the channels `c` of `o`'s group, with zeros outside.

    `input` is `[batch, in, ...]`, where the batch may be left out, and `weight` is
    `[out, in / groups, kernel...]`. `padding` may also be "same" or "valid"."""
def conv3d(input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1) -> Tensor:
    """`out[n, o, i] = bias[o] + sum(weight[o, c, t] * input[n, c, i * stride - padding + t *
    dilation])` over the taps `t` and the channels `c` of `o`'s group, with zeros outside.

    `input` is `[batch, in, ...]`, where the batch may be left out, and `weight` is
    `[out, in / groups, kernel...]`. `padding` may also be "same" or "valid"."""
def conv_transpose1d(input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1) -> Tensor:
    """The gradient of a convolution with respect to its input, plus `bias`.

    `weight` is `[in, out / groups, kernel...]`. A size `n` becomes
    `(n - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1 + output_padding`."""
def conv_transpose2d(input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1) -> Tensor:
    """The gradient of a convolution with respect to its input, plus `bias`.

    `weight` is `[in, out / groups, kernel...]`. A size `n` becomes
    `(n - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1 + output_padding`."""
def conv_transpose3d(input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1) -> Tensor:
    """The gradient of a convolution with respect to its input, plus `bias`.

    `weight` is `[in, out / groups, kernel...]`. A size `n` becomes
    `(n - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1 + output_padding`."""
def max_pool1d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False, return_indices: bool = False) -> Any:
    """The largest element, or NaN, of each window over `[batch, channels, ...]`.

    The stride defaults to the kernel size. `ceil_mode` keeps a last, partial window.
    `return_indices` adds each result's row-major index within its channel."""
def max_pool2d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False, return_indices: bool = False) -> Any:
    """The largest element, or NaN, of each window over `[batch, channels, ...]`.

    The stride defaults to the kernel size. `ceil_mode` keeps a last, partial window.
    `return_indices` adds each result's row-major index within its channel."""
def max_pool3d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False, return_indices: bool = False) -> Any:
    """The largest element, or NaN, of each window over `[batch, channels, ...]`.

    The stride defaults to the kernel size. `ceil_mode` keeps a last, partial window.
    `return_indices` adds each result's row-major index within its channel."""
