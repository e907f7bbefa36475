"""Conversions of `Parts` from one layout, block size or index dtype to another."""

import math

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.facts import VALID
from .._primitives.indexing import ravel
from .._primitives.pattern import Pattern
from .._torch.arrays import compress_rows
from .elements import elements, fold
from .parts import BY_COLUMNS, COO, CSC, CSR, INT32_MAX, Format, Parts, Shape, from_coordinates


def convert(parts: Parts, target: Format) -> Parts:
    """Return `parts` in another format. It may share arrays, and keep duplicates and disorder."""
    source = parts.format
    if source == target:
        return parts
    if target.layout is COO:
        return elements(parts, target.dense_dim)
    same_entries = source.layout is not COO and source[1:3] == target[1:3]
    if same_entries and source.layout is target.layout:
        pass
    elif same_entries and not parts.batch:
        parts = Parts(target.layout, parts.shape, *calls.transpose(parts.pattern, parts.values))
    else:
        require_storable(parts.shape, target)
        parts = _compress(elements(parts, target.dense_dim), target)
    return _with_index_dtype(parts, target.index_dtype)


def require_storable(shape: Shape, target: Format) -> None:
    """Refuse a shape that has no matrix for a compressed format, or that blocks do not tile."""
    sizes = tuple(shape)
    matrix = sizes[: len(sizes) - target.dense_dim][-2:]
    if len(matrix) < 2:
        raise RuntimeError(
            f"{target.layout} needs two dimensions, but the tensor has shape {sizes}"
            + (f" with {target.dense_dim} of them dense" if target.dense_dim else "")
        )
    if any(edge < 1 or size % edge for size, edge in zip(matrix, target.block, strict=False)):
        raise RuntimeError(f"blocks of {target.block} do not tile {matrix[0]} x {matrix[1]}")


def _with_index_dtype(parts: Parts, dtype: torch.dtype) -> Parts:
    pointers, indices = parts.pattern.pointers, parts.pattern.indices
    if pointers is None or indices.dtype == pointers.dtype == dtype:
        return parts
    if dtype is torch.int32:
        parts = parts.validated()
        needed = max(indices.shape[0], int(indices.max()) if indices.shape[0] else 0)
        if needed > INT32_MAX:
            raise RuntimeError(
                f"the result needs an index of {needed}, which int32 cannot hold; use int64 indices"
            )
    pattern = parts.pattern.like(pointers.to(dtype), indices.to(dtype), parts.pattern.facts)
    return parts.with_entries(pattern, parts.values)


def _pointers(sorted_rows: Tensor, count: int) -> Tensor:
    """Compress the rows. They must be valid, since PyTorch's kernel checks nothing."""
    return compress_rows(sorted_rows.contiguous(), count)


def _compress(parts: Parts, target: Format) -> Parts:
    """Return valid COO parts in a compressed format, sorted and without duplicates."""
    coords, sizes = parts.pattern.indices, parts.pattern.shape
    if target.layout is CSR and len(sizes) == 2:
        grid = parts.canonical()
    else:
        *batch, row, col = coords
        *batch_shape, rows, cols = sizes
        within = []
        if target.block:
            height, width = target.block
            within = [row % height, col % width]
            row, col, rows, cols = row // height, col // width, rows // height, cols // width
        if target.layout in BY_COLUMNS:
            row, col, rows, cols = col, row, cols, rows
        line = ravel(torch.stack([*batch, row]), (*batch_shape, rows))
        shape = (math.prod(batch_shape) * rows, cols, *target.block)
        grid = from_coordinates(torch.stack([line, col, *within]), parts.values, shape, VALID)
        grid = fold(grid, 2) if target.block else grid.canonical()
    (lines, across), shape = grid.pattern.indices.unbind(), grid.pattern.shape
    pattern = Pattern(_pointers(lines, shape[0]), across, shape, grid.order_facts)
    return Parts(target.layout, parts.shape, pattern, grid.values)


def by_rows(parts: Parts) -> Parts:
    """Return a matrix as CSR, without summing its duplicates."""
    if parts.layout in (CSR, CSC):
        return convert(parts, Format(CSR, index_dtype=parts.pattern.indices.dtype))
    parts = elements(parts, 0)
    (rows, cols), values = parts.pattern.indices, parts.values
    if not calls.is_canonical(parts.pattern):
        order = calls.sort(Pattern(None, rows[None], parts.shape[:1], VALID))[1]
        rows, cols, values = (calls.gather(array, order) for array in (rows, cols, values))
    pattern = Pattern(_pointers(rows, parts.shape[0]), cols, parts.shape, parts.order_facts)
    return Parts(CSR, parts.shape, pattern, values)
