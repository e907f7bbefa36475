"""Joins several tensors into one. The result has the first sparse operand's layout."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._dispatch.promotion import Array, require_same_device
from ..._dispatch.record import operator
from ..._layouts.convert import convert
from ..._layouts.elements import broadcast, elements, with_dims
from ..._layouts.parts import CSC, CSR, Format, Parts, Shape, from_coordinates
from ..._primitives import calls, rows
from ..._primitives.facts import VALID
from ..._primitives.indexing import concatenated, ranges
from ..._primitives.pattern import COALESCED, Pattern
from .entries import inserted, listed, replaced, result_of, sparse_dim, wrapped
from .selection import has_modest_rows, has_rows, take


def _joined_by_kernel(tensors: Sequence[Array], along: Sequence[int]) -> Parts | None:
    """Join matrices of one format and dtype natively. Return None for any other operands."""
    first = tensors[0]
    if not isinstance(first, Parts) or max(along) > 1:
        return None
    pieces = []
    for x in tensors:
        if not (isinstance(x, Parts) and x.layout is first.layout and has_modest_rows(x)):
            return None
        if x.dtype is not first.dtype or x.pattern.indices.dtype is not first.pattern.indices.dtype:
            return None
        pieces.append(x)
    row = int(first.layout is CSC)
    join = functools.partial(rows.join, down=row in along, across=1 - row in along)
    found = join([x.pattern for x in pieces], [x.values for x in pieces])
    if found is None:
        pieces = [x.canonical() for x in pieces]
        found = join([x.pattern for x in pieces], [x.values for x in pieces])
    if found is None:
        return None
    sizes = found[0].shape[::-1] if row else found[0].shape
    return Parts(first.layout, (*sizes, *first.shape[2:]), *found)


def _format(tensors: Sequence[Array]) -> Format:
    formats = [x.format for x in tensors if isinstance(x, Parts)]
    is_narrow = all(x.index_dtype is torch.int32 for x in formats)
    return formats[0]._replace(index_dtype=torch.int32 if is_narrow else torch.int64)


def _alike(tensors: Sequence[Array], through: int, dtypes: Sequence[Array] = ()) -> list[Parts]:
    """List the tensors as COO parts of one dtype and `dense_dim`, sparse up to `through`."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in (*tensors, *dtypes)))
    for other in tensors:
        require_same_device(tensors[0], other)
    pieces = [listed(x, through) for x in tensors]
    dense_dim = min(x.dense_dim for x in pieces)
    return [elements(x, dense_dim).to(dtype) for x in pieces]


def _placed(pieces: Sequence[Parts], along: Sequence[int]) -> Parts:
    """Start each piece where the one before it ends in the dimensions `along`."""
    coords = torch.cat([x.pattern.indices for x in pieces], 1)
    sizes: Shape = pieces[0].pattern.shape
    for dim in along:
        size = 0
        for row, piece in zip(coords[dim].split([x.count for x in pieces]), pieces, strict=True):
            row += size
            size += piece.shape[dim]
        sizes = replaced(sizes, dim, size)
    return from_coordinates(coords, concatenated([x.values for x in pieces]), sizes, VALID)


@operator("cat", aten=["cat"], mode=["cat", "concat"], title="`cat`")
def cat(tensors: Sequence[Array], dim: int = 0) -> Parts:
    """Concatenate. Every element of a dense operand is stored, and empty vectors are skipped."""
    kept = [x for x in tensors if x.shape != (0,)] or list(tensors)
    first = kept[0].shape
    dim = wrapped(dim, len(first))
    for x in kept:
        if not x.shape:
            raise RuntimeError("zero-dimensional tensors cannot be concatenated")
        if len(x.shape) != len(first) or replaced(x.shape, dim) != replaced(first, dim):
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}, "
                f"but got {list(first)} and {list(x.shape)}"
            )
    if joined := _joined_by_kernel(tensors, [dim]):
        return joined
    like = _format(tensors)
    pieces = _alike(kept, dim, tensors)
    is_kept = pieces[0].dense_dim == like.dense_dim
    return result_of(_placed(pieces, [dim]), tensors, like if is_kept else None)


@operator("stack", aten=["stack"], mode=["stack"], title="`stack`")
def stack(tensors: Sequence[Array], dim: int = 0) -> Parts:
    """Join along a new dimension. A batch one keeps a compressed layout; any other makes it COO."""
    first = tensors[0].shape
    dim = wrapped(dim, len(first) + 1)
    for position, x in enumerate(tensors):
        if x.shape != first:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(first)} at entry 0 "
                f"and {list(x.shape)} at entry {position}"
            )
    like = _format(tensors)
    a = _placed([inserted(x, dim, 0, 1) for x in _alike(tensors, dim - 1)], [dim])
    is_kept = a.dense_dim == like.dense_dim and dim < sparse_dim(a) - 2
    return result_of(a, tensors, like if is_kept else None)


def _kron_by_rows(a: Parts, b: Parts) -> Parts:
    """Multiply two canonical matrices in sorted order, so that the result needs no sort.

    A row of the result is a row of `b`, copied once for each entry in a row of `a`.
    """
    a, b = (convert(x, Format(CSR)) for x in (a, b))
    (height, width), starts = b.shape, a.pattern.pointers
    assert starts is not None
    counts = starts.diff().repeat_interleave(height)
    row, entry = ranges(starts[:-1].repeat_interleave(height), counts)
    copies = take(b, 0, row % height)
    p, shape = copies.pattern, (a.shape[0] * height, a.shape[1] * width)
    assert p.pointers is not None
    pointers = p.pointers[torch.nn.functional.pad(counts.cumsum(0), (1, 0))]
    columns = rows.spread(p, a.pattern.indices[entry] * width, 0).add_(p.indices)
    values = rows.spread(p, calls.gather(a.values, entry), 0) * copies.values
    return Parts(CSR, shape, Pattern(pointers, columns, shape, COALESCED, True), values)


@operator("kron", mode=["kron"], title="`kron`, in the mode")
def kron(input: Array, other: Array) -> Parts:
    """Multiply every stored element of one tensor by every one of the other."""
    require_same_device(input, other)
    dims, dtype = max(input.dim(), other.dim()), torch.promote_types(input.dtype, other.dtype)
    shapes = (with_dims(x.shape, dims) for x in (input, other))
    shape = tuple(x * y for x, y in zip(*shapes, strict=True))
    if math.prod(shape) >= 2**63:
        raise RuntimeError(f"the shape {list(shape)} has too many elements")
    a, b = (
        broadcast(listed(x, x.dim() - 1), with_dims(x.shape, dims)).canonical().to(dtype)
        for x in (input, other)
    )
    if has_rows(a) and all(0 < x.shape[0] <= 2 * x.count for x in (a, b)):  # few rows are empty
        product = _kron_by_rows(a, b)
    else:
        starts = a.pattern.indices * a.pattern.indices.new_tensor(b.shape)[:, None]
        coords = (starts[:, :, None] + b.pattern.indices[:, None]).flatten(1)
        product = from_coordinates(coords, (a.values[:, None] * b.values).flatten(), shape, VALID)
    like = _format([input, other])
    return result_of(product, [input, other], None if like.dense_dim else like)


@operator("block_diag", aten=["block_diag"], mode=["block_diag"], title="`block_diag`")
def block_diag(*given: Any) -> Parts:
    tensors = given[0] if isinstance(given[0], Sequence) else given
    if all(x.dim() == 2 for x in tensors) and (joined := _joined_by_kernel(tensors, [0, 1])):
        return joined
    blocks = []
    for position, x in enumerate(tensors):
        if x.dim() > 2:
            raise RuntimeError(
                "torch.block_diag: Input tensors must have 2 or fewer dimensions. "
                f"Input {position} has {x.dim()} dimensions"
            )
        block = listed(x, x.dim() - 1)
        while block.dim() < 2:
            block = inserted(block, 0, 0, 1)
        blocks.append(block)
    return result_of(_placed(_alike(blocks, 1), [0, 1]), tensors, _format(tensors))
