"""Comparisons and logic: sparse wherever the answer for zeros is False."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.promotion import Array, Operand
from ..._dispatch.record import declare, operator
from ..._layouts.parts import Parts, Unsupported
from ..._stock import formulas
from ..conversion.layouts import eliminate_zeros
from .pointwise import OnValues, as_dense, is_vector, on_entries, pointwise, result_shape


def _ties(a: Operand, extremes: Operand) -> Parts | None:
    """Find the entries that reach the extremes, for PyTorch's formula of `amax` and its kin.

    Return None if a stored zero does, since its share of the gradient depends on the unstored ones.
    """
    if not (isinstance(a, Parts) and a.is_matrix and isinstance(extremes, Tensor)):
        return None
    stored_zeros = on_entries(lambda x, y: (x == y) & (x == 0), (a, extremes))
    if stored_zeros.values.any():
        return None
    return eliminate_zeros(on_entries(torch.eq, (a, extremes)))


def _comparison(name: str, symbol: str, *aliases: str) -> None:
    """Declare a comparison, with its operator symbol and its other names."""
    function = getattr(torch, name)

    def compare(input: Operand, other: Operand, *, masks: bool = False) -> Array:
        if not isinstance(other, Operand):  # as in ``a == None``
            raise Unsupported
        return pointwise(name, function, input, other, masks=masks)

    def find_ties(input: Operand, other: Operand) -> Array:
        return _ties(input, other) or _ties(other, input) or compare(input, other)

    variants: dict[Any, Any] = {formulas.EXTREMES: find_ties} if name == "eq" else {}
    if name in formulas.MASKING:
        variants[formulas.MASKING[name]] = functools.partial(compare, masks=True)
    declare(
        name,
        compare,
        aten=[f"{name}.Tensor", f"{name}.Scalar"],
        in_place=[f"{name}_.Tensor", f"{name}_.Scalar"],
        mode=[name, f"__{name}__", *aliases],
        in_formulas=variants,
        title=f"`{name}`, `{symbol}`",
    )


_comparison("gt", ">", "greater")
_comparison("ge", ">=", "greater_equal")
_comparison("lt", "<", "less")
_comparison("le", "<=", "less_equal")
_comparison("eq", "==")
_comparison("ne", "!=", "not_equal")


def _connective(name: str, overloads: list[str], **fields: Any) -> None:
    """Declare a logical or bitwise function of two operands."""
    function = getattr(torch, name)
    is_and = name.endswith("and")

    def connect(input: Operand, other: Operand) -> Array:
        inert = (0, 1) if is_and else ()
        return pointwise(name, function, input, other, inert=inert, intersect=is_and)

    aten, in_place = ([f"{name}{mark}{x}" for x in overloads] for mark in ("", "_"))
    declare(name, connect, aten=aten, in_place=in_place, **fields)


for _word, _symbol in (("and", "&"), ("or", "\\|"), ("xor", "^")):
    _connective(f"logical_{_word}", [""], mode=[f"logical_{_word}"], title=f"`logical_{_word}`")
    _connective(
        f"bitwise_{_word}",
        [".Tensor", ".Scalar"],
        mode=[f"bitwise_{_word}", f"__{_word}__"],
        title=f"`bitwise_{_word}`, `{_symbol}`",
    )


def _holds_anywhere(name: str, function: OnValues, a: Array, b: Array) -> bool:
    """Return True if `function`, which is False for two zeros, holds for some pair of elements."""
    shape = result_shape((a, b))
    a, b = (as_dense(x) if x.shape != shape and is_vector(x.shape) else x for x in (a, b))
    dense = next((x for x in (a, b) if isinstance(x, Tensor) and x.shape != shape), None)
    if dense is None or not (isinstance(a, Parts) or isinstance(b, Parts)):
        found = pointwise(name, function, a, b)
        return bool((found.values if isinstance(found, Parts) else found).any())

    def for_zeros(x: Tensor, y: Tensor) -> Tensor:
        return function(x, y.new_zeros(())) if dense is a else function(x.new_zeros(()), y)

    # A row or column: it holds at an unstored position if the stored ones do not account for all.
    copies = math.prod(shape) // max(dense.numel(), 1)
    unstored = for_zeros(dense, dense).sum() * copies - on_entries(for_zeros, (a, b)).values.sum()
    return bool(unstored or on_entries(function, (a, b)).values.any())


@operator("equal", aten=["equal"], mode=["equal"], title="`torch.equal`")
def equal(input: Array, other: Array) -> bool:
    return input.shape == other.shape and not _holds_anywhere("equal", torch.ne, input, other)


@operator("allclose", aten=["allclose"], mode=["allclose"], title="`allclose`")
def allclose(
    input: Array, other: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    def differ(a: Tensor, b: Tensor) -> Tensor:
        return ~torch.isclose(a, b, rtol, atol, equal_nan)

    return not _holds_anywhere("allclose", differ, input, other)
