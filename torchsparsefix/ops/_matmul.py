"""Products by `matmul`'s shape rules, with either side or both sparse, and `addmm`."""

import math

import torch
from torch import Tensor

from .._layouts.autograd import unwrap, unwrap_repeats, wrap
from .._layouts.convert import convert
from .._layouts.elements import broadcast_shapes, regroup, transposed
from .._layouts.parts import COO, CSC, CSR, HALVES, Format, Parts, Shape, is_sparse
from .._primitives.recording import is_tracked
from ._add import union
from ._operands import Number, widest_index_dtype, without_autocast
from ._spgemm import sparse_sparse
from ._spmm import dense_sparse, sparse_dense
from ._to_dense import densify

Operand = Parts | Tensor

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin"}
_REDUCTIONS |= {"max": "amax", "min": "amin"}  # stock PyTorch takes these too


def matmul(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    reduce: str = "sum",
    *,
    keep_csc: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    """The operands are cast to `dtype`. A product of CSC matrices is CSR, unless `keep_csc`."""
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce must be 'sum', 'mean', 'amax' or 'amin', not {reduce!r}")
    reduce = _REDUCTIONS[reduce]
    left, right = _load(a, dtype, reduce), _load(b, dtype, reduce)
    right = _transposed(right) if transpose_b else right
    result = _product(left, right, reduce)
    if not isinstance(result, Parts):
        return result
    assert isinstance(left, Parts) and isinstance(right, Parts)
    return wrap(convert(result, _format(left, right, result.shape, keep_csc)).canonical())


def _load(tensor: Tensor, dtype: torch.dtype, reduce: str = "sum") -> Operand:
    if not is_sparse(tensor):
        return tensor if tensor.dtype is dtype else tensor.to(dtype)
    if reduce == "sum":
        return unwrap(tensor).to(dtype)
    if tensor.layout is COO:
        return unwrap(tensor).canonical().to(dtype)
    parts = unwrap(tensor, keep_entries=True) if reduce == "mean" else unwrap_repeats(tensor)
    return parts.with_values(parts.values.to(dtype))


def _transposed(operand: Operand) -> Operand:
    if len(operand.shape) == 1:
        return operand
    return transposed(operand) if isinstance(operand, Parts) else operand.mT


def require_dims(name: str, a: Tensor, b: Tensor, dims: tuple[int, int]) -> None:
    """The stricter rules of `mm`, `mv` and `bmm`, which do not broadcast."""
    if (a.dim(), b.dim()) != dims or (dims[0] == 3 and a.shape[0] != b.shape[0]):
        raise RuntimeError(
            f"{name} multiplies a {dims[0]}-D tensor by a {dims[1]}-D one"
            f"{' of the same batch size' * (dims[0] == 3)}, "
            f"but got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )


def _require_multipliable(a: Shape, b: Shape) -> None:
    if not (a and b):
        raise RuntimeError(
            f"both arguments to matmul need to be at least 1D, but they are {len(a)}D and {len(b)}D"
        )
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        shapes = " and ".join("x".join(map(str, shape)) for shape in (a, b))
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")


def _product(a: Operand, b: Operand, reduce: str) -> Operand:
    """A sparse result is in new arrays, with one element an entry."""
    _require_multipliable(a.shape, b.shape)
    a_is_vector, b_is_vector = len(a.shape) == 1, len(b.shape) == 1
    left, right = a, b
    if a_is_vector:
        left = regroup(a, [[], [0]]) if isinstance(a, Parts) else a[None]
    if b_is_vector:
        right = regroup(b, [[0], []]) if isinstance(b, Parts) else b[:, None]
    if isinstance(left, Parts) and not isinstance(right, Parts):
        out = sparse_dense(left, right, reduce)
    elif isinstance(right, Parts) and not isinstance(left, Parts):
        out = dense_sparse(left, right, reduce)
    elif reduce != "sum":
        raise RuntimeError(f"reduce='{reduce}' needs one sparse and one dense operand")
    elif isinstance(left, Parts) and isinstance(right, Parts):
        product = sparse_sparse(left, right)
        if a_is_vector or b_is_vector:
            dims = len(product.shape)
            dropped = {dims - 2 if a_is_vector else None, dims - 1 if b_is_vector else None}
            product = regroup(product, [[dim] for dim in range(dims) if dim not in dropped])
        return product
    else:
        with without_autocast():
            out = torch.matmul(left, right)  # type: ignore[arg-type]
    if a_is_vector:
        out = out.squeeze(-2)
    return out.squeeze(-1) if b_is_vector else out


def _format(a: Parts, b: Parts, shape: Shape, keep_csc: bool) -> Format:
    if a.layout is COO or len(shape) < 2:
        return Format(COO)
    index_dtype = widest_index_dtype(a, b)
    if a.block:
        height, width = a.block[0], (b.block or a.block)[1]
        block = math.gcd(height, shape[-2]), math.gcd(width, shape[-1])
        return Format(a.layout, block, 0, index_dtype)
    as_stock = len(shape) == 2 and (b.layout is CSR or (b.layout is CSC and not keep_csc))
    return Format(CSR if as_stock else a.layout, (), 0, index_dtype)


def _coefficient(name: str, value: Number, dtype: torch.dtype) -> Number:
    """Converted as dense `addmm` converts it."""
    if dtype is torch.bool:
        return bool(value)
    if dtype.is_complex:
        return complex(value)
    if isinstance(value, complex):
        if value.imag:
            raise RuntimeError(f"{name} is complex, but the operands are {dtype}")
        value = value.real
    if dtype.is_floating_point:
        return float(value)
    torch.scalar_tensor(value, dtype=dtype, device="cpu")  # refuses one that overflows
    return int(value)


def addmm(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    beta: Number,
    alpha: Number,
    *,
    transpose_b: bool = False,
) -> Tensor:
    """Sparse, in the format of `c`, if all three operands are. ``beta=0`` ignores NaN in `c`."""
    beta, alpha = _coefficient("beta", beta, dtype), _coefficient("alpha", alpha, dtype)
    operands = [_load(tensor, dtype) for tensor in (c, a, b)]
    if dtype in HALVES and (beta, alpha) != (0, 1):  # round once
        operands = [operand.to(torch.float32) for operand in operands]
    addend, left, right = operands
    product = _product(left, _transposed(right) if transpose_b else right, "sum")
    if broadcast_shapes(addend.shape, product.shape) != product.shape:
        raise RuntimeError(
            f"cannot add a tensor of shape {tuple(c.shape)} "
            f"to a product of shape {tuple(product.shape)}"
        )
    if isinstance(addend, Parts) and isinstance(product, Parts):
        addend = addend.with_values(_times(addend.values, beta))
        product = product.with_values(_times(product.values, alpha))
        target = addend.format._replace(index_dtype=widest_index_dtype(*operands))
        product = convert(product, target)
        return wrap(union(addend, product).to(dtype))
    out = _times(densify(product) if isinstance(product, Parts) else product, alpha)
    if beta or is_tracked(c):
        addend = densify(addend) if isinstance(addend, Parts) else addend
        out = out.add_(addend, alpha=beta) if beta else out.add_(_times(addend, 0))
    elif isinstance(addend, Parts):
        addend.validated()
    return out.to(dtype)


def _times(tensor: Tensor, factor: Number) -> Tensor:
    """A factor of 0 annihilates NaN too, and keeps the result in the autograd graph."""
    if factor == 0:
        return tensor.masked_fill(tensor.new_ones((), dtype=torch.bool), 0)
    return tensor if factor == 1 else tensor * factor
