"""Functions of one tensor that keep zero at zero, and so keep its pattern."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.destinations import Destination
from .._dispatch.record import declare
from .._dispatch.writes import overlaps_itself
from .._layouts.parts import COO, Parts
from .._layouts.sampling import sample_dense, sample_sparse, spread
from .._primitives import calls

OnValues = Callable[..., Tensor]


def _summed(a: Parts) -> Parts:
    """Without repeats. As in stock, COO comes out coalesced and the others keep their order."""
    return a.canonical() if a.layout is COO else a.without_repeats()


def _mapped(function: OnValues) -> Callable[..., Parts]:
    def apply(input: Parts, *args: Any, **options: Any) -> Parts:
        parts = _summed(input)
        return parts.with_values(function(parts.values, *args, **options))

    return apply


def _mapped_in_place(function: OnValues) -> Callable[..., bool]:
    """Writes into the values, so that ``grad.data.clamp_()`` reaches ``grad``."""

    def into(out: Destination, a: Parts, *args: Any) -> bool:
        if not out.is_(a) or overlaps_itself(a.values) or (a.layout is not COO and a.batch):
            return False
        if calls.is_canonical(a.pattern):
            values = function(a.values, *args)
        else:
            _, order, offsets = calls.sort(a.pattern)
            sums = function(calls.segment_sum(a.values, order, offsets), *args)
            values = spread(sums, order, offsets)
        out.require_fit((a,), a.shape, values.dtype)
        a.values.copy_(values)
        return True

    return into


def _mapped_gradient(kernel: OnValues) -> Callable[..., Parts]:
    """Stock pairs the gradient's values with the saved tensor's by position; this does by index."""

    def apply(grad: Parts | Tensor, saved: Parts | Tensor, *args: Any) -> Parts:
        if not isinstance(saved, Parts):  # a dense tensor's activation, with a sparse gradient
            assert isinstance(grad, Parts)
            return grad.with_values(kernel(grad.values, sample_dense(saved, grad), *args))
        saved = _summed(saved)
        sample: Any = sample_sparse if isinstance(grad, Parts) else sample_dense
        return saved.with_values(kernel(sample(grad, saved), saved.values, *args))

    return apply


def unary(name: str, function: OnValues, *, backward: str | None = None, **fields: Any) -> None:
    """Declares `function` of the values, with the ATen kernel of its derivative formula."""
    gradient = {backward: _mapped_gradient(getattr(torch.ops.aten, backward))} if backward else {}
    declare(name, _mapped(function), into=_mapped_in_place(function), gradient=gradient, **fields)


def _clamp(values: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    if torch.zeros((), dtype=values.dtype, device="cpu").clamp(low, high) != 0:
        raise RuntimeError(f"clamping to [{low}, {high}] would change a sparse tensor's zeros")
    return values.clamp(low, high)


unary(
    "clamp",
    _clamp,
    in_place=["clamp_", "clamp_min_"],
    title="`clamp_` and `clamp_min_`, to a range that holds 0",
    refuses="complex",
)
unary(
    "clamp_max",
    lambda values, high: _clamp(values, None, high),
    in_place=["clamp_max_"],
    title="`clamp_max_`, to a range that holds 0",
    refuses="complex",
)
