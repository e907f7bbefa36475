"""Changes of shape, which give the same entries other coordinates."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.promotion import Number, always
from ..._dispatch.record import COO_KEYS, operator
from ..._layouts.dense import densify
from ..._layouts.elements import broadcast
from ..._layouts.parts import BLOCKED, COO, TRANSPOSED, Parts, Unsupported
from ..._primitives.rows import is_modest
from ..._stock import formulas
from ..._stock.indexing import integers
from ..elementwise.pointwise import is_vector
from ..reductions.segments import require_modest_gradient
from .entries import (
    filtered,
    inserted,
    listed,
    permuted,
    relabelled,
    reshaped,
    result_of,
    sparse_dim,
    wrapped,
)
from .selection import has_rows, take
from .slicing import without_dim


def _distinct(dims: Sequence[int], count: int) -> list[int]:
    found = [wrapped(dim, count) for dim in dims]
    if len(set(found)) < len(found):
        raise RuntimeError(f"a dimension appears multiple times in the list of dims {list(dims)}")
    return found


@operator(
    "permute",
    aten=["permute"],
    mode=["permute"],
    view=always,
    title="`permute`, `.T`",
)
def permute(input: Parts, *order: Any, dims: Sequence[int] | None = None) -> Parts:
    """Reorder the dimensions. A swap of compressed rows and columns shares the operand's arrays."""
    dims = _distinct(integers(order, dims), input.dim())
    if len(dims) != input.dim():
        raise RuntimeError(f"permute(): {dims} is no order of {input.dim()} dimensions")
    row, like = sparse_dim(input) - 2, None
    if input.layout is not COO and dims[row : row + 2] == [row, row + 1]:
        like = input.format
    elif input.layout is not COO and dims[row : row + 2] == [row + 1, row]:
        like = input.format._replace(layout=TRANSPOSED[input.layout], block=input.block[::-1])
        if dims == [*range(row), row + 1, row]:
            return _transposed(input, tuple(input.shape[dim] for dim in dims))
    a = permuted(input, dims)
    return result_of(a, [input], like if a.dense_dim == input.dense_dim else None)


def _transposed(a: Parts, shape: tuple[int, ...]) -> Parts:
    values = a.values.transpose(1, 2) if a.layout in BLOCKED else a.values
    result = Parts(TRANSPOSED[a.layout], shape, a.pattern, values)
    if a.source is not None and type(a.source) in (Tensor, torch.nn.Parameter):  # a true view
        result.source = a.source.transpose(sparse_dim(a) - 2, sparse_dim(a) - 1)
    return result


@operator(
    "transpose",
    aten=["transpose.int"],
    mode=["transpose"],
    view=always,
    title="`transpose`, `t`, `.mT`",
)
def transpose(input: Parts, dim0: int, dim1: int) -> Parts:
    dims = list(range(input.dim()))
    first, second = wrapped(dim0, input.dim()), wrapped(dim1, input.dim())
    if dims:
        dims[first], dims[second] = second, first
    return permute(input, dims)


@operator("t", aten=["t"], keys=COO_KEYS, mode=["t"], view=always)
def t(input: Parts) -> Parts:
    """Transpose a matrix with dense dimensions, which stock refuses."""
    if input.dim() > 2:
        raise Unsupported
    return transpose(input, 0, -1)


@operator("reversed_dims", mode=["T"], view=always)
def reversed_dims(input: Parts) -> Parts:
    return permute(input, range(input.dim())[::-1])


@operator("matrix_transpose", mode=["mT"], view=always)
def matrix_transpose(input: Parts) -> Parts:
    if input.dim() < 2:
        raise Unsupported
    return transpose(input, -2, -1)


@operator(
    "unsqueeze",
    aten=["unsqueeze"],
    mode=["unsqueeze"],
    view=always,
    title="`unsqueeze`",
)
def unsqueeze(input: Parts, dim: int) -> Parts:
    """Add a dimension. A batch or dense one keeps a compressed layout; any other makes it COO."""
    dim = wrapped(dim, input.dim() + 1)
    if dim > sparse_dim(input):
        shape = (*input.shape[:dim], 1, *input.shape[dim:])
        a = Parts(input.layout, shape, input.pattern, input.values.unsqueeze(dim - len(shape)))
        return result_of(a, [input], input.format)
    like = input.format if dim <= sparse_dim(input) - 2 else None
    return result_of(inserted(listed(input), dim, 0, 1), [input], like)


@operator(
    "squeeze",
    aten=["squeeze", "squeeze.dim", "squeeze.dims"],
    mode=["squeeze"],
    view=always,
    title="`squeeze`",
)
def squeeze(input: Parts, *dims: Any, dim: int | Sequence[int] | None = None) -> Parts:
    is_given = dims or dim is not None
    chosen = _distinct(integers(dims, dim), input.dim()) if is_given else range(input.dim())
    a = input
    for one in sorted(chosen, reverse=True):
        if input.shape[one : one + 1] == (1,):
            a = without_dim(a, one, a)
    return result_of(a, [input], a.format)


def _expand_gradient(input: Parts, size: Sequence[int], implicit: bool = False) -> Parts | Tensor:
    """Expand the gradient of a sum. A view of a dense vector is smaller than repeated entries."""
    if not is_vector(input.shape):
        return expand(input, size)
    gradient = densify(input).expand(size)
    require_modest_gradient(gradient)
    return gradient


@operator(
    "expand",
    aten=["expand"],
    mode=["expand"],
    in_formulas={formulas.SUM: _expand_gradient},
    view=always,
    title="`expand`",
)
def expand(
    input: Parts, *sizes: Any, size: Sequence[int] | None = None, implicit: bool = False
) -> Parts:
    """Repeat the entries. Unlike a dense result, this one takes memory for each copy."""
    wanted = integers(sizes, size)
    new = len(wanted) - input.dim()
    old = (*[1] * new, *input.shape)
    shape = tuple(old[d] if x == -1 and d >= new >= 0 else x for d, x in enumerate(wanted))
    if new < 0 or any(x < 0 or was not in (1, x) for was, x in zip(old, shape, strict=True)):
        raise RuntimeError(f"a tensor of shape {list(input.shape)} cannot be expanded to {wanted}")
    return result_of(broadcast(input, shape), [input], input.format)


@operator("flip", aten=["flip"], mode=["flip"], title="`flip`")
def flip(input: Parts, *chosen: Any, dims: Sequence[int] | None = None) -> Parts:
    dims = _distinct(integers(chosen, dims), input.dim())
    if dims and input.is_matrix and has_rows(input) and is_modest(max(input.shape), input.pattern):
        for dim in dims:
            input = take(input, dim, torch.arange(input.shape[dim] - 1, -1, -1, device="cpu"))
        return input
    a = listed(input)
    sizes = a.pattern.shape
    coords = [sizes[d] - 1 - x if d in dims else x for d, x in enumerate(a.pattern.indices)]
    if dense := [dim - a.dim() for dim in dims if len(sizes) <= dim < a.dim()]:
        a = a.with_values(a.values.flip(dense))
    return result_of(relabelled(a, coords, sizes), [input], input.format)


@operator(
    "constant_pad", aten=["constant_pad_nd"], mode=["constant_pad_nd"], title="`F.pad`, with zeros"
)
def constant_pad(input: Parts, pad: Sequence[int], value: Number | None = 0) -> Parts:
    if value:
        raise NotImplementedError(
            f"padding with {value} would store every new element; use to_dense()"
        )
    if len(pad) % 2 or len(pad) > 2 * input.dim():
        raise RuntimeError(f"pad needs two numbers for each of at most {input.dim()} dimensions")
    margins = [*pad, *[0] * (2 * input.dim() - len(pad))]
    before, after = margins[-2::-2], margins[::-2]
    shape = [sum(x) for x in zip(input.shape, before, after, strict=True)]
    cuts = zip(input.shape, before, after, strict=True)
    if any(size + min(left, 0) + min(right, 0) < 0 for size, left, right in cuts):
        raise RuntimeError(f"pad {list(pad)} cuts off more than the shape {list(input.shape)}")
    a = listed(input)
    count = sparse_dim(a)
    if a.dense_dim:
        a = a.with_values(torch.constant_pad_nd(a.values, margins[: 2 * a.dense_dim]))
    coords = a.pattern.indices
    shifts, bounds = (coords.new_tensor(x[:count])[:, None] for x in (before, shape))
    if any(margin < 0 for margin in pad):
        a = filtered(a, ((coords >= -shifts) & (coords < bounds - shifts)).all(0))
    a = relabelled(a, (a.pattern.indices + shifts).unbind(), shape[:count])
    return result_of(a, [input], input.format)


@operator("pad", mode=["pad"])
def pad(
    input: Parts, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Parts:
    if mode != "constant":
        raise NotImplementedError(
            f"a sparse tensor has no {mode} padding; index it, or use to_dense()"
        )
    return constant_pad(input, pad, value)


@operator("reshape", mode=["reshape"], view=always, title="`reshape`, in the mode")
def reshape(input: Parts, *sizes: Any, shape: Sequence[int] | None = None) -> Parts:
    """Reshape in row-major order. The result is COO, unless the shape stays as it is."""
    wanted, total = integers(sizes, shape), math.prod(input.shape)
    known = math.prod(size for size in wanted if size != -1)
    shape = [total // known if size == -1 and known else size for size in wanted]
    if wanted.count(-1) > 1 or any(size < 0 for size in shape) or math.prod(shape) != total:
        raise RuntimeError(f"shape '{wanted}' is invalid for input of size {total}")
    return (
        input if tuple(shape) == input.shape else result_of(reshaped(input, shape), [input], None)
    )


@operator("flatten", mode=["flatten"], view=always, title="`flatten`, in the mode")
def flatten(input: Parts, start_dim: int = 0, end_dim: int = -1) -> Parts:
    start, end = wrapped(start_dim, input.dim()), wrapped(end_dim, input.dim()) + 1
    if start >= end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    old = input.shape
    return reshape(input, (*old[:start], math.prod(old[start:end]), *old[end:]))


@operator("contiguous", mode=["contiguous"], title="`contiguous`, in the mode")
def contiguous(input: Parts, *, memory_format: Any = torch.contiguous_format) -> Parts:
    """Return the operand, since a sparse tensor has no strides."""
    if memory_format is not torch.contiguous_format:
        raise Unsupported
    return input
