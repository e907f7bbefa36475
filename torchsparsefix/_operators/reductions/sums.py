"""Sums, counts and norms over any dimensions. Unstored entries count as zeros."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._autograd.node import Rule, record
from ..._dispatch.promotion import Array, Number, is_inexact
from ..._dispatch.record import AUTOGRAD_KEYS, COMPRESSED_KEYS, operator
from ..._layouts.dense import densify
from ..._layouts.elements import elements
from ..._layouts.parts import COO, CSR, Parts, Unsupported
from ..._primitives import calls, fast_paths, rows
from ..._primitives.pattern import COALESCED, Pattern
from ..._stock import formulas
from ..._torch.arrays import compress_rows
from ..._torch.state import is_tracked
from .extremes import shared_extreme
from .segments import (
    Dims,
    Everything,
    Lines,
    Segments,
    grouped,
    has_lines,
    in_chunks,
    reduced_dims,
    refuse_huge_gradient,
    result_dtype,
    widened,
)


def _stored_sums(lines: Lines, dtype: torch.dtype) -> Parts:
    """Sum the rows or columns of COO or CSR, and store the sums of those that have entries."""
    a, (dim,) = lines.operand, lines.reduced
    sums, stored = lines.reduce(a.values, rows.Reduction.SUM, details=True)
    if is_tracked(a.values):
        sums = calls.gather(lines.sum(a.values), stored)
    shape = ((lines.count, 1) if dim else (1, lines.count)) if lines.keepdim else (lines.count,)
    pointers, indices = None, stored[None]
    if lines.keepdim:
        zeros = torch.zeros_like(stored)
        row, column = (stored, zeros) if dim else (zeros, stored)
        if a.layout is COO:
            indices = torch.stack([row, column])
        else:
            index_dtype = a.pattern.indices.dtype
            pointers, indices = compress_rows(row, shape[0]).to(index_dtype), column.to(index_dtype)
    return Parts(
        a.layout, shape, Pattern(pointers, indices, shape, COALESCED, True), sums.to(dtype)
    )


def _by_entries(a: Parts, reduced: list[int], keepdim: bool, is_sparse: bool) -> Segments:
    """Sum a hybrid tensor over its dense dimensions, and group its entries for the rest."""
    first = a.dim() - a.dense_dim
    if dense := [d - a.dim() for d in reduced if d >= first]:
        shape = tuple(1 if d >= first and d in reduced else x for d, x in enumerate(a.shape))
        a = Parts(a.layout, shape, a.pattern, a.values.sum(dense, keepdim=True, dtype=a.dtype))
    return Segments(a, reduced, keepdim, is_sparse, keeps_tail=True)


def _total(
    a: Parts, dim: Dims, keepdim: bool, dtype: torch.dtype, *, is_mean: bool, is_sparse: bool
) -> Array:
    reduced = reduced_dims(dim, len(a.shape))
    if a.dtype is torch.bool and dtype is torch.int64:  # counted where they are, with no cast
        a = a.without_repeats()
        if len(reduced) == len(a.shape) and not is_sparse:
            return Everything(a, keepdim).result(a.values.count_nonzero())
    a = a.to(dtype)
    a = a.with_values(widened(a.values))
    if len(reduced) == len(a.shape) and not is_sparse:
        segments: Segments = Everything(a, keepdim)
    elif len(reduced) == 2 and a.layout is CSR and a.is_matrix and a.count:  # 1 x 1, in CSR
        total = Everything(a, keepdim).sum(a.values).to(dtype).view(1)
        pointers = torch.arange(2, dtype=a.pattern.indices.dtype, device=a.device)
        return Parts(CSR, (1, 1), Pattern(pointers, pointers[:1], (1, 1), COALESCED), total)
    elif len(reduced) != 1 or not has_lines(a):
        segments = _by_entries(a, reduced, keepdim, is_sparse)
    elif not is_sparse:
        segments = Lines(a, reduced[0], keepdim)
    elif rows.is_modest(a.shape[1 - reduced[0]], a.pattern):
        return _stored_sums(Lines(a, reduced[0], keepdim), dtype)
    else:
        segments = Segments(a, reduced, keepdim, is_sparse)
    totals = segments.sum(segments.values)
    if is_mean:
        totals = totals / math.prod([a.shape[d] for d in reduced])
    return segments.result(totals.to(dtype))


def _sum_for_an_operand(
    is_divisor: bool, input: Parts, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    """Sum the gradient of a broadcast operand of `*` or `/`, which is dense if that operand is.

    As in stock, a factor of a COO tensor gets a sparse gradient, and so does the divisor of a
    hybrid one. With ``create_graph=True`` the sum is an ordinary one.
    """
    if input.layout is COO and dim and (input.dense_dim or not is_divisor):
        raise Unsupported
    if torch.is_grad_enabled():
        return sum_(input, dim, keepdim, dtype=dtype)
    dtype = result_dtype(torch.sum, input, dim, dtype=dtype)
    return _total(input, dim, keepdim, dtype, is_mean=False, is_sparse=False)


def _sum_along(a: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    is_usual = dim and len(dim) == 1 and not keepdim and dtype is None
    return fast_paths.sum_along(a, dim[0]) if is_usual else None


def _refuse_huge_sum(a: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> None:
    """Refuse a dense result's huge gradient now. That of a sparse result is refused in backward."""
    if dim and a.requires_grad and a.layout is not COO:
        is_sparse = a.layout is CSR and a.dim() == 2 and keepdim
        if not is_sparse:
            refuse_huge_gradient(a)


@operator(
    "sum",
    aten=["sum", "sum.dim_IntList"],
    fast={"sum.dim_IntList": _sum_along},
    mode=["sum"],
    advice=_refuse_huge_sum,
    in_formulas={
        formulas.PRODUCT: functools.partial(_sum_for_an_operand, False),
        formulas.QUOTIENT: functools.partial(_sum_for_an_operand, True),
    },
    title="`sum`",
)
def sum_(
    input: Parts, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Array:
    """Sum over `dim`. As in stock, COO with a sparse dimension left stays sparse, and so does CSR
    with `keepdim`."""
    dtype = result_dtype(torch.sum, input, dim, dtype=dtype)
    if input.layout is COO:
        is_sparse = not {*range(len(input.pattern.shape))} <= {*reduced_dims(dim, input.dim())}
    else:
        is_sparse = input.layout is CSR and input.is_matrix and keepdim and dim is not None
    return _total(input, dim, keepdim, dtype, is_mean=False, is_sparse=is_sparse)


def _sum_values(ctx: Any, values: Tensor) -> Tensor:
    ctx.shape, terms = values.shape, widened(values.detach().flatten())
    return in_chunks(torch.sum, terms).to(values.dtype)


_TOTAL = Rule(_sum_values, lambda ctx, grad: (grad.expand(ctx.shape),))


def _recorded_total(stock: Any, a: Tensor, *dim: Any, dtype: torch.dtype | None = None) -> Any:
    """Sum a learnable COO tensor through `values()`, as stock does, but in a fixed order.

    The gradient's values are then expanded, so a leaf copies them and keeps `is_coalesced`.
    """
    if dim or a.layout is not COO or not is_inexact(dtype or a.dtype):
        return None
    values = a.coalesce().values()
    return record(_TOTAL, values if dtype is None else values.to(dtype))


@operator(
    "sparse_sum",
    aten=["_sparse_sum", "_sparse_sum.dtype", "_sparse_sum.dim", "_sparse_sum.dim_dtype"],
    keys=AUTOGRAD_KEYS + COMPRESSED_KEYS,
    mode=["_sparse_sum"],
    recorded=_recorded_total,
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
)
def mean(
    input: Parts, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Array:
    dtype = result_dtype(torch.mean, input, dim, dtype=dtype)
    if 0 in input.shape:
        return densify(input).mean(reduced_dims(dim, input.dim()), keepdim, dtype=dtype)
    return _total(input, dim, keepdim, dtype, is_mean=True, is_sparse=False)


@operator(
    "count_nonzero",
    aten=["count_nonzero.dim_IntList"],
    mode=["count_nonzero"],
    title="`count_nonzero`",
)
def count_nonzero(input: Parts, dim: Dims = None) -> Array:
    result_dtype(torch.count_nonzero, input, dim)
    segments = grouped(input.without_repeats(), dim, False)
    return segments.result(segments.nonzeros())


def _truth(function: Any, a: Parts, dim: Dims, keepdim: bool) -> Array:
    dtype = result_dtype(function, a, dim)
    if dim in ((), []):  # which names no dimension here
        a = a.without_repeats()
        return a.with_values(a.values.bool().to(dtype, copy=True))
    if 0 in a.shape:
        return function(densify(a), dim=dim, keepdim=keepdim)  # type: ignore[no-any-return]
    segments = grouped(a.without_repeats(), dim, keepdim)
    needed = 1 if function is torch.any else segments.length
    return segments.result((segments.nonzeros() >= needed).to(dtype))


@operator("any", aten=["any", "any.dim", "any.dims"], mode=["any"], title="`any`")
def any_(input: Parts, dim: Dims = None, keepdim: bool = False) -> Array:
    return _truth(torch.any, input, dim, keepdim)


@operator("all", aten=["all", "all.dim", "all.dims"], mode=["all"], title="`all`")
def all_(input: Parts, dim: Dims = None, keepdim: bool = False) -> Array:
    return _truth(torch.all, input, dim, keepdim)


def _norms(segments: Segments, order: float) -> Tensor:
    if math.isinf(order):
        sizes = widened(segments.values).abs()
        return shared_extreme(segments, sizes, "amax" if order > 0 else "amin")
    if order == 0:
        return segments.nonzeros()
    if isinstance(segments, Everything) and order == 2:
        return in_chunks(torch.linalg.vector_norm, widened(segments.values))
    totals = segments.powers(widened(segments.values), order)
    if order == 1:
        return totals
    if order > 0 and not is_tracked(totals):
        return totals.pow(1 / order)
    # Zeros are kept out of the root, whose derivative there is infinite.
    is_zero = totals == 0 if order > 0 else segments.nonzeros() < segments.length
    is_zero = is_zero & ~totals.isnan()
    return totals.masked_fill(is_zero, 1).pow(1 / order).masked_fill(is_zero, 0)


def _refuse_least_magnitude(a: Tensor, ord: Any = 2, *args: Any, **options: Any) -> None:
    """Refuse a learnable operand where PyTorch's formula divides by the unstored zeros."""
    if a.requires_grad and torch.is_grad_enabled() and ord == -math.inf:
        raise NotImplementedError(
            "PyTorch's gradient of this norm is NaN for a sparse tensor. Call it inside "
            "`with torchsparsefix.sparse_mode():`, or detach() the operand."
        )


@operator(
    "vector_norm",
    aten=["linalg_vector_norm"],
    mode=["vector_norm"],
    advice=_refuse_least_magnitude,
    title="`torch.linalg.vector_norm`",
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
    segments = grouped(x.without_repeats().to(dtype or x.dtype), dim, keepdim)
    return segments.result(_norms(segments, ord.real).to(real))


@operator(
    "norm",
    aten=["norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"],
    mode=["norm"],
    advice=_refuse_least_magnitude,
    title="`norm`",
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
    row, column = flat.pattern.indices
    return in_chunks(torch.sum, widened(flat.values).where(row == column, 0)).to(dtype)
