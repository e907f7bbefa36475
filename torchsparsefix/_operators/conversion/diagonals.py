"""Diagonal matrices: the identity in a sparse layout, and `diag` of a sparse vector."""

from typing import Any

import torch

from ..._dispatch.promotion import Array
from ..._dispatch.record import operator
from ..._layouts.elements import elements
from ..._layouts.parts import BLOCKED, BY_COLUMNS, COO, Parts, from_coordinates
from ..._primitives.pattern import COALESCED, Pattern
from ..indexing.entries import result_of, wrapped
from ..indexing.slicing import diagonal as diagonal_of
from ..reductions.segments import refuse_huge_gradient


@operator("eye", aten=["eye", "eye.m"], creates=True, title="`eye` with a sparse `layout`")
def eye(n: int, m: int | None = None, *, layout: torch.layout = COO, **options: Any) -> Parts:
    """Store ones on the diagonal of an `n` x `m` matrix. Blocked layouts get blocks of 1 x 1."""
    shape = n, n if m is None else m
    for name, size in zip("nm", shape, strict=True):
        if size < 0:
            raise RuntimeError(f"{name} must be greater or equal to 0, got {size}")
    count = min(shape)
    values = torch.ones(count, **options)
    steps = torch.arange(count, device=values.device)
    if layout is COO:
        return from_coordinates(steps.expand(2, count), values, shape, COALESCED)
    grid = shape[::-1] if layout in BY_COLUMNS else shape
    pointers = torch.arange(grid[0] + 1, device=values.device).clamp_max_(count)
    values = values[:, None, None].clone() if layout in BLOCKED else values
    return Parts(layout, shape, Pattern(pointers, steps, grid, COALESCED, True), values)


@operator(
    "diag_embed",
    aten=["diag_embed"],
    mode=["diag_embed"],
    advice=refuse_huge_gradient,
    title="`diag_embed`",
)
def diag_embed(input: Parts, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Parts:
    """Lay the last dimension along a diagonal of two new ones.

    The result is COO, since a compressed batch would need a row pointer for each input element.
    """
    if not input.shape:
        raise IndexError("diag_embed needs a tensor with at least one dimension")
    dim1, dim2 = (wrapped(dim, input.dim() + 1) for dim in (dim1, dim2))
    if dim1 == dim2:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    a = elements(input, 0)
    (*coords, along), (*shape, length) = a.pattern.indices, a.shape
    for dim, shift in sorted([(dim1, max(-offset, 0)), (dim2, max(offset, 0))]):
        coords.insert(dim, along + shift)
        shape.insert(dim, length + abs(offset))
    embedded = from_coordinates(torch.stack(coords), a.values, tuple(shape))
    return result_of(embedded, [input], None)


@operator("diag", mode=["diag"], title="`diag` of a vector")
def diag(input: Parts, diagonal: int = 0) -> Array:
    """Return the sparse matrix with this diagonal, or a matrix's diagonal as a dense vector."""
    if input.dim() not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.dim()}D")
    return (diag_embed if input.dim() == 1 else diagonal_of)(input, diagonal)
