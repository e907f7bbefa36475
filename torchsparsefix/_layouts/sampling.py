"""What another tensor holds at the positions that some parts store."""

import math

import torch
from torch import Tensor

from .._primitives import calls, rows
from .._primitives.backends import is_gpu
from .._primitives.facts import VALID
from .._primitives.indexing import ravel
from .._primitives.pattern import Pattern
from .._torch.state import is_tracked
from .convert import convert
from .elements import elements, with_dims
from .parts import BY_COLUMNS, CSR, Parts


def sample_dense(dense: Tensor, parts: Parts) -> Tensor:
    """Return the elements of `dense`, which broadcasts to the parts' shape, at their entries.

    The result broadcasts with `parts.values`, and may be a view of `dense`.
    """
    dense = dense[(None,) * (len(parts.shape) - dense.dim())]
    sparse_dim = dense.dim() - parts.dense_dim
    varying = [dim for dim in range(sparse_dim) if dense.shape[dim] != 1]
    tail = dense.shape[sparse_dim:]
    if not varying:
        return dense.reshape(with_dims(tail, parts.values.dim()))
    if len(varying) == 1 and parts.is_matrix and rows.serves(parts.pattern):
        axis = varying[0] ^ (parts.layout in BY_COLUMNS)
        return rows.spread(parts.pattern, dense.select(1 - varying[0], 0), axis)
    if parts.layout is CSR and varying == [sparse_dim - 1]:
        coords = [parts.validated().pattern.indices.long()]
    else:
        coords = [row for dim, row in enumerate(elements(parts).pattern.indices) if dim in varying]
    sizes = [dense.shape[dim] for dim in varying]
    dense = dense.view(*sizes, *tail)
    if dense.is_contiguous() or is_tracked(dense):
        found = calls.gather(dense.reshape(math.prod(sizes), *tail), ravel(coords, sizes))
    else:
        found = dense[tuple(coords)]  # an expanded tensor may be far too large to copy
    return found.reshape(parts.count, *parts.block, *tail)


def sample_sparse(source: Parts, parts: Parts) -> Tensor:
    """Return a copy of what `source`, of the same shape in any format, holds at these entries."""
    source = convert(source, parts.format).canonical()
    if not is_gpu(parts.values) and source.pattern.has_arrays_of(parts.pattern):
        return source.values.clone()
    return calls.sample(source.pattern, source.values, query=parts.pattern)


def sample_broadcast(source: Parts, parts: Parts) -> Tensor:
    """Return what `source` holds at these entries once it is broadcast, without enlarging it."""
    source = elements(source, 0).canonical()
    coords = elements(parts, 0).pattern.indices[parts.dim() - source.dim() :]
    kept = [row if size != 1 else row * 0 for row, size in zip(coords, source.shape, strict=True)]
    query = Pattern(None, torch.stack(kept) if kept else coords, source.pattern.shape, VALID)
    return calls.sample(source.pattern, source.values, query=query).reshape(parts.values.shape)


def spread(values: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    """Undo a sort. The first of each run of duplicates takes its value, and the others are 0."""
    zeros = values.new_zeros(order.shape[0], *values.shape[1:])
    return zeros.index_copy_(0, order[offsets[:-1]], values)
