"""``a * b``, stored only where every sparse operand stores something."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd.expanded import sample_factor
from ..._dispatch.destinations import Destination
from ..._dispatch.promotion import Array, Number, Operand, is_inexact, promoted
from ..._dispatch.record import operator
from ..._layouts.convert import convert
from ..._layouts.dense import densify, require_room_for_gradient
from ..._layouts.elements import broadcast, broadcast_shapes, elements, regroup
from ..._layouts.merge import intersection
from ..._layouts.parts import COO, Parts, Unsupported
from ..._primitives import fast_paths
from ..._primitives.backends import is_gpu
from ..._stock import formulas
from ..._torch.arrays import set_coalesced

# Their sums of duplicates change only by rounding if the duplicates are promoted first.
_WIDE = (torch.int32, torch.int64, torch.float32, torch.float64, torch.complex64)


def _scale(a: Parts, factor: Tensor | Number, dtype: torch.dtype) -> Parts:
    """Multiply by a number or a dense tensor. The entries keep their order, unless `a` grows."""
    parts = a
    if a.values.dtype is not dtype:
        is_linear = a.dtype in _WIDE and is_inexact(dtype)
        parts = a.with_values(a.values.to(dtype)) if is_linear else a.to(dtype)
    if isinstance(factor, Tensor) and factor.dim():
        shape = broadcast_shapes(a.shape, factor.shape)
        if shape != a.shape:
            parts = convert(broadcast(parts, shape), parts.format).canonical()
        factor = sample_factor(factor, parts).to(dtype)
    values = parts.values * factor
    if values.dtype is not dtype or not values.is_contiguous():
        values = values.to(dtype).contiguous()
    return parts.with_values(values)


def _scale_into(out: Destination, a: Operand, b: Operand, *, dtype: torch.dtype) -> bool:
    """Scale the values where they are. A number follows no index, so only a flag is checked."""
    if not (isinstance(a, Parts) and out.is_(a)) or isinstance(b, Parts):
        return False
    if dtype is not a.values.dtype or not (out.holds(a) and out.may_write(a.values)):
        return False
    if isinstance(b, Tensor) and b.dim():
        if broadcast_shapes(a.shape, b.shape) != a.shape:
            return False
        b = sample_factor(b, a.validated()).to(dtype)
    if a.is_flagged and not is_gpu(a.values) and not a.validated().is_flagged:
        set_coalesced(out.tensor, False)
    a.values.mul_(b.clone() if isinstance(b, Tensor) else b)
    out.release_indices(a)
    return True


def _drop_leading_ones(a: Parts, shape: Sequence[int]) -> Array:
    """Take the `view` that fits the gradient of a broadcast factor to that factor's shape.

    A vector's gradient comes out dense, which every optimizer and formula takes.
    """
    dropped = a.dim() - len(shape)
    if dropped < 1 or a.shape != (*[1] * dropped, *shape):
        raise Unsupported
    parts = regroup(a, [[dim] for dim in range(dropped, a.dim())])
    return densify(parts) if len(shape) < 2 else parts


def _canonical_product(a: Operand, b: Operand, *, dtype: torch.dtype) -> Array:
    """Multiply for `ops`, where only a scaled COO tensor keeps its entry order."""
    product = mul(a, b, dtype=dtype)
    return (
        product.canonical() if isinstance(product, Parts) and product.layout is not COO else product
    )


def _product_of_gradient(grad: Operand, saved: Operand, *, dtype: torch.dtype) -> Array:
    """Multiply as `mul` does, but give a dense factor's gradient a layout that autograd takes."""
    product = mul(grad, saved, dtype=dtype)
    if isinstance(saved, Parts) and isinstance(product, Parts):
        layout = formulas.layout_for_dense_factor(product.shape, product.layout)
        if layout is torch.strided:
            require_room_for_gradient(product.shape, dtype, product.device)
            return densify(product)
        if layout is not product.layout:
            return elements(product)
    return product


def is_exact_float(number: Any) -> bool:
    """Return True for a real number that a native call can take as a double."""
    return type(number) in (float, bool) or (type(number) is int and abs(number) < 2**53)


def _fast_path(a: Any, b: Any) -> Any:
    if not isinstance(a, Tensor):
        return None
    if isinstance(b, Tensor):
        return fast_paths.mul(a, b)
    return fast_paths.scale(a, None, b, False) if is_exact_float(b) else None


@operator(
    "mul",
    aten=["mul.Tensor", "mul.Scalar"],
    in_place=["mul_.Tensor", "mul_.Scalar"],
    out=["mul.out"],
    fast=dict.fromkeys(["mul.Tensor", "mul.Scalar"], _fast_path),
    mode=["mul", "multiply", "__mul__", "__rmul__"],
    schemas=["mul(Tensor a, Tensor b)", "mul.Scalar(Tensor a, Scalar b)"],
    direct=_canonical_product,
    gradient={"view": formulas.only_in(formulas.ANY, _drop_leading_ones)},
    promotion=promoted,
    into=_scale_into,
    advice=formulas.note_dense_factor,
    in_formulas={formulas.ANY: _product_of_gradient},
    title="`mul`, `*`",
)
def mul(input: Operand, other: Operand, *, dtype: torch.dtype) -> Array:
    """Multiply elementwise. An unstored entry annihilates NaN and infinity."""
    a, b = (input, other) if isinstance(input, Parts) else (other, input)
    if not isinstance(a, Parts):
        return torch.mul(input, other)  # type: ignore[arg-type]
    if not isinstance(b, Parts):
        return _scale(a, b, dtype)
    for scalar, scaled in ((b, a), (a, b)) if not (a.shape and b.shape) else ():
        if not scalar.shape and scalar.count and (scaled.shape or scalar.count == 1 < scaled.count):
            product = _scale(scaled, densify(scalar), dtype)
            is_laid_out = scalar is b or b.layout is COO  # as the first operand is
            return product if is_laid_out else convert(product, a.format).canonical()
    return intersection(a.to(dtype), b.to(dtype))
