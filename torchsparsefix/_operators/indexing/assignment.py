"""Writes at chosen positions: `index_add` and `fill_diagonal_`."""

from typing import Any

import torch
from torch import Tensor

from ..._dispatch.destinations import Destination
from ..._dispatch.promotion import Array, Number
from ..._dispatch.record import OPERATORS, operator
from ..._layouts.elements import elements
from ..._layouts.merge import union
from ..._layouts.parts import Parts, Unsupported, from_coordinates
from ..._primitives.pattern import COALESCED
from ..._torch.state import is_tracked
from ..elementwise.add import add
from ..reductions.segments import refuse_huge_gradient
from .entries import extent, listed, replaced, result_of, with_coordinate, wrapped


def _placed(input: Array, dim: int, index: Tensor, source: Array) -> Parts:
    """Check the arguments of `index_add`, and move the slices of `source` to where they go."""
    if not isinstance(index, Tensor) or not input.shape:
        raise Unsupported
    dim, size = wrapped(dim, input.dim()), input.shape[dim]
    if index.dim() > 1:
        raise IndexError(f"index_add_(): index must be a vector, not of shape {list(index.shape)}")
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"index_add_(): index must be int64 or int32, not {index.dtype}")
    if source.dtype is not input.dtype:
        raise RuntimeError(
            f"index_add_(): self ({input.dtype}) and source ({source.dtype}) must have one dtype"
        )
    if source.shape != replaced(input.shape, dim, index.numel()):
        raise RuntimeError(
            f"index_add_(): source must have the shape {replaced(input.shape, dim, index.numel())}"
            f", not {tuple(source.shape)}"
        )
    low, high = extent(index)
    if low < -size * isinstance(input, Parts) or high >= size:  # as `index_select` takes them
        raise IndexError(
            f"index {high if high >= size else low} is out of bounds for dimension {dim} "
            f"with size {size}"
        )
    index, a = index.flatten().long(), listed(source, dim)
    index = index % size if low < 0 else index
    return with_coordinate(a, dim, [index.index_select(0, a.pattern.indices[dim])], (size,))


def _index_add_into(
    out: Destination, input: Array, dim: int, index: Tensor, source: Array, *, alpha: Number = 1
) -> bool:
    """Add into a dense tensor in place, which touches only the elements that `source` stores."""
    if isinstance(input, Parts):
        return False
    add_into: Any = OPERATORS["add"].into
    placed = _placed(input, dim, index, source)
    return bool(add_into(out, input, placed, alpha=alpha, dtype=input.dtype))


def _refuse_huge_source(a: Tensor, dim: int, index: Tensor, source: Tensor, **alpha: Any) -> None:
    if a.layout is torch.strided and source.numel() > a.numel():
        refuse_huge_gradient(source)


@operator(
    "index_add",
    aten=["index_add"],
    in_place=["index_add_"],
    mode=["index_add"],
    into=_index_add_into,
    advice=_refuse_huge_source,
    title="`index_add`",
)
def index_add(input: Array, dim: int, index: Tensor, source: Array, *, alpha: Number = 1) -> Array:
    """Add the slices of `source` to those of `input` at `index`. The result has its layout.

    PyTorch's formula for `index_select` calls this, with an empty sparse `input`.
    """
    placed = _placed(input, dim, index, source)
    if not isinstance(input, Parts):
        return add(input, placed, alpha=alpha, dtype=input.dtype)
    placed = elements(placed, input.dense_dim).canonical()
    total: Any = add(input.canonical(), placed, alpha=alpha, dtype=input.dtype)
    return result_of(total, [input, source], input.format)


def _without_diagonal(a: Parts, period: int) -> Tensor:
    """Return the values with zeros on the diagonal, which starts again every `period` rows."""
    flat = listed(a, a.dim() - 1)
    row, *others = flat.pattern.indices
    is_diagonal = (torch.stack(others) == row % period).all(0)
    return flat.values.masked_fill(is_diagonal, 0).view(a.values.shape)


@operator("fill_diagonal_", mode=["fill_diagonal_"], title="`fill_diagonal_`, in the mode")
def fill_diagonal_(input: Parts, fill_value: Number, wrap: bool = False) -> Parts:
    """Fill the diagonal. Zero keeps the pattern as it is, and any other number stores all of it."""
    if is_tracked(input.values):
        raise NotImplementedError(
            "fill_diagonal_ of a sparse tensor has no gradient; detach() it, or use masked_fill"
        )
    if input.dim() < 2 or (input.dim() > 2 and len(set(input.shape)) > 1):
        raise RuntimeError("fill_diagonal_ needs a matrix, or more dimensions of one length")
    value = torch.zeros(1, dtype=input.dtype, device="cpu").fill_(fill_value)
    height, width = input.shape[:2]
    period = min(height, width + 1) if wrap else height  # of the rows
    torch.autograd.graph.increment_version(input.source)  # type: ignore[arg-type]
    cleared = input.with_values(_without_diagonal(input, max(period, 1)))
    if fill_value == 0 or 0 in input.shape:
        return cleared
    row = torch.arange(height if period < height else min(height, width), device=input.device)
    row = row[row % period < width] if period < height else row
    coords = torch.stack([row, *[row % period] * (input.dim() - 1)])
    values = value.to(input.device).expand(len(row))
    return union(cleared, from_coordinates(coords, values, input.shape, COALESCED))
