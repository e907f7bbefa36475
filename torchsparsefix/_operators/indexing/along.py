"""Picks single elements along one dimension: `gather` and `topk`. Their results are dense."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.record import operator
from ..._layouts.convert import convert
from ..._layouts.dense import densify
from ..._layouts.elements import regroup, transposed
from ..._layouts.parts import CSR, Format, Parts, Unsupported
from ..._primitives import calls, rows
from ..._primitives.indexing import expand, ranges
from ..reductions.segments import refuse_huge_gradient
from .entries import extent, listed, replaced, wrapped
from .selection import elements_at


def _refuse_huge_gather(a: Tensor, *args: Any, sparse_grad: bool = False) -> None:
    if not sparse_grad and a.layout is not torch.strided:
        refuse_huge_gradient(a)


@operator("gather", aten=["gather"], mode=["gather"], advice=_refuse_huge_gather, title="`gather`")
def gather(input: Parts, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not (isinstance(input, Parts) and isinstance(index, Tensor)):
        raise Unsupported
    if not (input.shape and index.shape and index.numel()):
        small = densify(input) if index.numel() else input.values.new_empty(()).expand(input.shape)
        return small.gather(dim, index)
    dim = wrapped(dim, input.dim())
    if index.dtype not in (torch.int64, torch.int32) or index.device != input.device:
        raise RuntimeError(f"gather(): index must be int64 or int32, and on {input.device}")
    others = zip(replaced(index.shape, dim), replaced(input.shape, dim), strict=False)
    if index.dim() != input.dim() or any(wanted > size for wanted, size in others):
        raise RuntimeError(
            f"gather(): an index of shape {list(index.shape)} does not fit a tensor of shape "
            f"{list(input.shape)} apart from dimension {dim}"
        )
    low, high = extent(index)
    if low < 0 or high >= input.shape[dim]:
        raise RuntimeError(
            f"index {low if low < 0 else high} is out of bounds for dimension {dim} "
            f"with size {input.shape[dim]}"
        )
    steps = [torch.arange(size, device=index.device) for size in index.shape]
    coords = replaced(torch.meshgrid(steps, indexing="ij"), dim, index.long())
    a = listed(input, input.dim() - 1) if input.dense_dim else input
    return elements_at(a, [x.flatten() for x in coords]).reshape(index.shape)


def _top_columns(a: Parts, k: int, largest: bool) -> Tensor:
    """Return the columns of the `k` best elements in each row of canonical CSR.

    The composition is the kernel's reference. A row with n entries has k unstored zeros among its
    first n + k columns, or else no more columns. So it stores those, and sorts each row.
    """
    p, values = a.pattern, a.values.detach()
    if rows.serves(p):
        return rows.top(p, values, k, largest=largest)
    assert p.pointers is not None
    counts = (p.pointers.diff() + k).clamp_max(p.shape[1])
    pointers = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    leading = p.like(pointers, ranges(torch.zeros_like(counts), counts)[1])
    p, values = calls.merge(p, values, leading, values.new_zeros(leading.count), intersect=False)
    assert p.pointers is not None
    order = values.argsort(descending=largest, stable=True)
    order = order[expand(p.pointers, p.count)[order].argsort(stable=True)]
    return p.indices[order[p.pointers[:-1, None] + torch.arange(k, device=order.device)]]


@operator(
    "topk",
    aten=["topk"],
    mode=["topk"],
    advice=refuse_huge_gradient,
    title="`topk`",
)
def topk(input: Parts, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Find the best elements, unstored zeros included. Equal ones come in their order in `dim`."""
    if not input.shape or 0 in input.shape:
        return densify(input).topk(k, dim, largest, sorted)
    dim = wrapped(dim, input.dim())
    if input.dtype is torch.bool or input.dtype.is_complex:
        raise NotImplementedError(f"topk does not support {input.dtype}, which has no order")
    if not 0 <= k <= input.shape[dim]:
        raise RuntimeError(f"selected index k out of range: {k} of {input.shape[dim]} elements")
    if k == 0:
        empty = input.values.flatten()[:0].reshape(replaced(input.shape, dim, 0)).clone()
        return torch.return_types.topk((empty, empty.long()))
    others = [d for d in range(input.dim()) if d != dim]
    if input.is_matrix:
        a = input if dim else transposed(input)
    else:
        a = regroup(input, [others, [dim]])
    if a.layout is not CSR or not rows.serves(a.pattern):
        a = convert(a, Format(CSR))
    a, sizes = a.canonical(), [input.shape[d] for d in others]
    columns = _top_columns(a, k, largest)
    lines = torch.arange(math.prod(sizes), device=a.device).repeat_interleave(k)
    found = elements_at(a, [lines, columns.flatten()]), columns
    values, places = (x.reshape(*sizes, k).movedim(-1, dim).contiguous() for x in found)
    return torch.return_types.topk((values, places))
