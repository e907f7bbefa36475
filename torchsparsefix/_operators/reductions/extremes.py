"""The largest and smallest elements, and where they are. Unstored entries count as zeros."""

from typing import Any

import torch
from torch import Tensor

from ..._autograd.dense import stand_in
from ..._dispatch.promotion import Array
from ..._dispatch.record import declare
from ..._layouts.dense import densify
from ..._layouts.parts import Parts
from ..._primitives import calls
from ..._torch.state import is_tracked
from ..elementwise.pointwise import pointwise
from .segments import Dims, Everything, Segments, grouped, refuse_huge_gradient, result_dtype


def shared_extreme(segments: Segments, values: Tensor, kind: str) -> Tensor:
    """Return each segment's extreme, whose gradient is shared evenly among ties, stored or not."""
    top = segments.extreme(values, kind)
    if not is_tracked(values):
        return top
    is_tied = segments.reaches(values, top)
    ties = segments.sum(is_tied.long()) + segments.unstored() * (top == 0)
    return stand_in(segments.sum(values.where(is_tied, 0)) / ties, top)


def _first_extremes(a: Parts, dim: int | None, keepdim: bool, kind: str) -> tuple[Array, Array]:
    """Return each extreme and the first position that has it, which gets all of the gradient."""
    a = a.without_repeats()
    segments = grouped(a, dim, keepdim)
    if isinstance(segments, Everything):  # which knows no positions
        segments = Segments(a, dim, keepdim)
    top, first = segments.first_extreme(kind)
    if is_tracked(segments.values):
        is_first = segments.positions() == segments.spread(first)
        top = stand_in(segments.sum(segments.values.where(is_first, 0)), top)
    return segments.result(top), segments.result(first)


def _declare(name: str, kind: str, binary: str) -> None:
    of_dims, with_position, position = (getattr(torch, x) for x in (kind, name, f"arg{name}"))

    def extreme(input: Parts, dim: Dims = (), keepdim: bool = False) -> Array:
        if 0 in input.shape:
            return of_dims(densify(input), dim, keepdim)  # type: ignore[no-any-return]
        result_dtype(of_dims, input, dim)
        segments = grouped(input.without_repeats(), dim, keepdim)
        return segments.result(shared_extreme(segments, segments.values, kind))

    def where(input: Parts, dim: int | None = None, keepdim: bool = False) -> Array:
        if 0 in input.shape:
            return position(densify(input), dim, keepdim)  # type: ignore[no-any-return]
        result_dtype(position, input, dim)
        return _first_extremes(input.with_values(input.values.detach()), dim, keepdim, kind)[1]

    def both(input: Parts, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Array):
            return pointwise(binary, getattr(torch, binary), input, dim)
        if 0 in input.shape:
            return with_position(densify(input), *(() if dim is None else (dim, keepdim)))
        if dim is None:
            return extreme(input)
        result_dtype(of_dims, input, dim)
        top, first = _first_extremes(input, dim, keepdim, kind)
        if isinstance(first, Parts):  # each result gets index arrays of its own
            first = first.with_entries(calls.copy(first.pattern), first.values)
        return getattr(torch.return_types, name)((top, first))

    def advice(a: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
        if dim is not None:
            refuse_huge_gradient(a)

    declare(kind, extreme, aten=[kind], mode=[kind], title=f"`{kind}`")
    arg = f"arg{name}"
    declare(arg, where, aten=[arg], mode=[arg], title=f"`{arg}`")
    declare(
        name,
        both,
        aten=[name, f"{name}.dim"],
        mode=[name],
        advice=advice,
        title=f"`{name}`",
    )


_declare("max", "amax", "maximum")
_declare("min", "amin", "minimum")
