"""Division, and the other elementwise functions of several operands."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.destinations import Destination
from ..._dispatch.promotion import Array, Number, Operand, is_inexact
from ..._dispatch.record import declare, operator
from ..._dispatch.writes import replace_coo
from ..._layouts.dense import densify
from ..._layouts.parts import COO, Parts, from_coordinates
from ..._layouts.sampling import sample_sparse
from ..._primitives import calls, fast_paths
from ..._primitives.backends import is_gpu
from ..._stock import formulas
from ..reductions.sums import vector_norm
from .mul import is_exact_float
from .pointwise import (
    as_dense,
    enlarged,
    map_in_place,
    pointwise,
    result_shape,
    sampled,
    summed,
)


def _divide_into(out: Destination, a: Operand, b: Operand, *, rounding_mode: Any = None) -> bool:
    """Divide by a number in place. As in stock, that reaches the values whoever holds them."""
    is_number = not isinstance(b, Array) or (isinstance(b, Tensor) and b.dim() == 0)
    if not (isinstance(a, Parts) and out.is_(a) and is_number and out.holds(a)):
        return False
    if a.layout is not COO:
        is_linear = rounding_mode is None and a.dtype.is_floating_point and type(b) in (int, float)
        if is_linear:
            a.values.div_(b)  # type: ignore[arg-type]
        return is_linear
    divisor: Any = b
    map_in_place(a, lambda x: x.copy_(x.clone().div_(divisor, rounding_mode=rounding_mode)))
    if rounding_mode and not a.is_flagged:  # stock's result is coalesced
        replace_coo(out.tensor, a.coalesced())
    return True


def _fast_path(a: Any, b: Any) -> Any:
    if not isinstance(a, Tensor):
        return None
    if isinstance(b, Tensor):
        return fast_paths.scale(a, b, 1, True)
    return fast_paths.scale(a, None, b, True) if is_exact_float(b) else None


@operator(
    "div",
    aten=["div.Tensor", "div.Tensor_mode"],
    in_place=["div_.Tensor", "div_.Tensor_mode"],
    out=["div.out", "div.out_mode"],
    mode=["div", "divide", "__truediv__"],
    fast={"div.Tensor": _fast_path},
    into=_divide_into,
    advice=formulas.note_dense_factor,
    title="`div`, `/`",
)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Array:
    """Divide the stored entries. An unstored one stays 0 whatever the divisor holds."""
    is_linear = isinstance(input, Parts) and not rounding_mode and input.dtype.is_floating_point
    if is_linear and type(other) in (int, float, bool):
        return input.with_values(torch.div(input.values, other).contiguous())  # type: ignore
    divide = functools.partial(torch.div, rounding_mode=rounding_mode)
    shape = result_shape((input, other))
    if not isinstance(input, Parts):
        return divide(as_dense(input), as_dense(other)).contiguous()
    if not input.shape:  # it promotes as a number does, and its values do not
        input = input.to(divide(densify(input).detach(), _like(other)).dtype)
    parts = enlarged(input, shape)
    if rounding_mode:
        parts = summed(parts)
    elif not is_inexact(parts.dtype):
        parts = parts.without_repeats()
    divisor = sampled(
        densify(other) if isinstance(other, Parts) and not other.shape else other, parts
    )
    values = parts.values
    may_repeat = not (rounding_mode or is_gpu(values) or calls.is_canonical(parts.pattern))
    if may_repeat and isinstance(divisor, Tensor) and not divisor.all():
        # Duplicates of opposite signs would give infinities that add up to NaN.
        values = values.where(divisor != 0, sample_sparse(parts, parts))
    return parts.with_values(divide(values, divisor).contiguous())


@operator("true_divide", mode=["true_divide"])
def true_divide(input: Operand, other: Operand) -> Array:
    return div(input, other)


def _like(operand: Operand) -> Any:
    """Return ones that promote as `operand` does."""
    if not isinstance(operand, Array):
        return operand
    return torch.ones([1] * operand.dim(), dtype=operand.dtype, device=operand.device)


@operator(
    "floor_divide",
    aten=["floor_divide"],
    in_place=["floor_divide_.Tensor"],
    out=["floor_divide.out"],
    mode=["floor_divide", "__floordiv__"],
    into=functools.partial(_divide_into, rounding_mode="floor"),
    title="`floor_divide`, `//`",
)
def floor_divide(input: Operand, other: Operand) -> Array:
    return div(input, other, rounding_mode="floor")


def _extremum(name: str) -> None:
    """Declare `maximum` or `minimum`."""

    def choose(input: Array, other: Array) -> Array:
        return pointwise(name, getattr(torch, name), input, other)

    declare(name, choose, aten=[name], mode=[name], title=f"`{name}`")


_extremum("maximum")
_extremum("minimum")


@operator(
    "addcmul",
    aten=["addcmul"],
    in_place=["addcmul_"],
    mode=["addcmul"],
    advice=formulas.note_dense_factor,
    title="`addcmul`",
)
def addcmul(input: Array, tensor1: Array, tensor2: Array, *, value: Number = 1) -> Array:
    is_scaled = isinstance(tensor1, Parts) or isinstance(tensor2, Parts)
    function = functools.partial(torch.addcmul, value=value)
    inert = (1, 2) if is_scaled else ()
    return pointwise("addcmul", function, input, tensor1, tensor2, inert=inert)


@operator(
    "lerp",
    aten=["lerp.Scalar", "lerp.Tensor"],
    in_place=["lerp_.Scalar", "lerp_.Tensor"],
    mode=["lerp"],
    title="`lerp`",
)
def lerp(input: Array, end: Array, weight: Operand) -> Array:
    return pointwise("lerp", torch.lerp, input, end, weight, inert=(2,))


@operator(
    "xlogy",
    aten=["xlogy.Tensor"],
    mode=["xlogy"],
    advice=formulas.note_dense_factor,
    title="`xlogy`",
)
def xlogy(input: Operand, other: Operand) -> Array:
    """Serve `F.kl_div`, which takes this function of its target and itself."""
    return pointwise("xlogy", torch.xlogy, input, other)


@operator("where", aten=["where.self"], mode=["where"], title="`torch.where`")
def where(condition: Array, input: Operand, other: Operand) -> Array:
    inert = (1,) if isinstance(condition, Parts) else (0,)
    return pointwise("where", torch.where, condition, input, other, inert=inert)


@operator(
    "masked_fill",
    aten=["masked_fill.Scalar", "masked_fill.Tensor"],
    in_place=["masked_fill_.Scalar", "masked_fill_.Tensor"],
    mode=["masked_fill"],
    title="`masked_fill`",
)
def masked_fill(input: Array, mask: Array, value: Operand) -> Array:
    return pointwise("masked_fill", torch.masked_fill, input, mask, as_dense(value), inert=(1,))


@operator("normalize", mode=["normalize"], title="`F.normalize`")
def normalize(input: Parts, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Array:
    """Divide by the norms along `dim`, none of which counts as less than `eps`."""
    sizes = input.pattern.shape
    if input.layout is COO and max(sizes, default=0) > 8 * input.count + 2**16:
        # A vector of norms would be too long, so keep the lines in use and one empty one.
        used = [row.unique(return_inverse=True) for row in input.validated().pattern.indices]
        shape = tuple(min(size, len(x) + 1) for size, (x, _) in zip(sizes, used, strict=True))
        small = from_coordinates(torch.stack([x for _, x in used]), input.values, shape)
        return input.with_values(normalize(small, p, dim, eps).values)  # type: ignore[arg-type]
    norms = vector_norm(input, p, dim, keepdim=True)
    if isinstance(norms, Parts):
        return div(input, norms.with_values(norms.values.clamp_min(eps)))
    return div(input, norms.clamp_min(eps))
