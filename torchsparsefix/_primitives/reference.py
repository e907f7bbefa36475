"""Each primitive in dense torch calls: its specification, and the backend of last resort.

These functions take no facts, since those never change a result.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .facts import CANONICAL, DISORDERED, VALID
from .faults import pattern_fault
from .indexing import compress, coordinates, find, ranges, ravel, unravel

Shape = Sequence[int]

# Products are formed this many elements at a time, so memory stays in proportion to the operands.
_CHUNK_ELEMENTS = 1 << 22


def _coordinates(pointers: Tensor | None, indices: Tensor, shape: Shape) -> Tensor:
    if fault := pattern_fault(pointers, indices, shape):
        raise RuntimeError(fault)
    return coordinates(pointers, indices)


def _keys(pointers: Tensor | None, indices: Tensor, shape: Shape) -> Tensor:
    return ravel(_coordinates(pointers, indices, shape), shape).contiguous()


def _pattern(keys: Tensor, like: Tensor | None, shape: Shape) -> tuple[Tensor, Tensor]:
    """The pattern of sorted keys, in the form that has `like` for pointers."""
    coords = unravel(keys, shape)
    if like is None:
        return keys.new_empty(0), coords
    return compress(coords[0], shape[0]).to(like.dtype), coords[1].to(like.dtype, copy=True)


def _wide(values: Tensor) -> Tensor:
    if values.is_complex():
        return values.to(torch.complex128)
    return values.double() if values.is_floating_point() else values.long()


def _add_at(total: Tensor, slots: Tensor, terms: Tensor) -> Tensor:
    if total.device.type == "cpu":
        return total.index_add_(0, slots, terms)
    return total.index_put_((slots,), terms, accumulate=True)  # sorts first, so it repeats


def _sum_at(slots: Tensor, terms: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return _add_at(terms.new_zeros(count, *terms.shape[1:]), slots, terms).to(dtype)


def _summed(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Sorted unique keys, and the sum of the values at each."""
    keys, slots = _keys(pointers, indices, shape).unique(return_inverse=True)
    if values.shape[0] != slots.shape[0]:
        raise RuntimeError(f"values has {values.shape[0]} entries, but indices {slots.shape[0]}")
    return keys, _sum_at(slots, _wide(values), keys.shape[0], values.dtype)


def _chunks(count: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // max(1, width))
    return (slice(start, start + step) for start in range(0, count, step))


def _check(pointers: Tensor | None, indices: Tensor, shape: Shape, wait: bool = True) -> int:
    """The facts about a pattern. Without `wait`, a GPU may report no more than VALID."""
    in_order = (_keys(pointers, indices, shape).diff() > 0).all()
    return CANONICAL if in_order else VALID | DISORDERED


def _copy(pointers: Tensor | None, indices: Tensor, shape: Shape) -> tuple[Tensor, Tensor, int]:
    """The pattern in new arrays, and what `_check` without `wait` finds, in one pass."""
    facts = _check(pointers, indices, shape, False)
    arrays = indices.new_empty(0) if pointers is None else pointers, indices
    first, second = (array.clone(memory_format=torch.contiguous_format) for array in arrays)
    return first, second, facts


def _sort(pointers: Tensor | None, indices: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """The canonical pattern, the stable sorting order, and the offsets of its runs (int64)."""
    keys, order = _keys(pointers, indices, shape).sort(stable=True)
    keys, slots = keys.unique_consecutive(return_inverse=True)
    return *_pattern(keys, pointers, shape), order, compress(slots, keys.shape[0])


def _coalesce(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor
) -> tuple[Tensor, ...]:
    """`_sort` and `_segment_sum` in one call: the sums, and their canonical pattern."""
    keys, values = _summed(pointers, indices, shape, values)
    return values, *_pattern(keys, pointers, shape)


def _transpose(pointers: Tensor, indices: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """The transposed pattern, repeats kept, and the source of each of its entries (int64)."""
    rows, cols = _coordinates(pointers, indices, shape)
    cols, order = cols.sort(stable=True)
    return compress(cols, shape[1]).to(indices.dtype), rows[order].to(indices.dtype), order


def _locate(
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    query_pointers: Tensor | None,
    query_indices: Tensor,
    query_shape: Shape,
) -> Tensor:
    """Where a canonical pattern stores each entry of the query (int64), or -1."""
    return find(_keys(pointers, indices, shape), _keys(query_pointers, query_indices, query_shape))


def _gather(values: Tensor, positions: Tensor) -> Tensor:
    """``values[positions]``, with zeros for position -1."""
    if ((positions < -1) | (positions >= values.shape[0])).any():
        raise RuntimeError(f"a position is out of bounds for {values.shape[0]} entries")
    padded = values.new_zeros(values.shape[0] + 1, *values.shape[1:])
    padded[:-1] = values
    return padded[positions].contiguous()


def _segment_sum(values: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    """The sum of ``values[order]`` over each run, accumulated wide and rounded once."""
    count = offsets.shape[0] - 1
    slots, _ = _coordinates(offsets, order, (count, values.shape[0]))
    return _sum_at(slots, _wide(values[order]), count, values.dtype)


def _merge(
    a_pointers: Tensor | None,
    a_indices: Tensor,
    a_shape: Shape,
    a_values: Tensor,
    b_pointers: Tensor | None,
    b_indices: Tensor,
    b_shape: Shape,
    b_values: Tensor,
    intersect: bool,
) -> tuple[Tensor, ...]:
    """The canonical union with sums, or intersection with products. Repeats are summed first."""
    a_keys, a_values = _summed(a_pointers, a_indices, a_shape, a_values)
    b_keys, b_values = _summed(b_pointers, b_indices, b_shape, b_values)
    keys = a_keys[find(b_keys, a_keys) >= 0] if intersect else torch.cat([a_keys, b_keys]).unique()
    a, b = _gather(a_values, find(a_keys, keys)), _gather(b_values, find(b_keys, keys))
    return a * b if intersect else a + b, *_pattern(keys, a_pointers, a_shape)


def _to_dense(pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor) -> Tensor:
    """A contiguous tensor of shape ``(*shape, *values.shape[1:])``."""
    out = values.new_zeros((*shape, *values.shape[1:]))
    _scatter_add(out, pointers, indices, shape, values, 1.0)
    return out


def _scatter_add(
    out: Tensor,
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    alpha: float,
) -> None:
    """``out += alpha * _to_dense(...)`` for a contiguous `out`, which a failure leaves unchanged.

    `alpha` is 1 unless the dtype is a real floating-point one.
    """
    keys, values = _summed(pointers, indices, shape, values)
    flat = out.view(math.prod(shape), *values.shape[1:])
    flat[keys] = flat[keys] + values if alpha == 1 else flat[keys].add(values, alpha=alpha)


def _spmm(
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    transpose: bool,
) -> Tensor:
    """The matrix, or its transpose, times a dense matrix. Repeats count as their sum."""
    total, rows = _wide_product(pointers, indices, shape, values, dense, transpose)
    out = dense.new_zeros(shape[transpose], dense.shape[1])
    out[rows] = total.to(dense.dtype)
    return out


def _wide_product(
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    transpose: bool,
) -> tuple[Tensor, Tensor]:
    """Those rows of the product that some entry adds to, before rounding, and their numbers."""
    keys, values = _summed(pointers, indices, shape, values)
    coords = unravel(keys, shape)
    rows, cols = coords.flip(0) if transpose else coords
    values = _wide(values)
    rows, slots = rows.unique(return_inverse=True)
    total = values.new_zeros(rows.shape[0], dense.shape[1])
    for part in _chunks(keys.shape[0], dense.shape[1]):
        _add_at(total, slots[part], values[part, None] * _wide(dense[cols[part]]))
    return total, rows


def _spmm_add(
    out: Tensor,
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    transpose: bool,
    alpha: float,
) -> None:
    """``out += alpha * _spmm(...)``, rounded once, in the rows that some entry adds to.

    `out` has any strides that do not overlap, and may share memory with any operand. A failure
    leaves it unchanged. `alpha` is 1 unless the dtype is a real floating-point one.
    """
    total, rows = _wide_product(pointers, indices, shape, values, dense, transpose)
    terms = total if alpha == 1 else total * alpha
    out[rows] = (_wide(out[rows]) + terms).to(out.dtype)


def _spmm_extreme(
    pointers: Tensor,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    minimum: bool,
    positions: bool,
) -> Tensor:
    """Each row's largest or smallest ``values[e] * dense[indices[e]]``, or 0 for an empty row.

    Repeats count separately, half-precision products compare as float32, and NaN wins. With
    `positions`, the result is instead the first winning ``e`` (int64), or -1. Not for complex.
    """
    rows, cols = _coordinates(pointers, indices, shape)
    count, width = cols.shape[0], dense.shape[1]
    out = (cols if positions else dense).new_zeros(shape[0], width)
    if values.is_floating_point():
        values = values.to(torch.promote_types(values.dtype, torch.float32))
    entry = torch.arange(count, device=cols.device)[:, None]
    for part in _chunks(width, count):
        terms = values[:, None] * dense[:, part][cols]
        terms = terms if terms.is_floating_point() else terms.long()
        slots = rows[:, None].expand_as(terms)
        best = terms.new_zeros(shape[0], terms.shape[1])
        best.scatter_reduce_(0, slots, terms, "amin" if minimum else "amax", include_self=False)
        if positions:
            winners = entry.where((terms == best[rows]) | (terms != terms), count)
            best = torch.full_like(best, -1, dtype=torch.int64)
            best.scatter_reduce_(0, slots, winners, "amin", include_self=False)
        out[:, part] = best
    return out


def _sddmm(pointers: Tensor | None, indices: Tensor, shape: Shape, x: Tensor, y: Tensor) -> Tensor:
    """``x[i] . y[j]``, without conjugation, for each entry ``(i, j)`` in the pattern's order."""
    rows, cols = _coordinates(pointers, indices, shape)
    out = x.new_empty(rows.shape[0])
    for part in _chunks(rows.shape[0], x.shape[1]):
        out[part] = (_wide(x[rows[part]]) * _wide(y[cols[part]])).sum(1).to(x.dtype)
    return out


def _spgemm(
    a_pointers: Tensor,
    a_indices: Tensor,
    a_shape: Shape,
    a_values: Tensor,
    b_pointers: Tensor,
    b_indices: Tensor,
    b_shape: Shape,
    b_values: Tensor,
) -> tuple[Tensor, ...]:
    """The canonical product of two canonical matrices. Computed zeros stay stored."""
    rows, inner = _coordinates(a_pointers, a_indices, a_shape)
    _, cols = _coordinates(b_pointers, b_indices, b_shape)
    left, right = ranges(b_pointers.long()[inner], b_pointers.diff().long()[inner])
    keys, slots = (rows[left] * b_shape[1] + cols[right]).unique(return_inverse=True)
    terms = _wide(a_values[left]) * _wide(b_values[right])
    values = _sum_at(slots, terms, keys.shape[0], a_values.dtype)
    return values, *_pattern(keys, a_pointers, (a_shape[0], b_shape[1]))


def _sparse_dot(
    pointers: Tensor,
    indices: Tensor,
    shape: Shape,
    a_pointers: Tensor,
    a_indices: Tensor,
    a_shape: Shape,
    a_values: Tensor,
    b_pointers: Tensor,
    b_indices: Tensor,
    b_shape: Shape,
    b_values: Tensor,
) -> Tensor:
    """``a[i] . b[j]`` for each entry ``(i, j)``, over the columns both canonical rows store."""
    rows, cols = _coordinates(pointers, indices, shape)
    _, inner = _coordinates(a_pointers, a_indices, a_shape)
    entry, left = ranges(a_pointers.long()[rows], a_pointers.diff().long()[rows])
    right = find(_keys(b_pointers, b_indices, b_shape), cols[entry] * b_shape[1] + inner[left])
    met = right >= 0
    terms = _wide(a_values[left[met]]) * _wide(b_values[right[met]])
    return _sum_at(entry[met], terms, rows.shape[0], a_values.dtype)
