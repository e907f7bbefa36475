"""ATen's add, sub and mul: functional, in-place and ``out=``."""

from torch import Tensor

from .._layouts.elements import broadcast_shapes
from .._layouts.parts import COO, is_sparse, take_apart
from ..ops import _add, _mul
from ..ops._operands import Number, promoted_dtype, shape_of
from .destination import require_fit, require_no_partial_overlap, store, writable_values
from .table import COMPRESSED_KEYS, override

Operand = Tensor | Number

override("add.Tensor")(_add.add)
override("mul.Tensor")(_mul.mul)
override("mul.Scalar", keys=COMPRESSED_KEYS)(_mul.mul)


@override("add.out")
def add_out(a: Operand, b: Operand, *, alpha: Number = 1, out: Tensor) -> Tensor:
    dtype, shape = _add.sum_dtype(a, b, alpha), broadcast_shapes(shape_of(a), shape_of(b))
    require_fit(out, (a, b), shape, dtype, is_sparse(a) and is_sparse(b))
    if out is a and is_sparse(b) and not is_sparse(out):
        _add.add_into(out, b, alpha, dtype)
        return out
    require_no_partial_overlap(out, (a, b))
    return store(out, _add.add(a, b, alpha))


@override("add_.Tensor")
def add_(a: Tensor, b: Operand, *, alpha: Number = 1) -> Tensor:
    return add_out(a, b, alpha=alpha, out=a)


@override("sub.Tensor")
def sub(a: Operand, b: Operand, *, alpha: Number = 1) -> Tensor:
    return _add.add(a, b, _add.negated(a, b, alpha))


@override("rsub.Tensor")
def rsub(a: Operand, b: Operand, *, alpha: Number = 1) -> Tensor:
    return sub(b, a, alpha=alpha)


@override("sub.out")
def sub_out(a: Operand, b: Operand, *, alpha: Number = 1, out: Tensor) -> Tensor:
    return add_out(a, b, alpha=_add.negated(a, b, alpha), out=out)


@override("sub_.Tensor")
def sub_(a: Tensor, b: Operand, *, alpha: Number = 1) -> Tensor:
    return sub_out(a, b, alpha=alpha, out=a)


@override("mul.out")
def mul_out(a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    dtype, shape = promoted_dtype(a, b), broadcast_shapes(shape_of(a), shape_of(b))
    require_fit(out, (a, b), shape, dtype, is_sparse(a) or is_sparse(b))
    is_scalar = not (shape_of(b) or is_sparse(b))
    if out is a and is_scalar and dtype is out.dtype and _scale_in_place(out, b):
        return out
    require_no_partial_overlap(out, (a, b))
    return store(out, _mul.mul(a, b))


@override("mul_.Tensor")
@override("mul_.Scalar", keys=COMPRESSED_KEYS)
def mul_(a: Tensor, b: Operand) -> Tensor:
    return mul_out(a, b, out=a)


def _scale_in_place(out: Tensor, factor: Operand) -> bool:
    values = writable_values(out)
    if values is None:
        return False
    parts = take_apart(out).validated()
    if not (parts.is_canonical or out.layout is COO):
        return False
    values.mul_(factor.clone() if isinstance(factor, Tensor) else factor)
    if not parts.is_canonical:
        out._coalesced_(False)
    return True
