"""Integers and ranges as indices, and the triangles and diagonals of a matrix."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._dispatch.promotion import Array, always
from ..._dispatch.record import declare, operator
from ..._layouts.dense import densify
from ..._layouts.parts import BLOCKED, CSC, Parts, Unsupported
from ..._primitives import calls, fast_paths, rows
from ..reductions.segments import refuse_huge_gradient
from .entries import (
    filtered,
    inserted,
    listed,
    relabelled,
    replaced,
    result_of,
    sparse_dim,
    with_coordinate,
    wrapped,
)
from .selection import elements_at, has_modest_rows, take, take_by_kernel, take_entries


def _dim_of(a: Parts, dim: int, call: str) -> int:
    if not a.shape:
        raise IndexError(f"{call}() cannot be applied to a 0-dim tensor.")
    return wrapped(dim, a.dim())


def _range(size: int, start: int | None, end: int | None, step: int) -> range:
    if step <= 0:
        raise RuntimeError("slice step must be positive")
    return range(size)[start : end : min(step, max(size, 1))]


def _slice_gradient(
    grad: Parts, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Parts:
    dim = wrapped(dim, len(sizes))
    chosen, a = _range(sizes[dim], start, end, step), listed(grad, dim)
    along = a.pattern.indices[dim] * chosen.step + chosen.start
    like = None if grad.layout in BLOCKED else grad.format  # the operand's blocks are not known
    return result_of(with_coordinate(a, dim, [along], (sizes[dim],)), [grad], like)


@operator(
    "slice",
    aten=["slice.Tensor"],
    gradient={"slice_backward": _slice_gradient},
    view=always,
    title="`a[i:j:k]`",
)
def slice_(
    input: Parts, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Parts:
    dim = _dim_of(input, dim, "slice")
    return take(input, dim, _range(input.shape[dim], start, end, step))


@operator("alias", aten=["alias"], view=always, title="`a[...]`")
def alias(input: Parts) -> Parts:
    return result_of(input, [input], input.format)


@operator("narrow", mode=["narrow"], view=always, title="`narrow`")
def narrow(input: Parts, dim: int, start: int | Tensor, length: int) -> Parts:
    size, start = input.shape[_dim_of(input, dim, "narrow")], int(start)
    if not -size <= start <= size:
        raise IndexError(
            f"start out of range (expected to be in range of [{-size}, {size}], but got {start})"
        )
    start += size * (start < 0)
    if not 0 <= length <= size - start:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size}).")
    return slice_(input, dim, start, start + length)


def _select_gradient(grad: Parts, sizes: Sequence[int], dim: int, index: int) -> Parts:
    """Return the gradient in COO, which PyTorch accepts for an operand of any layout."""
    dim = wrapped(dim, len(sizes))
    a = inserted(listed(grad, dim - 1), dim, index % sizes[dim], sizes[dim])
    return result_of(a, [grad], None)


def without_dim(a: Parts, dim: int, operand: Parts) -> Parts:
    """Drop a dimension of size 1. The result is COO if that was a row or a column."""
    if dim >= sparse_dim(a):
        values = a.values.squeeze(dim - a.dim())
        a = Parts(a.layout, replaced(a.shape, dim), a.pattern, values)
        return result_of(a, [operand], operand.format)
    like = operand.format if dim < sparse_dim(a) - 2 else None
    return result_of(with_coordinate(listed(a), dim, [], ()), [operand], like)


@operator(
    "select",
    aten=["select.int"],
    mode=["select"],
    gradient={"select_backward": _select_gradient},
    fast={"select.int": fast_paths.line},
    view=always,
    title="`a[i]`, `select`",
)
def select(input: Parts, dim: int, index: int) -> Array:
    dim, index = _dim_of(input, dim, "select"), int(index)
    size = input.shape[dim]
    if not -size <= index < size:
        raise IndexError(
            f"select(): index {index} out of range for tensor of size {list(input.shape)} "
            f"at dimension {dim}"
        )
    line = range(index % size, index % size + 1)
    a = take_by_kernel(input, dim, line) or take_entries(input, dim, line)
    result = without_dim(a, dim, input)
    return densify(result) if dim == 0 and sparse_dim(input) == 1 else result


@operator("unbind", mode=["unbind"], view=always, title="`unbind`")
def unbind(input: Parts, dim: int = 0) -> tuple[Array, ...]:
    size = input.shape[_dim_of(input, dim, "unbind")]
    return tuple(select(input, dim, index) for index in range(size))


@operator(
    "split",
    aten=["split_with_sizes"],
    mode=["split", "split_with_sizes"],
    view=always,
    title="`split`",
)
def split(input: Parts, split_size: int | Sequence[int], dim: int = 0) -> tuple[Parts, ...]:
    size = input.shape[_dim_of(input, dim, "split")]
    if isinstance(split_size, Sequence):
        if sum(split_size) != size or any(length < 0 for length in split_size):
            raise RuntimeError(
                f"split_with_sizes expects split_sizes to sum exactly to {size} (input tensor's "
                f"size at dimension {dim}), but got split_sizes={list(split_size)}"
            )
        bounds = [0, *itertools.accumulate(split_size)]
    elif split_size < (size > 0):
        raise RuntimeError(f"split_size must be positive, but got {split_size}")
    else:
        bounds = [*range(0, max(size, 1), max(split_size, 1)), size]
    return tuple(slice_(input, dim, start, end) for start, end in itertools.pairwise(bounds))


@operator("chunk", mode=["chunk"], view=always, title="`chunk`")
def chunk(input: Parts, chunks: int, dim: int = 0) -> tuple[Parts, ...]:
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    size = input.shape[_dim_of(input, dim, "chunk")]
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


def _declare_triangle(name: str, is_upper: bool) -> None:
    def triangle(input: Parts, diagonal: int = 0) -> Parts:
        if not isinstance(input, Parts):
            raise Unsupported
        if input.dim() < 2:
            raise RuntimeError(f"{name}: input tensor must have at least 2 dimensions")
        cut = diagonal + (not is_upper)  # the first diagonal of the upper side
        if input.is_matrix and has_modest_rows(input):
            a, is_flipped = input.canonical(), input.layout is CSC
            offset, upper = (1 - cut, not is_upper) if is_flipped else (cut, is_upper)
            return a.with_entries(*rows.triangle(a.pattern, a.values, offset, upper=upper))
        a = listed(input, input.dim() - 1)
        row, column = a.pattern.indices[-2:]
        keeps = torch.ge if is_upper else torch.le
        like = None if input.dense_dim else input.format
        return result_of(filtered(a, keeps(column - row, diagonal)), [input], like)

    declare(name, triangle, aten=[name], in_place=[f"{name}_"], mode=[name], title=f"`{name}`")


_declare_triangle("triu", True)
_declare_triangle("tril", False)


@operator(
    "diagonal",
    aten=["diagonal"],
    mode=["diagonal"],
    advice=refuse_huge_gradient,
    view=always,
    title="`diagonal`",
)
def diagonal(input: Parts, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    dim1, dim2 = wrapped(dim1, input.dim()), wrapped(dim2, input.dim())
    if dim1 == dim2:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    length = max(0, min(input.shape[dim1] + min(offset, 0), input.shape[dim2] - max(offset, 0)))
    if input.is_matrix and has_modest_rows(input) and calls.is_canonical(input.pattern):
        starts = (max(-offset, 0), max(offset, 0))[:: 1 if dim1 == 0 else -1]
        return elements_at(input, [torch.arange(x, x + length, device="cpu") for x in starts])
    a = listed(input, input.dim() - 1)
    a = filtered(a, a.pattern.indices[dim2] - a.pattern.indices[dim1] == offset)
    others = [dim for dim in range(a.dim()) if dim not in (dim1, dim2)]
    coords = [a.pattern.indices[dim] for dim in (*others, dim1 if offset >= 0 else dim2)]
    return densify(relabelled(a, coords, [*(a.shape[dim] for dim in others), length]))


declare(
    "diagonal_copy",
    diagonal,
    aten=["diagonal_copy"],
    advice=refuse_huge_gradient,
    title="`diag` of a matrix",
)
