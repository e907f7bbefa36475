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
            function(a.values, *args)
        else:
            _, order, offsets = calls.sort(a.pattern)
            sums = function(calls.segment_sum(a.values, order, offsets), *args)
            a.values.copy_(spread(sums, order, offsets))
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


def unary(
    name: str,
    function: OnValues,
    function_: OnValues,
    *,
    backward: str | None = None,
    is_in_stock: bool = False,
    **fields: Any,
) -> None:
    """Declares `function` of the values, and `function_`, which works in place.

    `backward` names the ATen kernel of its derivative formula.
    """
    declare(
        name,
        _mapped(function),
        into=_mapped_in_place(function_),
        gradient={backward: _mapped_gradient(getattr(torch.ops.aten, backward))}
        if backward
        else {},
        family="unary" * is_in_stock,
        **fields,
    )


def _sparing_zeros(clamp: OnValues) -> OnValues:
    def checked(values: Tensor, *bounds: float | None) -> Tensor:
        if clamp(torch.zeros((), dtype=values.dtype, device="cpu"), *bounds) != 0:
            raise RuntimeError(f"clamping to {bounds} would change a sparse tensor's zeros")
        return clamp(values, *bounds)

    return checked


unary(
    "clamp",
    _sparing_zeros(Tensor.clamp),
    _sparing_zeros(Tensor.clamp_),
    in_place=["clamp_", "clamp_min_"],
    title="`clamp_` and `clamp_min_`, to a range that holds 0",
    refuses="complex",
)
unary(
    "clamp_max",
    _sparing_zeros(Tensor.clamp_max),
    _sparing_zeros(Tensor.clamp_max_),
    in_place=["clamp_max_"],
    title="`clamp_max_`, to a range that holds 0",
    refuses="complex",
)
unary(
    "relu",
    torch.relu,
    torch.relu_,
    aten=["relu"],
    in_place=["relu_"],
    mode=["relu"],
    backward="threshold_backward",
    is_in_stock=True,
    title="`relu`",
    refuses="bool, complex",
)
