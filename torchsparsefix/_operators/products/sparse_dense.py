"""Sparse times dense, with matrices or batches of them.

With few entries against a large dense side, only the dense rows that they name are copied or cast.
"""

import math

import torch
from torch import Tensor

from ..._autograd.products import BLOCKS, LINEAR, SPMM_BY_COLUMNS, SPMV, has_blocks_kernel, product
from ..._layouts.convert import by_rows, convert
from ..._layouts.elements import elements, transposed
from ..._layouts.parts import (
    BLOCKED,
    BSR,
    BY_COLUMNS,
    COO,
    CSC,
    CSR,
    HALVES,
    TRANSPOSED,
    Parts,
    from_coordinates,
)
from ..._primitives import calls, fused
from ..._primitives.backends import is_gpu
from ..._primitives.facts import VALID
from ..._primitives.indexing import unravel
from ..._primitives.owned import OwnedPattern, index_dtype
from ..._primitives.pattern import Pattern
from ..._torch.arrays import unmarked_view
from ..._torch.state import is_symbolic, is_tracked
from .batches import Batches

# Entries are few when the dense side has this many rows for each, and more than a small cache.
_ROWS_PER_ENTRY = 4
_SMALL_ELEMENTS = 1 << 14


def is_few(a: Parts, rows: int, width: int) -> bool:
    """Return True if the entries of `a` leave most of a dense matrix of this size untouched."""
    if a.pattern.is_owned and is_symbolic():  # which cannot follow the writes of those routes
        return False
    return rows * width > _SMALL_ELEMENTS and a.values.numel() * _ROWS_PER_ENTRY < rows


def _with_a_column_for_each_entry(a: Parts) -> tuple[Parts, Tensor]:
    """Give each stored entry a separate column, so that only the dense rows in use are copied.

    Return the new matrix and each entry's original column: ``new @ dense[columns]`` is the product.
    """
    a = elements(a, 0)
    rows, cols = a.pattern.indices.unbind()
    coords = torch.stack([rows, torch.arange(a.count, device=a.device)])
    return from_coordinates(coords, a.values, (a.shape[0], a.count), VALID), cols


def widened(a: Parts, b: Tensor) -> tuple[Parts, Tensor]:
    """Convert half-precision factors to float32 ones that have the same product."""
    if b.dim() <= 2 and a.dim() == 2 and is_few(a, b.shape[0], math.prod(b.shape[1:])):
        a, cols = _with_a_column_for_each_entry(a)
        b = calls.gather(b, cols)
    return a.with_values(a.values.float()), b.float()


def matrix_times(a: Parts, b: Tensor) -> Tensor:
    """Multiply a matrix without blocks by a dense matrix or vector that fits it."""
    transpose = a.layout is CSC
    if b.dim() == 2:
        return calls.spmm(a.pattern, a.values, b, transpose=transpose)
    if fused.serves(b):
        return product(SPMV[transpose], a.pattern, a.values, b)
    return calls.spmm(a.pattern, a.values, b.unsqueeze(1), transpose=transpose).squeeze(1)


def _stacked_rows(a: Parts, b: Tensor) -> Parts:
    """Stack a CSR batch into one matrix, which is block diagonal if `b` has batches too."""
    p, cols = a.pattern, a.shape[-1]
    if b.dim() == 2:
        return Parts(CSR, p.shape, p, a.values)
    assert p.pointers is not None
    count = math.prod(a.batch)
    dtype = torch.promote_types(p.indices.dtype, index_dtype(count * cols))
    shifts = torch.arange(count, dtype=dtype, device=a.device)[:, None] * cols
    indices = (p.indices.view(count, -1) + shifts).flatten()
    grid = p.shape[0], count * cols
    stacked = Pattern(p.pointers.to(dtype), indices, grid, a.validated().order_facts)
    return Parts(CSR, grid, stacked, a.values)


def sparse_dense(a: Parts, b: Tensor, reduce: str, *, by_columns: bool = False) -> Tensor:
    """Multiply matrices or batches. `by_columns` allows a column-major result, to be transposed."""
    if len(a.shape) == 2 and b.dim() == 2 and a.dense_dim == 0:
        return _product(a, b, reduce, by_columns)
    is_stacked = (
        a.layout is CSR and a.dense_dim == 0 and a.batch and a.pattern.indices.is_contiguous()
    )
    if is_stacked and b.shape[:-2] in ((), a.batch) and a.count and b.is_contiguous():
        out = _product(_stacked_rows(a, b), b.flatten(0, -2), reduce, False)
        return unmarked_view(out, (*a.shape[:-1], b.shape[-1]))  # type: ignore[no-any-return]
    batches = Batches(a.shape, b.shape)
    if len(a.shape) > 2 or a.dense_dim:
        a = batches.left(a)
    b, inner = batches.right_dense(b), len(batches.rows)
    width = math.prod(b.shape[inner:])
    if not b.is_contiguous() and not is_tracked(b) and is_few(a, a.shape[1], width):
        a, cols = _with_a_column_for_each_entry(a)
        b, inner = b[tuple(unravel(cols, b.shape[:inner]))], 1
    return batches.result_dense(_product(a, b.flatten(inner).flatten(0, -2), reduce, False))


def dense_sparse(a: Tensor, b: Parts, reduce: str) -> Tensor:
    """Multiply dense by sparse, as the transpose of the product of their transposes."""
    weight = transposed(b)
    if reduce == "sum" and (out := tiled_linear(a, weight, None)) is not None:
        return out
    return sparse_dense(weight, a.mT, reduce, by_columns=True).mT.contiguous()


def tiled_linear(x: Tensor, weight: Parts, bias: Tensor | None) -> Tensor | None:
    """Return ``x @ weight.T + bias`` from one kernel, or None if it does not suit the operands."""
    shape, layout = weight.shape, weight.layout
    if layout is COO or len(shape) != 2 or weight.dense_dim or not fused.serves(weight.values):
        return None
    if x.shape[-1:] != shape[1:] or 0 in shape or not (bias is None or bias.shape == shape[:1]):
        return None
    tokens = x.numel() // shape[1]
    if is_few(weight, max(shape), tokens):
        return None
    if layout in BY_COLUMNS:
        if layout is CSC and (tokens == 1 or not weight.pattern.is_owned):
            return None  # `_spmm` has a cheaper transposition than a conversion
        weight = convert(weight, weight.format._replace(layout=TRANSPOSED[layout]))
    return product(LINEAR, weight.pattern, weight.values, x, bias)


def _product(a: Parts, b: Tensor, reduce: str, by_columns: bool) -> Tensor:
    """Multiply one sparse matrix of any layout by a dense one."""
    if reduce != "sum":
        return _reduced(by_rows(a), b, reduce)
    if a.layout in BLOCKED:
        if not is_few(a, max(a.shape), b.shape[1]):
            a = a if a.layout is BSR else convert(a, a.format._replace(layout=BSR))
            if not has_blocks_kernel(a.values, b):
                return _stacked_product(a.validated(), b)
            return product(BLOCKS, (a.validated() if is_gpu(b) else a).pattern, a.values, b)
        a = elements(a)
    if by_columns and is_few(a, a.shape[0], b.shape[1]) and not is_gpu(b):
        return product(SPMM_BY_COLUMNS[a.layout is CSC], a.pattern, a.values, b)
    return calls.spmm(a.pattern, a.values, b, transpose=a.layout is CSC)


def _unrolled(a: Parts, kind: type[Pattern]) -> Pattern:
    """Return the CSR pattern with row 0 of every block, then row 1 of every block, and so on."""
    pointers, indices, (height, width) = a.pattern.pointers, a.pattern.indices, a.block
    assert pointers is not None
    dtype = index_dtype(a.values.numel(), *a.shape)
    steps = torch.arange(max(height + 1, width), dtype=dtype, device=a.device)
    columns = (indices.to(dtype)[:, None] * width + steps[:width]).flatten()
    starts = steps[: height + 1, None] * columns.shape[0]
    stacked = torch.cat([(starts[:-1] + pointers[:-1].to(dtype) * width).flatten(), starts[-1]])
    return kind(stacked, columns.repeat(height), a.shape, a.order_facts)


def _stacked_product(a: Parts, b: Tensor) -> Tensor:
    """Multiply blocks without a block kernel. A prepared matrix unrolls its pattern only once."""
    p, width = a.pattern, b.shape[1]
    if isinstance(p, OwnedPattern) and p.can_keep():
        pattern = p.derive(a.block, lambda: _unrolled(a, OwnedPattern))
    else:
        pattern = _unrolled(a, Pattern)
    out = calls.spmm(pattern, a.values.transpose(0, 1).flatten(), b)
    return out.view(a.block[0], p.shape[0], width).transpose(0, 1).reshape(a.shape[0], width)


def _reduced(a: Parts, b: Tensor, reduce: str) -> Tensor:
    """Take the mean, maximum or minimum of the products in each row of a CSR matrix."""
    if reduce != "mean":
        if b.is_complex():
            raise NotImplementedError(
                f"reduce='{reduce}' needs an order, which {b.dtype} does not have"
            )
        return calls.spmm_extreme(a.pattern, a.values, b, minimum=reduce == "amin")
    if not (b.is_floating_point() or b.is_complex()):
        raise NotImplementedError(
            f"reduce='mean' needs a floating-point or complex dtype, not {b.dtype}"
        )
    assert a.pattern.pointers is not None
    dtype, counts = b.dtype, a.pattern.pointers.diff().clamp_min_(1).unsqueeze(1)
    if dtype in HALVES:
        a, b = widened(a, b)
    return calls.spmm(a.pattern, a.values, b).div_(counts).to(dtype)
