"""Selecting, moving and joining the entries of a `SparseTensor`. Most of these are its methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._primitives.indexing import ranges
from ._entries import dimension, positions, require_layout
from ._storage import OPTIONAL, wrapped

if TYPE_CHECKING:
    from ._tensor import SparseTensor


def values_at(src: SparseTensor, entries: Tensor) -> Tensor | None:
    """Return the values of these entries, or None if the matrix has none."""
    value = src.storage.value()
    return None if value is None else value.index_select(0, entries)


def _dense_values(src: SparseTensor) -> Tensor:
    """Return the values of a matrix whose dimensions past the second are being used."""
    value = src.storage.value()
    assert value is not None
    return value


def t(src: SparseTensor) -> SparseTensor:
    """Swap the rows and the columns."""
    flipped, order = src.storage._arrays().transposition()
    return src.from_storage(src.storage._with(values_at(src, order), wrapped(flipped)))


def narrow(src: SparseTensor, dim: int, start: int, length: int) -> SparseTensor:
    """Keep `length` rows, columns or features from `start` on."""
    dim, (rows, cols) = dimension(dim, src.dim()), src.sparse_sizes()
    size, length = src.size(dim), int(length)
    first = int(start + size if start < 0 else start)
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"start {start} and length {length} are out of bounds for size {size}")
    if dim > 1:
        return src.set_value(_dense_values(src).narrow(dim - 1, first, length))
    if dim == 1:
        row, col, _ = src.coo()
        kept = ((col >= first) & (col < first + length)).nonzero()[:, 0]
        return src._new(row[kept], None, col[kept] - first, values_at(src, kept), (rows, length))
    p, value = src.storage._arrays(), src.storage.value()
    rowptr = p.pointers[first : first + length + 1]
    span = slice(int(rowptr[0]), int(rowptr[-1]))
    value = None if value is None else value[span]
    return src._new(None, rowptr - span.start, p.indices[span], value, (length, cols))


def narrow_diag(src: SparseTensor, start: Sequence[int], length: Sequence[int]) -> SparseTensor:
    """Take back one block of a concatenation along the diagonal."""
    return narrow(narrow(src, 0, start[0], length[0]), 1, start[1], length[1])


def select(src: SparseTensor, dim: int, idx: int) -> SparseTensor:
    """Keep one row, column or feature, and its dimension."""
    return narrow(src, dim, idx, 1)


def index_select(src: SparseTensor, dim: int, idx: Any) -> SparseTensor:
    """Take the rows, columns or features that `idx` lists, in its order."""
    dim = dimension(dim, src.dim())
    chosen = positions(idx, src.size(dim), src.device())
    if dim > 1:
        return src.set_value(_dense_values(src).index_select(dim - 1, chosen))
    p, order = src.storage._arrays(), None
    if dim == 1:
        p, order = p.transposition()  # type: ignore[assignment]
    starts = p.pointers[chosen].long()
    line, kept = ranges(starts, p.pointers[chosen + 1] - starts)
    other, value = p.indices[kept], values_at(src, kept if order is None else order[kept])
    if dim == 1:
        return src._new(other, None, line, value, (src.size(0), len(chosen)), is_sorted=False)
    return src._new(line, None, other, value, (len(chosen), src.size(1)), is_sorted=False)


def masked_select(src: SparseTensor, dim: int, mask: Tensor) -> SparseTensor:
    """Take the rows, columns or features at which `mask` is true."""
    return index_select(src, dim, mask.bool())


def index_select_nnz(src: SparseTensor, idx: Tensor, layout: str | None = None) -> SparseTensor:
    """Keep the entries that `idx` lists. It counts by columns if `layout` is "csc"."""
    require_layout(layout)
    kept = positions(idx, src.nnz(), src.device())
    kept = src.storage.csr2csc()[kept] if layout == "csc" else kept
    row, col, _ = src.coo()
    is_sorted = not bool((kept.diff() < 0).any())
    value = values_at(src, kept)
    return src._new(row[kept], None, col[kept], value, src.sparse_sizes(), is_sorted)


def masked_select_nnz(src: SparseTensor, mask: Tensor, layout: str | None = None) -> SparseTensor:
    """Keep the entries at which `mask` is true. It is sorted by columns if `layout` is "csc"."""
    return index_select_nnz(src, mask.bool(), layout)


def permute(src: SparseTensor, perm: Tensor) -> SparseTensor:
    """Reorder the rows and the columns of a square matrix alike."""
    if not src.is_quadratic():
        raise RuntimeError(f"permute needs a square matrix, not one of {src.sparse_sizes()}")
    return index_select(index_select(src, 0, perm), 1, perm)


def getitem(src: SparseTensor, index: Any) -> SparseTensor:
    """Let each index select along one dimension. A number keeps that dimension."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or len(items) - len(gaps) > src.dim():
        raise IndexError(f"too many indices for {src.dim()} dimensions")
    if gaps:
        items[gaps[0] : gaps[0] + 1] = [slice(None)] * (src.dim() + 1 - len(items))
    for dim, item in enumerate(items):
        if not (isinstance(item, slice) and item == slice(None)):
            src = index_select(src, dim, item)
    return src


def remove_diag(src: SparseTensor, k: int = 0) -> SparseTensor:
    """Drop the entries of diagonal `k`."""
    row, col, _ = src.coo()
    out = index_select_nnz(src, col - row != k)
    out.storage._inherit([src.storage], ("rowcount", "colcount"))
    return out


def set_diag(src: SparseTensor, values: Tensor | None = None, k: int = 0) -> SparseTensor:
    """Store all of diagonal `k`, as `values` or ones. A matrix without values stays so."""
    row, col, value = src.coo()
    first, (rows, cols) = max(-k, 0), src.sparse_sizes()
    line = torch.arange(first, max(first, min(rows, cols - k)), device=src.device())
    if value is not None:
        new = value.new_ones(()) if values is None else values.to(value.dtype)
        value = torch.cat([value, new.expand(len(line), *value.shape[1:])])
    distance = col - row
    kept = (distance != k).nonzero()[:, 0]
    # Slot the diagonal in between the entries, which saves sorting them again.
    after = (row + (distance > k)).index_select(0, kept).cummax(0).values
    order = kept.new_empty(len(kept) + len(line))
    order[torch.arange(len(kept), device=line.device) + (after - first).clamp(0, len(line))] = kept
    order[torch.searchsorted(after, line, right=True) + line - first] = line - first + len(row)
    row, col = (torch.cat(x).index_select(0, order) for x in ((row, line), (col, line + k)))
    value = None if value is None else value.index_select(0, order)
    return src._new(row, None, col, value, (rows, cols), is_sorted=False)


def fill_diag(src: SparseTensor, fill_value: float, k: int = 0) -> SparseTensor:
    """Store all of diagonal `k`, as `fill_value`. A matrix without values stays so."""
    value = src.storage.value()
    return set_diag(src, None if value is None else value.new_full((), fill_value), k)


def get_diag(src: SparseTensor) -> Tensor:
    """Return the main diagonal of `to_dense()`."""
    row, col, value = src.coo()
    kept, length = row == col, min(src.sparse_sizes())
    if value is None:
        return torch.zeros(length, device=row.device).index_fill(0, row[kept], 1)
    return value.new_zeros(length, *value.shape[1:]).index_add(0, row[kept], value[kept])


def cat(tensors: Sequence[SparseTensor], dim: int | Sequence[int]) -> SparseTensor:
    """Join matrices along one dimension, or along the diagonal for ``dim=(0, 1)``.

    The other size is the largest of theirs. The result has values only if all of them do.
    """
    if not tensors:
        raise ValueError("cat needs at least one matrix")
    first, storages = tensors[0], [x.storage for x in tensors]
    dims = sorted(dimension(x, first.dim()) for x in ([dim] if isinstance(dim, int) else dim))
    if len(dims) != 1 and dims != [0, 1]:
        raise ValueError(f"dim must be one dimension or (0, 1), not {dim}")
    patterns, values = [x._arrays() for x in storages], [x.value() for x in storages]
    if dims[0] > 1:
        if not all(p.has_arrays_of(patterns[0]) for p in patterns):
            raise RuntimeError("matrices that are joined along their values must share a pattern")
        return first.set_value(torch.cat([_dense_values(x) for x in tensors], dims[0] - 1))
    counts = torch.tensor([p.count for p in patterns], device=first.device())
    shapes = torch.tensor([p.shape for p in patterns], device=first.device())
    shifts = (shapes.cumsum(0) - shapes).repeat_interleave(counts, dim=0)
    row = torch.repeat_interleave(torch.cat([p.pointers.diff() for p in patterns]).long())
    col = torch.cat([p.indices for p in patterns]).long()
    row, col = row if 0 in dims else row - shifts[:, 0], col + shifts[:, 1] if 1 in dims else col
    rows, cols = (int(shapes[:, x].sum() if x in dims else shapes[:, x].max()) for x in (0, 1))
    given = [x for x in values if x is not None]
    value = torch.cat(given) if len(given) == len(values) else None
    out = first._new(row, None, col, value, (rows, cols), is_sorted=0 in dims)
    kept = ("rowptr", "rowcount") if dims == [0] else ("colptr", "colcount")
    out.storage._inherit(storages, ("row", *(kept if len(dims) == 1 else ("rowptr", *OPTIONAL))))
    return out


def reverse_cuthill_mckee(
    src: SparseTensor, is_symmetric: bool | None = None
) -> tuple[SparseTensor, Tensor]:
    """Make the matrix symmetric and its band narrow, with SciPy. Return it and the order."""
    from scipy.sparse import csgraph

    if not (src.is_symmetric() if is_symmetric is None else is_symmetric):
        src = src.to_symmetric()
    order = csgraph.reverse_cuthill_mckee(src.set_value(None).to_scipy("csr"), True)
    perm = torch.from_numpy(order.astype("int64")).to(src.device())
    return permute(src, perm), perm
