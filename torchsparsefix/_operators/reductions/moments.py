"""Variances and standard deviations over any dimensions. Unstored entries count as zeros."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.promotion import Number
from ..._dispatch.record import declare
from ..._layouts.dense import densify
from ..._layouts.parts import Parts
from ..._primitives import calls
from ..._torch.state import is_tracked
from .segments import (
    Dims,
    Segments,
    grouped,
    reduced_dims,
    refuse_huge_gradient,
    result_dtype,
    widened,
)


def _moments(segments: Segments, correction: float) -> tuple[Tensor, Tensor]:
    """Return each segment's variance and mean. Two passes keep the terms from cancelling."""
    values = widened(segments.values)
    mean = segments.sum(values) / segments.length
    stored = segments.powers(values - segments.spread(mean), 2)
    squares = stored + segments.unstored() * (mean * mean.conj()).real
    return squares / (segments.length - correction), mean


def _root(variance: Tensor) -> Tensor:
    """Take square roots. As in dense PyTorch, a deviation of zero has a gradient of zero."""
    if not is_tracked(variance):
        return variance.sqrt()
    return variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)


def _declare(name: str) -> None:
    def function(
        input: Parts,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: Number | None = None,
    ) -> Any:
        if isinstance(dim, bool):  # as in ``a.var(False)``
            dim, unbiased = None, dim
        lost = float(unbiased is not False) if correction is None else correction.real
        real = result_dtype(torch.var, input, dim, correction=-1)
        length = math.prod(input.shape[d] for d in reduced_dims(dim, input.dim()))
        if length <= lost or 0 in input.shape:  # every element of the result is NaN or infinite
            return getattr(torch, name)(densify(input), dim, correction=lost, keepdim=keepdim)
        segments = grouped(input.without_repeats(), dim, keepdim)
        variance, mean = _moments(segments, lost)
        first = segments.result((_root(variance) if "std" in name else variance).to(real))
        if "mean" not in name:
            return first
        second = segments.result(mean.to(input.dtype))
        if isinstance(second, Parts):  # each result gets index arrays of its own
            second = second.with_entries(calls.copy(second.pattern), second.values)
        return first, second

    declare(
        name,
        function,
        aten=[f"{name}.correction"],
        mode=[name],
        advice=refuse_huge_gradient,
        title=f"`{name}`",
    )


for _name in ("var", "std", "var_mean", "std_mean"):
    _declare(_name)
