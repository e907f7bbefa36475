"""Sums, counts and norms over any dimensions. Unstored entries count as zeros."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.promotion import Array, Number, is_inexact
from ..._dispatch.record import AUTOGRAD_KEYS, COMPRESSED_KEYS, operator
from ..._layouts.dense import densify
from ..._layouts.elements import elements
from ..._layouts.parts import COO, CSC, CSR, HALVES, Parts, Unsupported, is_sparse
from ..._layouts.tensors import compressed_arrays
from ..._primitives import calls, fused
from ..._primitives.backends import is_gpu
from ..._torch.arrays import unmarked_view
from ..._torch.state import is_tracked, running_formula
from .. import short_paths
from ..indexing.entries import replaced
from .extremes import shared_extreme
from .segments import (
    Dims,
    Segments,
    reduced_dims,
    refuse_huge_gradient,
    result_dtype,
)


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype in HALVES else values


def _is_whole(a: Parts, dim: Dims) -> bool:
    return len(reduced_dims(dim, a.dim())) == a.dim()


def _whole(result: Tensor, a: Parts, keepdim: bool) -> Tensor:
    return result.reshape([1] * a.dim()).clone() if keepdim else result


def _total(
    a: Parts, dim: Dims, keepdim: bool, dtype: torch.dtype, *, is_mean: bool, is_sparse: bool
) -> Array:
    a = a.to(dtype)
    a = a.with_values(_widened(a.values))
    if _is_whole(a, dim) and not is_sparse:
        total = a.values.sum(dtype=a.dtype)
        return _whole((total / math.prod(a.shape) if is_mean else total).to(dtype), a, keepdim)
    if a.layout in (CSR, CSC) and a.is_matrix and not is_sparse and fused.serves(a.values):
        (dim,) = reduced_dims(dim, 2)
        ones = a.values.new_ones(()).expand(a.shape[dim], 1)
        totals = calls.spmm(a.pattern, a.values, ones, transpose=dim == (a.layout is CSC))
        shape = replaced(a.shape, dim, *[1] * keepdim)
        return unmarked_view((totals / a.shape[dim] if is_mean else totals).to(dtype), shape)  # type: ignore[no-any-return]
    segments = Segments(a, dim, keepdim, is_sparse)
    totals = segments.sum(segments.values)
    return segments.result((totals / segments.length if is_mean else totals).to(dtype))


def _sums_for_a_factor(layout: torch.layout, dense_dim: int) -> bool:
    """Whether autograd is summing the gradient of a broadcast operand, which should be dense.

    As in stock, a factor of a COO tensor gets a sparse one, and so does the divisor of a table.
    """
    formulas = ("Mul", "Div") if layout is not COO else () if dense_dim else ("Div",)
    return not torch.is_grad_enabled() and running_formula() in formulas


def _stock_sums(a: Tensor, *how: Any, dtype: Any = None, out: None) -> bool:
    """`how` is `dim` and `keepdim`, for the overload that has them."""
    dim, keepdim = how[0] if how else None, any(how[1:])
    if a.layout is COO and dim:
        return a.dim() > 0 and not _sums_for_a_factor(COO, a.dense_dim())
    is_linear = a.dtype in (torch.int32, torch.int64) or is_inexact(a.dtype)
    is_linear &= dtype in (None, a.dtype) or (a.dtype is torch.float32 and dtype is torch.float64)
    if not (is_linear or (is_gpu(a) and a.layout is not COO)):
        return a.layout is COO and a.is_coalesced() and not how
    if not dim:
        return not how
    if not (a.layout is CSR and a.dim() == 2 and keepdim) or _sums_for_a_factor(CSR, 0):
        return False
    pointers, indices, values = arrays = compressed_arrays(a)
    is_plain = pointers.dtype is indices.dtype and not (values.is_conj() or values.is_neg())
    return is_plain and a.dtype is not torch.bool and all(x.is_contiguous() for x in arrays)


def _refuse_huge_sum(a: Tensor, *args: Any, **options: Any) -> None:
    is_sparse_result = a.layout is COO or (a.layout is CSR and a.dim() == 2 and any(args[1:]))
    if a.requires_grad and args and args[0] and not is_sparse_result:
        refuse_huge_gradient(a)


@operator(
    "sum",
    aten=["sum", "sum.dim_IntList"],
    short={"sum.dim_IntList": short_paths.sum_along},
    mode=["sum"],
    advice=_refuse_huge_sum,
    left_to_stock=_stock_sums,
    title="`sum`",
)
def sum_(
    input: Parts, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Array:
    """Sparse where stock's is: for COO with a sparse dimension left, and CSR with `keepdim`."""
    dtype = result_dtype(torch.sum, input, dim, dtype=dtype)
    if input.layout is COO:
        is_sparse = not {*range(len(input.pattern.shape))} <= {*reduced_dims(dim, input.dim())}
    else:
        is_sparse = input.layout is CSR and input.is_matrix and keepdim and dim is not None
    is_sparse = is_sparse and not _sums_for_a_factor(input.layout, input.dense_dim)
    return _total(input, dim, keepdim, dtype, is_mean=False, is_sparse=is_sparse)


def _stock_sums_coo(a: Tensor, *args: Any, **options: Any) -> bool:
    """Stock's formula for `dim` refuses a dense gradient, so the CPU differentiates that itself."""
    if not is_sparse(a) or a.layout is not COO:
        return not is_sparse(a)
    return is_gpu(a) or not (args and is_tracked(a)) or a.dense_dim() > 0


@operator(
    "sparse_sum",
    aten=["_sparse_sum", "_sparse_sum.dtype", "_sparse_sum.dim", "_sparse_sum.dim_dtype"],
    keys=AUTOGRAD_KEYS + COMPRESSED_KEYS,
    mode=["_sparse_sum"],
    left_to_stock=_stock_sums_coo,
    title="`torch.sparse.sum`",
)
def sparse_sum(input: Parts, dim: Dims = None, *, dtype: torch.dtype | None = None) -> Array:
    if input.layout is COO and (dim in ((), []) or (dim is not None and not input.shape)):
        raise Unsupported  # stock has its own reading of these
    return sum_(input, dim, dtype=dtype)


@operator(
    "mean",
    aten=["mean", "mean.dim"],
    mode=["mean"],
    advice=refuse_huge_gradient,
    title="`mean`",
    refuses="bool, integers",
)
def mean(
    input: Parts, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Array:
    dtype = result_dtype(torch.mean, input, dim, dtype=dtype)
    if 0 in input.shape:
        return densify(input).mean(reduced_dims(dim, input.dim()), keepdim, dtype=dtype)
    return _total(input, dim, keepdim, dtype, is_mean=True, is_sparse=False)


def _nonzero_counts(a: Parts, dim: Dims, keepdim: bool) -> tuple[Segments, Tensor]:
    segments = Segments(a.without_repeats(), dim, keepdim)
    return segments, segments.sum(segments.values.bool().long())


@operator(
    "count_nonzero",
    aten=["count_nonzero.dim_IntList"],
    mode=["count_nonzero"],
    title="`count_nonzero`",
)
def count_nonzero(input: Parts, dim: Dims = None) -> Array:
    result_dtype(torch.count_nonzero, input, dim)
    if _is_whole(input, dim):
        return input.without_repeats().values.count_nonzero()
    segments, counts = _nonzero_counts(input, dim, False)
    return segments.result(counts)


def _truth(function: Any, a: Parts, dim: Dims, keepdim: bool) -> Array:
    dtype = result_dtype(function, a, dim=dim)
    if dim in ((), []):  # which names no dimension here
        a = a.without_repeats()
        return a.with_values(a.values.bool().to(dtype, copy=True))
    if 0 in a.shape:
        return function(densify(a), dim=dim, keepdim=keepdim)  # type: ignore[no-any-return]
    if function is torch.any and _is_whole(a, dim):
        return _whole(a.without_repeats().values.any(), a, keepdim)
    segments, counts = _nonzero_counts(a, dim, keepdim)
    return segments.result((counts >= (1 if function is torch.any else segments.length)).to(dtype))


def _stock_finds_any(a: Tensor, *dims: Any, out: None) -> bool:
    return a.layout is COO and not dims and (a.is_coalesced() or a.dtype is torch.bool)


@operator(
    "any",
    aten=["any", "any.dim", "any.dims"],
    mode=["any"],
    left_to_stock=_stock_finds_any,
    title="`any`",
)
def any_(input: Parts, dim: Dims = None, keepdim: bool = False) -> Array:
    return _truth(torch.any, input, dim, keepdim)


@operator("all", aten=["all", "all.dim", "all.dims"], mode=["all"], title="`all`")
def all_(input: Parts, dim: Dims = None, keepdim: bool = False) -> Array:
    return _truth(torch.all, input, dim, keepdim)


def _norms(segments: Segments, order: float) -> Tensor:
    """Zeros are kept out of the powers, whose derivatives there are infinite."""
    sizes = _widened(segments.values).abs()
    if math.isinf(order):
        return shared_extreme(segments, sizes, "amax" if order > 0 else "amin")
    is_nonzero = sizes != 0
    if order == 0:
        return segments.sum(is_nonzero.to(sizes.dtype))
    if order == 1:
        return segments.sum(sizes)
    totals = segments.sum(sizes.where(is_nonzero, 1).pow(order) * is_nonzero)
    is_zero = totals == 0 if order > 0 else segments.sum(is_nonzero.long()) < segments.length
    return totals.masked_fill(is_zero, 1).pow(1 / order).masked_fill(is_zero, 0)


@operator(
    "vector_norm",
    aten=["linalg_vector_norm"],
    mode=["vector_norm"],
    title="`torch.linalg.vector_norm`",
    refuses="bool, integers",
)
def vector_norm(
    x: Parts,
    ord: Number = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Array:
    if 0 in x.shape:
        return torch.linalg.vector_norm(densify(x), ord, dim, keepdim, dtype=dtype)  # type: ignore[no-any-return]
    real = result_dtype(torch.linalg.vector_norm, x, ord, dim, dtype=dtype)
    if not _is_whole(x, dim):
        segments = Segments(x.without_repeats().to(dtype or x.dtype), dim, keepdim)
        return segments.result(_norms(segments, ord.real).to(real))
    values = x.canonical().values.flatten()
    if values.numel() < math.prod(x.shape):
        values = torch.nn.functional.pad(values, (0, 1))  # one zero stands for all the unstored
    return _whole(torch.linalg.vector_norm(values, ord, dtype=dtype), x, keepdim)


def _stock_has_norm(
    a: Tensor, p: Any, dim: Any, keepdim: bool = False, *, dtype: Any = None, out: None
) -> bool:
    is_whole = len(dim) in (0, a.dim()) and not keepdim
    return a.layout is COO and is_whole and dtype is None and (p is None or p >= 0)


@operator(
    "norm",
    aten=["norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"],
    mode=["norm"],
    left_to_stock=_stock_has_norm,
    title="`norm`",
    refuses="bool, integers",
)
def norm(
    input: Parts,
    p: Number | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Array:
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"the norm {p!r} needs a dense matrix; call to_dense() first")
    order = 2 if p is None or isinstance(p, str) else p
    return vector_norm(input, order, dim, keepdim, dtype=dtype)


@operator(
    "trace",
    aten=["trace"],
    mode=["trace"],
    advice=refuse_huge_gradient,
    title="`trace`",
)
def trace(input: Parts) -> Tensor:
    if input.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {input.dim()}")
    dtype = input.dtype if is_inexact(input.dtype) else torch.int64
    flat = elements(input.to(dtype), 0)
    rows, cols = flat.pattern.indices
    return flat.values.where(rows == cols, 0).sum()
