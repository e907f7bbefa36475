"""The largest and smallest elements, and where they are. Unstored entries count as zeros."""

from typing import Any

import torch
from torch import Tensor

from ..._autograd.dense import StandIn
from ..._dispatch.promotion import Array
from ..._dispatch.record import declare
from ..._layouts.dense import densify
from ..._layouts.parts import Parts
from ..._primitives import calls
from ..._primitives.facts import VALID
from ..._primitives.indexing import ravel
from ..._primitives.pattern import Pattern
from ..._torch.state import is_tracked
from ..elementwise.pointwise import pointwise
from .segments import Dims, Segments, refuse_huge_gradient, result_dtype


def _reaches(segments: Segments, values: Tensor, top: Tensor) -> Tensor:
    """Which values are their segment's extreme. A NaN always is."""
    return (values == top[segments.slots]) | values.isnan()


def shared_extreme(segments: Segments, values: Tensor, kind: str) -> Tensor:
    """Each segment's extreme, whose gradient is shared evenly among ties, stored or not."""
    top = segments.extreme(values, kind)
    if not is_tracked(values):
        return top
    is_tied = _reaches(segments, values, top)
    ties = segments.sum(is_tied.long()) + segments.unstored() * (top == 0)
    return StandIn.apply(segments.sum(values.where(is_tied, 0)) / ties, top)  # type: ignore[no-any-return]


def _first_extreme(segments: Segments, kind: str) -> tuple[Tensor, Tensor]:
    """Each segment's extreme, and the first position that has it, which gets the gradient."""
    values, slots, length = segments.values, segments.slots, segments.length
    top = segments.extreme(values, kind)
    positions = ravel(segments.coords, segments.operand.shape, segments.reduced)
    # In sorted order, the entries before a segment's first gap are those at their own rank.
    both = Pattern(None, torch.stack([slots, positions]), (segments.count, length), VALID)
    order, counts = calls.sort(both)[1], length - segments.unstored()
    ranks = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=top.device))
    gap = segments.sum((positions == ranks - (counts.cumsum(0) - counts)[slots]).long())
    candidates = positions.where(_reaches(segments, values, top), length)
    first = gap.where(top == 0, length).scatter_reduce_(0, slots, candidates, "amin")
    if is_tracked(values):
        top = StandIn.apply(segments.sum(values.where(positions == first[slots], 0)), top)
    return top, first


def _declare(name: str, kind: str, binary: str) -> None:
    of_dims, with_position, position = (getattr(torch, x) for x in (kind, name, f"arg{name}"))

    def extreme(input: Parts, dim: Dims = (), keepdim: bool = False) -> Array:
        if 0 in input.shape:
            return of_dims(densify(input), dim, keepdim)  # type: ignore[no-any-return]
        result_dtype(of_dims, input, dim)
        segments = Segments(input.without_repeats(), dim, keepdim)
        return segments.result(shared_extreme(segments, segments.values, kind))

    def where(input: Parts, dim: int | None = None, keepdim: bool = False) -> Array:
        if 0 in input.shape:
            return position(densify(input), dim, keepdim)  # type: ignore[no-any-return]
        result_dtype(position, input, dim)
        segments = Segments(input.without_repeats(), dim, keepdim)
        return segments.result(_first_extreme(segments, kind)[1])

    def both(input: Parts, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Array):
            return pointwise(binary, getattr(torch, binary), input, dim)
        if 0 in input.shape:
            return with_position(densify(input), *(() if dim is None else (dim, keepdim)))
        if dim is None:
            return extreme(input)
        result_dtype(of_dims, input, dim)
        segments = Segments(input.without_repeats(), dim, keepdim)
        top, first = (segments.result(x) for x in _first_extreme(segments, kind))
        if isinstance(first, Parts):  # each result gets index arrays of its own
            first = first.with_entries(calls.copy(first.pattern), first.values)
        return getattr(torch.return_types, name)((top, first))

    def advice(a: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
        if dim is not None:
            refuse_huge_gradient(a)

    declare(kind, extreme, aten=[kind], mode=[kind], title=f"`{kind}`", refuses="complex")
    arg = f"arg{name}"
    declare(arg, where, aten=[arg], mode=[arg], title=f"`{arg}`", refuses="bool, complex")
    declare(
        name,
        both,
        aten=[name, f"{name}.dim"],
        mode=[name],
        advice=advice,
        title=f"`{name}`",
        refuses="complex",
    )


_declare("max", "amax", "maximum")
_declare("min", "amin", "minimum")
